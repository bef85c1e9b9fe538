"""A tiny Llama 3.2 Vision checkpoint and its reference."""

import transformers

from tests.support.vision import TEXT, HFReference, tokenizer_with

VISION = {
    "hidden_size": 24, "intermediate_size": 44, "num_hidden_layers": 3, "num_global_layers": 1, "attention_heads": 2,
    "image_size": 40, "patch_size": 10, "intermediate_layers_indices": [0, 2], "vision_output_dim": 72,
}  # fmt: skip


class Processor(transformers.MllamaProcessor):
    def __call__(self, text, **options):
        """Left to itself, it writes a BOS into the text, and the tokenizer adds a second."""
        return super().__call__(text=[self.bos_token + each for each in text], add_special_tokens=False, **options)


def save(folder):
    """The image's token is the first past the vocabulary. The last layer is one of those that attend to images."""
    tokenizer = tokenizer_with("<|image|>")
    image_id = tokenizer.convert_tokens_to_ids("<|image|>")
    config = transformers.MllamaConfig(
        text_config=TEXT | {"vocab_size": image_id, "num_hidden_layers": 4, "cross_attention_layers": [1, 3]},
        vision_config=VISION,
        image_token_index=image_id,
    )
    images = transformers.MllamaImageProcessorPil(size={"height": 40, "width": 40})
    return HFReference(folder, config, Processor(images, tokenizer), "<|image|>")


CASES = {"mllama": save}
