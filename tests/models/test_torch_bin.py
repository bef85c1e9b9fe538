"""Loading pytorch_model.bin checkpoints."""

import fnmatch
import json
import shutil

import pytest
import torch
from safetensors.torch import load_file

from headrace import StartupError
from headrace.config.server_args import Flags
from headrace.launch.download import locate
from headrace.models.loader.checkpoint import Checkpoint
from headrace.models.loader.weight_mapping import unstack_experts
from tests.models.test_families import assert_equals_transformers
from tests.support.engines import open_engine
from tests.support.pooling import save_modules
from tests.support.tiny import save_tiny

BIN = "pytorch_model.bin"


def in_one_storage(tensors):
    flat = torch.cat([each.flatten() for each in tensors.values()]).split([each.numel() for each in tensors.values()])
    return {name: part.view(each.shape) for (name, each), part in zip(tensors.items(), flat, strict=True)}


def strided(tensors):
    return {name: torch.stack([each, -each], -1)[..., 0] for name, each in tensors.items()}


def as_parameters(tensors):
    return {name: torch.nn.Parameter(each) for name, each in tensors.items()}


def to_bin(folder, tensors=None, shards=1, zipped=True):
    tensors = tensors or {name: each.clone() for name, each in load_file(folder / "model.safetensors").items()}
    (folder / "model.safetensors").unlink(missing_ok=True)
    files = {name: f"part-{index % shards}.bin" if shards > 1 else BIN for index, name in enumerate(tensors)}
    for file in set(files.values()):
        held = {name: each for name, each in tensors.items() if files[name] == file}
        torch.save(held, folder / file, _use_new_zipfile_serialization=zipped)
    if shards > 1:
        (folder / f"{BIN}.index.json").write_text(json.dumps({"weight_map": files}))


@pytest.mark.parametrize(
    ("arrange", "options"),
    [(dict, {}), (dict, {"zipped": False}), (in_one_storage, {"shards": 3}), (strided, {}), (as_parameters, {})],
    ids=["zip", "legacy", "shards of one storage", "strided", "parameters"],
)
def test_tied_bin_weights_give_transformers_answers(tmp_path, monkeypatch, arrange, options):
    monkeypatch.setattr("headrace.models.loader.checkpoint.PIECE_ELEMENTS", 500)
    model = save_tiny(tmp_path, tie_word_embeddings=True)
    to_bin(tmp_path, arrange(model.state_dict()), **options)
    assert_equals_transformers(tmp_path, model)


@pytest.mark.parametrize("zipped", [True, False])
@pytest.mark.parametrize("arrange", [in_one_storage, strided])
@pytest.mark.parametrize(("transposed", "interleaved"), [(False, False), (True, False), (True, True)])
def test_stacked_experts_are_split_and_transposed(tmp_path, arrange, zipped, transposed, interleaved):
    stack = torch.randn(3, 10, 6).bfloat16()
    tensors = {"scalar": stack[0, 0, 0], "one": stack[0, 0, :1], "mlp.experts.gate_up_proj": stack}
    to_bin(tmp_path, arrange(tensors), zipped=zipped)
    checkpoint = Checkpoint(tmp_path)
    unstack_experts(checkpoint, transposed, interleaved)
    read = dict(checkpoint.read_whole(checkpoint.tensors, torch.device("cpu")))
    assert read["scalar"] == read["one"] == stack[0, 0, 0]
    for index, expert in enumerate(stack.mT if transposed else stack):
        gate, up = (expert[::2], expert[1::2]) if interleaved else expert.chunk(2)
        assert torch.equal(read[f"mlp.experts.{index}.gate_proj.weight"], gate)
        assert torch.equal(read[f"mlp.experts.{index}.up_proj.weight"], up)


def test_a_dense_module_may_be_a_bin_unless_only_safetensors_are_permitted(tmp_path):
    def embed(**flags):
        with open_engine(tmp_path, **flags) as engine:
            return engine.encode("one two")["embedding"]

    save_tiny(tmp_path)
    save_modules(tmp_path, {"pooling_mode": "lasttoken"}, torch.nn.Linear(72, 5))
    expected = embed(load_format="safetensors")
    to_bin(tmp_path / "2_Dense")
    assert embed() == expected
    with pytest.raises(StartupError, match="2_Dense has no safetensors"):
        embed(load_format="safetensors")


def test_safetensors_are_preferred_and_can_be_insisted_on(tmp_path):
    model = save_tiny(tmp_path)
    (tmp_path / BIN).write_bytes(b"never read")
    (tmp_path / f"{BIN}.index.json").write_text("never read")
    assert_equals_transformers(tmp_path, model)
    (tmp_path / f"{BIN}.index.json").unlink()
    to_bin(tmp_path)
    with pytest.raises(StartupError, match="--load-format safetensors permits nothing else"):
        open_engine(tmp_path, load_format="safetensors")


class MakesAFolder:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return type(self.path).mkdir, (self.path,)


@pytest.mark.parametrize("zipped", [True, False])
def test_a_pickle_that_wants_code_is_refused_and_runs_none(tmp_path, zipped):
    to_bin(tmp_path, {"weight": MakesAFolder(tmp_path / "made")}, zipped=zipped)
    with pytest.raises(StartupError, match=f"{BIN} asks for the code"):
        Checkpoint(tmp_path)
    assert not (tmp_path / "made").exists()


@pytest.mark.parametrize("zipped", [True, False])
@pytest.mark.parametrize(
    "damage", [lambda data: data[:-100], lambda data: b"", lambda data: b"version https://git-lfs"]
)
def test_a_damaged_bin_is_named(tmp_path, zipped, damage):
    to_bin(tmp_path, {"weight": torch.ones(100)}, zipped=zipped)
    (tmp_path / BIN).write_bytes(damage((tmp_path / BIN).read_bytes()))
    with pytest.raises(StartupError, match=f"{BIN} is damaged or incomplete"):
        Checkpoint(tmp_path)


@pytest.mark.parametrize("content", [[torch.ones(1)], {"epoch": 3}, {"weight": torch.ones(1, device="meta")}])
def test_a_bin_must_hold_tensors_by_name(tmp_path, content):
    torch.save(content, tmp_path / BIN)
    with pytest.raises(StartupError, match=f"{BIN} holds"):
        Checkpoint(tmp_path)


@pytest.mark.parametrize(
    ("newer", "fetched"),
    [
        ([], {f"{BIN}.index.json", "part-0.bin", "part-1.bin", "tokenizer.model"}),
        (["model.safetensors", "tokenizer.json"], {"model.safetensors", "tokenizer.json"}),
    ],
)
def test_older_files_are_fetched_only_where_the_hub_has_no_newer(tmp_path_factory, monkeypatch, newer, fetched):
    hub, snapshot = tmp_path_factory.mktemp("hub"), tmp_path_factory.mktemp("snapshot")
    to_bin(hub, {"one": torch.ones(1), "two": torch.ones(1)}, shards=2)
    for name in ("config.json", "tokenizer.model", "training_args.bin", "tokenization_own.py", *newer):
        (hub / name).write_text("{}")

    def download(source, allow_patterns, **_):
        for path in hub.iterdir():
            if any(fnmatch.fnmatch(path.name, pattern) for pattern in allow_patterns):
                shutil.copy(path, snapshot)
        return snapshot

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    assert locate(Flags(model_path="publisher/model")) == (snapshot, snapshot)
    assert {path.name for path in snapshot.iterdir()} == {"config.json", *fetched}
