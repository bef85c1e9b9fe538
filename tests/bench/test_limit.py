"""The roofline limit of a quantised model."""

from functools import partial
from pathlib import Path

import pytest
import torch

from headrace.bench.limit import measure_ceilings, roofline_seconds
from headrace.bench.workloads import WORKLOADS
from headrace.config.hf_config import read_config
from headrace.models import declare_model
from headrace.ops import ReferenceOps

LLAMA_8B = Path(__file__).parents[2] / "benchmarks/shapes/llama-3.1-8b"


@pytest.mark.parametrize("quantization", ["int8", "int4"])
def test_a_quantised_models_prefill_is_bound_by_the_rate_of_its_own_gemms(monkeypatch, quantization):
    def best_time(work, *_):
        """Quantised GEMMs are taken to be twice as fast."""
        if not isinstance(work, partial):
            return 2.0
        x, matrix = work.args
        assert matrix.scheme and ops.linear(x[:2], matrix).isfinite().all()
        return 1.0

    monkeypatch.setattr("headrace.bench.limit.STREAMED_BYTES", 1 << 22)
    monkeypatch.setattr("headrace.bench.limit.best_time", best_time)
    ops = ReferenceOps(torch.device("cpu"), torch.bfloat16)
    model = declare_model(read_config(LLAMA_8B), ops, None, quantization)
    plain, quantized = (
        roofline_seconds(WORKLOADS["C2"], model, ops, measure_ceilings(ops, layers)._replace(bytes_per_second=1e12))
        for layers in ((), model.layer_matrices)
    )
    assert plain / quantized == pytest.approx(2, rel=0.02)  # attention is 1% of the arithmetic
