"""Gemma 3's image processor and vision encoder."""

from headrace.contract.multimodal import MultiModalSpec, Placeholders
from headrace.models.multimodal.encoder import MultiModalEncoder
from headrace.models.multimodal.processor import Origin, TransformersProcessor


class Gemma3Processor(TransformersProcessor):
    """With `do_pan_and_scan` in its settings, crops of a long image follow it, each with tokens of its own."""

    def __init__(self, origin: Origin) -> None:
        super().__init__(origin)
        # The processor's own defaults would hide the checkpoint's settings.
        saved, defaults = self.backend.image_processor.to_dict(), self.backend.images_kwargs
        self.backend.images_kwargs = defaults | {name: saved[name] for name in defaults if saved.get(name) is not None}
        self.placeholders = {"image": Placeholders(self.backend.boi_token, self.backend.tokenizer.image_token)}


class Gemma3(MultiModalEncoder):
    """SigLIP, pooled to a fixed number of tokens. In the decoder, those of one image all see each other."""

    processor_class = Gemma3Processor

    @property
    def spec(self) -> MultiModalSpec:
        return MultiModalSpec(bidirectional=True)
