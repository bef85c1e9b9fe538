"""Tiny draft models in their publishers' layouts, each with a reference in plain torch that has no KV cache.

As its authors have it, a head's entry i is the target's state at i and the token at i + 1, at position i.
"""

import json
from typing import NamedTuple

import torch
from safetensors.torch import load_file, save_file
from torch import nn
from transformers import LlamaConfig
from transformers.models.llama import modeling_llama as llama

from tests.support.moe import EXPERTS, GROUPS, LATENT
from tests.support.recurrent import QWEN3_NEXT, save_recurrent
from tests.support.tiny import SHAPE, VOCAB, edit_json, random_model, randomize, save_tiny

HIDDEN = SHAPE["hidden_size"]
HEAD_SHAPE = SHAPE | {"num_hidden_layers": 1, "num_attention_heads": 3, "num_key_value_heads": 1, "rope_theta": 500.0}
EAGLE3_OPTIONS = dict.fromkeys(["norm_output", "norm_before_residual", "norm_before_fc", "fc_norm"], True)
EAGLE3_OPTIONS |= {"eagle_aux_hidden_state_layer_ids": [1, 5, 8], "logit_scale": 0.5}


class Case(NamedTuple):
    flags: dict
    propose: object  # (tokens, depth, sample) -> drafts, where `sample` takes logits and the position of the draft


def proposer(target, read_states, extend):
    """`extend` takes embeddings and states to the last entry's next state and logits."""

    @torch.no_grad()
    def propose(tokens, depth, sample):
        output = target.model(torch.tensor([tokens[:-1]]), output_hidden_states=True)
        states, tokens = read_states(output), list(tokens)
        for _ in range(depth):
            state, logits = extend(target.model.embed_tokens(torch.tensor([tokens[1:]])), states)
            states = torch.cat([states, state[:, -1:]], dim=1)
            tokens.append(sample(logits[0, -1], len(tokens)))
        return tokens[-depth:]

    return propose


def last_state(output):
    return output.last_hidden_state


def pickle_head(folder, tensors, **config):
    folder.mkdir()
    torch.save(dict(tensors), folder / "pytorch_model.bin")
    (folder / "config.json").write_text(json.dumps({"architectures": ["LlamaForCausalLM"], **config}))
    return {"speculative_draft_model_path": folder}


def standalone(folder, save=save_tiny, **config):
    """The target with noise on its weights, so that some of its drafts are right."""
    save_tiny(folder)
    model = save(folder / "draft", **config)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.1 * parameter.std() * torch.randn_like(parameter)
    model.save_pretrained(folder / "draft")

    @torch.no_grad()
    def propose(tokens, depth, sample):
        tokens = list(tokens)
        for _ in range(depth):
            logits = model(torch.tensor([tokens]).clamp(max=model.config.vocab_size - 1)).logits[0, -1, :VOCAB]
            tokens.append(sample(nn.functional.pad(logits, (0, VOCAB - len(logits)), value=-torch.inf), len(tokens)))
        return tokens[-depth:]

    return Case({"speculative_algorithm": "STANDALONE", "speculative_draft_model_path": folder / "draft"}, propose)


def eagle(folder):
    target = save_tiny(folder)
    body, fc = random_model(**HEAD_SHAPE).model, randomize(nn.Linear(2 * HIDDEN, HIDDEN))
    body.norm = body.layers[0].input_layernorm = nn.Identity()
    body.embed_tokens = target.model.embed_tokens
    flags = pickle_head(folder / "draft", body.state_dict() | fc.state_dict(prefix="fc."), **HEAD_SHAPE)

    def extend(embeddings, states):
        state = body(inputs_embeds=fc(torch.cat([embeddings, states], dim=2))).last_hidden_state
        return state, target.lm_head(state)

    return Case(flags | {"speculative_algorithm": "EAGLE"}, proposer(target, last_state, extend))


