"""Tiny encoders and classifiers, and the files that sentence-transformers keeps beside them."""

import json

import torch
import transformers
from safetensors.torch import save_file
from tokenizers import processors

from tests.support.tiny import BOS, EOS, byte_tokenizer, random_model

TEXTS = ["one", "two and then a good deal more, " * 4, "é", "a third of another length", "x" * 60]


def save_pooling(folder, model_type, auto_class="AutoModel", **config):
    """Its tokenizer ends each text with EOS, and gives a pair's second text token type 1."""
    model = random_model(model_type, auto_class, **config)
    model.save_pretrained(folder)
    backend = byte_tokenizer().backend_tokenizer
    backend.post_processor = processors.TemplateProcessing(
        "<s> $A </s>", "<s> $A </s> $B:1 </s>:1", [("<s>", BOS), ("</s>", EOS)]
    )
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, pad_token="<|end|>")
    tokenizer.save_pretrained(folder)
    return model, tokenizer


def save_modules(folder, pooling, dense=None, normalizes=False, **transformer):
    modules = [("Transformer", "", transformer), ("Pooling", "1_Pooling", pooling)]
    if dense:
        sizes = {"in_features": dense.in_features, "out_features": dense.out_features}
        modules.append(("Dense", "2_Dense", sizes | {"activation_function": "torch.nn.modules.activation.Tanh"}))
    for _, path, config in modules:
        (folder / path).mkdir(exist_ok=True)
        (folder / path / ("config.json" if path else "sentence_bert_config.json")).write_text(json.dumps(config))
    if dense:
        tensors = {f"linear.{name}": each for name, each in dense.state_dict().items()}
        save_file(tensors, folder / "2_Dense/model.safetensors")
    modules += [("Normalize", "3_Normalize", {})] * normalizes
    listed = [{"path": path, "type": f"sentence_transformers.models.{kind}"} for kind, path, _ in modules]
    (folder / "modules.json").write_text(json.dumps(listed))


@torch.no_grad()
def run_alone(model, token_ids, **more):
    return model(
        **{name: torch.tensor([ids], device=model.device) for name, ids in {"input_ids": token_ids, **more}.items()}
    )


def pooled(model, token_ids, mode):
    hidden = run_alone(model, token_ids).last_hidden_state[0].float().cpu()
    weights = torch.arange(1.0, len(hidden) + 1)
    return {
        "cls": hidden[0],
        "mean": hidden.mean(0),
        "lasttoken": hidden[-1],
        "max": hidden.amax(0),
        "root": hidden.sum(0) / len(hidden) ** 0.5,
        "weighted": weights @ hidden / weights.sum(),
    }[mode]


def vectors(replies):
    return torch.tensor([reply["embedding"] for reply in replies])
