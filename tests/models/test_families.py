"""Each family against transformers, through chunked prefill and cached decoding."""

import copy
import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    Gemma3Config,
    Gemma3ForConditionalGeneration,
    LlavaNextConfig,
)

from headrace import StartupError
from tests.support.dense import DENSE, GEMMA3
from tests.support.engines import DEVICES, full_logprobs, greedy, open_engine
from tests.support.hub import (
    DISTILGPT2,
    pinned,
)
from tests.support.moe import SPARSE
from tests.support.rotation import rotate, slow_when
from tests.support.tiny import SHAPE, VOCAB, edit_json, random_ids, reference_logprobs, save_tiny

VARIANTS = {
    "llama": ("llama", {}),
    "llama-2": ("llama", {"num_key_value_heads": 6, "rms_norm_eps": 1e-2}),
    "llama-tied-biased": ("llama", {"tie_word_embeddings": True, "attention_bias": True, "mlp_bias": True}),
    "mistral": ("mistral", {"sliding_window": None, "head_dim": 20}),
    "mistral-window": ("mistral", {"sliding_window": 27}),
    "qwen2": ("qwen2", {"num_key_value_heads": 1}),
    "qwen2-mixed-windows": ("qwen2", {"use_sliding_window": True, "sliding_window": 21, "max_window_layers": 1}),
    "qwen3": ("qwen3", {"head_dim": 40, "tie_word_embeddings": True}),
    **DENSE,
    **SPARSE,
}
# Between them, they call every reference op that a text model can.
ON_REFERENCE = ["gemma2", "gpt2", "gpt-oss", "llama4", "deepseek-v3.2", "deepseek-v4", "longcat"]
TRAINED = {"original_max_position_embeddings": 64}
SCALINGS = {
    "default": {"rope_type": "default"},
    "linear": {"rope_type": "linear", "factor": 3.0},
    "llama3": {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, **TRAINED},
    "yarn": {"rope_type": "yarn", "factor": 16.0, **TRAINED},
    "yarn-mscale": {
        "rope_type": "yarn",
        "factor": 16.0,
        "mscale": 1.0,
        "mscale_all_dim": 0.7,
        "beta_fast": 4,
        **TRAINED,
    },
    "yarn-untruncated": {"rope_type": "yarn", "factor": 16.0, "attention_factor": 1.1, "truncate": False, **TRAINED},
}


def assert_equals_transformers(folder, model, prompt_length=90, **flags):
    with open_engine(folder, chunked_prefill_size=37, **flags) as engine:
        tokens, actual = full_logprobs(engine, random_ids(prompt_length), 30, VOCAB)
    torch.testing.assert_close(actual, reference_logprobs(model, tokens[:-1]), rtol=0, atol=1e-3)


@slow_when(lambda variant, kernels: kernels == "reference" and variant not in ON_REFERENCE)
@pytest.mark.parametrize("kernels", ["auto", "reference"])
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("variant", VARIANTS)
def test_float32_logprobs_are_within_a_thousandth_of_transformers(tmp_path, variant, device, kernels):
    model_type, config = VARIANTS[variant]
    assert_equals_transformers(tmp_path, save_tiny(tmp_path, model_type, **config), device=device, kernels=kernels)


@rotate()
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    "variant", ["llama", "mistral-window", "qwen2", "qwen3", "gemma2", "gemma3", "command-r-plus", "persimmon", "gpt2"]
)
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_the_error_in_16_bits_is_at_most_one_and_a_half_times_that_of_transformers(tmp_path, dtype, variant, device):
    model_type, config = VARIANTS[variant]
    model = save_tiny(tmp_path, model_type, **config)
    with open_engine(tmp_path, dtype=dtype, device=device, chunked_prefill_size=37) as engine:
        tokens, actual = full_logprobs(engine, random_ids(90), 60, VOCAB)
    exact = reference_logprobs(model, tokens[:-1])
    theirs = reference_logprobs(type(model).from_pretrained(tmp_path, dtype=dtype).to(device), tokens[:-1])
    assert (actual - exact).norm() <= 1.5 * (theirs - exact).norm()


