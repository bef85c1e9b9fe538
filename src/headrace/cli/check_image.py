"""The multimodal case of `headrace check`: the text prompts, and one image."""

import logging
from pathlib import Path
from typing import Any

import torch
from PIL import Image

from headrace.cli.check_cases import NEW_TOKENS, GenerationCheckCase, Scores
from headrace.config.server_args import Flags
from headrace.launch.engine import Engine
from headrace.models.multimodal import open_processor
from headrace.models.multimodal.processor import TransformersProcessor, load_without_video

QUESTION = "What does this picture show?"

logger = logging.getLogger(__name__)


class ImageCheckCase(GenerationCheckCase):
    """The texts, and then an answer about one image, if transformers has a processor for it that runs here."""

    def __init__(self, flags: Flags, folder: Path, tokenizer_folder: Path | None, config: dict[str, Any]) -> None:
        super().__init__(flags, folder, tokenizer_folder, config)
        self.source.admit_encoders()
        self._inputs: dict[str, Any] | None = None

    def engine_scores(self, engine: Engine) -> Scores:
        texts = super().engine_scores(engine)
        bands = [Image.linear_gradient("L"), Image.radial_gradient("L"), Image.linear_gradient("L").rotate(90)]
        image = Image.merge("RGB", bands).resize((320, 240))
        if engine.get_model_info()["has_image_understanding"] and not self._config.get("adapters"):
            self._inputs = self._process(image)
        if self._inputs is None:
            self.subject += ", and no picture"
            return texts
        reply = engine.generate(
            input_ids=self._inputs["input_ids"][0],
            image_data=image,
            sampling_params={"max_new_tokens": NEW_TOKENS, "temperature": 0, "ignore_eos": True},
            return_logprob=True,
            token_ids_logprob=self._compared,
        )
        self._answer = reply["output_ids"]
        own, others = (reply["meta_info"][f"output_{kind}_logprobs"] for kind in ("token", "token_ids"))
        logprobs = [[each[0] for each in (first, *rest)] for first, rest in zip(own, others, strict=True)]
        self.subject += f", and at {len(own)} after a picture"
        return _joined(texts, Scores(torch.tensor(logprobs), torch.tensor(self._answer)))

    def _process(self, image: Image.Image) -> dict[str, Any] | None:
        own = open_processor(self._flags, self._folder)
        try:
            kind = self.source.transformers.PROCESSOR_MAPPING[type(self.source.config)]
            theirs = own.backend if isinstance(own, TransformersProcessor) else load_without_video(kind, self._folder)
            return dict(theirs(text=[own.placeholders["image"].marker + QUESTION], images=[image], return_tensors="pt"))
        except Exception as error:  # such as for want of torchvision
            logger.warning("transformers cannot preprocess an image for this model: %s", str(error).strip())
            return None

    def score_with(self, model: Any) -> Scores:
        texts = super().score_with(model)
        if self._inputs is None:
            return texts
        length = self._inputs["input_ids"].shape[1]
        placed = {name: torch.as_tensor(each).to(model.device) for name, each in self._inputs.items()}
        output = model.generate(
            **{name: each.to(model.dtype) if each.is_floating_point() else each for name, each in placed.items()},
            prefix_allowed_tokens_fn=lambda _, token_ids: [self._answer[len(token_ids) - length]],
            max_new_tokens=len(self._answer), eos_token_id=[], do_sample=False, output_logits=True,
            return_dict_in_generate=True,
        )  # fmt: skip
        return _joined(texts, self.scored(torch.cat(output.logits), self._answer))


def _joined(one: Scores, other: Scores) -> Scores:
    assert one.best is not None and other.best is not None
    return Scores(torch.cat([one.values, other.values]), torch.cat([one.best, other.best]))
