"""Multimodal configs: finds the language model in a checkpoint that also has vision or audio encoders."""

from typing import Any

from headrace.errors import StartupError

DECODERS = {
    "Idefics3ForConditionalGeneration": "LlamaForCausalLM",
    "SmolVLMForConditionalGeneration": "LlamaForCausalLM",
    "Qwen2VLForConditionalGeneration": "Qwen2ForCausalLM",
    "GmeQwen2VL": "Qwen2ForCausalLM",
    "Qwen2_5_VLForConditionalGeneration": "Qwen2ForCausalLM",
    "Qwen3VLForConditionalGeneration": "Qwen3ForCausalLM",
    "Qwen3VLMoeForConditionalGeneration": "Qwen3MoeForCausalLM",
    "Gemma3ForConditionalGeneration": "Gemma3ForCausalLM",
    "LlavaNextForConditionalGeneration": "LlamaForCausalLM",
    "LlavaOnevisionForConditionalGeneration": "Qwen2ForCausalLM",
    "LlavaLlamaForCausalLM": "LlamaForCausalLM",
    "LlavaQwenForCausalLM": "Qwen2ForCausalLM",
    "Mistral3ForConditionalGeneration": "MistralForCausalLM",
    "Glm4vMoeForConditionalGeneration": "Glm4MoeForCausalLM",
    "Llama4ForConditionalGeneration": "Llama4ForCausalLM",
    "JanusForConditionalGeneration": "LlamaForCausalLM",
    "MultiModalityCausalLM": "LlamaForCausalLM",
    "Phi4MultimodalForCausalLM": "Phi3ForCausalLM",
    "Phi4MMForCausalLM": "Phi3ForCausalLM",
    "MllamaForConditionalGeneration": "MllamaForCausalLM",
    "MiniCPMV": "Qwen2ForCausalLM",
    "MiniCPMO": "Qwen2ForCausalLM",
    "KimiVLForConditionalGeneration": "DeepseekV3ForCausalLM",
    "DeepseekVL2ForCausalLM": "DeepseekV2ForCausalLM",
    "DeepseekVLV2ForCausalLM": "DeepseekV2ForCausalLM",  # as its publisher's code saves it
    "CLIPModel": "CLIPTextModel",
}
"""The usual language model of each architecture. A family that is registered under the outer name comes first."""

INTERCHANGEABLE = {"llama": "LlamaForCausalLM", "mistral": "MistralForCausalLM", "qwen2": "Qwen2ForCausalLM"}
ANY_DECODER = (
    "Idefics3ForConditionalGeneration", "SmolVLMForConditionalGeneration", "LlavaNextForConditionalGeneration",
    "LlavaOnevisionForConditionalGeneration", "Mistral3ForConditionalGeneration", "JanusForConditionalGeneration",
)  # fmt: skip
"""transformers builds whichever language model these configs name, and its tensors may look like the usual one's."""
UNNAMED = {"multi_modality": "MultiModalityCausalLM", "deepseek_vl_v2": "DeepseekVL2ForCausalLM"}  # by model_type
TEXT_DEFAULTS: dict[str, dict[str, Any]] = {  # a nested config may leave out what has its default
    "gemma3_text": {"vocab_size": 262208},
    "llama": {"vocab_size": 32000},
    "mllama_text_model": {"vocab_size": 128256},
    "mistral": {"vocab_size": 32000},
    "qwen2": {"vocab_size": 151936},
    "deepseek_v2": {"vocab_size": 102400},
    "clip_text_model": {"vocab_size": 49408, "eos_token_id": 49407, "projection_dim": 512},
}
OUTER_FIELDS = (
    "architectures", "auto_map", "model_type", "dtype", "torch_dtype", "eos_token_id", "pad_token_id", "projection_dim"
)  # fmt: skip
ADAPTER_FOLDERS = {"Phi4MultimodalForCausalLM": ("vision-lora", "speech-lora")}  # LoRAs built into the model
ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
PICKLED_ADAPTER = "adapter_model.bin"


def flatten(config: dict[str, Any]) -> dict[str, Any]:
    """Lifts the language model's settings to the top level, where a text-only model has them."""
    if not config.get("architectures") and config.get("model_type") in UNNAMED:
        config = config | {"architectures": [UNNAMED[config["model_type"]]]}
    if isinstance(older := config.get("text_config_dict"), dict):  # CLIP's legacy field, which overrides text_config
        config = config | {"text_config": older | {"model_type": "clip_text_model"}}
    if not isinstance(text := config.get("text_config") or config.get("language_config"), dict):
        return config
    outer = {name: value for name, value in config.items() if value is not None}
    kind = str(text.get("model_type") or "")
    flat = TEXT_DEFAULTS.get(kind, {}) | outer | text | {name: outer[name] for name in OUTER_FIELDS if name in outer}
    if outer.get("tie_word_embeddings"):  # either level may be the one that says so
        flat["tie_word_embeddings"] = True
    return flat | {"text_model_type": kind}


def decoder_architecture(architecture: str, config: dict[str, Any]) -> str | None:
    """The language model's architecture, or None if `architecture` is not multimodal."""
    usual, kind = DECODERS.get(architecture), config.get("text_model_type", "")
    if architecture in ANY_DECODER and kind and kind not in INTERCHANGEABLE:
        raise StartupError(
            f"This {architecture} has a language model of the type {kind}. Only these are supported in it: "
            f"{', '.join(INTERCHANGEABLE)}."
        )
    return usual and INTERCHANGEABLE.get(kind, usual)
