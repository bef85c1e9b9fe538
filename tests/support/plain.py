"""Tiny checkpoints of the remote-code families, under their original weight names, each with a reference model.

A writer takes a folder and changes to config.json. It returns a function from token ids to [tokens, vocabulary] logits.
"""

import json
import math
import re

import torch
from safetensors.torch import load_file, save_file
from torch.nn import functional
from transformers.models.bloom.modeling_bloom import build_alibi_tensor

from tests.support.tiny import BOS, EOS, SHAPE, VOCAB, byte_tokenizer, random_model

HIDDEN, INNER, LAYERS = SHAPE["hidden_size"], SHAPE["intermediate_size"], SHAPE["num_hidden_layers"]
HEADS, KV_HEADS = SHAPE["num_attention_heads"], SHAPE["num_key_value_heads"]
QKV = ["q_proj", "k_proj", "v_proj"]


def save(folder, architecture, config, tensors):
    (folder / "config.json").write_text(json.dumps({"architectures": [architecture], **config}))
    save_file({name: tensor.contiguous().clone() for name, tensor in tensors.items()}, folder / "model.safetensors")
    byte_tokenizer().save_pretrained(folder)


def renamed(tensors, changes):
    for old, new in changes.items():
        tensors = {name.replace(old, new): tensor for name, tensor in tensors.items()}
    return tensors


def fused(tensors, parts, whole, join=torch.cat):
    tensors = dict(tensors)
    for name in [name for name in tensors if parts[0] in name]:
        tensors[name.replace(parts[0], whole)] = join([tensors.pop(name.replace(parts[0], part)) for part in parts])
    return tensors


def logits_of(model):
    return lambda ids: model(torch.tensor([ids])).logits[0]


class Plain:
    """Textbook blocks. Each weight is created on first use, so one pass leaves a checkpoint in `tensors`."""

    def __init__(self, config):
        torch.manual_seed(0)
        self.config = config
        self.tensors = {}

    def weight(self, name, *shape, mean=0.0, deviation=0.2):
        if name not in self.tensors:
            self.tensors[name] = torch.randn(shape) * deviation + mean
        return self.tensors[name]

    def embed(self, name, ids):
        return self.weight(f"{name}.weight", self.config["vocab_size"], HIDDEN)[ids]

    def matrix(self, name, outputs, inputs):
        return self.weight(f"{name}.weight", outputs, inputs, deviation=1.3 * inputs**-0.5)

    def linear(self, name, x, outputs, bias=False):
        output = x @ self.matrix(name, outputs, x.shape[1]).T
        return output + self.weight(f"{name}.bias", outputs) if bias else output

    def norm(self, name, x):
        gain = self.weight(f"{name}.weight", HIDDEN, mean=1.0)
        return functional.rms_norm(x, [HIDDEN], gain, self.config["rms_norm_eps"])

    def mlp(self, name, x, inner, activation=functional.silu, parts=("gate_proj", "up_proj", "down_proj")):
        gate, up = (self.linear(f"{name}.{part}", x, inner) for part in parts[:2])
        return self.linear(f"{name}.{parts[2]}", activation(gate) * up, HIDDEN)

    def experts(self, name, x, logits, top_k, normalizes, inner, **options):
        weights, chosen = logits.softmax(1).topk(top_k)
        weights = weights / weights.sum(1, keepdim=True) if normalizes else weights
        outputs = [self.mlp(f"{name}.experts.{index}", x, inner, **options) for index in range(logits.shape[1])]
        return torch.einsum("te,eth->th", torch.zeros_like(logits).scatter(1, chosen, weights), torch.stack(outputs))

    def projections(self, name, x, size, bias=False):
        heads = zip(QKV, (HEADS, KV_HEADS, KV_HEADS), strict=True)
        return [self.linear(f"{name}.{part}", x, count * size, bias) for part, count in heads]


def rotate(heads, base, size):
    """Element i of the first `size` is the real part of a complex number, and i + size / 2 the imaginary one."""
    angles = torch.arange(heads.shape[1])[:, None] * base ** (-torch.arange(0, size, 2) / size)
    rotated = torch.complex(*heads[..., :size].chunk(2, -1)) * torch.exp(1j * angles)
    return torch.cat([rotated.real, rotated.imag, heads[..., size:]], -1)


