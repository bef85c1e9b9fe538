"""References for multimodal families that transformers lacks: a plain torch encoder before transformers' decoder."""

import json
import re

import numpy as np
import torch
from safetensors.torch import save_file
from torch.nn import functional

from tests.support.plain import Plain
from tests.support.vision import VOCAB, picture


class RemoteCodeReference(Plain):
    """A subclass has a `marker`, a `placeholder`, and `expand_image(image, number, count)` for text and features."""

    vocab = VOCAB

    def __init__(self, tokenizer, decoder):
        super().__init__({})
        self.tokenizer = tokenizer
        self.decoder = decoder

    def save(self, folder, prefix, files, unused=()):
        """`prefix` comes before the decoder's names. `unused` are tensors that are stored and never run."""
        self.expand_image(picture(40, 40), 0, 1)
        tensors = self.tensors | {prefix + name: tensor for name, tensor in self.decoder_tensors().items()}
        tensors |= {name: torch.ones(3) for name in unused}
        save_file({name: each.contiguous().clone() for name, each in tensors.items()}, folder / "model.safetensors")
        for name, content in files.items():
            (folder / name).write_text(json.dumps(content))
        self.tokenizer.save_pretrained(folder)
        return self

    def decoder_tensors(self):
        """With a matrix for each projection of each expert."""
        tensors = self.decoder.state_dict()
        for name in [name for name in tensors if re.search(r"\.experts\.\w+_proj$", name)]:
            stem, _, joined = name.removesuffix("_proj").rpartition(".")
            for index, matrix in enumerate(tensors.pop(name)):
                parts = zip(joined.split("_"), matrix.chunk(len(joined.split("_"))), strict=True)
                tensors |= {f"{stem}.{index}.{part}_proj.weight": rows for part, rows in parts}
        return tensors

    def logprobs(self, text, images, output_ids):
        expanded = [self.expand_image(image, number, len(images)) for number, image in enumerate(images)]
        first, *others = text.split(self.marker)
        text = first + "".join(expansion + after for (expansion, _), after in zip(expanded, others, strict=True))
        return self.decode(text, {self.placeholder: [features for _, features in expanded]}, output_ids)

    @torch.no_grad()
    def decode(self, text, features, output_ids):
        """`features` has a list for each placeholder."""
        prompt = self.tokenizer.encode(text)
        embeddings = self.decoder.get_input_embeddings()(torch.tensor(prompt + output_ids[:-1]))
        for placeholder, vectors in features.items():
            if vectors:
                chosen = torch.tensor(prompt) == self.tokenizer.convert_tokens_to_ids(placeholder)
                embeddings[: len(prompt)][chosen] = torch.cat(vectors)
        return prompt, self.decoder(inputs_embeds=embeddings[None]).logits[0, len(prompt) - 1 :].log_softmax(-1)

    def layer_norm(self, name, x, eps):
        gain, bias = self.weight(f"{name}.weight", x.shape[-1], mean=1.0), self.weight(f"{name}.bias", x.shape[-1])
        return functional.layer_norm(x, x.shape[-1:], gain, bias, eps)

    def patches(self, name, pixels, size, width):
        """[rows, columns, width]"""
        kernel = self.weight(f"{name}.weight", width, 3, size, size)
        return functional.conv2d(pixels, kernel, self.weight(f"{name}.bias", width), size).permute(1, 2, 0)

    def two_layers(self, names, x, inner, outputs, approximate="tanh"):
        hidden = functional.gelu(self.linear(names[0], x, inner, True), approximate=approximate)
        return self.linear(names[1], hidden, outputs, True)


def pixels_of(image, mean, deviation):
    return torch.tensor((np.array(image) / 255 - mean) / deviation).float().permute(2, 0, 1)


def attention(queries, keys, values, heads, mask=0):
    """All are [tokens, heads * size]."""
    queries, keys, values = (each.reshape(len(each), heads, -1) for each in (queries, keys, values))
    scores = torch.einsum("qhd,khd->hqk", queries, keys) / queries.shape[-1] ** 0.5 + mask
    return torch.einsum("hqk,khd->qhd", scores.softmax(-1), values).flatten(1)
