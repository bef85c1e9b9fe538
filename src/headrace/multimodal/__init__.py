"""Multimodal processors and encoders, mostly from transformers. Importing this imports that, which takes seconds."""

import importlib
import pkgutil

from headrace.multimodal.encoder import MultiModalEncoder
from headrace.multimodal.registry import load_encoder, open_processor

for _module in pkgutil.iter_modules([f"{__path__[0]}/families"], f"{__name__}.families."):
    try:
        importlib.import_module(_module.name)
    except ModuleNotFoundError as _error:  # without Pillow, only the families that take audio are of any use
        if _error.name != "PIL":
            raise

__all__ = ["MultiModalEncoder", "load_encoder", "open_processor"]
