"""Maps transformers' in-memory tensor names and shapes back to those that it saves in a checkpoint."""

from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor

from headrace.config.server_args import Flags
from headrace.models.transformers_backend.builder import HFModelBuilder


def as_saved(tensors: Mapping[str, Tensor], flags: Flags, folder: Path) -> dict[str, Tensor]:
    """Returns them unchanged if transformers cannot tell, so that the loader names the unexpected ones."""
    try:
        from transformers.core_model_loading import revert_weight_conversion

        builder = HFModelBuilder(flags, folder)
        builder.admit_encoders()
        return dict(revert_weight_conversion(builder.make_up(torch.float32, torch.device("meta")), dict(tensors)))
    except Exception:  # not our code, which may raise anything
        return dict(tensors)
