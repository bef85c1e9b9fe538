"""A family whose last layers share the KV caches of earlier ones, as Gemma 3n's do, and its reference."""

import runpy

import transformers
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import AttentionMaskInterface, sdpa_mask

from headrace.layers import KVSharingAttention, Linear, RMSNorm, Scope
from headrace.models.builders import dense_mlp, grouped_attention, head_norms, pre_norm_decoder
from headrace.models.config import DecoderConfig
from headrace.models.registry import family
from tests.support.forks import WORKER
from tests.support.tiny import byte_tokenizer, edit_json, random_model

ARCHITECTURE = "KVSharingQwen3ForCausalLM"
LAYER_TYPES = 3 * ["sliding_attention", "full_attention"] + ["full_attention", "sliding_attention"]
TARGETS = {6: 5, 7: 4}


def compose(config: DecoderConfig, scope: Scope):
    hidden, width, made = config.hidden_size, config.num_attention_heads * config.head_size, {}

    def attention(scope, index):
        if index not in TARGETS:
            made[index] = grouped_attention(config, scope, config.window(index), head_norms=head_norms(config, scope))
            return made[index]
        queries, output = Linear(scope, {"q_proj": width}, hidden), Linear(scope, {"o_proj": hidden}, width)
        norm = RMSNorm(scope / "q_norm", config.head_size, config.rms_norm_eps)
        return KVSharingAttention(queries, output, made[TARGETS[index]], query_norm=norm)

    return pre_norm_decoder(config, scope, attention, lambda scope, _: dense_mlp(config, scope))


def register():
    family(ARCHITECTURE)(compose)


def save_kv_sharing(folder):
    """The reference is transformers' Qwen3, with the sharing layers' keys and values swapped for their targets'."""
    windows = {"use_sliding_window": True, "sliding_window": 21, "layer_types": LAYER_TYPES}
    model = random_model("qwen3", num_hidden_layers=len(LAYER_TYPES), head_dim=12, **windows)
    unused = tuple(f"model.layers.{index}.self_attn.{part}" for index in TARGETS for part in ("k_", "v_"))
    tensors = {name: tensor for name, tensor in model.state_dict().items() if not name.startswith(unused)}
    model.save_pretrained(folder, state_dict=tensors)
    byte_tokenizer().save_pretrained(folder)
    edit_json(folder / "config.json", architectures=[ARCHITECTURE])
    kept = {}

    def attend(module, queries, keys, values, mask, **options):
        kept[module.layer_idx] = keys, values
        shared = kept[TARGETS.get(module.layer_idx, module.layer_idx)]
        return sdpa_attention_forward(module, queries, *shared, mask, **options)

    transformers.AttentionInterface.register("kv_sharing", attend)
    AttentionMaskInterface.register("kv_sharing", sdpa_mask)
    model.set_attn_implementation("kv_sharing")
    return model


if __name__ == "__main__":  # a worker that knows the family
    register()
    runpy.run_module(WORKER, run_name="__main__")
