"""Model families, and loading their weights. A family registers itself when it is imported here."""

from headrace.models import (  # noqa: F401
    dbrx,
    deepseek,
    deepseek_v4,
    ernie,
    glm,
    gpt_oss,
    granite,
    llama,
    llama4,
    longcat,
    mistral,
    olmoe,
    qwen,
)
from headrace.models.checkpoint import Checkpoint
from headrace.models.decoder import LanguageModel
from headrace.models.formats import quantization_settings
from headrace.models.loader import fill_randomly, load_weights
from headrace.models.registry import declare_model

__all__ = ["Checkpoint", "LanguageModel", "declare_model", "fill_randomly", "load_weights", "quantization_settings"]
