"""Loading checkpoints: tied heads, shards, damaged files, dummy weights, and an adapter given as the model."""

import json
import re
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from headrace import StartupError
from headrace.config.server_args import Flags
from headrace.launch.download import locate
from headrace.models import Checkpoint
from tests.models.test_families import assert_equals_transformers
from tests.support.engines import greedy, open_engine
from tests.support.tiny import edit_json, save_tiny

EMBEDDING, HEAD, NORM = "model.embed_tokens.weight", "lm_head.weight", "model.norm.weight"


def edit_tensors(path, change):
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    change(tensors)
    save_file(tensors, path)


@pytest.mark.parametrize(
    "change",
    [
        lambda tensors: tensors.update({HEAD: tensors[EMBEDDING].clone()}),
        lambda tensors: tensors.update({HEAD: tensors.pop(EMBEDDING)}),
        lambda tensors: tensors.update({"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(6)}),
    ],
    ids=["both stored", "only the head stored", "with Llama 2's stored frequencies"],
)
def test_a_tied_checkpoint_loads_however_it_was_saved(tmp_path, change):
    model = save_tiny(tmp_path, tie_word_embeddings=True)
    edit_tensors(tmp_path / "model.safetensors", change)
    assert_equals_transformers(tmp_path, model)


@pytest.mark.parametrize("elements", [50, 500])
def test_tensors_that_are_read_in_many_pieces_load_whole(tmp_path, monkeypatch, elements):
    monkeypatch.setattr("headrace.models.loader.checkpoint.PIECE_ELEMENTS", elements)
    model = save_tiny(tmp_path, attention_bias=True)
    edit_tensors(tmp_path / "model.safetensors", lambda tensors: tensors.update({HEAD: tensors[HEAD].double()}))
    assert_equals_transformers(tmp_path, model)


def test_a_head_that_differs_is_kept_though_the_config_ties_it(tmp_path):
    model = save_tiny(tmp_path)
    edit_json(tmp_path / "config.json", tie_word_embeddings=True)
    assert_equals_transformers(tmp_path, type(model).from_pretrained(tmp_path))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda tensors: tensors.pop(HEAD), f"lacks .*{HEAD}"),
        (lambda tensors: tensors.update({"model.extra": torch.ones(1)}), "no place for: model.extra"),
        (lambda tensors: tensors.update({NORM: torch.ones(71)}), rf"{NORM} has the shape \[71\].*\[72\]"),
        (lambda tensors: tensors.update({NORM: torch.ones(72, dtype=torch.int8)}), f"{NORM} is stored as I8"),
    ],
)
def test_a_tensor_that_is_missing_unused_or_misshapen_stops_the_load(tmp_path, change, message):
    save_tiny(tmp_path)
    edit_tensors(tmp_path / "model.safetensors", change)
    with pytest.raises(StartupError, match=message):
        open_engine(tmp_path)


def test_the_index_alone_decides_which_tensors_count(tmp_path):
    model = save_tiny(tmp_path, shard_size="250KB")
    shards = sorted(tmp_path.glob("model-*.safetensors"))
    assert len(shards) > 1
    save_file({NORM: torch.zeros(72), "stray": torch.zeros(1)}, tmp_path / "consolidated.safetensors")
    for shard in shards:
        edit_tensors(shard, lambda tensors: tensors.setdefault(NORM, torch.zeros(72)))
    assert_equals_transformers(tmp_path, model)

    shards[1].unlink()
    with pytest.raises(StartupError, match=shards[1].name):
        open_engine(tmp_path)


