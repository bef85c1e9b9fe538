"""CLIP's vectors for texts and for images against transformers, on tiny random weights."""

import json
import shutil

import huggingface_hub
import pytest
import torch
import transformers
from safetensors.torch import load_file
from torch.nn.functional import normalize
from transformers.convert_slow_tokenizer import bytes_to_unicode

from headrace import RequestError, StartupError
from headrace.cli.check import check
from tests.models.test_pooling import assert_close
from tests.support.engines import DEVICES, SMALL, open_engine
from tests.support.pooling import vectors
from tests.support.servers import serve_in_process
from tests.support.tiny import edit_json, randomize
from tests.support.vision import SIGLIP, data_uri, picture

START, END = 513, 514
TEXT = {"vocab_size": 520, "hidden_size": 36, "intermediate_size": 52, "num_hidden_layers": 2, "num_attention_heads": 3}
INPUTS = ["A photo of  ONE cat", picture(61, 37), picture(27, 90, 1), "é", picture(61, 37), "a <|endoftext|> b"]


class Clip:
    def __init__(self, folder, width=50, eos=END):
        torch.manual_seed(0)
        config = transformers.CLIPConfig(
            text_config=TEXT | {"bos_token_id": START, "eos_token_id": eos},
            vision_config=SIGLIP | {"image_size": 30, "patch_size": 6},
            projection_dim=width,
        )
        self.model = transformers.CLIPModel(config)
        randomize(torch.nn.ModuleList(self.model.children()))
        letters = list(bytes_to_unicode().values())
        tokens = [*letters, *(f"{each}</w>" for each in letters), "on", "<|startoftext|>", "<|endoftext|>"]
        self.tokenizer = transformers.CLIPTokenizer({each: index for index, each in enumerate(tokens)}, [("o", "n")])
        self.images = transformers.CLIPImageProcessorPil(size={"shortest_edge": 30}, crop_size=30)
        for part in (self.model, self.tokenizer, self.images):
            part.save_pretrained(folder)

    @torch.no_grad()
    def features(self, given):
        if isinstance(given, str):
            given = self.tokenizer.encode(given, truncation=True, max_length=77)
        if isinstance(given, list):
            return self.model.get_text_features(torch.tensor([given])).pooler_output[0]
        return self.model.get_image_features(**self.images([given], return_tensors="pt")).pooler_output[0]

    def embeddings(self, inputs, dimensions=None):
        return [normalize(self.features(each)[:dimensions], dim=0) for each in inputs]


def encode(engine, inputs, **fields):
    texts = [each if isinstance(each, str) else "" for each in inputs]
    return vectors(engine.encode(texts, [None if isinstance(each, str) else each for each in inputs], **fields))


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    clip = Clip(folder := tmp_path_factory.mktemp("clip"))
    with serve_in_process(folder, json_model_override_args={"is_matryoshka": True}) as server:
        yield clip, server


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("width", "flags"), [(20, {"kernels": "reference"}), (50, {"chunked_prefill_size": 9})])
def test_a_batch_of_texts_and_images_gets_the_vectors_of_transformers(tmp_path, width, flags, device):
    clip, inputs = Clip(tmp_path, width), [*INPUTS, "long " * 40]
    with open_engine(tmp_path, device=device, **flags) as engine:
        for _ in range(3):  # through caches and graphs too
            assert_close(encode(engine, inputs, truncate=True), clip.embeddings(inputs))
        assert_close(vectors(engine.encode(image_data=INPUTS[1:3])), clip.embeddings(INPUTS[1:3]))
        assert_close(vectors([engine.encode(image_data=INPUTS[2])]), clip.embeddings(INPUTS[2:3]))


@pytest.mark.parametrize("eos", [END, 2])
def test_token_ids_are_read_at_their_first_eos_or_under_an_older_config_at_the_highest(tmp_path, eos):
    clip, inputs = Clip(tmp_path, eos=eos), [[START, 2, 7, END, END, 0], [START, END, 519, 5, END]]
    with open_engine(tmp_path, enable_multimodal=False) as engine:
        assert_close(vectors(engine.encode(input_ids=inputs)), clip.embeddings(inputs))
        with pytest.raises(RequestError, match="takes only text"):
            engine.encode(image_data=INPUTS[1])