def attend(qkv, base=None, share=1, shape=lambda scores: scores):
    """`qkv` are [tokens, heads * size]. With no `base` nothing is rotated."""
    tokens, size = len(qkv[0]), qkv[0].shape[1] // HEADS
    heads = [part.view(tokens, -1, size).transpose(0, 1) for part in qkv]
    queries, keys, values = (part.repeat_interleave(HEADS // len(part), 0) for part in heads)
    if base:
        queries, keys = (rotate(part, base, int(size * share)) for part in (queries, keys))
    scores = shape(queries @ keys.mT / size**0.5) + torch.full((tokens, tokens), -torch.inf).triu(1)
    return (scores.softmax(-1) @ values).transpose(0, 1).flatten(1)


def save_plain(folder, architecture, plain, forward):
    forward([0])
    save(folder, architecture, plain.config, plain.tensors)
    return forward


def chatglm(folder, rope=None, **changes):
    """transformers' GLM is glm-4-9b under other names. `rope` are its `rope_parameters`."""
    config = {
        "padded_vocab_size": VOCAB, "hidden_size": HIDDEN, "ffn_hidden_size": INNER,
        "num_layers": LAYERS, "num_attention_heads": HEADS, "multi_query_attention": True,
        "multi_query_group_num": KV_HEADS, "kv_channels": 20, "layernorm_epsilon": 1e-2, "seq_length": 1024,
        "add_qkv_bias": True, "add_bias_linear": False, "rmsnorm": True, "post_layer_norm": True,
        "apply_query_key_layer_scaling": True, "original_rope": True, "eos_token_id": EOS,
    } | changes  # fmt: skip
    rope = {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.5} | (rope or {})
    model = random_model("glm", head_dim=20, rms_norm_eps=1e-2, pad_token_id=BOS, rope_parameters=rope)
    if not config["rmsnorm"]:
        for name in [name for name, _ in model.named_modules() if name.endswith("norm")]:
            norm = torch.nn.LayerNorm(HIDDEN, 1e-2)
            norm.weight.data, norm.bias.data = torch.randn(HIDDEN) * 0.2 + 1, torch.randn(HIDDEN) * 0.2
            model.set_submodule(name, norm)
    for name, module in model.named_modules():
        if config["add_bias_linear"] and re.search("(o|up|down)_proj$", name):
            module.bias = torch.nn.Parameter(torch.randn(module.out_features) * 0.2)
    names = {
        "model.embed_tokens": "transformer.embedding.word_embeddings",
        "model.layers": "transformer.encoder.layers",
        "model.norm": "transformer.encoder.final_layernorm",
        "lm_head": "transformer.output_layer",
        "self_attn": "self_attention",
        "o_proj": "dense",
        "gate_up_proj": "dense_h_to_4h",
        "down_proj": "dense_4h_to_h",
    }
    tensors = renamed(fused(model.state_dict(), QKV, "query_key_value"), names)
    save(folder, "ChatGLMModel", config, tensors | {"transformer.rotary_pos_emb.inv_freq": torch.ones(5)})
    return logits_of(model)


def internlm2(folder, bias=False, reward=False):
    """Llama under other names. With `reward`, the reference gives each token's score."""
    model = random_model("llama", attention_bias=bias, rope_parameters={"rope_type": "default", "rope_theta": 1e6})

    def by_kv_head(parts):
        return torch.cat([part.chunk(KV_HEADS)[head] for head in range(KV_HEADS) for part in parts])

    names = {
        "embed_tokens": "tok_embeddings",
        "lm_head": "v_head" if reward else "output",
        "input_layernorm": "attention_norm",
        "post_attention_layernorm": "ffn_norm",
        "self_attn": "attention",
        "o_proj": "wo",
        "mlp.gate_proj": "feed_forward.w1",
        "mlp.down_proj": "feed_forward.w2",
        "mlp.up_proj": "feed_forward.w3",
    }
    if reward:
        model.lm_head = torch.nn.Linear(HIDDEN, 1, bias=False)
    config = SHAPE | {"bias": bias, "rope_theta": 1000000, "rope_scaling": {"type": "dynamic", "factor": 2.0}}
    architecture = "InternLM2ForRewardModel" if reward else "InternLM2ForCausalLM"
    save(folder, architecture, config, renamed(fused(model.state_dict(), QKV, "wqkv", by_kv_head), names))
    return logits_of(model)


def mimo(folder):
    """Qwen2, with an MTP layer to skip."""
    model = random_model("qwen2", rope_parameters={"rope_type": "default", "rope_theta": 640000.0})
    config = SHAPE | {"rope_theta": 640000, "num_nextn_predict_layers": 1, "sliding_window": 20}
    draft = {"model.mtp_layers.0.input_proj.weight": torch.randn(HIDDEN, 2 * HIDDEN)}
    save(folder, "MiMoForCausalLM", config, model.state_dict() | draft)
    return logits_of(model)


def baichuan(folder, alibi, unit_head, **changes):
    unset = ["num_key_value_heads", *["max_position_embeddings"] * alibi]
    shape = {name: value for name, value in SHAPE.items() if name not in unset}
    plain = Plain(shape | {"model_max_length": 1024, "rms_norm_eps": 1e-6} | changes)

    def forward(ids):
        x = plain.embed("model.embed_tokens", ids)
        falloff = build_alibi_tensor(torch.ones(1, len(ids)), HEADS, torch.float32)
        for layer in (f"model.layers.{index}" for index in range(LAYERS)):
            normed = plain.norm(f"{layer}.input_layernorm", x)
            qkv = plain.linear(f"{layer}.self_attn.W_pack", normed, 3 * HIDDEN).chunk(3, 1)
            attn_output = attend(qkv, shape=lambda scores: scores + falloff) if alibi else attend(qkv, 1e4)
            x = x + plain.linear(f"{layer}.self_attn.o_proj", attn_output, HIDDEN)
            x = x + plain.mlp(f"{layer}.mlp", plain.norm(f"{layer}.post_attention_layernorm", x), INNER)
        head = plain.matrix("lm_head", plain.config["vocab_size"], HIDDEN)
        return plain.norm("model.norm", x) @ (head / head.norm(dim=1, keepdim=True) if unit_head else head).T

    return save_plain(folder, "BaichuanForCausalLM", plain, forward)


def ling(folder, **changes):
    config = SHAPE | {
        "num_experts": 7, "num_experts_per_tok": 3, "num_shared_experts": 2, "moe_intermediate_size": 28,
        "norm_topk_prob": True, "first_k_dense_replace": 0, "rms_norm_eps": 1e-6, "rope_theta": 600000,
        "use_bias": False, "use_qkv_bias": False, "norm_head": False, "norm_softmax": False,
    } | changes  # fmt: skip
    plain, top_k, size = Plain(config), config["num_experts_per_tok"], config.get("head_dim", HIDDEN // HEADS)

    def moe(name, x):
        logits = plain.linear(f"{name}.gate", x, 7)
        routed = plain.experts(name, x, logits, top_k, config["norm_topk_prob"] and top_k > 1, 28)
        shared = config["num_shared_experts"]
        return routed + plain.mlp(f"{name}.shared_experts", x, 28 * shared) if shared else routed

    def forward(ids):
        x, widths = plain.embed("model.word_embeddings", ids), [HEADS * size, KV_HEADS * size, KV_HEADS * size]
        for index in range(LAYERS):
            layer, dense = f"model.layers.{index}", index < config["first_k_dense_replace"]
            normed = plain.norm(f"{layer}.input_layernorm", x)
            qkv = plain.linear(f"{layer}.attention.query_key_value", normed, sum(widths), config["use_qkv_bias"])
            x = x + plain.linear(f"{layer}.attention.dense", attend(qkv.split(widths, 1), 6e5), HIDDEN)
            normed = plain.norm(f"{layer}.post_attention_layernorm", x)
            x = x + (plain.mlp(f"{layer}.mlp", normed, INNER) if dense else moe(f"{layer}.mlp", normed))
        head = plain.matrix("lm_head", VOCAB, HIDDEN)
        return plain.norm("model.norm", x) @ (head / (head.norm(dim=0) + 1e-7) if config["norm_head"] else head).T

    return save_plain(folder, "BailingMoeForCausalLM", plain, forward)


def xverse(folder, architecture="XverseForCausalLM", **changes):
    config = SHAPE | {
        "num_experts": 7, "moe_top_k": 3, "num_shared_experts": 2, "rms_norm_eps": 1e-6, "rope_theta": 500000,
        "attention_bias": False,
    } | changes  # fmt: skip
    plain, bias, shared = Plain(config), config["attention_bias"], config["num_shared_experts"]

    def forward(ids):
        x = plain.embed("model.embed_tokens", ids)
        for layer in (f"model.layers.{index}" for index in range(LAYERS)):
            normed = plain.norm(f"{layer}.input_layernorm", x)
            qkv = plain.projections(f"{layer}.self_attn", normed, HIDDEN // HEADS, bias)
            x = x + plain.linear(f"{layer}.self_attn.o_proj", attend(qkv, 5e5), HIDDEN, bias)
            normed = plain.norm(f"{layer}.post_attention_layernorm", x)
            logits = plain.linear(f"{layer}.mlp.router", normed, 7)
            x = x + plain.experts(f"{layer}.mlp", normed, logits, 3, config.get("norm_topk_prob", True), INNER)
            if shared:
                x = x + plain.mlp(f"{layer}.mlp.shared_experts", normed, shared * INNER)
        return plain.linear("lm_head", plain.norm("model.norm", x), VOCAB)

    return save_plain(folder, architecture, plain, forward)


def slice_for_ranks(folder, ranks):
    """As Grok-2 is published: a file for each rank and each of the experts' projections, and no index."""
    tensors = load_file(folder / "model.safetensors")
    (folder / "model.safetensors").unlink()
    for number, (kind, axis) in enumerate({".w1.": 0, ".w2.": 1, ".w3.": 0}.items(), 1):
        sliced = {name: tensors.pop(name).chunk(ranks, axis) for name in list(tensors) if kind in name}
        for rank in range(ranks):
            own = {name: slices[rank].clone().contiguous() for name, slices in sliced.items()}
            save_file(own, folder / f"pytorch_model-{number:05}-TP-{rank:03}.safetensors")
    for number, names in ((0, list(tensors)[:5]), (4, list(tensors)[5:])):
        save_file({name: tensors[name] for name in names}, folder / f"pytorch_model-{number:05}-TP-common.safetensors")


def grok(folder, **changes):
    """The caps and the temperature's length are low and the epsilon is high, so that each shows in the logits."""
    config = SHAPE | {
        "num_local_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 44, "residual_moe": True,
        "head_dim": 20, "rms_norm_eps": 0.1, "embedding_multiplier_scale": 8.5, "output_multiplier_scale": 0.5,
        "attn_logit_softcapping": 2.0, "router_logit_softcapping": 1.5, "final_logit_softcapping": 3,
        "rope_theta": 208533496, "rope_type": "original", "scaling_factor": 16.0,
        "original_max_position_embeddings": 64, "attn_temperature_len": 11, "sliding_window_size": -1,
    } | changes  # fmt: skip
    plain, share = Plain(config), 0.5 if config.get("rope_rotate_half_dims") else 1
    geglu = {"activation": functional.gelu, "parts": ("w1", "w3", "w2")}

    def capped(kind, logits):
        cap = config[f"{kind}_logit_softcapping"]
        return cap * torch.tanh(logits / cap) if cap > 0 else logits

    def score_mod(scores):
        start = config["attn_temperature_len"]
        factors = [math.log(position, start) if 0 < start < position else 1 for position in range(scores.shape[1])]
        return capped("attn", scores) * torch.tensor(factors)[:, None]

    def forward(ids):
        x = plain.embed("model.embed_tokens", ids) * 8.5
        for layer in (f"model.layers.{index}" for index in range(LAYERS)):
            qkv = plain.projections(f"{layer}.self_attn", plain.norm(f"{layer}.pre_attn_norm", x), 20)
            attn_output = attend(qkv, 208533496.0, share, score_mod)
            x = x + plain.norm(
                f"{layer}.post_attn_norm", plain.linear(f"{layer}.self_attn.o_proj", attn_output, HIDDEN)
            )
            normed, moe = plain.norm(f"{layer}.pre_moe_norm", x), f"{layer}.block_sparse_moe"
            logits = capped("router", plain.linear(f"{moe}.gate", normed, 5))
            output = plain.experts(moe, normed, logits, 2, False, config["moe_intermediate_size"], **geglu)
            if config["residual_moe"]:
                output = (output + plain.mlp(f"{layer}.mlp", normed, INNER, functional.gelu)) / 2**0.5
            x = x + plain.norm(f"{layer}.post_moe_norm", output)
        return capped("final", plain.linear("lm_head", plain.norm("model.norm", x), VOCAB) * 0.5)

    return save_plain(folder, "Grok1ForCausalLM", plain, forward)
