"""Images in `Engine`, and together with the other features."""

import asyncio
import json
import threading
import weakref

import numpy as np
import pytest
import torch
from PIL import Image

from headrace import RequestError, StartupError
from headrace.cli.check import check
from headrace.frontend.multimodal.placeholders import Attachment
from headrace.models.multimodal import MultiModalEncoder
from headrace.models.multimodal.processor import Processor
from tests.multimodal.families import CASES
from tests.support.engines import SMALL, greedy, load_of, open_engine, wait_until
from tests.support.rotation import slow_except
from tests.support.vision import ask, data_uri, file_of, picture

PICTURE = picture(70, 41)
QUESTION = "Look at this picture, and take your time: <|image_pad|> What does it show?"


@pytest.fixture(scope="module")
def engine(tiny_qwen):
    with open_engine(tiny_qwen[0]) as engine:
        yield engine


@pytest.fixture
def encoders(monkeypatch):
    """Counts the encoders' runs, and can hold them or break them."""

    class Encoders:
        runs, error, open = 0, None, threading.Event()

    def guarded(encoder, *arguments):
        Encoders.runs += 1
        Encoders.open.wait()
        if Encoders.error:
            raise Encoders.error
        return encode(encoder, *arguments)

    encode = MultiModalEncoder.__call__
    monkeypatch.setattr(MultiModalEncoder, "__call__", guarded)
    Encoders.open.set()
    yield Encoders
    Encoders.open.set()


def logprobs(engine, image, text=QUESTION, **fields):
    return ask(engine, text, image, 256, **fields)[1]


def test_python_callers_can_give_an_image_in_any_form(engine, tmp_path):
    PICTURE.save(path := tmp_path / "picture.png")
    forms = [path, str(path), path.read_bytes(), np.asarray(PICTURE), {"url": data_uri(PICTURE)}, [PICTURE]]
    expected = logprobs(engine, PICTURE)
    assert all(torch.equal(logprobs(engine, form), expected) for form in forms)


def test_token_ids_may_hold_a_marker_or_the_processors_whole_expansion(engine, tiny_qwen):
    processor = tiny_qwen[1].processor
    expanded = processor(text=[QUESTION], images=[PICTURE])["input_ids"][0]
    for token_ids in (processor.tokenizer.encode(QUESTION), expanded):
        assert torch.equal(logprobs(engine, PICTURE, None, input_ids=token_ids), logprobs(engine, PICTURE))


def test_a_batch_has_an_entry_of_images_for_each_prompt(engine):
    texts, images = [QUESTION, "None.", 2 * QUESTION], [PICTURE, None, [PICTURE, picture(20, 20)]]
    alone = [engine.generate(text, greedy(5), image_data=own) for text, own in zip(texts, images, strict=True)]
    together = asyncio.run(engine.async_generate(texts, greedy(5), image_data=images))
    assert [reply["output_ids"] for reply in together] == [reply["output_ids"] for reply in alone]


@pytest.mark.parametrize(
    "images",
    [
        [Image.new("RGB", (64, 32), colour) for colour in ("red", "blue")],
        [Image.frombytes("RGB", size, picture(64, 32).tobytes()) for size in ((64, 32), (32, 64))],
    ],
    ids=["colours", "the same bytes"],
)
def test_the_cached_prefix_stops_at_an_image_that_differs(engine, tiny_qwen, images):
    assert engine.flush_cache().success
    cold = logprobs(engine, images[1])
    assert engine.flush_cache().success
    logprobs(engine, images[0])
    reply, warm = ask(engine, QUESTION, images[1], 256)
    start = reply["prompt_token_ids"].index(tiny_qwen[1].processor.image_token_id)
    assert reply["meta_info"]["cached_tokens"] == start // 16 * 16 > 0
    assert torch.equal(warm, cold)
    assert ask(engine, QUESTION, images[1], 256)[0]["meta_info"]["cached_tokens"] > start