@pytest.mark.slow
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("variant", SPARSE)
def test_with_experts_the_error_in_bfloat16_is_within_the_same_bound(tmp_path, variant, device):
    """Over several prompts, since most of either error comes from the few tokens that rounding reroutes."""
    model_type, config = SPARSE[variant]
    model = save_tiny(tmp_path, model_type, **config)
    rounded = type(model).from_pretrained(tmp_path, dtype="bfloat16", experts_implementation="eager").to(device)
    with open_engine(tmp_path, dtype="bfloat16", device=device, chunked_prefill_size=37) as engine:
        runs = [full_logprobs(engine, random_ids(90, seed), 30, VOCAB) for seed in range(8)]
    exact, theirs = (torch.cat([reference_logprobs(each, ids[:-1]) for ids, _ in runs]) for each in (model, rounded))
    assert (torch.cat([actual for _, actual in runs]) - exact).norm() <= 1.5 * (theirs - exact).norm()


@rotate()
@pytest.mark.parametrize("layout", ["rope_parameters", "rope_scaling", "rope_scaling with type", "by layer type"])
@pytest.mark.parametrize("scaling", SCALINGS)
def test_rope_scaling_equals_transformers_in_every_config_layout(tmp_path, scaling, layout):
    parameters = SCALINGS[scaling] | {"rope_theta": 300.0}
    model = save_tiny(tmp_path, rope_parameters=copy.deepcopy(parameters))
    if layout == "by layer type":
        edit_json(tmp_path / "config.json", rope_parameters={"full_attention": parameters})
    elif layout != "rope_parameters":
        old = dict(SCALINGS[scaling])
        if layout.endswith("type"):
            old["type"] = old.pop("rope_type")
        edit_json(tmp_path / "config.json", remove=["rope_parameters"], rope_theta=300.0, rope_scaling=old)
    assert_equals_transformers(tmp_path, model, prompt_length=200)


def test_overriding_the_scaling_keeps_the_base_and_lengthens_the_context(tmp_path):
    model = save_tiny(tmp_path, max_position_embeddings=64, rope_parameters=SCALINGS["yarn"] | {"rope_theta": 300.0})
    edit_json(tmp_path / "config.json", rope_parameters={"rope_type": "default", "rope_theta": 300.0})
    assert_equals_transformers(tmp_path, model, 200, json_model_override_args={"rope_scaling": SCALINGS["yarn"]})


def test_gemma3_in_the_old_config_layout_scales_only_its_global_layers_and_keeps_its_context(tmp_path):
    model = save_tiny(tmp_path, "gemma3_text", **copy.deepcopy(GEMMA3))
    old = {"rope_theta": 900.0, "rope_local_base_freq": 70.0, "rope_scaling": {"rope_type": "linear", "factor": 8.0}}
    edit_json(tmp_path / "config.json", remove=["rope_parameters", "layer_types"], sliding_window_pattern=2, **old)
    assert_equals_transformers(tmp_path, model)
    with open_engine(tmp_path, max_total_tokens=10000) as engine:
        assert engine.get_server_info()["max_req_input_len"] == SHAPE["max_position_embeddings"] - 1


@pytest.mark.parametrize("published_names", [True, False])
def test_the_text_half_of_gemma3_with_vision_equals_transformers(tmp_path, published_names):
    text = save_tiny(tmp_path, "gemma3_text", **copy.deepcopy(GEMMA3))
    vision = {"hidden_size": 12, "intermediate_size": 20, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = Gemma3Config(text_config=text.config, vision_config=vision, mm_tokens_per_image=49)
    model = Gemma3ForConditionalGeneration(config).eval()
    model.model.language_model.load_state_dict(text.model.state_dict())
    model.save_pretrained(tmp_path, save_original_format=published_names)
    assert_equals_transformers(tmp_path, model)


def test_longrope_in_the_old_config_layout_takes_the_long_factors_for_a_long_prompt(tmp_path):
    model = save_tiny(tmp_path, "phi3", **copy.deepcopy(DENSE["phi4-mini"][1]))
    saved = json.loads((tmp_path / "config.json").read_text())["rope_parameters"]
    old = {"type": "su", "short_factor": saved["short_factor"], "long_factor": saved["long_factor"]}
    edit_json(
        tmp_path / "config.json", ["rope_parameters"], rope_theta=300.0, rope_scaling=old, partial_rotary_factor=0.5
    )
    assert_equals_transformers(tmp_path, model, prompt_length=200)


def test_a_llama_with_interleaved_rope_says_so_with_rope_is_neox_style(tmp_path):
    model, file = save_tiny(tmp_path), tmp_path / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(file).items()}
    for name, tensor in tensors.items():
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            tensors[name] = tensor.view(-1, 2, 6, 72).transpose(1, 2).reshape(tensor.shape)
    save_file(tensors, file)
    edit_json(tmp_path / "config.json", rope_is_neox_style=False)
    assert_equals_transformers(tmp_path, model)


