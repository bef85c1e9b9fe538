import pytest
import torch

from headrace.ops import Code, Encoding, Norm, Quantized, quantize
from tests.ops.conftest import make_matrix

ENCODINGS = [
    Encoding(Code.INT8, 32, zeros=True),
    Encoding(Code.FP8, 200),
    Encoding(Code.INT8, 200),
    Encoding(Code.FP8, 128),
    Encoding(Code.INT4, 64),
    Encoding(Code.INT4, 24, zeros=True),
    Encoding(Code.FP4, 16),
]
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])  # by the OCP's MX specification


def random_rows(encoding, outputs, inputs):
    """With every code, and scales that all formats hold. Returns the weights that they stand for too."""
    codes = torch.randint(0, 1 << encoding.code.bits, (outputs, inputs), dtype=torch.uint8)
    if encoding.code == Code.FP8:
        codes[codes & 0x7F == 0x7F] = 0  # NaN
    values = {
        Code.INT8: lambda: codes.view(torch.int8).float(),
        Code.FP8: lambda: codes.view(torch.float8_e4m3fn).float(),
        Code.INT4: lambda: codes.float() - (0 if encoding.zeros else 8),
        Code.FP4: lambda: E2M1[codes.long()],
    }[encoding.code]()
    shape, groups = (outputs, encoding.groups(inputs)), torch.arange(inputs) // encoding.group
    scales = torch.randint(1, 16, shape) / (256 if encoding.code.bits == 4 else 8192)
    zeros = torch.randint(0, 16, shape).float() if encoding.zeros else None
    weights = (values - (zeros[:, groups] if encoding.zeros else 0)) * scales[:, groups]
    return Quantized(encoding, codes, scales, zeros), weights


@pytest.mark.parametrize("encoding", ENCODINGS, ids=str)
@pytest.mark.parametrize(("tokens", "outputs", "inputs"), [(1, 78, 199), (2, 14, 128), (15, 78, 200)])
def test_an_encoded_product_equals_that_of_the_weights_that_it_stands_for(twins, encoding, tokens, outputs, inputs):
    rows, weights = random_rows(encoding, outputs, inputs)
    x, bias = twins.random(tokens, inputs), twins.random(outputs)
    for ops, put in ((twins.ops, twins.put), (twins.reference, torch.clone)):
        twins.assert_close(ops.linear(put(x), make_matrix(ops, rows), put(bias)), x @ weights.T + bias)


@pytest.mark.parametrize("encoding", ENCODINGS[2:], ids=str)
def test_an_encoded_product_does_not_depend_on_the_other_rows(twins, encoding):
    twins.need_invariance()
    x, matrix = twins.put(twins.random(300, 200)), make_matrix(twins.ops, random_rows(encoding, 70, 200)[0])
    norm = Norm(twins.put(twins.random(200)), 0.01)
    together, *apart = (
        twins.ops.linear(each.clone(), matrix, norm=norm, gated=True) for each in (x, *x.split([1, 2, 3, 14, 280]))
    )
    assert torch.equal(torch.cat(apart), together)


@pytest.mark.parametrize(
    ("encoding", "most"),
    # Uniform steps leave an error of step / sqrt(12). A normal row spans about 7 deviations, and 64 values under 5.
    [
        (Encoding(Code.INT8, 1000), 7.5 / 254 / 12**0.5),
        (Encoding(Code.FP8, 1000), 0.028),
        (Encoding(Code.INT4, 64, True), 4.8 / 15 / 12**0.5),
    ],
    ids=str,
)
def test_quantising_leaves_no_more_error_than_its_steps_explain(encoding, most):
    weights = torch.randn(50, 1000)
    weights[7] = 0
    restored = quantize(weights, encoding).dequantize()
    assert (restored - weights).norm() / weights.norm() < most
    assert not restored[7].any()
