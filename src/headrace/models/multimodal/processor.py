"""The multimodal processor's base class: expands an item's placeholder, and makes the encoder's input tensors."""

import math
from abc import ABC, abstractmethod
from collections.abc import Hashable, Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import transformers
from msgspec.structs import replace
from torch import Tensor

from headrace.config.hf_config import read_nested_config
from headrace.config.server_args import Flags
from headrace.contract.multimodal import ExpandedPlaceholder, Modality, MultiModalData, MultiModalItem, Placeholders
from headrace.errors import RequestError
from headrace.models.multimodal.budget import MemoryBudget

KEPT_EXPANSIONS = 4096
BUDGET_BYTES = 1 << 29  # for all the media that are being decoded and processed
WORKING_BYTES: dict[Modality, int] = {"image": 20, "audio": 64}  # that this takes for a pixel or a sample, roughly
MIN_BYTES = 1 << 27  # that it takes for any item, since some families enlarge a small one
SPARE_PIXELS = 1.5  # a reduced image keeps so many for each that its encoder is given
TEXT_INPUTS = ("input_ids", "attention_mask", "token_type_ids", "mm_token_type_ids")

Inputs = dict[str, Any]


class Origin(NamedTuple):
    flags: Flags
    folder: Path

    def config(self) -> dict[str, Any]:
        """config.json, with its nesting."""
        return read_nested_config(self.folder, self.flags.json_model_override_args)


class ProcessedItem(NamedTuple):
    expansion: str  # the placeholder's text; it may depend only on the item's size and on `among_few`
    inputs: Inputs


class Processor(ABC):
    """The front end expands a placeholder from the item's size alone, and only the encoder's side decodes it.

    Pillow and the packages for audio are imported on use, since either may be absent.
    """

    placeholders: Mapping[Modality, Placeholders]
    sampling_rate = 16000  # of the audio that `process` is given

    def __init__(self, origin: Origin) -> None:
        self._max_pixels = origin.flags.max_image_pixels
        self._max_seconds = origin.flags.max_audio_seconds
        self._budget = MemoryBudget(BUDGET_BYTES)
        self._expansions: dict[Hashable, tuple[int, str]] = {}  # each with its reduction

    @abstractmethod
    def process(self, content: Any, mm_data: MultiModalData) -> ProcessedItem:
        """`content` is a Pillow image, or samples."""

    def save(self, modality: Modality, given: object) -> bytes:
        if modality == "audio":
            from headrace.models.multimodal.audio import save_audio

            return save_audio(given, self.sampling_rate)
        from headrace.models.multimodal.images import save_image

        return save_image(given)

    def prefix_salt(self, media: Sequence[MultiModalItem]) -> str:
        return ""

    def expand_placeholder(self, mm_data: MultiModalData, number: int) -> ExpandedPlaceholder:
        size = self._measure(mm_data)
        key = (replace(mm_data, data=b""), size)
        if (known := self._expansions.get(key)) is None:
            with self._reserve(mm_data.modality, math.prod(size)):
                known = self._expansions.get(key) or self._expand_blank(mm_data, size)  # another may have come first
                if len(self._expansions) >= KEPT_EXPANSIONS:
                    self._expansions.clear()
                self._expansions[key] = known
        reduction, text = known
        return ExpandedPlaceholder(replace(mm_data, reduction=reduction), text)

    def inputs(self, mm_data: MultiModalData) -> Inputs:
        if mm_data.modality == "audio":
            from headrace.models.multimodal.audio import open_audio

            samples = open_audio(mm_data, self.sampling_rate, self._max_seconds)  # far smaller than their spectrum
            with self._reserve("audio", len(samples)):
                return self.process(samples, mm_data).inputs
        from headrace.models.multimodal.images import open_image

        with self._reserve("image", math.prod(self._measure(mm_data))):
            return self.process(open_image(mm_data, self._max_pixels), mm_data).inputs

    def _measure(self, mm_data: MultiModalData) -> tuple[int, ...]:
        if mm_data.modality == "audio":
            from headrace.models.multimodal.audio import measure_audio

            return (measure_audio(mm_data, self.sampling_rate, self._max_seconds),)
        from headrace.models.multimodal.images import measure_image

        return measure_image(mm_data, self._max_pixels)

    def _reserve(self, modality: Modality, values: int) -> AbstractContextManager[None]:
        return self._budget.reserve(max(MIN_BYTES, values * WORKING_BYTES[modality]))

    def _expand_blank(self, mm_data: MultiModalData, size: tuple[int, ...]) -> tuple[int, str]:
        try:
            if mm_data.modality == "audio":
                return 1, self.process(np.zeros(size, np.float32), mm_data).expansion
            return self._expand_blank_image(mm_data, (size[0], size[1]))
        except Exception as error:  # such as for an extreme aspect ratio
            raise RequestError(f"the model's processor refuses it ({error})") from None

    def _expand_blank_image(self, mm_data: MultiModalData, size: tuple[int, int]) -> tuple[int, str]:
        """At the strongest reduction after which the family would still shrink it, whatever its settings."""
        from headrace.models.multimodal.images import blank_image, possible_reductions

        for reduction in possible_reductions(size):
            expansion, inputs = self.process(blank_image(size, replace(mm_data, reduction=reduction)), mm_data)
            if mm_data.low_detail or math.prod(size) / reduction**2 >= SPARE_PIXELS * _count_pixels(inputs):
                return reduction, expansion
        return 1, self.process(blank_image(size, mm_data), mm_data).expansion


def _count_pixels(inputs: Inputs) -> int:
    """Those that the encoder is given, in all its views."""
    return sum(each.numel() for each in inputs.values() if isinstance(each, Tensor) and each.is_floating_point()) // 3


class TransformersProcessor(Processor):
    def __init__(self, origin: Origin) -> None:
        super().__init__(origin)
        self.backend = load_without_video(self.backend_class(origin), origin.folder)
        self.placeholders = {"image": Placeholders(self.backend.image_token, self.backend.image_token)}

    def backend_class(self, origin: Origin) -> Any:
        return transformers.PROCESSOR_MAPPING[transformers.CONFIG_MAPPING[origin.config()["model_type"]]]

    def process(self, content: Any, mm_data: MultiModalData) -> ProcessedItem:
        made = self.backend(
            images=[content],
            text=[self.placeholders["image"].marker],
            return_text_replacement_offsets=True,
            return_tensors="pt",
        )
        [[replaced]] = made.pop("text_replacement_offsets")
        return ProcessedItem(
            replaced["replacement"], {name: each for name, each in made.items() if name not in TEXT_INPUTS}
        )


def load_without_video(kind: Any, folder: Path) -> Any:
    """One of transformers' processors. Its part for video needs torchvision."""
    parts = [name for name in kind.get_attributes() if name != "video_processor"]
    stills: Any = type(kind.__name__, (kind,), {"get_attributes": classmethod(lambda _: parts)})
    return stills.from_pretrained(folder, trust_remote_code=False)
