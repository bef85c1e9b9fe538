"""The tokenizer, and when it adds BOS and EOS."""

import json

import pytest
import tokenizers
import transformers

from headrace.config.server_args import Flags
from headrace.errors import RequestError
from headrace.frontend.protocol.chat import Conversation
from headrace.frontend.tokenizer.tokenizer import Tokenizer
from headrace.frontend.tokenizer_bundle import TokenizerBundle

BOS, EOS = "<｜begin▁of▁sentence｜>", "<｜end▁of▁sentence｜>"
BOS_ID, EOS_ID = 256, 257


def save_tokenizer(folder, file_adds_bos=False, **config):
    """Bytes for tokens, laid out as DeepSeek-V3's is: a Llama class over byte-level BPE."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({each: at for at, each in enumerate(alphabet)}, []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.add_special_tokens([BOS, EOS])
    backend.post_processor = tokenizers.processors.ByteLevel()
    if file_adds_bos:
        backend.post_processor = tokenizers.processors.TemplateProcessing(f"{BOS} $A", None, [(BOS, BOS_ID)])
    backend.save(str(folder / "tokenizer.json"))
    bos_token = {"__type": "AddedToken", "content": BOS}
    config = {"tokenizer_class": "LlamaTokenizerFast", "bos_token": bos_token, "eos_token": EOS} | config
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return config


@pytest.mark.parametrize("file_adds_bos", [False, True])
@pytest.mark.parametrize("add_bos_token", [False, True])
@pytest.mark.parametrize("add_eos_token", [False, True])
def test_the_config_decides_on_bos_and_eos(tmp_path, file_adds_bos, add_bos_token, add_eos_token):
    """transformers 5 drops these settings from a config, and does as transformers 4 did if it is handed them."""
    settings = {"add_bos_token": add_bos_token, "add_eos_token": add_eos_token}
    ours = Tokenizer(tmp_path, save_tokenizer(tmp_path, file_adds_bos, **settings), generates=False)
    theirs = transformers.PreTrainedTokenizerFast(
        tokenizer_file=str(tmp_path / "tokenizer.json"), bos_token=BOS, eos_token=EOS, **settings
    )
    assert ours.encode("a b") == theirs.encode("a b")
    assert (BOS_ID in ours.encode("a"), EOS_ID in ours.encode("a")) == (add_bos_token, add_eos_token)
    pair = tuple(ours.encode_each(["a", "b"], cut=False))
    if (file_adds_bos, False) != (add_bos_token, add_eos_token):
        assert ours.special_tokens_for(2).around(pair, None).token_ids == theirs.encode("a", "b")


def test_the_config_adds_no_eos_to_a_prompt_that_is_to_be_continued(tmp_path):
    ours = Tokenizer(tmp_path, save_tokenizer(tmp_path, add_bos_token=True, add_eos_token=True))
    assert ours.encode("a") == [BOS_ID, *transformers.AutoTokenizer.from_pretrained(tmp_path).encode("a")]
    assert EOS_ID not in ours.encode("a")


@pytest.mark.parametrize("file_adds_bos", [False, True])
@pytest.mark.parametrize("config", [{}, {"tokenizer_class": "Qwen2Tokenizer", "add_bos_token": True}])
def test_the_file_decides_if_the_config_is_silent_or_its_class_has_no_such_setting(tmp_path, file_adds_bos, config):
    ours = Tokenizer(tmp_path, save_tokenizer(tmp_path, file_adds_bos, **config))
    assert ours.encode("a") == tokenizers.Tokenizer.from_file(str(tmp_path / "tokenizer.json")).encode("a").ids


@pytest.mark.parametrize("architecture", ["DeepseekV3ForCausalLM", "Gemma3ForConditionalGeneration"])
def test_a_chat_has_one_bos(tmp_path, architecture):
    save_tokenizer(tmp_path, add_bos_token=True, chat_template="{{ bos_token }}{{ messages[0].content }}")
    (tmp_path / "config.json").write_text(json.dumps({"vocab_size": 258, "architectures": [architecture]}))
    chat = TokenizerBundle(Flags(model_path=str(tmp_path)), tmp_path, tmp_path).chat()
    prompt, _ = chat.prepare(Conversation(messages=[{"role": "user", "content": "a"}]), None, [])
    assert prompt.token_ids[0] == BOS_ID and len(prompt.token_ids) == 2


def test_only_the_start_of_a_prompt_far_past_the_context_is_read(tmp_path):
    """A lone surrogate would be refused as such, if it were reached."""
    tokenizer = Tokenizer(tmp_path, save_tokenizer(tmp_path))
    tokenizer.context_length = 2048
    text = "some words " * 2000
    with pytest.raises(RequestError, match="context length is 2048 tokens, but the text has over 4096"):
        tokenizer.fit(text + "\ud800", cut=False)
    assert tokenizer.encode(tokenizer.fit(text + "\ud800", cut=True))[:2048] == tokenizer.encode(text)[:2048]
    assert tokenizer.fit(BOS * 2048, cut=False) == BOS * 2048