class Eagle3(nn.Module):
    def __init__(self, kept_ids, shape=HEAD_SHAPE, **options):
        super().__init__()
        config, hidden = LlamaConfig(**shape, attn_implementation="sdpa"), shape["hidden_size"]
        self.shape = shape | {"draft_vocab_size": len(kept_ids)} | options
        self.input_norm = llama.LlamaRMSNorm(3 * hidden) if options.get("norm_before_fc") else nn.Identity()
        self.fc_norm = nn.ModuleList(
            llama.LlamaRMSNorm(hidden) if options.get("fc_norm") else nn.Identity() for _ in range(3)
        )
        self.fc = nn.Linear(3 * hidden, hidden, bias=False)
        self.midlayer = llama.LlamaDecoderLayer(config, 0)
        self.midlayer.hidden_norm, self.norm = llama.LlamaRMSNorm(hidden), llama.LlamaRMSNorm(hidden)
        for name in ("q_proj", "k_proj", "v_proj"):
            outputs = getattr(self.midlayer.self_attn, name).out_features
            setattr(self.midlayer.self_attn, name, nn.Linear(2 * hidden, outputs, bias=False))
        self.lm_head = nn.Linear(hidden, len(kept_ids), bias=False)
        self.rotary = llama.LlamaRotaryEmbedding(config)
        self.register_buffer("d2t", kept_ids - torch.arange(len(kept_ids)))
        self.register_buffer("t2d", torch.isin(torch.arange(shape["vocab_size"]), kept_ids))

    def read_states(self, output):
        """The inputs of three layers."""
        layers = len(output.hidden_states) - 1
        depths = self.shape.get("eagle_aux_hidden_state_layer_ids", (2, layers // 2, layers - 3))
        parts = self.input_norm(torch.cat([output.hidden_states[index] for index in depths], dim=2)).chunk(3, dim=2)
        return self.fc(torch.cat([norm(part) for norm, part in zip(self.fc_norm, parts, strict=True)], dim=2))

    def forward(self, embeddings, states):
        layer = self.midlayer
        both = torch.cat([layer.input_layernorm(embeddings), layer.hidden_norm(states)], dim=2)
        if self.shape.get("norm_before_residual"):
            states = layer.hidden_norm(states)
        states = states + layer.self_attn(both, self.rotary(both, torch.arange(both.shape[1])[None]), None)[0]
        states = states + layer.mlp(layer.post_attention_layernorm(states))
        logits = torch.full((*states.shape[:2], len(self.t2d)), -torch.inf)
        logits[..., self.t2d] = self.lm_head(self.norm(states)) * self.shape.get("logit_scale", 1)
        return self.norm(states) if self.shape.get("norm_output") else states, logits

    def save(self, folder):
        return pickle_head(folder, self.state_dict(), **self.shape) | {"speculative_algorithm": "EAGLE3"}


def eagle3(folder, options=(), **config):
    target = save_tiny(folder, **{"num_hidden_layers": 9} | config)
    head = randomize(Eagle3(torch.tensor([token for token in range(VOCAB) if token % 5]), **dict(options)))
    return Case(head.save(folder / "draft"), proposer(target, head.read_states, head))


def mtp(folder, target, body, names, state_first=False):
    """`body` is a model of one layer, saved in `folder`/body. `names` are those of the two norms, the projection, the
    layer and the last norm."""
    token_norm, state_norm = (randomize(type(body.model.norm)(HIDDEN, body.config.rms_norm_eps)) for _ in range(2))
    join = randomize(nn.Linear(2 * HIDDEN, HIDDEN, bias=False))
    parts = zip(names, (token_norm, state_norm, join), strict=False)
    tensors = load_file(folder / "model.safetensors") | {f"{name}.weight": part.weight.data for name, part in parts}
    for name, tensor in load_file(folder / "body/model.safetensors").items():
        if name.startswith(("model.layers.0.", "model.norm.")):
            tensors[name.replace("model.layers.0", names[3]).replace("model.norm", names[4])] = tensor
    if "shared_head" in names[4]:
        tensors[f"{names[3]}.embed_tokens.weight"] = tensors["model.embed_tokens.weight"].clone()
        tensors[f"{names[3]}.shared_head.head.weight"] = tensors["lm_head.weight"].clone()
    save_file(tensors, folder / "model.safetensors")

    def extend(embeddings, states):
        halves = [token_norm(embeddings), state_norm(states)]
        state = body.model(
            inputs_embeds=join(torch.cat(halves[::-1] if state_first else halves, dim=2)), use_cache=False
        )
        return state.last_hidden_state, target.lm_head(state.last_hidden_state)

    return Case({"speculative_algorithm": "NEXTN"}, proposer(target, last_state, extend))


def appended(folder, model_type, **config):
    target = save_tiny(folder, model_type, **config)
    body = save_tiny(folder / "body", model_type, **config | {"num_hidden_layers": 1, "first_k_dense_replace": 0})
    names = [f"model.layers.3{part}" for part in (".enorm", ".hnorm", ".eh_proj", "", ".shared_head.norm")]
    return mtp(folder, target, body, names)


def mimo(folder):
    target, body = save_tiny(folder, "qwen2"), save_tiny(folder / "body", "qwen2", num_hidden_layers=1)
    edit_json(folder / "config.json", architectures=["MiMoForCausalLM"], num_nextn_predict_layers=1)
    parts = (".token_layernorm", ".hidden_layernorm", ".input_proj", "", ".final_layernorm")
    return mtp(folder, target, body, [f"model.mtp_layers.0{part}" for part in parts], state_first=True)


def qwen3_next(folder):
    config = QWEN3_NEXT | {"num_hidden_layers": 1, "layer_types": ["full_attention"], "mlp_only_layers": []}
    names = [f"mtp.{part}" for part in ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "fc", "layers.0", "norm")]
    return mtp(folder, save_recurrent(folder), save_recurrent(folder / "body", **config), names)


CASES = {
    "standalone": standalone,
    "standalone-window-fewer-ids": lambda folder: standalone(
        folder, model_type="mistral", sliding_window=21, vocab_size=VOCAB - 3
    ),
    "standalone-recurrent-more-ids": lambda folder: standalone(folder, save_recurrent, vocab_size=VOCAB + 3),
    "eagle": eagle,
    "eagle3": eagle3,
    "eagle3-options": lambda folder: eagle3(folder, EAGLE3_OPTIONS),
    "eagle3-window": lambda folder: eagle3(folder, model_type="mistral", sliding_window=21),
    "deepseek-v3": lambda folder: appended(folder, "deepseek_v3", **EXPERTS, **LATENT, **GROUPS),
    "glm-4.5": lambda folder: appended(
        folder, "glm4_moe", **EXPERTS, **GROUPS, head_dim=20, use_qk_norm=True, attention_bias=True
    ),
    "mimo": mimo,
    "qwen3-next": qwen3_next,
}
