"""Phi-4-multimodal's audio, its LoRAs and its image crops."""

import base64
import io
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import soundfile
import torch
from openai import OpenAI

from headrace import RequestError, StartupError
from headrace.models.families.phi4_crops_mm import Cropping
from tests.multimodal.families.phi import CASES, CONFORMER
from tests.support.engines import greedy, open_engine
from tests.support.servers import serve_in_process
from tests.support.tiny import edit_json
from tests.support.vision import ask, picture

WIDE, WHOLE_CROP = picture(70, 41), picture(24, 24)
OPENING = "These words fill more than two pages of the cache. "


def noise(seconds, seed=0):
    count = int(16000 * seconds)
    return (np.random.default_rng(seed).normal(0, 0.1, count) * np.sin(np.arange(count) / 900)).astype(np.float32)


@pytest.fixture(scope="module", params=CASES)
def served(request, device, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    reference = CASES[request.param](folder)
    with open_engine(folder, device=device, chunked_prefill_size=29, max_audio_seconds=45) as engine:
        yield engine, reference


def prompts(reference):
    """They begin alike, and the same sound is heard with and without an image."""
    image, sound = reference.marker, reference.sound_marker
    return [
        (f"{OPENING}No more.", [], []),
        (f"{OPENING}{sound} Write it down.", [], [noise(1)]),
        (f"{OPENING}{sound}{image} Is that so?", [WIDE], [noise(1)]),
        (f"{OPENING}{image} It needs no padding.", [WHOLE_CROP], []),
        (f"{OPENING}{sound} or {sound}?", [], [noise(0.7, seed=1), noise(0.7, seed=2)]),
    ]


def answer(engine, reference, text, images, sounds):
    return ask(engine, text, images, reference.vocab, audio_data=sounds)


def test_each_mix_of_modalities_matches_transformers_with_its_lora_merged(served):
    engine, reference = served
    in_two_windows = (f"{reference.sound_marker} Sum it up.", [], [noise(41)])
    for text, images, sounds in [*prompts(reference), in_two_windows]:
        reply, logprobs = answer(engine, reference, text, images, sounds)
        prompt, expected = reference.logprobs(text, images, reply["output_ids"], sounds)
        assert reply["prompt_token_ids"] == prompt
        torch.testing.assert_close(logprobs, expected, atol=1e-3, rtol=0)


def test_requests_with_different_loras_share_a_batch_and_get_what_they_get_alone(served, device):
    engine, reference = served
    alone = []
    for prompt in prompts(reference):
        assert engine.flush_cache().success
        alone.append(answer(engine, reference, *prompt)[1])
    assert engine.flush_cache().success
    with ThreadPoolExecutor(10) as threads:
        together = list(threads.map(lambda prompt: answer(engine, reference, *prompt)[1], 2 * prompts(reference)))
    torch.testing.assert_close(together, 2 * alone, atol=0 if device == "cpu" else 1e-4, rtol=0)


@pytest.mark.parametrize(("seconds", "cause"), [(0.02, "shorter than 25 ms"), (46, "--max-audio-seconds is 45")])
def test_a_sound_too_short_or_too_long_is_refused(served, seconds, cause):
    engine, reference = served
    with pytest.raises(RequestError, match=f"Audio 1 cannot be used.*{cause}"):
        engine.generate(reference.sound_marker, greedy(1), audio_data=noise(seconds))


def test_a_chat_takes_audio_from_openais_client(tmp_path):
    reference, sound = CASES["phi4mm"](tmp_path), noise(1)
    soundfile.write(file := io.BytesIO(), sound, 16000, "FLOAT", format="WAV")
    audio = {"data": base64.b64encode(file.getvalue()).decode(), "format": "wav"}
    parts = [{"type": "input_audio", "input_audio": audio}, {"type": "text", "text": "Who is it?"}]
    options = {"max_tokens": 3, "temperature": 0, "logprobs": True, "extra_body": {"return_meta_info": True}}
    with serve_in_process(tmp_path) as server, OpenAI(base_url=server.openai_url, api_key="none") as openai:
        reply = openai.chat.completions.create(model="", messages=[{"role": "user", "content": parts}], **options)
    logprobs, output_ids, _ = zip(*reply.choices[0].meta_info["output_token_logprobs"], strict=True)
    prompt, expected = reference.logprobs("user: <|audio_1|>Who is it?<|end|>assistant: ", [], output_ids, [sound])
    assert reply.usage.prompt_tokens == len(prompt)
    torch.testing.assert_close(torch.tensor(logprobs), expected[range(3), output_ids], atol=1e-3, rtol=0)


def test_a_setting_of_the_publishers_that_transformers_lacks_is_refused(tmp_path):
    CASES["phi4mm"](tmp_path)
    edit_json(tmp_path / "config.json", audio_processor={"config": CONFORMER | {"causal": False}})
    with pytest.raises(StartupError, match="sets causal to False"):
        open_engine(tmp_path)


@pytest.mark.parametrize(
    ("size", "canvas", "tokens"),
    [
        ((448, 448), [448, 448], 545), ((100, 37), [448, 448], 375), ((449, 901), [1344, 896], 1473),
        ((4032, 3024), [1344, 1792], 3393), ((3000, 3000), [2688, 2688], 9585), ((17000, 300), [448, 16128], 6620),
    ],
)  # fmt: skip
def test_crops_and_tokens_are_those_that_transformers_processor_gives_at_full_size(size, canvas, tokens):
    inputs = Cropping()(picture(*size))
    assert (inputs["image_sizes"].tolist(), inputs["tokens"]) == (canvas, tokens)
