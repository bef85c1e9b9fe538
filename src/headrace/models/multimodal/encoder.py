"""The multimodal encoder's base class: from a processor's tensors to the embeddings of the placeholder tokens."""

import threading
from contextlib import nullcontext
from typing import Any, ClassVar, NamedTuple

import torch
import transformers
from torch import Tensor

from headrace.contract.multimodal import Modality, MultiModalData, MultiModalEmbeds, MultiModalSpec
from headrace.errors import RequestError, StartupError
from headrace.models import Checkpoint
from headrace.models.loader.multimodal import language_name
from headrace.models.multimodal.processor import Inputs, Origin, Processor, TransformersProcessor
from headrace.models.transformers_backend.builder import quietly
from headrace.quoting import some


class CrossAttnStates(NamedTuple):
    vectors: Tensor  # [n, hidden size]
    padding: int  # how many of the last vectors are padding


class MultiModalEncoder:
    """By default it is transformers' model of the architecture, with next to nothing left of the language model."""

    processor_class: ClassVar[type[Processor]] = TransformersProcessor

    def __init__(self, origin: Origin, processor: Processor, device: torch.device, dtype: torch.dtype) -> None:
        self.processor = processor
        self._origin = origin
        self.device = device
        self.dtype = dtype
        self._lock = threading.Lock()  # one item at a time, which bounds memory and keeps results batch-invariant
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None  # so that steps go on meanwhile
        with torch.cuda.stream(self._stream):
            tensors = None if origin.flags.load_format == "dummy" else self.read(Checkpoint(origin.folder))
            self.module = self.build(origin.config(), tensors).to(device).eval()

    @property
    def spec(self) -> MultiModalSpec:
        return MultiModalSpec()

    def uses(self, name: str) -> bool:
        return not language_name(name)

    def rebuild(self, checkpoint: Checkpoint) -> Any:
        """Another module like its own, on the host."""
        with quietly():
            return self.build(self._origin.config(), self.read(checkpoint))

    def read(self, checkpoint: Checkpoint) -> dict[str, Tensor]:
        names = [name for name in checkpoint.tensors if not language_name(name)]
        if packed := next((name for name in names if checkpoint.tensors[name].dtype.itemsize == 1), None):
            raise StartupError(f"{packed} is quantised, and only the language model may be")
        return dict(checkpoint.read_whole(names, torch.device("cpu")))

    def build(self, config: dict[str, Any], tensors: dict[str, Tensor] | None) -> Any:
        """A module of `self.dtype`. Without `tensors`, its weights are random."""
        settings = transformers.CONFIG_MAPPING[config["model_type"]].from_dict(config | {"quantization_config": None})
        text = settings.get_text_config()
        text.num_hidden_layers, text.vocab_size, text.pad_token_id = 0, 1, None
        return load_module(getattr(transformers, config["architectures"][0]), settings, tensors, self.dtype).model

    def vectors(self, modality: Modality, inputs: Inputs) -> Tensor:
        """[tokens, hidden size] or [tokens, depth, hidden size]"""
        return torch.cat([*self.module.get_image_features(**inputs, return_dict=True).pooler_output])

    def grid(self, inputs: Inputs) -> Tensor | None:
        """[tokens, 3], for a decoder whose rotary positions have three axes (M-RoPE)."""
        return None

    def cross_attn_states(self, inputs: Inputs) -> CrossAttnStates:
        """For a decoder with cross-attention."""
        return CrossAttnStates(torch.empty(0), 0)

    def __call__(self, mm_data: MultiModalData, tokens: int) -> MultiModalEmbeds:
        inputs = self.processor.inputs(mm_data)
        # Left to itself, cuDNN rounds a float32 convolution's inputs to 10 bits.
        exact = torch.backends.cudnn.flags(enabled=True, allow_tf32=False) if self._stream else nullcontext()
        with self._lock, torch.inference_mode(), torch.cuda.stream(self._stream), exact:
            try:
                on_device = {name: self._to_device(each) for name, each in inputs.items()}
                vectors, states = self.vectors(mm_data.modality, on_device), self.cross_attn_states(on_device)
            except torch.OutOfMemoryError:
                raise RequestError("the device has no memory left for one of this size.", 413) from None
            packed, packed_states = self._pack(vectors), self._pack(states.vectors)
        if len(vectors) != tokens:
            raise ValueError(f"the encoder gave {len(vectors)} embeddings for the processor's {tokens} tokens.")
        grid = self.grid(inputs)
        packed_grid = b"" if grid is None else grid.int().numpy().tobytes()
        return MultiModalEmbeds(packed, packed_grid, packed_states, len(states.vectors), states.padding)

    def _pack(self, vectors: Tensor) -> bytes:
        if not vectors.isfinite().all():
            raise ValueError("its embeddings are not finite. Try --dtype bfloat16 or float32.")
        return vectors.to(self.dtype).contiguous().cpu().view(torch.uint8).numpy().tobytes()

    def _to_device(self, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        return value.to(self.device).to(self.dtype) if value.is_floating_point() else value.to(self.device)


def load_module(kind: Any, settings: Any, tensors: dict[str, Tensor] | None, dtype: torch.dtype) -> Any:
    """A model of transformers', which knows the older names of its tensors. It may lack only a language model's."""
    if tensors is None:
        return kind._from_config(settings, dtype=dtype)
    module, loading_info = kind.from_pretrained(
        None, config=settings, state_dict=tensors, dtype=dtype, output_loading_info=True
    )
    if missing := [name for name in loading_info["missing_keys"] if not language_name(name)]:
        raise StartupError(f"the checkpoint lacks tensors that its config calls for: {some(missing)}")
    if unused := loading_info["unexpected_keys"]:
        raise StartupError(f"the checkpoint has tensors that its config has no place for: {some(unused)}")
    return module
