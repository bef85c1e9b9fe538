"""Embeddings by a decoder that has a vision encoder, and gme-Qwen2-VL in its publisher's layout."""

import asyncio
import json
import shutil

import pytest
import torch
import transformers
from torch.nn.functional import normalize
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize

from tests.models.test_pooling import assert_close
from tests.support.engines import DEVICES, load_of, open_engine
from tests.support.pooling import pooled, save_modules, save_pooling, vectors
from tests.support.servers import serve_in_process
from tests.support.tiny import edit_json
from tests.support.vision import data_uri, picture

WIDE, TALL, SPECK = picture(61, 37), picture(27, 90, seed=1), picture(9, 11, seed=2)
LONG = "and so on, " * 20
GME_CODE = "modeling_gme_qwen2vl.GmeQwen2VL"
GME_PROMPT = (
    "<|im_start|>system\nYou are a helpful assistant.<|im_end|>\n<|im_start|>user\n{}<|im_end|>\n"
    "<|im_start|>assistant\n<|endoftext|>"
)


@torch.no_grad()
def embedding(reference, text, images, keep=lambda tokens: tokens, **options):
    """`keep` picks from the prompt's tokens."""
    inputs = reference.processor(text=[text], images=images or None, return_tensors="pt", **options)
    for name in inputs.keys() & {"input_ids", "attention_mask", "mm_token_type_ids"}:
        inputs[name] = torch.tensor([keep(inputs[name][0].tolist())])
    reference.model.model.rope_deltas = None
    return normalize(reference.model.model(**inputs).last_hidden_state[0, -1], dim=0)


def templated(reference, text, image):
    content = [{"type": "image"}] * bool(image) + [{"type": "text", "text": text}]
    return reference.processor.apply_chat_template([{"role": "user", "content": content}], add_generation_prompt=True)


def embed(server, pairs, **fields):
    items = [{"text": text or None, "image": image and data_uri(image)} for text, image in pairs]
    return vectors(server.ask("/v1/embeddings", input=items, **fields)["data"])


@pytest.fixture(scope="module")
def server(tiny_qwen):
    with serve_in_process(tiny_qwen[0], is_embedding=True, context_length=100) as server:
        yield server


@pytest.mark.parametrize("device", DEVICES)
def test_a_batch_mixes_texts_and_images_through_chunks_and_cache_hits(tiny_qwen, device):
    folder, reference = tiny_qwen
    texts = [
        "plain",
        f"{reference.marker} one",
        f"{reference.marker} one",
        "two",
        f"{reference.marker} and {reference.marker}?",
    ]
    images = [[], [WIDE], [WIDE.rotate(180)], [], [TALL, WIDE]]
    with open_engine(folder, device=device, is_embedding=True, chunked_prefill_size=23) as engine:
        replies = engine.encode(texts, images) + asyncio.run(engine.async_encode(texts, images))
        replies.append(engine.encode(input_ids=reference.processor.tokenizer.encode(texts[1]), image_data=WIDE))
        assert load_of(engine)["cached_tokens"]
    expected = [embedding(reference, *each) for each in zip(texts, images, strict=True)]
    assert_close(vectors(replies), [*expected, *expected, expected[1]])


def test_an_object_in_input_becomes_a_users_message_with_its_image_first(tiny_qwen, server):
    reference, pairs = tiny_qwen[1], [("one", None), ("", WIDE), ("two", TALL)]
    expected = [
        embedding(reference, templated(reference, text, image), image and [image], add_special_tokens=False)
        for text, image in pairs
    ]
    assert_close(embed(server, pairs), expected)


def test_truncation_cuts_the_text_and_keeps_the_image_and_the_end_of_the_template(tiny_qwen, server):
    reference = tiny_qwen[1]
    end = len(reference.processor.tokenizer.encode("<|end|>assistant: ", add_special_tokens=False))
    raw = server.ask("/encode", text=reference.marker + LONG, image_data=data_uri(WIDE), truncate=True)
    assert_close(vectors([raw]), [embedding(reference, reference.marker + LONG, [WIDE], lambda tokens: tokens[:100])])
    prompt = templated(reference, LONG, WIDE)
    cut = embedding(
        reference, prompt, [WIDE], lambda tokens: tokens[: 100 - end] + tokens[-end:], add_special_tokens=False
    )
    assert_close(embed(server, [(LONG, WIDE)], truncate=True), [cut])


