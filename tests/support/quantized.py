"""Writers of random quantised matrices. Each returns the float32 weight, and the tensors that store it."""

from functools import partial

import torch

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def pack(values, bits, dtype=torch.int32):
    count = dtype.itemsize * 8 // bits
    return ((values.long() % 2**bits).unflatten(1, (-1, count)) << torch.arange(count) * bits).sum(2).to(dtype)


def scales_for(values, height, width):
    """A table with an entry for each block, and the same with one for each weight."""
    rows, columns = (torch.arange(size) // step for size, step in zip(values.shape, (height, width), strict=True))
    table = (0.5 + torch.rand(rows[-1] + 1, columns[-1] + 1)) * 0.1 / values.float().std()
    return table, table[rows][:, columns]


def eight_bits(*shape, block=(1, 999), scale="weight_scale", dtype=torch.float8_e4m3fn):
    codes = (torch.randn(shape) * 30).clamp(-127, 127).to(dtype)
    table, spread = scales_for(codes, *block)
    parts = {"weight": codes, scale: table.squeeze() if block[0] == 999 else table, "input_scale": torch.rand(1)}
    return codes.float() * spread, parts


def integers(outputs, inputs, layout, bits=4, symmetric=False, ordered=False, shortfall=0):
    codes = torch.randint(2**bits, (outputs, inputs))
    scales, _ = scales_for(codes, 1, 32)
    zeros = 2 ** (bits - 1) + torch.randint(-3, 4, scales.shape) * (not symmetric)
    groups = (torch.arange(inputs) * (7 if ordered else 1) % inputs // 32).int()
    if layout == "awq":
        order = torch.arange(outputs).view(-1, 8)[:, [0, 2, 4, 6, 1, 3, 5, 7]].flatten()
        parts = {"qweight": pack(codes[order].T, 4), "qzeros": pack(zeros[order].T, 4), "scales": scales.T}
    elif layout == "gptq":
        parts = {"qweight": pack(codes, bits).T, "qzeros": pack(zeros.T - shortfall, bits)}
        parts |= {"scales": scales.T, "g_idx": groups}
    else:
        parts = {"weight_packed": pack(codes, bits), "weight_scale": scales, "weight_shape": torch.tensor(codes.shape)}
        parts |= {} if symmetric else {"weight_zero_point": pack(zeros.T, bits).T}
        parts |= {"weight_g_idx": groups} if ordered else {}
    return (codes - zeros[:, groups]) * scales[:, groups], parts


def fp4(*shape, layout):
    codes, group = torch.randint(16, shape), 32 if layout == "mx" else 16
    packed, exponents = pack(codes, 4, torch.uint8), torch.randint(-6, -3, (shape[0], shape[1] // group))
    scales = (2.0**exponents * 300).to(torch.float8_e4m3fn)
    parts = {
        "mx": {"weight_packed": packed, "weight_scale": (exponents + 127).byte()},
        "ct": {"weight_packed": packed, "weight_scale": scales, "weight_global_scale": torch.tensor([300.0])},
        "modelopt": {"weight": packed, "weight_scale": scales, "weight_scale_2": torch.tensor(1 / 300)},
    }[layout]
    return E2M1[codes] * (2.0**exponents if layout == "mx" else scales.float() / 300).repeat_interleave(group, 1), parts


def w4afp8(*shape):
    if 160 not in shape:  # attention
        return eight_bits(*shape, block=(128, 128), scale="weight_scale_inv")
    codes = torch.randint(-8, 8, shape)
    table, spread = scales_for(codes, 1, 128)
    return codes * spread, {"weight": pack(codes, 4, torch.int8), "weight_scale_inv": table}


def slim_w8a8(*shape, static=None):
    weight, parts = eight_bits(*shape, dtype=torch.int8)
    if not static:
        return weight, parts | {"weight_offset": torch.zeros(shape[0], 1)}
    product = parts.pop("weight_scale")[:, 0] * parts["input_scale"]
    parts |= {"input_offset": torch.tensor([3.0]), "quant_bias": (-3 * parts["weight"].sum(1)).int()}
    return weight, parts | {"deq_scale": product if static == "float" else product.view(torch.int32).long()}


def slim_w4a8(*shape, grouped=False):
    codes = torch.randint(-8, 8, shape)
    table, spread = scales_for(codes, 1, 32 if grouped else 999)
    first = 0.5 + torch.rand(shape[0], 1) if grouped else table
    parts = {"weight": pack(codes.T, 4, torch.int8).T, "weight_scale": first, "weight_offset": first * 0}
    parts |= {"scale_bias": first * 8} | ({"weight_scale_second": table / first} if grouped else {})
    return codes * spread, parts


def compressed(kind, bits, strategy, **more):
    weights = {"type": kind, "num_bits": bits, "strategy": strategy, **more}
    return {"quant_method": "compressed-tensors", "config_groups": {"0": {"targets": ["Linear"], "weights": weights}}}


GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 32}
INT4 = compressed("int", 4, "group", group_size=32)
ASYMMETRIC = compressed("int", 4, "group", group_size=32, symmetric=False)
FORMATS = {
    "fp8-tensor": ({"quant_method": "fp8"}, partial(eight_bits, block=(999, 999))),
    "fp8-block": (
        {"quant_method": "fp8", "weight_block_size": [128, 128]},
        partial(eight_bits, block=(128, 128), scale="weight_scale_inv"),
    ),
    "fbgemm": ({"quant_method": "fbgemm_fp8"}, eight_bits),
    "ct-int8": (compressed("int", 8, "channel"), partial(eight_bits, dtype=torch.int8)),
    "ct-fp8-block": (compressed("float", 8, "block", block_structure=[64, 32]), partial(eight_bits, block=(64, 32))),
    "ct-int4": (INT4, partial(integers, layout="ct", symmetric=True)),
    "ct-int4-zeros": (ASYMMETRIC, partial(integers, layout="ct")),
    "ct-int4-ordered": (ASYMMETRIC, partial(integers, layout="ct", ordered=True)),
    "ct-nvfp4": (compressed("float", 4, "tensor_group", group_size=16), partial(fp4, layout="ct")),
    "ct-mxfp4": (compressed("float", 4, "group", group_size=32), partial(fp4, layout="mx")),
    "awq": ({"quant_method": "awq", "bits": 4, "group_size": 32}, partial(integers, layout="awq")),
    "gptq": (GPTQ, partial(integers, layout="gptq", shortfall=1)),
    "gptq-8-v2": (GPTQ | {"bits": 8, "checkpoint_format": "gptq_v2"}, partial(integers, layout="gptq", bits=8)),
    "gptq-ordered": (GPTQ | {"desc_act": True}, partial(integers, layout="gptq", shortfall=1, ordered=True)),
    "modelopt-fp8": ({"quant_algo": "FP8"}, partial(eight_bits, block=(999, 999))),
    "modelopt-nvfp4": ({"quant_algo": "NVFP4", "group_size": 16}, partial(fp4, layout="modelopt")),
    "w4afp8": ({"quant_method": "w4afp8"}, w4afp8),
    "slim-dynamic": ({"scheme": "W8A8_DYNAMIC"}, slim_w8a8),
    "slim-static": ({"scheme": "W8A8"}, partial(slim_w8a8, static="float")),
    "slim-static-int64": ({"scheme": "W8A8"}, partial(slim_w8a8, static="bits")),
    "slim-w4a8": ({"scheme": "W4A8_DYNAMIC"}, slim_w4a8),
    "slim-w4a8-groups": ({"scheme": "W4A8_DYNAMIC"}, partial(slim_w4a8, grouped=True)),
}
