"""`MetaModel`: a model's shapes and quantisation without its weights, for `headrace bench` and `headrace tune`."""

import msgspec

from headrace.config.hf_config import read_config
from headrace.config.pooling import require_generation
from headrace.config.server_args import Flags
from headrace.errors import StartupError
from headrace.launch.download import locate
from headrace.models import Checkpoint, LanguageModel, declare_model, quantization_settings
from headrace.ops import Ops
from headrace.runner.build import choose_ops, uses_transformers_backend


class MetaModel:
    def __init__(self, flags: Flags) -> None:
        self._flags = flags
        self._folder, _ = locate(msgspec.structs.replace(flags, load_format="dummy"))
        self.config = read_config(self._folder, flags.json_model_override_args)
        require_generation(self._folder, self.config, flags.is_embedding)

    @property
    def on_one_device(self) -> bool:
        return self._flags.tp_size == self._flags.pp_size == self._flags.dp_size == 1

    @property
    def is_native(self) -> bool:
        return not uses_transformers_backend(self._flags, self.config)

    def open_ops(self) -> Ops:
        if not self.is_native:
            raise StartupError("This command is for native families, and this model runs on the Transformers backend.")
        return choose_ops(self._flags, self.config)

    def declare(self, ops: Ops) -> LanguageModel:
        """Only the tensors of a quantised checkpoint say which matrices are quantised, so those are fetched."""
        stored = self._flags.load_format != "dummy" and quantization_settings(self.config, self._folder)
        checkpoint = Checkpoint(locate(self._flags)[0]) if stored else None
        return declare_model(self.config, ops, checkpoint, self._flags.quantization)