@pytest.mark.parametrize("dimensions", [None, 45])
def test_objects_are_embedded_as_wide_as_the_projection(served, dimensions):
    clip, server = served
    items = [{"text": each} if isinstance(each, str) else {"image": data_uri(each)} for each in INPUTS]
    reply = server.ask("/v1/embeddings", input=items, dimensions=dimensions)
    assert_close(vectors(reply["data"]), clip.embeddings(INPUTS, dimensions))
    info = server.get("/model_info").json()
    assert (info["model_type"], info["has_image_understanding"], info["is_generation"]) == ("clip", True, False)


@pytest.mark.parametrize(
    ("path", "body", "named"),
    [
        ("/v1/embeddings", {"input": [{"text": "a", "image": data_uri(INPUTS[1])}]}, "a text or one image"),
        ("/encode", {"text": "", "image_data": [data_uri(INPUTS[1])] * 2}, "a text or one image"),
        ("/encode", {"image_data": data_uri(picture(1, 300))}, "200 times the other"),
        ("/encode", {"image_data": [data_uri(INPUTS[1]), None]}, "neither text nor"),
        ("/encode", {"text": "", "audio_data": "AAAA"}, "no audio input"),
        ("/encode", {"input_ids": [START, 5]}, f"lacks the token {END}"),
        ("/encode", {"text": "a", "dimensions": 51}, "up to 50"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input_is_a_400_that_names_the_cause(served, path, body, named):
    reply = served[1].post(path, json=body)
    assert reply.status_code == 400 and named in reply.text


def test_openais_older_files_load(tmp_path):
    """Pickled weights with their positions, sizes as bare numbers, and a config whose `_dict` counts."""
    clip = Clip(tmp_path)
    tensors = load_file(tmp_path / "model.safetensors")
    for part, length in (("text", 77), ("vision", 26)):
        tensors[f"{part}_model.embeddings.position_ids"] = torch.arange(length)[None]
    torch.save(tensors, tmp_path / "pytorch_model.bin")
    (tmp_path / "model.safetensors").unlink()
    older = {"feature_extractor_type": "CLIPFeatureExtractor", "size": 30, "crop_size": 30, "resample": 3}
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(older))
    stale = {"model_type": "clip_text_model", "architectures": None, "num_attention_heads": 2, "hidden_size": 36}
    edit_json(tmp_path / "config.json", text_config=stale, text_config_dict=TEXT | {"eos_token_id": 2})
    with open_engine(tmp_path) as engine:
        assert_close(encode(engine, INPUTS), clip.embeddings(INPUTS))


def list_modules(folder, *kinds):
    listed = [{"path": f"{at}_{kind}", "type": f"sentence_transformers.models.{kind}"} for at, kind in enumerate(kinds)]
    (folder / "modules.json").write_text(json.dumps(listed))


def test_under_sentence_transformers_it_is_in_a_folder_of_its_own_and_its_modules_count(tmp_path):
    clip = Clip(tmp_path / "0_CLIPModel")
    for more, expected in (((), [*map(clip.features, INPUTS)]), (("Normalize",), clip.embeddings(INPUTS))):
        list_modules(tmp_path, "CLIPModel", *more)
        with open_engine(tmp_path) as engine:
            assert_close(encode(engine, INPUTS), expected)
    list_modules(tmp_path, "CLIPModel", "Dense")
    with pytest.raises(StartupError, match="CLIPModel, Dense"):
        open_engine(tmp_path)


def test_from_the_hub_the_files_of_that_folder_are_fetched(tmp_path, monkeypatch):
    remote, local = tmp_path / "remote", tmp_path / "local"
    clip = Clip(remote / "0_CLIPModel")
    list_modules(remote, "CLIPModel")

    def download(name, allow_patterns, **options):
        for path in (path for pattern in allow_patterns for path in remote.glob(pattern)):
            (target := local / path.relative_to(remote)).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(path, target)
        return local

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    with open_engine("someone/clip") as engine:
        assert_close(encode(engine, INPUTS), [*map(clip.features, INPUTS)])


def test_headrace_check_compares_its_vectors_for_text(tmp_path, capsys):
    Clip(tmp_path)
    assert check({"model_path": tmp_path, **SMALL})
    assert "embeddings of 64 inputs" in capsys.readouterr().out


def test_it_runs_on_dummy_weights_in_bfloat16(tmp_path):
    Clip(tmp_path)
    (tmp_path / "model.safetensors").unlink()
    with open_engine(tmp_path, load_format="dummy", dtype="bfloat16") as engine:
        assert encode(engine, INPUTS).shape == (len(INPUTS), 50)