def test_a_multimodal_models_decoder_does_not_pass_for_another_with_the_same_tensors(tmp_path):
    """Granite Vision is LLaVA-NeXT with Granite, whose multipliers Llama lacks."""
    config = LlavaNextConfig(text_config={"model_type": "granite"}, architectures=["LlavaNextForConditionalGeneration"])
    config.save_pretrained(tmp_path)
    with pytest.raises(StartupError, match="of the type granite"):
        open_engine(tmp_path, load_format="dummy", skip_tokenizer_init=True)


def test_exaone_loads_under_its_publishers_names(tmp_path):
    model = save_tiny(
        tmp_path, "exaone", rms_norm_eps=0.05, hidden_act="gelu", rope_parameters=dict(SCALINGS["llama3"])
    )
    assert "transformer.h.2.mlp.c_fc_1.weight" in load_file(tmp_path / "model.safetensors")
    published = {"num_layers": 3, "layer_norm_epsilon": 0.05, "activation_function": "gelu"}
    usual = ["num_hidden_layers", "rms_norm_eps", "hidden_act"]
    edit_json(tmp_path / "config.json", remove=usual, architectures=["ExaoneForCausalLM"], **published)
    assert_equals_transformers(tmp_path, model)


def test_gpt2_loads_with_no_prefix_and_with_stored_masks(tmp_path):
    model, file = save_tiny(tmp_path, "gpt2"), tmp_path / "model.safetensors"
    tensors = {name.removeprefix("transformer."): tensor.clone() for name, tensor in load_file(file).items()}
    masks = {"h.0.attn.bias": torch.ones(1, 1, 9, 9).tril(), "h.0.attn.masked_bias": torch.tensor(-1e4)}
    save_file(tensors | masks, file)
    assert_equals_transformers(tmp_path, model)


@pytest.mark.slow
def test_distilgpt2_writes_and_scores_as_in_transformers():
    name, prompt = pinned(DISTILGPT2), "The water ran down the channel to the mill, and"
    model, tokenizer = AutoModelForCausalLM.from_pretrained(name), AutoTokenizer.from_pretrained(name)
    with open_engine(name) as engine:
        reply = engine.generate(prompt, greedy(30), return_logprob=True, logprob_start_len=0)
    inputs = tokenizer(prompt, return_tensors="pt")
    tokens = model.generate(**inputs, do_sample=False, max_new_tokens=30)[0].tolist()
    assert prompt + reply["text"] == tokenizer.decode(tokens)
    entries = reply["meta_info"]["input_token_logprobs"][1:] + reply["meta_info"]["output_token_logprobs"]
    expected = reference_logprobs(model, tokens)[range(len(tokens) - 1), tokens[1:]]
    torch.testing.assert_close(torch.tensor([entry[0] for entry in entries]), expected, rtol=0, atol=1e-3)


@pytest.mark.parametrize(
    ("variant", "setting", "value"),
    [
        ("gemma3", "use_bidirectional_attention", True),
        ("gemma3", "attn_logit_softcapping", 50.0),
        ("minicpm3", "attention_bias", True),
        ("gpt2", "add_cross_attention", True),
        ("phi3-window", "is_causal", False),
        ("minicpm3", "is_causal", False),
        ("gpt2", "is_causal", False),
    ],
)
def test_a_setting_that_a_family_cannot_honour_is_refused_by_name(tmp_path, variant, setting, value):
    model_type, config = DENSE[variant]
    save_tiny(tmp_path, model_type, **config)
    with pytest.raises(StartupError, match=setting):
        open_engine(tmp_path, json_model_override_args={setting: value})


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"rope_parameters": {"rope_type": "longrope", "factor": 2}}, "short_factor"),
        ({"rope_parameters": {"rope_type": "yarn", "factor": 2, "mrope_section": [1]}}, "mrope_section"),
        ({"rope_parameters": {"rope_type": "linear"}}, "factor"),
        ({"rope_parameters": {"rope_type": "spiral", "factor": 2}}, "spiral"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"hidden_act": "mish"}, "hidden_act"),
        ({"llama_4_scaling": {"beta": 0.1}}, "llama_4_scaling"),
        ({"num_key_value_heads": 4}, "4 KV heads"),
        ({"quantization_config": {"quant_method": "awq"}}, "awq"),
        ({"architectures": ["UnheardOfForCausalLM"]}, "UnheardOfForCausalLM"),
    ],
)
def test_a_setting_that_would_change_the_numbers_is_refused_by_name(tiny_llama, change, named):
    with pytest.raises(StartupError, match=named):
        open_engine(tiny_llama, json_model_override_args=change)
