"""Audio decoding: from an uploaded file to mono samples, at the rate that the encoder takes."""

import io
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import soundfile
import soxr

from headrace.contract.multimodal import MultiModalData, Samples
from headrace.errors import RequestError

FORMATS = ("WAV", "WAVEX", "RF64", "FLAC", "MP3", "OGG")
ESTIMATED = ("MP3", "OGG")  # their headers need not give the length that is decoded
RATES = range(1_000, 384_001)
MAX_CHANNELS = 8
BLOCK = 1 << 16  # frames; only the resampled mono signal is held whole
UNKNOWN_LENGTH = 2**63 - 1  # of a file that was written as a stream
FLOAT_TAG = 3  # in a WAV file's header


class _Stream(soundfile.SoundFile):  # type: ignore[misc]
    def seekable(self) -> bool:
        """Or soundfile would seek after each read, which costs an MP3 some samples and fails in a streamed FLAC."""
        return False


def measure_audio(mm_data: MultiModalData, rate: int, max_seconds: float) -> int:
    """How many samples `open_audio` gives. It is decoded only if its header cannot be trusted, and is never held."""
    with _open(mm_data, max_seconds) as file:
        frames = file.frames
        if file.format in ESTIMATED or frames == UNKNOWN_LENGTH:
            frames = sum(map(len, _mono_blocks(file, max_seconds)))
        if not (samples := int(frames / (file.samplerate / rate) + 0.5)):  # as soxr rounds
            raise RequestError("it has no samples")
    return samples


def open_audio(mm_data: MultiModalData, rate: int, max_seconds: float) -> Samples:
    """The mean of its channels, with 1 as full scale."""
    with _open(mm_data, max_seconds) as file:
        resampler = soxr.ResampleStream(file.samplerate, rate, num_channels=1)
        pieces, frames = [], 0
        for block in _mono_blocks(file, max_seconds):
            pieces.append(resampler.resample_chunk(block))
            frames += len(block)
        if file.format not in ESTIMATED and file.frames not in (frames, UNKNOWN_LENGTH):
            raise RequestError(f"the file is damaged or incomplete (it has {frames} of its {file.frames} frames)")
    samples: Samples = np.concatenate([*pieces, resampler.resample_chunk(np.empty(0, np.float32), last=True)])
    if not np.isfinite(samples).all():
        raise RequestError("some of its samples are not finite numbers")
    return samples


def save_audio(given: Any, rate: int) -> bytes:
    """Takes an array of floats or int16, which may have an axis of channels, or a pair of that and its own rate."""
    if isinstance(given, tuple) and len(given) == 2:
        given, rate = given
    try:
        samples = np.asarray(given)
        if samples.ndim not in (1, 2) or not (samples.dtype.kind == "f" or samples.dtype == np.int16):
            raise TypeError(f"it holds {samples.dtype}, in the shape {list(samples.shape)}")
        if samples.shape[0] < samples.shape[-1]:  # channels first, as torchaudio and librosa have them
            samples = samples.T
        return _wav(samples.astype("<f4") / (1 if samples.dtype.kind == "f" else 2**15), rate)
    except Exception as error:
        raise RequestError(f"it is no URL, path, file, array of samples, or (samples, rate) pair ({error})") from None


def _wav(samples: Samples, rate: int) -> bytes:
    """soundfile would write the time into a file of floats, and then the same audio would never hit a cache."""
    channels = samples.shape[1] if samples.ndim == 2 else 1
    layout = struct.pack("<4sI2H2I2H", b"fmt ", 16, FLOAT_TAG, channels, rate, 4 * channels * rate, 4 * channels, 32)
    content = b"WAVE" + layout + struct.pack("<4sI", b"data", samples.nbytes) + samples.tobytes()
    return struct.pack("<4sI", b"RIFF", len(content)) + content


@contextmanager
def _open(mm_data: MultiModalData, max_seconds: float) -> Iterator[soundfile.SoundFile]:
    try:
        file = _Stream(io.BytesIO(mm_data.data))
    except soundfile.LibsndfileError as error:
        raise RequestError(f"it is no readable WAV, FLAC, MP3 or Ogg file ({error.error_string.rstrip('.')})") from None
    with file:
        _check_header(file, max_seconds)  # before anything is decompressed
        yield file


def _check_header(file: soundfile.SoundFile, max_seconds: float) -> None:
    if file.format not in FORMATS:
        raise RequestError(f"it is {file.format}, and not a WAV, FLAC, MP3 or Ogg file")
    if file.samplerate not in RATES:
        raise RequestError(f"its rate is {file.samplerate} Hz, and must be from {RATES[0]} to {RATES[-1]}")
    if file.channels > MAX_CHANNELS:
        raise RequestError(f"it has {file.channels} channels, and may have {MAX_CHANNELS}")
    if file.frames != UNKNOWN_LENGTH and (seconds := file.frames / file.samplerate) > max_seconds:
        raise RequestError(f"it lasts {seconds:.1f} seconds, and --max-audio-seconds is {max_seconds:g}")


def _mono_blocks(file: soundfile.SoundFile, max_seconds: float) -> Iterator[Samples]:
    frames_left = max_seconds * file.samplerate
    try:
        while len(block := file.read(BLOCK, "float32", always_2d=True)):
            if (frames_left := frames_left - len(block)) < 0:
                raise RequestError(f"it lasts longer than --max-audio-seconds, which is {max_seconds:g}")
            yield block.mean(axis=1)
    except soundfile.LibsndfileError as error:
        raise RequestError(f"the file is damaged or incomplete ({error.error_string.rstrip('.')})") from None
