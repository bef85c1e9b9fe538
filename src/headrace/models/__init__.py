"""Model definitions and weight loading. A family registers itself when its file is imported."""

import importlib
import pkgutil

from headrace.models.loader.checkpoint import Checkpoint
from headrace.models.loader.load import fill_randomly, load_weights
from headrace.models.model import Generative, LanguageModel, Model, Runnable
from headrace.models.pooler import PoolingModel
from headrace.models.quantization import quantization_settings
from headrace.models.registry import declare_model, declare_pooling_model, find_family

for _module in pkgutil.iter_modules([f"{__path__[0]}/families"], f"{__name__}.families."):
    if not _module.name.endswith("_mm"):  # those import transformers, which takes seconds
        importlib.import_module(_module.name)

__all__ = [
    "Checkpoint",
    "Generative",
    "LanguageModel",
    "Model",
    "PoolingModel",
    "Runnable",
    "declare_model",
    "declare_pooling_model",
    "fill_randomly",
    "find_family",
    "load_weights",
    "quantization_settings",
]
