"""Tiny multimodal checkpoints, test images, and transformers' model as their reference."""

import base64
import io

import numpy as np
import torch
import transformers
from PIL import Image

from tests.support.engines import greedy
from tests.support.tiny import SHAPE, byte_tokenizer, randomize

VOCAB = 330
TEXT = SHAPE | {"vocab_size": VOCAB, "pad_token_id": 262}
SIGLIP = {"hidden_size": 24, "intermediate_size": 44, "num_hidden_layers": 2, "num_attention_heads": 2}


def picture(width, height, seed=0):
    """Smooth, so that it survives resizing."""
    coarse = np.random.default_rng(seed).integers(0, 256, (5, 7, 3), np.uint8)
    return Image.fromarray(coarse).resize((width, height), Image.Resampling.BICUBIC)


def file_of(image, kind="PNG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def data_uri(image, kind="PNG", **options):
    return f"data:image/{kind.lower()};base64,{base64.b64encode(file_of(image, kind, **options)).decode()}"


def template(marker):
    """It takes a message's content as a string or as parts."""
    return (
        "{{ bos_token }}{% for message in messages %}{{ message.role }}: "
        "{% if message.content is string %}{{ message.content }}{% else %}{% for part in message.content %}"
        f"{{% if part.type == 'image' %}}{marker}{{% else %}}{{{{ part.text }}}}{{% endif %}}"
        "{% endfor %}{% endif %}<|end|>{% endfor %}{% if add_generation_prompt %}assistant: {% endif %}"
    )


def tokenizer_with(*tokens, **named):
    """Keywords are the attributes under which a processor looks for its special tokens."""
    tokenizer = byte_tokenizer()
    tokenizer.add_special_tokens({"extra_special_tokens": [*tokens, *named.values()], "pad_token": "</s>"})
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer.backend_tokenizer, **tokenizer.special_tokens_map, **named
    )


def without_video(kind):
    """A processor for video needs torchvision."""
    parts = [name for name in kind.get_attributes() if name != "video_processor"]
    return type(kind.__name__, (kind,), {"get_attributes": classmethod(lambda _: parts)})


class HFReference:
    """transformers' model and processor. Another reference needs only `marker`, `vocab` and `logprobs`."""

    def __init__(self, folder, config, processor, marker, auto_class="AutoModelForImageTextToText"):
        torch.manual_seed(0)
        self.model = randomize(getattr(transformers, auto_class).from_config(config, attn_implementation="eager"))
        self.processor = processor
        self.marker = marker  # as a template writes it
        self.vocab = config.get_text_config().vocab_size
        processor.chat_template = template(marker)
        self.model.save_pretrained(folder)
        processor.save_pretrained(folder)
        # transformers prefers torchvision, where that is installed.
        if isinstance(processor.image_processor, transformers.PilBackend):
            processor.image_processor = transformers.AutoImageProcessor.from_pretrained(folder)

    def logprobs(self, text, images, output_ids):
        """The prompt's ids, and the distribution before each token of the output."""
        inputs = self.processor(text=[text], images=[images] if images else None, return_tensors="pt")
        prompt = inputs["input_ids"][0].tolist()

        def forced(_, token_ids):
            return [output_ids[len(token_ids) - len(prompt)]]

        self.model.generation_config.eos_token_id = None
        output = self.model.generate(
            **inputs, max_new_tokens=len(output_ids), do_sample=False, prefix_allowed_tokens_fn=forced,
            output_logits=True, return_dict_in_generate=True,
        )  # fmt: skip
        return prompt, torch.cat(output.logits).float().log_softmax(-1)


def ask(engine, text, images, vocab, new_tokens=6, **fields):
    """The reply, and the distribution before each of its tokens."""
    scoring = {"return_logprob": True, "token_ids_logprob": list(range(vocab)), "return_prompt_token_ids": True}
    reply = engine.generate(text, greedy(new_tokens), image_data=images, **scoring | fields)
    rows = reply["meta_info"]["output_token_ids_logprobs"]
    return reply, torch.tensor([[entry[0] for entry in row] for row in rows])