def test_an_image_is_encoded_once_for_all_prompts_of_one_salt(engine, encoders):
    image = picture(50, 50, seed=7)
    engine.generate([QUESTION, "Again: " + QUESTION], greedy(2, n=2), image_data=image)
    engine.generate("And again: " + QUESTION, greedy(2), image_data=image)
    assert encoders.runs == 1
    engine.generate(QUESTION, greedy(2), image_data=image, cache_salt="another tenant")
    assert encoders.runs == 2
    assert engine.flush_cache().success
    engine.generate(QUESTION, greedy(2), image_data=image)
    assert encoders.runs == 3


def test_an_image_is_decoded_once(engine, monkeypatch):
    data, decoders, find = file_of(picture(51, 52, seed=11), "JPEG"), [], Image._getdecoder
    monkeypatch.setattr(Image, "_getdecoder", lambda *arguments: decoders.append(arguments) or find(*arguments))
    for text in (QUESTION, "Again: " + QUESTION):
        engine.generate(text, greedy(1), image_data=data)
    assert [name for _, name, *_ in decoders].count("jpeg") == 1


def test_text_is_served_while_an_encoder_works_and_the_waiting_request_can_be_aborted(engine, encoders):
    encoders.open.clear()
    stream = engine.generate(QUESTION, greedy(2), image_data=picture(50, 50, seed=8), stream=True, rid="slow")
    wait_until(lambda: encoders.runs)
    assert len(engine.generate("Text", greedy(4))["output_ids"]) == 4
    assert load_of(engine)["waiting"] == 1 and not engine.flush_cache().success
    engine.abort_request("slow")
    assert [reply["meta_info"]["finish_reason"]["type"] for reply in stream] == ["abort"]


def test_an_encoder_that_fails_harms_only_its_request_and_is_tried_again(engine, encoders):
    image = picture(50, 50, seed=9)
    encoders.error = RuntimeError("it broke")
    with pytest.raises(RequestError, match="Image 1 could not be encoded: it broke"):
        logprobs(engine, image)
    encoders.error = None
    assert logprobs(engine, image).isfinite().all()


@pytest.mark.parametrize("family", slow_except(["qwen3_vl", "gemma3"], "qwen3_vl"))
def test_images_work_with_grammars_drafts_and_preemption(family, tmp_path):
    marker = CASES[family](tmp_path).marker
    schema = json.dumps({"type": "array", "items": {"const": "abcdefgh"}, "minItems": 30})
    texts = [f"{'Look. ' * index}{marker} Well?" for index in range(7)]
    sampling = [{"max_new_tokens": 190, "sampling_seed": index, "ignore_eos": True} for index in range(7)]
    sampling[1::2] = [each | {"json_schema": schema} for each in sampling[1::2]]
    images = [file_of(picture(30 + 9 * index, 40, seed=index % 3)) for index in range(7)]

    def scores(reply):
        return reply["meta_info"]["output_token_logprobs"]

    with open_engine(tmp_path, disable_radix_cache=True) as engine:
        calls = zip(texts, sampling, images, strict=True)
        alone = [engine.generate(text, own, image_data=image, return_logprob=True) for text, own, image in calls]
    small_pool = {"max_total_tokens": 320, "chunked_prefill_size": 28, "max_running_requests": 3}
    with open_engine(tmp_path, **small_pool, speculative_algorithm="NGRAM") as engine:
        together = engine.generate(texts, sampling, image_data=images, return_logprob=True)
        assert load_of(engine)["preemptions"] > 0
    assert list(map(scores, together)) == list(map(scores, alone))


@pytest.mark.parametrize(
    ("text", "images", "cause"),
    [
        ("No marker.", PICTURE, r"1 image inputs, but its prompt has 0 markers .* <\|image_pad\|>"),
        ([QUESTION] * 2, [PICTURE] * 3, "image_data has 3 entries, for 2 prompts"),
        (2 * QUESTION, [PICTURE, file_of(PICTURE)[:300]], "Image 2 .* damaged or incomplete"),
        (QUESTION, 5, "Image 1 cannot be used"),
        (QUESTION, "absent.png", "No such file"),
    ],
)
def test_images_that_do_not_fit_the_prompt_are_refused(engine, text, images, cause):
    with pytest.raises(RequestError, match=cause):
        engine.generate(text, greedy(1), image_data=images)


