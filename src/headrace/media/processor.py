"""A family's work on the host: the tokens that a medium takes in a prompt, and the tensors that its tower takes."""

import json
import threading
from abc import ABC, abstractmethod
from collections.abc import Hashable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import transformers

from headrace.contract.checkpoint import read_json
from headrace.contract.errors import RequestError
from headrace.contract.flags import Flags
from headrace.contract.media import Medium, Modality, Notation, Upload
from headrace.media.images import open_image, save_image
from headrace.media.sounds import open_sound, save_sound

KEPT_SPELLINGS = 4096
AT_ONCE = 8  # files that are open for spelling, each of which can take hundreds of megabytes
OF_TEXT = ("input_ids", "attention_mask", "token_type_ids", "mm_token_type_ids")

Inputs = dict[str, Any]


class Origin(NamedTuple):
    flags: Flags
    folder: Path

    def config(self) -> dict[str, Any]:
        """config.json, with its nesting."""
        return read_json(self.folder / "config.json") | dict(json.loads(self.flags.json_model_override_args))


class Prepared(NamedTuple):
    spelling: str  # it must depend on nothing but the medium's size, and on whether it is among few
    inputs: Inputs


class Processor(ABC):
    """The front end spells with one, and the engine has another for its tower. So only files travel between them."""

    notations: Mapping[Modality, Notation]
    sampling_rate = 16000  # of the sounds that `process` is given

    def __init__(self, origin: Origin) -> None:
        self._most_pixels = origin.flags.max_image_pixels
        self._most_seconds = origin.flags.max_audio_seconds
        self._spellings: dict[Hashable, str] = {}
        self._turns = threading.Semaphore(AT_ONCE)

    @abstractmethod
    def process(self, content: Any, upload: Upload) -> Prepared:
        """`content` is what `open` gave."""

    def open(self, upload: Upload) -> Any:
        """Anything that has a `size`."""
        if upload.modality == "audio":
            return open_sound(upload, self.sampling_rate, self._most_seconds)
        return open_image(upload, self._most_pixels)

    def save(self, modality: Modality, given: object) -> bytes:
        return save_sound(given, self.sampling_rate) if modality == "audio" else save_image(given)

    def prefix_salt(self, media: Sequence[Medium]) -> str:
        return ""

    def spell(self, upload: Upload, number: int) -> str:
        with self._turns:
            content = self.open(upload)
            key = (upload.modality, content.size, upload.among_few)
            if (spelling := self._spellings.get(key)) is None:
                if len(self._spellings) >= KEPT_SPELLINGS:
                    self._spellings.clear()
                try:
                    spelling = self._spellings[key] = self.process(content, upload).spelling
                except Exception as error:  # such as for an extreme aspect ratio
                    raise RequestError(f"the model's processor refuses it ({error})") from None
            return spelling

    def inputs(self, upload: Upload) -> Inputs:
        return self.process(self.open(upload), upload).inputs


class TransformersProcessor(Processor):
    def __init__(self, origin: Origin) -> None:
        super().__init__(origin)
        self.backend = load_without_video(self.backend_class(origin), origin.folder)
        self.notations = {"image": Notation(self.backend.image_token, self.backend.image_token)}

    def backend_class(self, origin: Origin) -> Any:
        return transformers.PROCESSOR_MAPPING[transformers.CONFIG_MAPPING[origin.config()["model_type"]]]

    def process(self, content: Any, upload: Upload) -> Prepared:
        made = self.backend(
            images=[content],
            text=[self.notations["image"].marker],
            return_text_replacement_offsets=True,
            return_tensors="pt",
        )
        [[replaced]] = made.pop("text_replacement_offsets")
        return Prepared(replaced["replacement"], {name: each for name, each in made.items() if name not in OF_TEXT})


def load_without_video(kind: Any, folder: Path) -> Any:
    """One of transformers' processors. Its part for video needs torchvision."""
    parts = [name for name in kind.get_attributes() if name != "video_processor"]
    stills: Any = type(kind.__name__, (kind,), {"get_attributes": classmethod(lambda _: parts)})
    return stills.from_pretrained(folder, trust_remote_code=False)
