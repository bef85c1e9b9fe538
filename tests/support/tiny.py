"""Tiny checkpoints with random weights, written by transformers. No size is a power of two."""

import json

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers.convert_slow_tokenizer import bytes_to_unicode

transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()

# Ids below 256 are those bytes. A few words and the special tokens follow, and the model has some ids to spare.
WORDS = ["on", "one", "tw", "two", "th"]
BOS, EOS, END_OF_TURN = 261, 262, 263
VOCAB = 270
TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}{{ message.role }}: {{ message.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}assistant: {% endif %}"
)
SHAPE = {
    "vocab_size": VOCAB,
    "hidden_size": 72,
    "intermediate_size": 100,
    "num_hidden_layers": 3,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "max_position_embeddings": 1024,
    "bos_token_id": BOS,
    "eos_token_id": EOS,
}


def byte_tokenizer():
    vocabulary = {character: byte for byte, character in bytes_to_unicode().items()}
    vocabulary |= {word: 256 + index for index, word in enumerate(WORDS)}
    backend = Tokenizer(models.BPE(vocabulary, [(word[:-1], word[-1]) for word in WORDS]))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(["<s>", "</s>", "<|end|>"])
    backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", BOS)])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", chat_template=TEMPLATE
    )


def random_model(model_type="llama", auto_class="AutoModelForCausalLM", **config):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, **SHAPE | config)
    return randomize(getattr(transformers, auto_class).from_config(config))


def randomize(model):
    """Norms and biases are random too, and weights large enough that attention is far from uniform."""
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            inputs = parameter[0].numel() if parameter.ndim > 3 else parameter.shape[-1]  # a convolution's
            if ("norm" in name or name.endswith("LayerNorm.weight")) and parameter.ndim == 1:
                parameter.normal_(1, 0.2)
            else:
                parameter.normal_(0, 0.2 if parameter.ndim == 1 else 1.3 * inputs**-0.5)
        for name, buffer in model.named_buffers():
            if name.endswith("correction_bias"):
                buffer.normal_(0, 0.1)
            elif name.endswith("tid2eid"):
                buffer.copy_(torch.rand(len(buffer), model.config.n_routed_experts).topk(buffer.shape[1]).indices)
    return model.eval()


def save_tiny(folder, model_type="llama", shard_size="1GB", **config):
    model = random_model(model_type, **config)
    model.save_pretrained(folder, max_shard_size=shard_size)
    byte_tokenizer().save_pretrained(folder)
    return model


def edit_json(path, remove=(), **changes):
    content = json.loads(path.read_text()) | changes
    path.write_text(json.dumps({key: value for key, value in content.items() if key not in remove}))


def random_ids(length, seed=0):
    return torch.randint(0, 256, (length,), generator=torch.Generator().manual_seed(seed)).tolist()


def reference_logprobs(model, token_ids):
    """[tokens, vocabulary]: row i is the distribution of token i + 1."""
    with torch.no_grad():
        return model(torch.tensor([token_ids], device=model.device)).logits[0].float().log_softmax(-1).cpu()


def likeliest_continuation(model, prompt, length, sampling):
    """With the penalties and the bias that `sampling` names, straight from their definitions."""
    output, repetition = [], sampling.get("repetition_penalty", 1)
    for _ in range(length):
        with torch.no_grad():
            logits = model(torch.tensor([prompt + output])).logits[0, -1]
        for token in set(output):
            logits[token] = logits[token] / repetition if logits[token] > 0 else logits[token] * repetition
            logits[token] -= sampling.get("frequency_penalty", 0) * output.count(token)
            logits[token] -= sampling.get("presence_penalty", 0)
        for token, bias in sampling.get("logit_bias", {}).items():
            logits[int(token)] += bias
        output.append(int(logits.argmax()))
    return output
