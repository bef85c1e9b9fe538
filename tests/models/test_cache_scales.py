"""An FP8 KV cache with the checkpoint's scales, against transformers with a cache that rounds likewise."""

import pytest
import torch
from transformers import DynamicCache

from headrace import StartupError
from headrace.contract.kv_cache_spec import PageLayout
from headrace.layers.attention.kv_cache_scales import KVCacheScales
from headrace.models.loader.checkpoint import InMemoryCheckpoint
from headrace.models.quantization import choose_quant_config
from headrace.models.quantization.kv_cache import read_cache_scales
from headrace.ops import ReferenceOps
from headrace.ops.reference import attention
from tests.kv_cache.support import HICACHE, answer, evict_device_pages, outcome, sources
from tests.models.test_families import assert_equals_transformers
from tests.models.test_loading import edit_tensors
from tests.support.engines import DEVICES, full_logprobs, open_engine
from tests.support.moe import SPARSE
from tests.support.ranks import open_ranks
from tests.support.tiny import VOCAB, edit_json, random_ids, reference_logprobs, save_tiny
from tests.weight_sync.support import assert_done

CPU = torch.device("cpu")
FP8 = {"kv_cache_dtype": "fp8_e4m3"}
# For each KV head. Without scales, one head's keys would saturate and the other's vanish, and likewise the values.
KEY_GAINS, VALUE_GAINS = torch.tensor([3e3, 1e-4]), torch.tensor([2e-4, 5e3])
SCALES = {"k_scale": KEY_GAINS.view(2, 1, 1) / 50, "v_scale": VALUE_GAINS.view(2, 1, 1) / 50}
KV_ONLY = {
    "quant_method": "compressed-tensors",
    "format": "dense",
    "config_groups": {},
    "kv_cache_scheme": {"type": "float", "num_bits": 8, "strategy": "attn_head", "symmetric": True},
}


class ScaledCache(DynamicCache):
    def update(self, keys, values, *arguments, **options):
        pairs = zip((keys, values), SCALES.values(), strict=True)
        rounded = [(each / scale).to(torch.float8_e4m3fn).float() * scale for each, scale in pairs]
        return super().update(*rounded, *arguments, **options)


def named(scales):
    return {
        f"model.layers.{layer}.self_attn.{kind}": each.clone() for layer in range(3) for kind, each in scales.items()
    }


@pytest.fixture(scope="module")
def calibrated(tmp_path_factory):
    """As llm-compressor saves a model of which only the cache is quantised."""
    folder = tmp_path_factory.mktemp("calibrated")
    model = save_tiny(folder)
    for layer in model.model.layers:
        layer.self_attn.k_proj.weight.data.view(2, -1).mul_(KEY_GAINS[:, None])
        layer.self_attn.q_proj.weight.data.view(2, -1).div_(KEY_GAINS[:, None])
        layer.self_attn.v_proj.weight.data.view(2, -1).mul_(VALUE_GAINS[:, None])
        layer.self_attn.o_proj.weight.data.view(72, 2, -1).div_(VALUE_GAINS[:, None])
    model.save_pretrained(folder)
    others = {"q_scale": torch.ones(6, 1, 1), "k_zero_point": torch.zeros(2, 1, 1)}
    edit_tensors(folder / "model.safetensors", lambda all: all.update(named(SCALES | others)))
    edit_json(folder / "config.json", quantization_config=KV_ONLY)
    return folder, model


def assert_rounds_as_transformers(engine, model):
    """One code that rounds the other way changes all later ones, so only the size of the error can be compared."""
    tokens, actual = full_logprobs(engine, random_ids(90), 10, VOCAB)
    with torch.no_grad():
        theirs = model(torch.tensor([tokens[:-1]]), past_key_values=ScaledCache()).logits[0].log_softmax(-1)
    exact = reference_logprobs(model, tokens[:-1])
    assert 0.9 < (actual - exact).norm() / (theirs - exact).norm() < 1.1


@pytest.mark.parametrize("kernels", ["auto", "reference"])
@pytest.mark.parametrize("device", DEVICES)
def test_an_fp8_cache_uses_the_scales_of_each_head(calibrated, device, kernels):
    with open_engine(calibrated[0], device=device, kernels=kernels, **FP8) as engine:
        assert_rounds_as_transformers(engine, calibrated[1])


def test_an_unquantised_cache_ignores_the_scales(calibrated):
    assert_equals_transformers(*calibrated)


@pytest.mark.slow
def test_each_rank_has_the_scales_of_its_own_heads(calibrated):
    with open_ranks(calibrated[0], tp_size=2, **FP8) as engine:
        assert_rounds_as_transformers(engine, calibrated[1])


@pytest.mark.parametrize("device", DEVICES)
def test_an_update_brings_scales_to_an_engine_that_started_without(tiny_llama, calibrated, device):
    folder, model = calibrated
    with open_engine(tiny_llama, device=device, **FP8) as engine:
        before = full_logprobs(engine, random_ids(20), 2, VOCAB)[1]
        assert_done(engine.update_weights_from_disk(folder))
        assert_rounds_as_transformers(engine, model)
        assert_done(engine.update_weights_from_disk(tiny_llama))
        assert torch.equal(full_logprobs(engine, random_ids(20), 2, VOCAB)[1], before)
        engine.release_memory_occupation(["kv_cache"])
        for tensors in (named(SCALES), model.state_dict()):
            assert_done(engine.update_weights_from_tensor(list(tensors.items())))
        engine.resume_memory_occupation(["kv_cache"])
        assert_rounds_as_transformers(engine, model)


