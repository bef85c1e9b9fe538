import transformers
from PIL import Image

from headrace.contract.media import Notation, Upload
from headrace.media.processor import Origin, Prepared, Processor
from headrace.media.registry import tower
from headrace.media.tower import Tower

PATCH, ROW_END, IMAGE_END = "[IMG]", "[IMG_BREAK]", "[IMG_END]"


class Mistral3Processor(Processor):
    """transformers' processor for it needs torchvision, though the part for pixels does not."""

    def __init__(self, origin: Origin) -> None:
        super().__init__(origin)
        settings = transformers.Mistral3Config.from_dict(origin.config())
        self._token_side = settings.vision_config.patch_size * settings.spatial_merge_size  # in pixels
        self._images = transformers.PixtralImageProcessorPil.from_pretrained(origin.folder)
        self.notations = {"image": Notation(PATCH, PATCH)}

    def process(self, content: Image.Image, upload: Upload) -> Prepared:
        made = self._images([content], patch_size=self._token_side, return_tensors="pt")
        rows, columns = (length // self._token_side for length in made["pixel_values"].shape[-2:])
        return Prepared(ROW_END.join([PATCH * columns] * rows) + IMAGE_END, dict(made))


@tower("Mistral3ForConditionalGeneration")
class Mistral3(Tower):
    """Pixtral's ViT at the image's own resolution, with neighbouring patches merged into one token."""

    processor_class = Mistral3Processor
