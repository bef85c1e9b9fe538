from headrace.contract.media import MediaSpec, Notation
from headrace.media.processor import Origin, TransformersProcessor
from headrace.media.registry import tower
from headrace.media.tower import Tower


class Gemma3Processor(TransformersProcessor):
    def __init__(self, origin: Origin) -> None:
        super().__init__(origin)
        self.notations = {"image": Notation(self.backend.boi_token, self.backend.tokenizer.image_token)}


@tower("Gemma3ForConditionalGeneration")
class Gemma3(Tower):
    """SigLIP, pooled to a fixed number of tokens. In the decoder, those of one image all see each other."""

    processor_class = Gemma3Processor

    @property
    def spec(self) -> MediaSpec:
        return MediaSpec(both_ways=True)