def test_of_several_saved_versions_the_one_that_transformers_chooses_is_read(tmp_path):
    tensors = save_tiny(tmp_path, num_hidden_layers=1).state_dict()
    names = ["named.safetensors", "model.safetensors", "model.safetensors.index.json"]
    names += ["pytorch_model.bin", "pytorch_model.bin.index.json"]
    for version, name in enumerate(names):
        file = name
        if name.endswith(".json"):
            file = "shard-" + name.removesuffix(".index.json")
            (tmp_path / name).write_text(json.dumps({"metadata": {}, "weight_map": dict.fromkeys(tensors, file)}))
        (torch.save if ".bin" in name else save_file)(
            tensors | {NORM: torch.full((72,), version + 0.0)}, tmp_path / file
        )
    edit_json(tmp_path / "config.json", transformers_weights=names[0])

    for version, name in enumerate(names):
        [(_, ours)] = Checkpoint(tmp_path).read_whole([NORM], torch.device("cpu"))
        assert ours[0] == AutoModelForCausalLM.from_pretrained(tmp_path).get_parameter(NORM)[0] == version
        (tmp_path / name).unlink()
        edit_json(tmp_path / "config.json", remove=["transformers_weights"])


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("model.safetensors", lambda content: content[:-100], "damaged or incomplete"),
        ("model.safetensors", None, "--load-format dummy"),
        ("config.json", lambda content: content[:-5], "not valid JSON"),
        ("config.json", None, "no config.json"),
        ("tokenizer.json", lambda content: content[:-5], "cannot be read"),
        ("tokenizer.json", None, "--skip-tokenizer-init"),
        ("chat_template.jinja", lambda content: b"{% if", "not valid Jinja"),
    ],
)
def test_a_damaged_or_absent_file_is_named(tmp_path, tiny_llama, name, damage, message):
    path = shutil.copytree(tiny_llama, tmp_path / "copy") / name
    path.write_bytes(damage(path.read_bytes())) if damage else path.unlink()
    with pytest.raises(StartupError, match=message):
        open_engine(path.parent)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_saved_by_a_windows_editor_loads(tmp_path, encoding):
    model = save_tiny(tmp_path)
    config = tmp_path / "config.json"
    config.write_text(config.read_text(), encoding, newline="\r\n")
    assert_equals_transformers(tmp_path, model)


def test_dummy_weights_need_only_a_config_and_follow_the_seed(tmp_path, tiny_llama):
    shutil.copy(tiny_llama / "config.json", tmp_path)

    def output(seed):
        with open_engine(tmp_path, load_format="dummy", skip_tokenizer_init=True, random_seed=seed) as engine:
            return engine.generate(input_ids=[1, 2, 3], sampling_params=greedy(8))["output_ids"]

    assert output(1) == output(1) != output(2)


def test_loading_shows_its_progress_and_the_budget(tiny_llama, capsys, caplog):
    open_engine(tiny_llama, log_level="info").shutdown()
    assert "Loading weights" in capsys.readouterr().err
    assert "KV cache 2.2 MiB for 4,096 tokens" in caplog.text  # 3 layers of 2 x 2 x 12 floats a token


def write_adapter(folder):
    (folder / "adapter_config.json").write_text('{"peft_type": "LORA", "base_model_name_or_path": "maker/base"}')
    save_file({"unread": torch.ones(1)}, folder / "adapter_model.safetensors")


@pytest.mark.parametrize("with_config", [False, True])
@pytest.mark.parametrize("on_the_hub", [False, True])
def test_an_adapter_given_as_the_model_is_told_its_command(tmp_path, tiny_llama, monkeypatch, with_config, on_the_hub):
    (saved := tmp_path / "saved").mkdir()
    write_adapter(saved)
    if with_config:  # some trainers save it too
        shutil.copy(tiny_llama / "config.json", saved)

    def download(source, allow_patterns, **_):
        (snapshot := tmp_path / "snapshot").mkdir(exist_ok=True)
        for path in (path for pattern in allow_patterns for path in saved.glob(pattern)):
            shutil.copy(path, snapshot)
        return snapshot

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    source = "someone/adapter" if on_the_hub else saved
    with pytest.raises(StartupError, match=re.escape(f"headrace serve maker/base --lora-paths adapter={source}")):
        open_engine(source)


def test_an_adapter_beside_a_models_weights_is_not_left_out_in_silence(tmp_path, tiny_llama):
    write_adapter(folder := shutil.copytree(tiny_llama, tmp_path / "both"))
    with pytest.raises(StartupError, match="both a model and an adapter"):
        open_engine(folder)
    assert locate(Flags(model_path=str(folder), lora_paths=[f"a={folder}/../both"])) == (folder, folder)


def test_a_model_on_the_hub_starts_though_an_adapter_of_its_repository_is_cached(tmp_path, tiny_llama, monkeypatch):
    write_adapter(snapshot := shutil.copytree(tiny_llama, tmp_path / "snapshot"))
    monkeypatch.setattr("huggingface_hub.snapshot_download", lambda *_, **__: snapshot)
    assert locate(Flags(model_path="someone/merged")) == (snapshot, snapshot)
