"""Audio decoding in common formats, against the tone that each file was made from."""

import io
import time

import numpy as np
import pytest
import soundfile
import torch

from headrace.contract.multimodal import MultiModalData
from headrace.errors import RequestError
from headrace.models.multimodal.audio import measure_audio, open_audio, save_audio

RATE = 16000


def tone(rate, hertz=440, seconds=3):
    return 0.4 * np.sin(2 * np.pi * hertz * np.arange(seconds * rate) / rate)


def file_of(samples, rate, kind="WAV", subtype=None):
    soundfile.write(file := io.BytesIO(), samples, rate, subtype, format=kind)
    return file.getvalue()


def streamed_flac(samples, rate):
    """An encoder that cannot seek leaves the header's count of samples at 0."""
    data = file_of(samples, rate, "FLAC")
    return data[:22] + bytes(4) + data[26:]


def decoded(data, max_seconds=10):
    """The front end has counted its tokens from the measured length."""
    length = measure_audio(MultiModalData("audio", data), RATE, max_seconds)
    samples = open_audio(MultiModalData("audio", data), RATE, max_seconds)
    assert len(samples) == length
    return samples


def assert_is_the_tone(samples, within):
    assert samples.dtype == np.float32
    np.testing.assert_allclose(samples[800:-800], tone(RATE)[800:-800], atol=within)  # a filter rings at the ends


@pytest.mark.parametrize(
    ("kind", "subtype", "rate", "within"),
    [
        ("WAV", "PCM_16", 16000, 1e-4), ("WAV", "PCM_U8", 11025, 2e-2), ("WAV", "ULAW", 8000, 2e-2),
        ("WAV", "FLOAT", 96000, 1e-4), ("WAVEX", "PCM_24", 48000, 1e-4), ("FLAC", "PCM_16", 44100, 1e-4),
        ("MP3", None, 44100, 2e-2), ("OGG", "VORBIS", 22050, 2e-2), ("OGG", "OPUS", 48000, 2e-2),
    ],
)  # fmt: skip
def test_a_stereo_file_at_any_rate_gives_the_mean_of_its_channels(kind, subtype, rate, within):
    stereo = np.stack([1.5 * tone(rate), 0.5 * tone(rate)], axis=1)
    assert_is_the_tone(decoded(file_of(stereo, rate, kind, subtype)), within)


@pytest.mark.parametrize("rate", [8000, 11025, 32000, 44100, 96000])
@pytest.mark.parametrize(("kind", "subtype"), [("WAV", "PCM_16"), ("WAV", "IMA_ADPCM"), ("FLAC", None)])
def test_the_header_gives_the_length_that_resampling_does(kind, subtype, rate):
    for frames in (*range(1000, 1007), 70_001):
        assert len(decoded(file_of(np.zeros(frames), rate, kind, subtype))) >= frames * RATE // rate


@pytest.mark.parametrize("kind", ["WAV", "MP3"])
def test_a_truncated_file_is_decoded_as_far_as_it_goes(kind):
    data = file_of(tone(44100), 44100, kind)
    assert RATE < len(decoded(data[: len(data) // 2])) < 2 * RATE


def test_a_pitch_that_the_rate_cannot_hold_is_removed_and_not_folded_down():
    assert_is_the_tone(decoded(file_of(tone(48000) + tone(48000, hertz=11000), 48000)), 1e-3)


def test_a_file_whose_header_gives_no_length_is_read_to_its_end():
    wav = file_of(tone(8000), 8000)
    assert_is_the_tone(decoded(wav[:4] + b"\xff" * 4 + wav[8:40] + b"\xff" * 4 + wav[44:]), 1e-4)
    assert_is_the_tone(decoded(streamed_flac(tone(44100), 44100)), 1e-4)


@pytest.mark.parametrize(
    "given",
    [
        tone(RATE), (tone(44100), 44100), (tone(RATE) * 32768).astype(np.int16), np.stack([tone(RATE)] * 2, axis=1),
        (torch.tensor(tone(8000)).float().expand(2, -1), 8000),
    ],
)  # fmt: skip
def test_an_array_is_decoded_like_a_file(given):
    assert_is_the_tone(decoded(save_audio(given, RATE)), 1e-4)


def test_an_array_makes_the_same_file_a_second_later_so_that_caches_know_it():
    first = save_audio(tone(RATE), RATE)
    time.sleep(1)
    assert save_audio(tone(RATE), RATE) == first


@pytest.mark.parametrize("given", [7, np.zeros((2, 3, 4)), np.arange(900), (tone(RATE), "fast"), object()])
def test_what_is_no_array_of_samples_is_refused(given):
    with pytest.raises(RequestError, match="array of samples"):
        save_audio(given, RATE)


REFUSALS = {
    "no readable WAV, FLAC, MP3 or Ogg": lambda: b"\0\0\0\x20ftypM4A " + bytes(200),
    "it is AU, and not": lambda: file_of(tone(RATE), RATE, "AU"),
    "lasts 11.0 seconds, and --max-audio-seconds is 10": lambda: file_of(tone(8000, seconds=11), 8000, "FLAC")[:2000],
    "longer than --max-audio-seconds": lambda: streamed_flac(tone(8000, seconds=11), 8000),
    "rate is 7 Hz": lambda: file_of(tone(7), 7),
    "has 9 channels": lambda: file_of(np.zeros((50, 9)), RATE),
    "no samples": lambda: file_of(np.zeros(0), RATE),
    "not finite": lambda: file_of(np.full(900, np.nan), RATE, subtype="FLOAT"),
    "damaged or incomplete": lambda: file_of(tone(RATE), RATE, "FLAC")[:5000],
}


@pytest.mark.parametrize("cause", REFUSALS)
def test_a_refusal_names_its_cause(cause):
    with pytest.raises(RequestError, match=cause):
        decoded(REFUSALS[cause]())
