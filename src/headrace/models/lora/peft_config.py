"""PEFT's adapter_config.json. A setting that would change the outputs is either supported or refused."""

import math
import re
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from headrace.config.lora import ADAPTER_CONFIG
from headrace.errors import StartupError

Rank = Annotated[int, Meta(ge=1)]

# These describe the training, or only what the file's tensors show anyway.
IGNORED_KEYS = frozenset({
    "task_type", "auto_mapping", "peft_version", "base_model_name_or_path", "revision", "inference_mode",
    "lora_dropout", "fan_in_fan_out", "target_modules", "exclude_modules", "layers_to_transform", "layers_pattern",
    "megatron_core", "qalora_group_size", "eva_config", "runtime_config",
})  # fmt: skip
PLAIN_INITS = (True, False, "gaussian", "eva", "orthogonal")  # the others, such as PiSSA, also change the base


class PeftConfig(Struct, frozen=True):
    peft_type: Literal["LORA"] = "LORA"
    r: Rank = 8
    lora_alpha: float = 8
    use_rslora: bool = False
    rank_pattern: dict[str, Rank] = {}
    alpha_pattern: dict[str, float] = {}
    target_parameters: list[str] = []
    bias: Literal["none"] = "none"
    init_lora_weights: bool | str = True

    def rank(self, target: str) -> int:
        return int(_matching(self.rank_pattern, target, self.r))

    def scale(self, target: str) -> float:
        rank = self.rank(target)
        return _matching(self.alpha_pattern, target, self.lora_alpha) / (math.sqrt(rank) if self.use_rslora else rank)


def read_peft_config(folder: Path) -> PeftConfig:
    try:
        raw = msgspec.json.decode((folder / ADAPTER_CONFIG).read_text("utf-8-sig"), type=dict[str, Any])
        config = msgspec.convert({key: value for key, value in raw.items() if value is not None}, PeftConfig)
        for pattern in (*config.rank_pattern, *config.alpha_pattern):
            _pattern(pattern)
    except FileNotFoundError:
        raise StartupError(f"{folder} has no {ADAPTER_CONFIG}.") from None
    except (OSError, UnicodeError, msgspec.DecodeError, re.error) as error:
        raise StartupError(f"Its {ADAPTER_CONFIG} is not supported: {error}.") from None
    if unknown := [
        key for key, value in raw.items() if value and key not in (*IGNORED_KEYS, *config.__struct_fields__)
    ]:
        raise StartupError(f"Its {ADAPTER_CONFIG} sets {', '.join(unknown)}, which is not supported.")
    if config.init_lora_weights not in PLAIN_INITS:
        raise StartupError(
            f"init_lora_weights is {config.init_lora_weights}, which may change the base model. Convert it to a plain "
            "adapter, with PEFT's path_initial_model_for_weight_conversion."
        )
    return config


def _pattern(key: str) -> re.Pattern[str]:
    return re.compile(rf"(?:.*\.)?(?:{key})")


def _matching(values: dict[str, Any], target: str, default: float) -> float:
    return next((value for key, value in values.items() if _pattern(key).fullmatch(target)), default)
