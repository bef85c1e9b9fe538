"""Builds a checkpoint's model with transformers, which is not imported until an `HFModelBuilder` is created."""

from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from pathlib import Path
from typing import Any

import torch

from headrace.config.hf_config import read_nested_config
from headrace.config.model_info import named_architecture
from headrace.config.server_args import Flags
from headrace.errors import StartupError
from headrace.quoting import first_line, some


@contextmanager
def quietly() -> Iterator[None]:
    """Keeps transformers from showing progress, and from reporting as missing what was left out on purpose."""
    from transformers import logging as hf_logging

    verbosity, shows_progress = hf_logging.get_verbosity(), hf_logging.is_progress_bar_enabled()
    hf_logging.set_verbosity_error()
    hf_logging.disable_progress_bar()
    try:
        yield
    finally:
        hf_logging.set_verbosity(verbosity)
        if shows_progress:
            hf_logging.enable_progress_bar()


class HFModelBuilder:
    def __init__(self, flags: Flags, folder: Path) -> None:
        raw = read_nested_config(folder, flags.json_model_override_args)
        named = named_architecture(raw)
        self.name = str(named or raw.get("model_type"))
        try:
            import transformers
        except ImportError as error:
            raise StartupError(
                f"This needs transformers' code for {self.name}, but {error}. "
                "Run `pip install 'transformers>=5.27,<5.28'`."
            ) from None
        self.transformers = transformers
        self._auto_class = transformers.AutoModelForCausalLM
        self._folder = folder
        self._trusted = flags.trust_remote_code  # never None, for which transformers would ask at the terminal
        if named and not hasattr(transformers, self.name):
            if "AutoModelForCausalLM" not in (raw.get("auto_map") or {}):
                raise self.refusal(f"transformers {transformers.__version__} does not have it")
            if not self._trusted:
                raise self.refusal("it needs the checkpoint's own code. Read that, and then pass --trust-remote-code")
        with self.refusing("its config cannot be read"):
            self.config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=self._trusted)
            if raw != read_nested_config(folder):
                self.config = type(self.config).from_dict(raw | {"name_or_path": str(folder)})
        if getattr(self.config, "is_encoder_decoder", False):
            raise self.refusal("it has an encoder beside its decoder")

    def admit_encoders(self) -> None:
        """From now on, builds the whole multimodal model and not only its language model."""
        if type(self.config) in self.transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
            self._auto_class = self.transformers.AutoModelForImageTextToText

    def refusal(self, reason: str) -> StartupError:
        return StartupError(f"The architecture {self.name} is not supported through transformers: {reason}.")

    @contextmanager
    def refusing(self, reason: str) -> Iterator[None]:
        """Turns any exception from transformers or remote code into a `StartupError` that gives `reason`."""
        try:
            yield
        except StartupError:
            raise
        except Exception as error:
            raise self.refusal(f"{reason} ({type(error).__name__}: {first_line(error)})") from error

    def make_up(self, dtype: torch.dtype, device: torch.device, **options: Any) -> Any:
        """Builds the model with random weights, or on the meta device with none."""
        with self.refusing("it cannot be built as a causal language model"), device:
            return self._auto_class.from_config(deepcopy(self.config), **self._options(dtype), **options).eval()

    def load(self, dtype: torch.dtype, device: torch.device) -> Any:
        with self.refusing("its weights cannot be loaded"):
            module, loading_info = self._auto_class.from_pretrained(
                self._folder, config=deepcopy(self.config), output_loading_info=True, **self._options(dtype)
            )
            return _check_complete(module, loading_info).to(device).eval()

    def reload(self, like: Any, tensors: dict[str, torch.Tensor]) -> Any:
        """Builds a module of `like`'s class and config from `tensors`, on the host."""
        options = {"config": deepcopy(like.config), "dtype": like.dtype, "attn_implementation": "eager"}
        with quietly():
            return _check_complete(
                *type(like).from_pretrained(None, state_dict=tensors, output_loading_info=True, **options)
            )

    def _options(self, dtype: torch.dtype) -> dict[str, Any]:
        # Only eager attention has every architecture's soft cap and sinks.
        return {"dtype": dtype, "trust_remote_code": self._trusted, "attn_implementation": "eager"}


def _check_complete(module: Any, loading_info: dict[str, Any]) -> Any:
    if missing := loading_info["missing_keys"]:  # transformers would leave them random
        raise StartupError(f"The checkpoint lacks tensors that its config calls for: {some(missing)}.")
    return module