def test_offloaded_pages_keep_their_scales_and_do_not_outlive_them(calibrated):
    with open_engine(calibrated[0], **HICACHE, **FP8) as engine:
        computed = answer(engine)
        evict_device_pages(engine)
        restored = answer(engine)
        assert sources(restored) == (0, 160) and outcome(restored) == outcome(computed)
        evict_device_pages(engine)
        doubled = named({kind: 2 * each for kind, each in SCALES.items()})
        assert_done(engine.update_weights_from_tensor(list(doubled.items()), flush_cache=False))
        assert sources(answer(engine)) == (0, 0)


@pytest.mark.parametrize("variant", ["deepseek-v3", "deepseek-v4"])
def test_an_mla_cache_has_the_scale_of_keys_alone(tmp_path, variant):
    """A power of two moves no digit of a code, and a huge one leaves only zeros."""
    save_tiny(tmp_path, SPARSE[variant][0], **SPARSE[variant][1])

    def logprobs(key_scale, value_scale):
        scales = named({"k_scale": torch.tensor(key_scale), "v_scale": torch.tensor(value_scale)})
        assert_done(engine.update_weights_from_tensor(list(scales.items())))
        return full_logprobs(engine, random_ids(40), 1, VOCAB)[1]

    with open_engine(tmp_path, **FP8) as engine:
        plain = logprobs(2.0**-6, 1.0)
        assert (logprobs(2.0**-5, 2.0**20) - plain).abs().median() < 1e-3
        assert (logprobs(2.0**20, 1.0) - plain).abs().median() > 0.1


def test_pages_in_use_keep_their_values_when_the_scales_change():
    ops = ReferenceOps(CPU, torch.float32, cache_dtype=torch.float8_e4m3fn)
    spec, positions = PageLayout(2, 8, 8), torch.arange(20)
    scales = KVCacheScales("attention", spec, CPU)
    cache = scales.attach(ops.new_cache(spec, 4, 16, torch.tensor([[3, 1]], dtype=torch.int32)))
    written = torch.randint(-8, 8, (20, 2, 8)).float()
    for pool in cache[:2]:
        attention.write(pool, cache, 0, positions, written)
    scales.write(torch.tensor([4.0, 0.5]), torch.tensor([0.125]))
    assert cache.scales.tolist() == [[4.0, 0.125], [0.5, 0.125]]
    for pool in cache[:2]:
        assert torch.equal(attention.read(pool, cache, 0, positions), written)


def read(tmp_path, stored, whole=True, settings=None):
    tensors = {f"layer.self_attn.{name}": torch.tensor(each) for name, each in stored.items()}
    checkpoint = InMemoryCheckpoint(tmp_path, tensors)
    choose_quant_config({"quantization_config": settings}, checkpoint, None)
    [(_, *scales)] = read_cache_scales(checkpoint, [KVCacheScales("layer.self_attn", PageLayout(2, 8, 8), CPU)], whole)
    return [None if each is None else each.item() for each in scales]


@pytest.mark.parametrize(
    "name",
    [
        "?_scale",
        "attn.?_scale",
        "?_proj.?_scale",
        "qkv_proj.?_scale",
        "qkqkv_proj.?_scale",
        "?_cache.scale",
        "?_proj.output_scale",
        "fa_?.scale",
    ],
)
def test_the_names_are_those_that_vllm_and_sglang_read(tmp_path, name):
    stored = {name.replace("?", "k"): 2.0, name.replace("?", "v"): [3.0]}
    assert read(tmp_path, stored, settings={"quant_method": "fp8"}) == [2, 3]


def test_values_take_the_scale_of_keys_except_in_a_partial_update(tmp_path):
    assert read(tmp_path, {"kv_scale": 2.0}, whole=False) == read(tmp_path, {"k_scale": 2.0}) == [2, 2]
    assert read(tmp_path, {"k_scale": 2.0}, whole=False) == [2, None]


def test_scales_that_were_not_calibrated_for_8_bits_are_one(tmp_path):
    assert read(tmp_path, {"k_scale": 0.0, "v_scale": -1.0}) == [1, 1]
    nvfp4 = {"quant_algo": "NVFP4", "kv_cache_quant_algo": "NVFP4"}
    assert read(tmp_path, {"k_proj.k_scale": 1e-3}, settings=nvfp4) == [1, 1]


@pytest.mark.parametrize(
    ("stored", "message"),
    [
        ({"k_scale": [1.0] * 3}, r"k_scale has the shape \[3\]"),
        ({"v_scale": float("nan")}, "v_scale is not finite"),
        ({"k_scale": 1.0, "kv_scale": 2.0}, "kv_scale contradicts"),
    ],
)
def test_scales_that_cannot_be_used_are_refused_by_name(tmp_path, stored, message):
    with pytest.raises(StartupError, match=message):
        read(tmp_path, stored)
