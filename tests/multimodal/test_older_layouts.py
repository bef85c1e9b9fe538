"""Tiny checkpoints, rewritten as their publishers wrote the real ones."""

import json
import re
from functools import partial

import pytest
import torch
import transformers
from safetensors.torch import save_file

from headrace.config.multimodal import flatten
from headrace.models import declare_model
from headrace.ops import select_ops
from tests.multimodal.families import CASES, gemma, qwen
from tests.support.engines import open_engine
from tests.support.quantized import FORMATS, eight_bits
from tests.support.tiny import edit_json
from tests.support.vision import TEXT, ask, picture

IMAGES = [picture(70, 41), picture(33, 90, seed=1)]
BESIDE_THE_HEAD = {
    r"^lm_head": "language_model.lm_head",
    r"^model\.language_model": "language_model.model",
    r"^model\.": "",
}
INNER_ENCODER = BESIDE_THE_HEAD | {r"^vision_tower\.": "vision_tower.vision_model."}
WIDER = {"hidden_size": 96, "intermediate_size": 160, "num_attention_heads": 8}
VISUAL = {r"^model\.language_model": "model", r"^model\.visual": "visual"}


def assert_matches(folder, reference, **flags):
    text = f"Compare {reference.marker} with {reference.marker}."
    with open_engine(folder, **flags) as engine:
        reply, logprobs = ask(engine, text, IMAGES, reference.vocab)
    prompt, expected = reference.logprobs(text, IMAGES, reply["output_ids"])
    assert reply["prompt_token_ids"] == prompt
    torch.testing.assert_close(logprobs, expected, atol=1e-3, rtol=0)


def write_tensors(folder, tensors, changes):
    renamed = {}
    for name, tensor in tensors.items():
        for pattern, replacement in changes.items():
            name = re.sub(pattern, replacement, name)
        renamed[name] = tensor.contiguous().clone()
    save_file(renamed, folder / "model.safetensors")


def write_older_config(folder, flat=False, **rope):
    """RoPE's base stands beside its scaling, layers have no types, and the vision config has the whole model's type."""
    config = json.loads((folder / "config.json").read_text())
    text, vision = config.pop("text_config"), config["vision_config"]
    scaling = text.pop("rope_parameters")
    text |= {"rope_theta": scaling.pop("rope_theta"), "rope_scaling": rope or scaling}
    text.pop("layer_types", None)
    vision.pop("rope_parameters")
    vision |= {"model_type": config["model_type"], "in_chans": 3}
    (folder / "config.json").write_text(json.dumps(text | config if flat else config | {"text_config": text}))


def write_older_processor(folder, **changes):
    """The image processor's settings have a file of their own."""
    settings = json.loads((folder / "processor_config.json").read_text())
    (folder / "preprocessor_config.json").write_text(json.dumps(settings["image_processor"] | changes))
    edit_json(folder / "processor_config.json", remove=["image_processor"])


def write_older_qwen(folder, reference, **settings):
    write_tensors(folder, reference.model.state_dict(), VISUAL)
    write_older_config(folder, flat=True, type="mrope", mrope_section=qwen.ROPE["mrope_section"])
    write_older_processor(folder, min_pixels=256, max_pixels=2500, **settings)
    (folder / "processor_config.json").unlink()


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("qwen2_vl", {"size": None}),
        ("qwen2_vl", {"size": {"min_pixels": 256, "max_pixels": 2500}}),
        ("qwen2_5_vl", {"size": None, "image_processor_type": "Qwen2_5_VLImageProcessor"}),
    ],
)
def test_qwen2_vl_loads_from_a_flat_config_and_older_processor_settings(family, settings, tmp_path):
    reference = CASES[family](tmp_path)
    write_older_qwen(tmp_path, reference, **settings)
    assert_matches(tmp_path, reference)


def test_awq_may_leave_the_encoder_as_it_was(tmp_path):
    reference = qwen.save(tmp_path, "Qwen2_5_VL", qwen.WINDOWED | {"out_hidden_size": 96}, WIDER)
    settings, write = FORMATS["awq"]
    tensors = reference.model.state_dict()
    for name in [name for name in tensors if re.search(r"language_model.*_proj\.weight", name)]:
        weight, parts = write(*tensors[name].shape)
        tensors.pop(name).copy_(weight)
        tensors |= {name.replace("weight", kind): part for kind, part in parts.items()}
    write_older_qwen(tmp_path, reference)
    write_tensors(tmp_path, tensors, VISUAL)
    edit_json(tmp_path / "config.json", quantization_config=settings | {"modules_to_not_convert": ["visual"]})
    assert_matches(tmp_path, reference)


