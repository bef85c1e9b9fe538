"""Memory planning: the KV cache's size, the default dtype, and errors for what cannot fit."""

import ctypes
import mmap
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from headrace import StartupError
from headrace.config.hf_config import read_config
from headrace.config.server_args import Flags
from headrace.contract.cross_attention import EncoderLayout
from headrace.contract.multimodal import MultiModalEmbeds, MultiModalItem, MultiModalSpec
from headrace.models import declare_model
from headrace.ops import ReferenceOps
from headrace.runner import ModelRunner
from headrace.runner.memory import GIB, Memory
from headrace.runner.memory_plan import plan_limits
from tests.support.engines import greedy, open_engine
from tests.support.tiny import save_tiny

LLAMA_8B = Path(__file__).parents[2] / "benchmarks/shapes/llama-3.1-8b"
WEIGHTS = 8_030_261_248 * 2  # by its model card
TOKEN = 2 * 32 * 8 * 128 * 2


def plan(free, total=80, config="{}", **flags):
    ops = ReferenceOps(torch.device("meta"), torch.bfloat16)
    model = declare_model(read_config(LLAMA_8B, config), ops)
    assert model.weight_bytes == WEIGHTS
    return plan_limits(Flags(model_path="", **flags), model, ops, 0, Memory(int(free * GIB), total * GIB, False))


def test_the_cache_takes_what_the_weights_and_a_working_set_leave():
    assert 1 * GIB < 78 * GIB - WEIGHTS - plan(78).tokens * TOKEN < 5 * GIB


def test_windowed_caches_leave_half_of_the_memory_to_the_compressed_kv():
    ops = ReferenceOps(torch.device("meta"), torch.bfloat16)
    model = declare_model(read_config(LLAMA_8B.with_name("deepseek-v4-flash"), "{}"), ops)
    free = model.weight_bytes + 60 * GIB
    capacity = plan_limits(Flags(model_path=""), model, ops, 0, Memory(free, free, False))
    # In a page of 16 tokens, 21 layers have 4 entries of 512 + 128 elements, and 20 have one of 512.
    compressed = capacity.pages * (21 * 4 * 640 + 20 * 512) * 2
    # For each token, all have a key of 512, and a compressor has values and gates for each entry that it is a part of.
    recent = capacity.window_pages * 16 * (43 * 512 + 21 * 4 * 640 + 20 * 2 * 512) * 2
    assert compressed == pytest.approx(recent, rel=0.001) and 40 * GIB < compressed + recent < 60 * GIB
    assert capacity.context == 1048576


def test_a_prompt_with_the_most_images_fits_unless_the_context_needs_their_memory():
    """Llama 3.2 11B Vision, and a chat in which every turn has an image."""
    ops, rows = ReferenceOps(torch.device("meta"), torch.bfloat16), 4 * 1601
    model = declare_model({"architectures": ["MllamaForCausalLM"], "vocab_size": 128256}, ops)
    model = replace(model, media=MultiModalSpec(cross_attn_length=rows))

    def limits(free, **flags):
        planned = plan_limits(Flags(model_path="", **flags), model, ops, 0, Memory(free * GIB, free * GIB, False))
        cross_bytes = planned.cross_pages * 16 * TOKEN // 4  # 8 layers beside the other 32
        assert model.weight_bytes + planned.tokens * TOKEN + cross_bytes < (free - 1) * GIB
        return planned

    def pages(images):
        embeds = MultiModalEmbeds(vectors=b"", cross_attn_length=rows, padding=0)
        places = [(5 + 9 * turn).to_bytes(4, "little") for turn in range(images)]
        media = [MultiModalItem(at, "image", at, None, embeds=embeds) for at in places]
        return EncoderLayout.of(media, 16).sequences[-1].pages.stop

    assert limits(76).cross_pages >= pages(64) and limits(76).context == 131072
    assert limits(76, limit_mm_data_per_request={"image": 4}).tokens > 1.25 * limits(76).tokens
    assert limits(76, max_total_tokens=300_000).tokens == 300_000
    assert limits(48).cross_pages < pages(64) and limits(48).context == 131072
    assert limits(24).cross_pages < pages(5) <= limits(24, context_length=8192).cross_pages


def test_a_context_far_longer_than_the_cache_reserves_no_memory():
    assert plan(78, config='{"max_position_embeddings": 10485760}').tokens == pytest.approx(plan(78).tokens, rel=0.02)


@pytest.mark.parametrize(("named", "chosen"), [(None, "bfloat16"), ("bfloat16", "bfloat16"), ("float32", "float16")])
def test_the_default_dtype_has_the_range_that_the_checkpoint_may_need(tiny_llama, named, chosen):
    with open_engine(tiny_llama, dtype="auto", json_model_override_args={"dtype": named}) as engine:
        assert engine.get_server_info()["dtype"] == chosen


def test_gemma_never_gets_float16_by_default(tmp_path):
    save_tiny(tmp_path, "gemma2", head_dim=20)
    with open_engine(tmp_path, dtype="auto") as engine:
        assert engine.get_server_info()["dtype"] == "bfloat16"


def test_mem_fraction_static_bounds_weights_and_cache_together():
    assert WEIGHTS + plan(78, mem_fraction_static=0.5).tokens * TOKEN == pytest.approx(40 * GIB, abs=16 * TOKEN)


def test_a_small_cache_lowers_the_context_and_says_so(caplog):
    capacity = plan(23, total=24)
    assert capacity.context == capacity.tokens < 131072
    assert f"limited to {capacity.tokens} tokens" in caplog.text


@pytest.mark.parametrize(
    ("free", "flags", "message"),
    [
        (11.6, {}, r"weights need 15\.0 GiB .* 11\.6 GiB free"),
        (78, {"mem_fraction_static": 0.1}, r"weights need 15\.0 GiB.* allows 8\.0 GiB"),
        (78, {"max_total_tokens": 2**20}, r"needs 128\.0 GiB of KV cache"),
        (78, {"context_length": 200_000}, "200000 is more than the model's 131072"),
    ],
)
def test_what_cannot_fit_is_refused_with_the_numbers(free, flags, message):
    with pytest.raises(StartupError, match=message):
        plan(free, **flags)


def test_a_model_too_large_for_this_machine_is_refused_before_anything_is_allocated():
    with pytest.raises(StartupError, match=r"weights need \d{4}\.\d GiB"):
        open_engine(
            LLAMA_8B,
            load_format="dummy",
            skip_tokenizer_init=True,
            json_model_override_args={"num_hidden_layers": 4000},
        )


def test_a_cpu_pool_is_touched_only_as_it_is_used(tiny_llama, monkeypatch):
    caches = []
    forward = ModelRunner.forward
    monkeypatch.setattr(
        ModelRunner,
        "forward",
        lambda runner, step: (caches.append(runner.model.attentions[0].cache), forward(runner, step)),
    )
    with open_engine(tiny_llama, max_total_tokens=1_000_000) as engine:
        engine.generate("a" * 500, greedy(12))
        keys = caches[0].keys
        resident = (ctypes.c_ubyte * -(-keys.nbytes // mmap.PAGESIZE))()
        assert ctypes.CDLL(None).mincore(ctypes.c_void_p(keys.data_ptr()), ctypes.c_size_t(keys.nbytes), resident) == 0
    in_use = keys.nbytes * 513 / 1_000_000
    assert in_use <= sum(page & 1 for page in resident) * mmap.PAGESIZE <= 2 * in_use
