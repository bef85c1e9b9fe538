"""Graph capture and replay on the CPU, and the fallback to the reference ops."""

import pytest
import torch

from headrace.ops import ReferenceOps, select_ops
from headrace.ops.cpu import CpuOps


@pytest.fixture
def layers():
    """Forty native GEMMs with one torch op in their midst, and the same in plain torch."""
    ops, weights, x = CpuOps(torch.float32), torch.randn(50, 50) / 7, torch.randn(3, 50)
    matrix = ops.new_matrix(50, 50)
    ops.write_matrix(matrix, 0, weights)

    def forward(linear=lambda hidden: ops.linear(hidden, matrix)):
        hidden = x
        for index in range(40):
            hidden = linear(hidden.tanh().mul_(2) if index == 20 else hidden)
        return hidden

    yield ops, x, forward, lambda: forward(lambda hidden: hidden @ weights.T)
    ops.close()


def test_a_replay_follows_new_inputs_through_native_and_torch_ops(layers):
    ops, x, forward, plain = layers
    output, replay = ops.capture(forward)
    torch.testing.assert_close(output, plain(), rtol=1e-3, atol=1e-3)
    x.normal_()
    torch.testing.assert_close(replay(), plain(), rtol=1e-3, atol=1e-3)


def test_a_replay_makes_one_native_call_for_each_segment(layers):
    ops, _, forward, _ = layers
    calls = []
    run = ops._native.run
    ops._native.run = lambda program: (calls.append(program), run(program))
    _, replay = ops.capture(forward)
    calls.clear()
    replay()
    assert len(calls) == 2


def test_graphs_share_a_few_buffers(layers):
    ops, _, forward, _ = layers
    for _ in range(3):
        ops.capture(forward)
    assert sum(map(len, ops._arena.values())) == 3


def test_reading_a_value_while_capturing_is_an_error(layers):
    ops, x, _, _ = layers
    with pytest.raises(RuntimeError, match="frozen"):
        ops.capture(lambda: x * x[0, 0].item())


@pytest.mark.parametrize(("compiler", "cause"), [("no-such-compiler", "no C compiler"), ("false", "false failed")])
def test_without_a_working_compiler_the_reference_ops_take_over(monkeypatch, caplog, compiler, cause):
    monkeypatch.setenv("CC", compiler)
    assert type(select_ops(torch.device("cpu"), torch.float32)) is ReferenceOps
    assert caplog.text.count(cause) == 1
