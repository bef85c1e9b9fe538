"""Small weights that a 16-bit checkpoint stores in float32 are not rounded."""

import base64

import numpy as np
import pytest
import torch

from headrace.config.hf_config import read_config
from headrace.models import Checkpoint, declare_model
from headrace.ops import ReferenceOps
from tests.models.test_loading import edit_tensors
from tests.support.engines import DEVICES, greedy, open_engine
from tests.support.moe import SPARSE
from tests.support.tiny import random_ids, save_tiny
from tests.weight_sync.support import assert_done


def float32_names(folder):
    ops = ReferenceOps(torch.device("cpu"), torch.bfloat16)
    weights = declare_model(read_config(folder), ops, Checkpoint(folder)).weights
    return {name for each in weights for name in each.shapes if each.nbytes == 4 * elements(each)}


def elements(weight):
    return sum(torch.Size(shape).numel() for shape in weight.shapes.values())


@pytest.mark.parametrize("variant", ["deepseek-v3.2", "deepseek-v4", "ernie", "gpt-oss", "longcat"])
def test_what_transformers_keeps_in_float32_stays_so_and_16_bits_stay_16(tmp_path, variant):
    model = save_tiny(tmp_path, SPARSE[variant][0], **SPARSE[variant][1])
    model.save_pretrained(tmp_path, save_original_format=False)
    theirs = type(model).from_pretrained(tmp_path, dtype=torch.float16).state_dict()
    kept = {name for name, tensor in theirs.items() if tensor.dtype == torch.float32 and "correction_bias" not in name}
    ours = float32_names(tmp_path)
    assert kept and {name.replace("hc_head.hc_", "hc_head.") for name in kept} <= ours
    assert not any("o_proj" in name or "experts." in name or "embed" in name for name in ours)

    model.bfloat16().save_pretrained(tmp_path, save_original_format=False)
    assert not any(name.endswith((".weight", ".fn")) for name in float32_names(tmp_path))


@pytest.mark.parametrize(("kernels", "load_format"), [("auto", "auto"), ("reference", "auto"), ("auto", "dummy")])
@pytest.mark.parametrize("device", DEVICES)
def test_a_router_tells_apart_experts_that_differ_only_past_16_bits(tmp_path, device, kernels, load_format):
    config = {"num_experts": 2, "num_experts_per_tok": 1, "moe_intermediate_size": 20, "num_hidden_layers": 1}
    model = save_tiny(tmp_path, "qwen3_moe", **config)
    router = model.model.layers[0].mlp.gate.weight.data
    router[0] = router[0].bfloat16()
    router[1] = router[0] * (1 + 2**-11)
    edit_tensors(tmp_path / "model.safetensors", lambda all: all.update({"model.layers.0.mlp.gate.weight": router}))
    prompt = random_ids(60)
    with torch.no_grad():
        logits = model(torch.tensor([prompt]), output_router_logits=True).router_logits[0]
    with open_engine(tmp_path, dtype="bfloat16", device=device, kernels=kernels, load_format=load_format) as engine:
        if load_format == "dummy":
            assert_done(engine.update_weights_from_disk(str(tmp_path), load_format="auto"))
        reply = engine.generate(None, greedy(1), prompt, return_routed_experts=True)
    chosen = torch.tensor(np.frombuffer(base64.b64decode(reply["meta_info"]["routed_experts"]), np.int32))
    clear = logits[:, 0].abs() > 0.2  # of what 16-bit activations can change
    assert 10 < logits[clear].argmax(1).sum() < 50
    assert chosen[clear].tolist() == logits[clear].argmax(1).tolist()