def test_truncation_never_cuts_an_image(tiny_qwen):
    with (
        open_engine(tiny_qwen[0], context_length=48, allow_auto_truncate=True) as engine,
        pytest.raises(RequestError, match="would cut its image"),
    ):
        logprobs(engine, PICTURE)


def test_the_switch_for_encoders_is_honoured(tiny_qwen, tiny_llama, engine):
    with open_engine(tiny_qwen[0], enable_multimodal=False) as without:
        assert torch.equal(logprobs(without, None, "Text"), logprobs(engine, None, "Text"))
        with pytest.raises(RequestError, match="takes only text"):
            logprobs(without, PICTURE)
    with pytest.raises(StartupError, match="LlamaForCausalLM has no supported multimodal encoder"):
        open_engine(tiny_llama, enable_multimodal=True)


def test_a_failed_encoders_tensors_are_not_kept(engine, monkeypatch):
    held = []

    def fail(encoder, modality, inputs):
        held.append(weakref.ref(activations := torch.ones(3)))
        raise torch.OutOfMemoryError(len(activations))

    monkeypatch.setattr(MultiModalEncoder, "vectors", fail)
    with pytest.raises(RequestError, match="no memory left"):
        logprobs(engine, picture(50, 50, seed=10))
    assert held[0]() is None


def test_a_request_with_an_image_keeps_its_priority(tiny_qwen):
    with open_engine(tiny_qwen[0], max_running_requests=1, enable_priority_scheduling=True) as engine:
        low = engine.generate([QUESTION] * 3, greedy(900), image_data=PICTURE, stream=True)
        next(low)
        engine.generate(QUESTION, greedy(1), image_data=PICTURE, priority=9)
        load = load_of(engine)
        assert (load["running"] + load["waiting"], load["preemptions"]) == (3, 1)


def test_an_image_that_could_never_share_a_step_is_refused(tmp_path):
    marker = CASES["gemma3"](tmp_path).marker
    with (
        open_engine(tmp_path, chunked_prefill_size=25, max_running_requests=4) as engine,
        pytest.raises(RequestError, match="--chunked-prefill-size must be at least 28"),
    ):
        logprobs(engine, PICTURE, marker)


@pytest.mark.parametrize("family", slow_except(["idefics3", "qwen2_5_vl"], "qwen2_5_vl"))
def test_headrace_check_compares_the_encoders_too(family, tmp_path, capsys, monkeypatch):
    CASES[family](tmp_path)
    assert check({"model_path": tmp_path, **SMALL})
    assert "after a picture" in capsys.readouterr().out
    vectors = MultiModalEncoder.vectors
    monkeypatch.setattr(MultiModalEncoder, "vectors", lambda *arguments: vectors(*arguments).flip(0))
    assert not check({"model_path": tmp_path, **SMALL})


def test_requests_wait_unencoded_while_others_hold_many_embeddings_but_one_image_counts_once(
    engine, encoders, monkeypatch
):
    tokens = len(engine._frontend.bundle.bind("<|image_pad|>", [Attachment("image", PICTURE)]).token_ids)
    monkeypatch.setattr("headrace.engine.pending.MOST_ENCODED_TOKENS", tokens * 3 // 2)
    encoders.open.clear()
    images = [picture(*PICTURE.size, seed=seed) for seed in (20, 20, 21, 22)]
    stream = engine.generate([QUESTION] * 4, greedy(1), image_data=images, stream=True)
    wait_until(lambda: encoders.runs >= 2 and load_of(engine)["waiting"] == 4)
    assert encoders.runs == 2
    encoders.open.set()
    assert len(list(stream)) == 4 and encoders.runs == 3


def test_an_engine_opens_its_processor_once(tiny_qwen, monkeypatch):
    opened, open_one = [], Processor.__init__
    monkeypatch.setattr(Processor, "__init__", lambda *arguments: opened.append(open_one(*arguments)))
    with open_engine(tiny_qwen[0]) as engine:
        assert logprobs(engine, PICTURE).isfinite().all() and len(opened) == 1
