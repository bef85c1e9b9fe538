"""Weight updates from disk and from tensors."""

import copy
import shutil
from itertools import count

import pytest
import torch
from safetensors.torch import load_file, save_file

from headrace.layers import MatrixWeight
from tests.models.test_quantization import save_quantized
from tests.support.engines import DEVICES, full_logprobs, greedy, open_engine
from tests.support.moe import SPARSE
from tests.support.pooling import pooled, save_modules, save_pooling, vectors
from tests.support.tiny import VOCAB, edit_json, save_tiny
from tests.weight_sync.support import PROMPT, assert_done, assert_lacks, assert_serves, retrained

NORM, HEAD = "model.norm.weight", "lm_head.weight"


def meta_info(engine):
    return engine.generate(None, greedy(1), PROMPT)["meta_info"]


@pytest.mark.parametrize("model_impl", ["native", "transformers"])
@pytest.mark.parametrize("device", DEVICES)
def test_updates_from_disk_and_from_tensors_give_the_logprobs_of_transformers(old, new, device, model_impl):
    with open_engine(old[0], device=device, model_impl=model_impl) as engine:
        assert_serves(engine, old[1])
        assert engine.update_weights_from_disk(new[0])[::2] == (True, 0)
        assert engine.get_model_info()["model_path"] == str(new[0])
        assert_serves(engine, new[1])
        assert_done(engine.update_weights_from_tensor(copy.deepcopy(old[1]).to(device).named_parameters()))
        assert_serves(engine, old[1])


def test_a_subset_leaves_the_rest_alone_even_within_a_fused_matrix(old, new):
    names = ["model.layers.1.self_attn.k_proj.weight", "model.layers.0.mlp.up_proj.weight", NORM]
    changed = {name: new[1].state_dict()[name] for name in names}
    (mixed := copy.deepcopy(old[1])).load_state_dict(changed, strict=False)
    strided = {name: each.double().t().contiguous().t() for name, each in changed.items()}
    with open_engine(old[0]) as engine:
        assert_done(engine.update_weights_from_tensor(strided))
        assert_serves(engine, mixed)


def test_graphs_stay_in_use_after_an_update(old, new, monkeypatch):
    with open_engine(new[0], skip_tokenizer_init=True) as fresh:
        expected = fresh.generate(None, greedy(9), PROMPT)["output_ids"]
    with open_engine(old[0]) as engine:
        assert engine.generate(None, greedy(9), PROMPT)["output_ids"] != expected
        monkeypatch.setattr("headrace.models.decoder.Decoder.forward", None)
        assert_done(engine.update_weights_from_disk(new[0]))
        assert engine.generate(None, greedy(9), PROMPT)["output_ids"] == expected


def test_replies_carry_the_version_and_the_cache_is_dropped_unless_asked_not_to(old):
    tensors = {NORM: old[1].model.norm.weight}
    with open_engine(old[0], weight_version="0") as engine:
        assert meta_info(engine)["weight_version"] == "0"
        assert_done(engine.update_weights_from_tensor(tensors, flush_cache=False))
        assert (meta := meta_info(engine))["cached_tokens"] == 48 and meta["weight_version"] == "0"
        assert_done(engine.update_weights_from_tensor(tensors, weight_version="1"))
        assert (meta := meta_info(engine))["cached_tokens"] == 0 and meta["weight_version"] == "1"
        assert_done(engine.update_weight_version("2"))
        assert meta_info(engine)["weight_version"] == engine.get_model_info()["weight_version"] == "2"


@pytest.mark.parametrize("model_impl", ["native", "transformers"])
def test_an_update_that_fails_its_checks_leaves_the_old_weights_version_and_cache(old, new, tmp_path, model_impl):
    good = new[1].state_dict()
    faults = [
        ({"model.nonsense.weight": torch.ones(3)}, "model.nonsense.weight"),
        ({NORM: torch.ones(73)}, NORM),
        ({NORM: torch.ones(72, dtype=torch.int64)}, NORM),
        ({NORM: torch.tensor([1.0] * 71 + [torch.nan])}, f"NaN or infinity: {NORM}"),
        ({NORM: torch.tensor([-torch.inf] + [1.0] * 71).bfloat16()}, "NaN or infinity"),
        ({NORM: torch.tensor([1.0] * 71 + [torch.nan]).to(torch.float8_e4m3fn)}, "NaN or infinity"),
        ({NORM: [1.0] * 72}, "no plain tensor"),
        ({NORM: torch.ones(72, device="meta")}, "no plain tensor"),
    ]
    cut, other, lacking = (shutil.copytree(new[0], tmp_path / name) for name in ("cut", "other", "lacking"))
    last = max(cut.glob("*.safetensors"))
    last.write_bytes(last.read_bytes()[:-9])
    edit_json(other / "config.json", rope_parameters={"rope_type": "default", "rope_theta": 5.0})
    (lacking / "model.safetensors.index.json").unlink()
    save_file({name: each for name, each in good.items() if name != NORM}, lacking / "model.safetensors")
    folders = {cut: "damaged", other: "rope_theta", lacking: NORM, tmp_path / "absent": "no folder"}

    with open_engine(old[0], model_impl=model_impl) as engine:
        meta_info(engine)
        for fault, cause in faults:
            done, message = engine.update_weights_from_tensor(good | fault, weight_version="1")
            assert not done and cause in message
        for folder, cause in folders.items():
            done, message, _ = engine.update_weights_from_disk(folder, weight_version="1")
            assert not done and cause in message
        assert (meta := meta_info(engine))["cached_tokens"] == 48 and meta["weight_version"] == "default"
        assert_serves(engine, old[1])