@pytest.mark.parametrize(
    ("path", "body", "named"),
    [
        ("/encode", {"text": f"{LONG}<|image_pad|>", "image_data": data_uri(WIDE), "truncate": True}, "cut its image"),
        ("/encode", {"text": f"<|image_pad|>{LONG}", "image_data": data_uri(WIDE)}, "Send truncate"),
        ("/encode", {"image_data": data_uri(WIDE)}, "marker is <|image_pad|>"),
        ("/encode", {"text": ["a", "b"], "image_data": [data_uri(WIDE)]}, "1 entries, for 2"),
        ("/v1/embeddings", {"input": "a", "image_data": data_uri(WIDE)}, "image_data is not supported"),
        ("/v1/embeddings", {"input": [{"image": "data:image/png;base64,AAAA"}]}, "Image 1 cannot be used"),
        ("/v1/embeddings", {"input": [{}]}, "text, image or both"),
        ("/v1/embeddings", {"input": [{"text": "a", "image_url": "b"}]}, "image_url: there is no such field"),
        ("/v1/embeddings", {"input": [{"video": "a"}]}, "video is not supported"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input_is_a_400_that_names_the_cause(server, path, body, named):
    reply = server.post(path, json=body)
    assert reply.status_code == 400 and named in reply.text


def test_a_model_of_text_takes_objects_but_refuses_their_images(tmp_path):
    model, tokenizer = save_pooling(tmp_path, "bert", max_position_embeddings=200)
    with serve_in_process(tmp_path) as server:
        assert_close(embed(server, [("one", None)]), [normalize(pooled(model, tokenizer.encode("one"), "mean"), dim=0)])
        image = data_uri(WIDE)
        for path, body in (("/v1/embeddings", {"input": [{"image": image}]}), ("/encode", {"image_data": image})):
            reply = server.post(path, json=body)
            assert reply.status_code == 400 and "takes only text" in reply.text


def save_as_gme(source, folder):
    """A flat config that names the publisher's code, which is absent, and modules that begin with a class of it."""
    shutil.copytree(source, folder, dirs_exist_ok=True)
    text = json.loads((folder / "config.json").read_text())["text_config"]
    rope = text.pop("rope_parameters")
    text |= {
        "model_type": "qwen2_vl",
        "rope_theta": rope["rope_theta"],
        "rope_scaling": {"type": "mrope", "mrope_section": rope["mrope_section"]},
        "auto_map": {"AutoConfig": f"{GME_CODE}Config", "AutoModel": GME_CODE},
    }
    pixels = {"image_processor_type": "Qwen2VLImageProcessor", "min_pixels": 256, "max_pixels": 2500, "patch_size": 4}
    (folder / "preprocessor_config.json").write_text(json.dumps(pixels))
    (folder / "processor_config.json").unlink()
    edit_json(folder / "config.json", remove=["text_config"], **text, min_image_tokens=10, max_image_tokens=20)
    save_modules(folder, {"pooling_mode_lasttoken": True}, normalizes=True)
    modules = folder / "modules.json"
    modules.write_text(
        modules.read_text().replace("sentence_transformers.models.Transformer", "custom_st.MultiModalTransformer")
    )


@torch.no_grad()
def gme_embedding(reference, text, image):
    """An image is resized twice, and the language model is given embeddings without positions."""
    model, images = reference.model.model, None
    if image:
        images = [image.resize(smart_resize(*image.size, 8, 4 * 64, 16384 * 64))]
    bounded = transformers.Qwen2VLImageProcessorPil(patch_size=4, size={"shortest_edge": 640, "longest_edge": 1280})
    inputs = type(reference.processor)(bounded, reference.processor.tokenizer)(
        text=[GME_PROMPT.format(reference.marker * bool(image) + text)], images=images, add_special_tokens=False,
        return_tensors="pt",
    )  # fmt: skip
    embeddings = model.language_model.embed_tokens(inputs.input_ids)
    if image:
        features = model.visual(inputs.pixel_values, grid_thw=inputs.image_grid_thw).pooler_output
        embeddings[inputs.input_ids == model.config.image_token_id] = features
    return normalize(model.language_model(inputs_embeds=embeddings).last_hidden_state[0, -1], dim=0)


@pytest.mark.parametrize("has_modules", [True, False])
def test_gme_needs_no_flags_and_gives_the_vectors_of_its_publishers_code(tiny_qwen, tmp_path, has_modules):
    save_as_gme(tiny_qwen[0], tmp_path)
    if not has_modules:
        (tmp_path / "modules.json").unlink()
    pairs = [("one", None), ("", WIDE), ("two", TALL), ("", SPECK)]
    with serve_in_process(tmp_path, context_length=500) as server:
        assert_close(embed(server, pairs), [gme_embedding(tiny_qwen[1], *each) for each in pairs])


def test_sglangs_name_for_the_template_of_gme_is_known(tiny_qwen):
    folder, reference = tiny_qwen
    expected = embedding(reference, GME_PROMPT.format(f"{reference.marker}one"), [WIDE], add_special_tokens=False)
    with serve_in_process(folder, is_embedding=True, chat_template="gme-qwen2-vl") as server:
        assert_close(embed(server, [("one", WIDE)]), [expected])
