"""transformers keeps some tensors under other names, or in other shapes, than those that it saves."""

from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor

from headrace.config.server_args import Flags
from headrace.models.transformers_backend.builder import HFModelBuilder


def as_saved(tensors: Mapping[str, Tensor], flags: Flags, folder: Path) -> dict[str, Tensor]:
    """As they are if transformers cannot tell, so that the loader will name those that it has no place for."""
    try:
        from transformers.core_model_loading import revert_weight_conversion

        source = HFModelBuilder(flags, folder)
        source.admit_encoders()
        return dict(revert_weight_conversion(source.make_up(torch.float32, torch.device("meta")), dict(tensors)))
    except Exception:  # not our code, which may raise anything
        return dict(tensors)