def test_after_an_update_that_fails_halfway_nothing_is_served_until_it_is_sent_again(old, new, monkeypatch):
    write, calls = MatrixWeight.write, count()

    def failing(*arguments):
        if next(calls) == 5:
            raise OSError("The disk has gone.")
        write(*arguments)

    with open_engine(old[0]) as engine:
        monkeypatch.setattr(MatrixWeight, "write", failing)
        done, message, _ = engine.update_weights_from_disk(new[0])
        assert not done and "partly new" in message
        assert_lacks(engine)
        assert_done(engine.update_weights_from_disk(old[0]))
        assert_serves(engine, old[1])


def test_a_tied_head_is_the_embedding_under_either_name_and_cannot_differ_from_it(tmp_path):
    model = save_tiny(tmp_path, tie_word_embeddings=True)
    embedding = retrained(model).lm_head.weight
    with open_engine(tmp_path) as engine:
        done, message = engine.update_weights_from_tensor(model.state_dict() | {HEAD: embedding})
        assert not done and "differ" in message
        assert_done(engine.update_weights_from_tensor({HEAD: embedding}))
        model.lm_head.weight.data.copy_(embedding)
        assert_serves(engine, model)


@pytest.mark.parametrize("quantization", ["fp8", "int4"])
@pytest.mark.parametrize("device", DEVICES)
def test_new_weights_are_quantised_as_at_load(tmp_path, device, quantization):
    model_type, config = SPARSE["mixtral"]
    model = retrained(save_tiny(tmp_path / "old", model_type, **config))
    model.save_pretrained(tmp_path / "new")
    flags = {"quantization": quantization, "device": device, "skip_tokenizer_init": True}
    with open_engine(tmp_path / "old", **flags) as engine, open_engine(tmp_path / "new", **flags) as fresh:
        assert_done(engine.update_weights_from_tensor(model.state_dict()))
        assert torch.equal(*(full_logprobs(each, PROMPT, 6, VOCAB)[1] for each in (engine, fresh)))


@pytest.mark.parametrize("name", ["fp8-block", "gptq-ordered"])
def test_a_quantised_checkpoint_takes_codes_and_scales_but_no_plain_matrices(tmp_path, name):
    model = save_quantized(tmp_path, name)
    stored = load_file(tmp_path / "model.safetensors")
    doubled = {key: each * 2 if "scale" in key else each for key, each in stored.items() if "down_proj" in key}
    with open_engine(tmp_path) as engine:
        done, message = engine.update_weights_from_tensor(model.state_dict())
        assert not done and "loaded quantised" in message
        assert_done(engine.update_weights_from_tensor(doubled))
        model.model.layers[0].mlp.down_proj.weight.data *= 2
        assert_serves(engine, model)
        assert_done(engine.update_weights_from_disk(tmp_path))
        model.model.layers[0].mlp.down_proj.weight.data /= 2
        assert_serves(engine, model)


def test_another_order_of_inputs_is_refused_before_anything_is_written(tmp_path):
    model = save_quantized(tmp_path, "gptq-ordered")
    stored = load_file(tmp_path / "model.safetensors")
    reordered = {key: each.flip(0) if "g_idx" in key or key == NORM else each for key, each in stored.items()}
    with open_engine(tmp_path) as engine:
        done, message = engine.update_weights_from_tensor(reordered)
        assert not done and "act-order" in message
        assert_serves(engine, model)


def test_an_encoder_takes_new_weights(tmp_path):
    model = retrained(save_pooling(tmp_path, "bert")[0])
    save_modules(tmp_path, {"pooling_mode_mean_tokens": True})
    with open_engine(tmp_path, chunked_prefill_size=None) as engine:
        assert_done(engine.update_weights_from_tensor(model.named_parameters()))
        [actual] = vectors(engine.encode(input_ids=[PROMPT]))
    expected = pooled(model, PROMPT, "mean")
    torch.testing.assert_close(actual / actual.norm(), expected / expected.norm(), rtol=0, atol=1e-4)


def test_the_first_grammar_needs_nothing_from_the_folder_that_the_engine_started_with(old, new, tmp_path):
    first = shutil.copytree(old[0], tmp_path / "first")
    with open_engine(first) as engine:
        assert_done(engine.update_weights_from_disk(new[0]))
        shutil.rmtree(first)
        assert engine.generate("hi", {"regex": "ab{3}", "max_new_tokens": 9})["text"] == "abbb"