@pytest.mark.parametrize("expert_size", [20, TEXT["hidden_size"] // 2, TEXT["hidden_size"]])
@pytest.mark.parametrize("transposed", [False, True])
def test_stacks_of_experts_may_lie_either_way_even_if_one_is_square(expert_size, transposed, tmp_path):
    reference = qwen.save(
        tmp_path, "Qwen3VLMoe", qwen.DEEP, qwen.QWEN3 | qwen.EXPERTS | {"moe_intermediate_size": expert_size}
    )
    tensors = {
        name: each.mT if transposed and ".experts." in name else each
        for name, each in reference.model.state_dict().items()
    }
    write_tensors(tmp_path, tensors, {})
    write_older_config(tmp_path)
    assert_matches(tmp_path, reference)


def test_the_scales_of_fp8_experts_are_transposed_with_their_stacks(tmp_path):
    reference = qwen.save(tmp_path, "Qwen3VLMoe", qwen.DEEP, qwen.QWEN3 | qwen.EXPERTS | {"moe_intermediate_size": 96})
    tensors = reference.model.state_dict()
    for name in [name for name in tensors if ".experts." in name]:
        weights, parts = zip(*(eight_bits(*each.shape, block=(32, 32)) for each in tensors[name]), strict=True)
        tensors[name].copy_(torch.stack(weights))
        tensors[name] = torch.stack([each["weight"] for each in parts]).mT
        tensors[f"{name}_scale_inv"] = torch.stack([each["weight_scale"] for each in parts]).mT
    write_tensors(tmp_path, tensors, {})
    edit_json(tmp_path / "config.json", quantization_config={"quant_method": "fp8", "weight_block_size": [32, 32]})
    assert_matches(tmp_path, reference)


@pytest.mark.parametrize("family", ["qwen3_vl", "glm4v_moe"])
def test_an_older_nested_config_is_read(family, tmp_path):
    reference = CASES[family](tmp_path)
    write_older_config(tmp_path)
    assert_matches(tmp_path, reference)


@pytest.mark.parametrize("family", ["qwen2_vl", "qwen3_vl"])
def test_a_scaling_that_is_laid_over_the_config_keeps_the_axes_of_position(family, tmp_path):
    reference = CASES[family](tmp_path)
    assert_matches(
        tmp_path, reference, json_model_override_args='{"rope_scaling": {"rope_type": "linear", "factor": 1.0}}'
    )


@pytest.mark.parametrize(
    ("family", "names", "kind"),
    [
        ("gemma3", INNER_ENCODER, "Gemma3ImageProcessor"),
        ("llava_next", INNER_ENCODER, "LlavaNextImageProcessor"),
        ("llava_onevision", INNER_ENCODER, "LlavaOnevisionImageProcessor"),
        ("mistral3", BESIDE_THE_HEAD, "PixtralImageProcessorFast"),
    ],
)
def test_encoders_may_stand_beside_the_language_model_and_its_head(family, names, kind, tmp_path):
    reference = CASES[family](tmp_path)
    write_tensors(tmp_path, reference.model.state_dict(), names)
    write_older_processor(tmp_path, image_processor_type=kind)
    assert_matches(tmp_path, reference)


def test_llava_may_have_no_image_token_in_its_authors_layout(tmp_path):
    reference = CASES["llava_next_authors"](tmp_path)
    tokens = json.loads((tmp_path / "tokenizer.json").read_text())["added_tokens"]
    edit_json(tmp_path / "tokenizer.json", added_tokens=[each for each in tokens if each["content"] != "<image>"])
    edit_json(tmp_path / "tokenizer_config.json", remove=["added_tokens_decoder", "extra_special_tokens"])
    with open_engine(tmp_path) as engine:
        reply, logprobs = ask(engine, "Is <image> red?", IMAGES[:1], reference.vocab)
    _, expected = reference.logprobs("Is <image> red?", IMAGES[:1], reply["output_ids"])
    torch.testing.assert_close(logprobs, expected, atol=1e-3, rtol=0)


def test_gemma_pans_and_scans_if_its_processor_settings_say_so(tmp_path):
    cropping = {"do_pan_and_scan": True, "pan_and_scan_min_crop_size": 20, "pan_and_scan_max_num_crops": 3}
    reference = gemma.save(tmp_path, **cropping)
    reference.processor = partial(reference.processor, **cropping)
    assert_matches(tmp_path, reference)


@pytest.mark.parametrize("kind", ["llama", "mistral", "qwen2"])
def test_a_nested_config_may_leave_out_even_its_sizes(kind):
    config = flatten({"architectures": ["LlavaNextForConditionalGeneration"], "text_config": {"model_type": kind}})
    with torch.device("meta"):
        reference = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(kind))
    ops = select_ops(torch.device("cpu"), torch.float32, reference=True)
    declared = {name: shape for weight in declare_model(config, ops).weights for name, shape in weight.shapes.items()}
    assert declared == {name: tuple(tensor.shape) for name, tensor in reference.state_dict().items()}
