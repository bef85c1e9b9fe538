"""The tiny model and LoRA adapters that the LoRA tests share."""

from pathlib import Path
from typing import Any, NamedTuple

import pytest

from tests.support.lora import save_adapter
from tests.support.tiny import save_tiny


class SavedLoRAs(NamedTuple):
    folder: Path
    model: Any
    references: dict

    def paths(self, names):
        return {name: self.folder / name for name in names}


@pytest.fixture(scope="package")
def loras(tmp_path_factory):
    """A tiny Llama, and in its folder the adapters a to d."""
    folder = tmp_path_factory.mktemp("adapters")
    model = save_tiny(folder)
    kinds = {"a": {}, "b": {}, "c": {"target_modules": ["v_proj"], "r": 2}, "d": {"target_modules": ["down_proj"]}}
    references = {name: save_adapter(model, folder / name, seed, **kinds[name]) for seed, name in enumerate(kinds)}
    return SavedLoRAs(folder, model, {None: model} | references)
