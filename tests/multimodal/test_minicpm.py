"""MiniCPM's views and MiniCPM-o's audio, beyond what every family is tested for."""

import numpy as np
import pytest
import torch

from headrace import RequestError, StartupError
from tests.multimodal.families import CASES
from tests.multimodal.families.minicpm_o import RATE
from tests.support.engines import DEVICES, greedy, open_engine
from tests.support.tiny import edit_json
from tests.support.vision import ask, picture

IMAGE, AUDIO = "(<image>./</image>)", "(<audio>./</audio>)"


def sound(samples):
    """A rising tone in noise."""
    time = np.arange(samples) / RATE
    return (0.3 * np.sin(2000 * time**2) + np.random.default_rng(samples).normal(0, 0.05, samples)).astype(np.float32)


@pytest.fixture(scope="module", params=DEVICES)
def served(request, tmp_path_factory):
    reference = CASES["minicpm-o"](folder := tmp_path_factory.mktemp("minicpm-o"))
    with open_engine(folder, device=request.param, chunked_prefill_size=29) as engine:
        yield engine, reference


@pytest.mark.parametrize("size", [(1, 1), (25, 27), (27, 26), (45, 45), (400, 3), (5, 230), (301, 207)])
def test_an_image_of_any_shape_is_sliced_as_the_reference_does(served, size):
    engine, reference = served
    reply, logprobs = ask(engine, IMAGE, [picture(*size)], reference.vocab)
    prompt, expected = reference.logprobs(IMAGE, [picture(*size)], reply["output_ids"])
    assert reply["prompt_token_ids"] == prompt
    torch.testing.assert_close(logprobs, expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize("lengths", [[321], [RATE], [37_777, 9_001], [3 * RATE + 20_011]])
def test_sounds_beside_an_image_match_the_reference_also_past_one_window(served, lengths):
    engine, reference = served
    image, sounds = picture(40, 31), [sound(length) for length in lengths]
    text = f"Hear {' and '.join([AUDIO] * len(sounds))}, and see {IMAGE}."
    reply, logprobs = ask(engine, text, [image], reference.vocab, audio_data=sounds)

    image_text, image_embeds = reference.expand_image(image, 0, 1)
    audio_texts, audio_embeds = zip(*map(reference.expand_audio, sounds), strict=True)
    expanded = f"Hear {' and '.join(audio_texts)}, and see {image_text}."
    prompt, expected = reference.decode(
        expanded, {"<unk>": [image_embeds], "<|audio|>": audio_embeds}, reply["output_ids"]
    )
    assert reply["prompt_token_ids"] == prompt
    torch.testing.assert_close(logprobs, expected, atol=1e-3, rtol=0)


def test_a_sound_too_short_for_a_token_is_refused(served):
    with pytest.raises(RequestError, match="Audio 1 is too small"):
        served[0].generate(AUDIO, greedy(1), audio_data=sound(320))


def test_a_config_that_turns_audio_off_refuses_it(tmp_path):
    CASES["minicpm-o"](tmp_path)
    edit_json(tmp_path / "config.json", init_audio=False)
    with open_engine(tmp_path) as engine, pytest.raises(RequestError, match="takes no audio"):
        engine.generate(AUDIO, greedy(1), audio_data=sound(RATE))


@pytest.mark.parametrize(
    ("changes", "cause"), [({"version": 4.5}, "only 2.6"), ({"query_num": 5}, "misshapen.*resampler.query")]
)
def test_a_config_that_does_not_fit_is_refused_at_the_start(tmp_path, changes, cause):
    CASES["minicpm-v"](tmp_path)
    edit_json(tmp_path / "config.json", **changes)
    with pytest.raises(StartupError, match=cause):
        open_engine(tmp_path)
