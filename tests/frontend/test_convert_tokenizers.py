"""Conversion of SentencePiece and tiktoken tokenizers to tokenizer.json."""

import base64
import io
import json
import random
import re
import subprocess
import sys
from pathlib import Path

import pytest
import sentencepiece
import tiktoken
import transformers
from tiktoken._educational import bpe_train
from transformers.convert_slow_tokenizer import bytes_to_unicode

from headrace import StartupError
from headrace.config.server_args import Flags
from headrace.frontend.protocol.chat import Conversation
from headrace.frontend.tokenizer_bundle import TokenizerBundle
from tests.support.engines import greedy, open_engine
from tests.support.rotation import slow_except
from tests.support.tiny import random_model

CORPUS = [
    "The people like philosophy, and it's what they've READ in 2024 or 1234567.",
    "你好世界，这是一个测试。中文and English混在一起 naïve café HTTPServer camelCase",
    "def add(one, two):\n    return one + two  # the sum\n\n\tprint(add(12, 345))",
]
CHARACTERS = "".join(CORPUS) + "🙂Ωｆ\r"
TEXTS = [*CORPUS, "", " one", "two  ", "a<keep>b <keep> c"]
TEXTS += ["".join(random.Random(seed).choices([*CHARACTERS, *" ".join(CORPUS).split()], k=30)) for seed in range(200)]
PIECES = 400
OTHERS = r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
GLM4 = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|" + OTHERS
GROK = GLM4.replace("{1,3}", "")
KIMI_WORD = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]%s"
    r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]%s(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
)
KIMI = "|".join([r"[\p{Han}]+", KIMI_WORD % ("*", "+"), KIMI_WORD % ("+", "*"), OTHERS])


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    (folder := tmp_path / "model").mkdir()
    (folder / "config.json").write_text('{"vocab_size": 500}')
    return folder


def configure(folder, name, added=None, **config):
    """A name with a module is the checkpoint's own code, which must never run."""
    module, _, config["tokenizer_class"] = name.rpartition(".")
    if module:
        config["auto_map"] = {"AutoTokenizer": [name, None]}
        (folder / f"{module}.py").write_text("raise SystemExit('it ran')")
    if added:
        config["added_tokens_decoder"] = {index: {"content": text, "special": True} for index, text in added.items()}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))


def train_pieces(path, **changes):
    options = {
        "model_type": "bpe",
        "vocab_size": PIECES,
        "byte_fallback": True,
        "normalization_rule_name": "identity",
        "remove_extra_whitespaces": False,
        "allow_whitespace_only_pieces": True,
    }
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(CORPUS), model_writer=model, minloglevel=2, num_threads=1, **options | changes
    )
    path.write_bytes(model.getvalue())
    return sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())


def made_up_ranks():
    """Its merges cross the pattern's splits, so a wrong pattern shows. No merge leads to the last token."""
    return bpe_train(" ".join(CORPUS), PIECES - 1, r"[\s\S]{1,12}", visualise=None) | {b" philosophy": PIECES - 1}


def save_groks(folder, pattern=GROK, **changes):
    """Special tokens come before the others and after them."""
    ranks = {token: rank + 7 for token, rank in made_up_ranks().items()}
    special = {"<|pad|>": 0, "<|separator|>": 1, "<|eos|>": 2, "<|reserved_3|>": 3, "<|control1|>": PIECES + 7}
    content = {
        "regular_tokens": [{"bytes": list(token), "token": rank} for token, rank in reversed(ranks.items())],
        "special_tokens": [{"bytes": list(token.encode()), "token": rank} for token, rank in special.items()],
        "word_split": "V1",
    }
    (folder / "tokenizer.tok.json").write_text(json.dumps(content | changes))
    return tiktoken.Encoding("tiny", pat_str=pattern, mergeable_ranks=ranks, special_tokens=special)


def train_ranks(path, pattern):
    ranks = made_up_ranks()
    path.write_bytes(b"".join(b"%s %d\n" % (base64.b64encode(token), rank) for token, rank in ranks.items()))
    return tiktoken.Encoding("tiny", pat_str=pattern, mergeable_ranks=ranks, special_tokens={})


def load(folder, **flags):
    return TokenizerBundle(Flags(model_path=str(folder), **flags), folder, folder)


def assert_encodes_like(reference, folder, before=(), after=(), texts=TEXTS, **flags):
    tokenizer = load(folder, **flags).tokenizer("")
    for text in texts:
        assert tokenizer.encode(text) == [*before, *reference.encode(text), *after], text
    return tokenizer


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"add_dummy_prefix": False, "split_digits": True},
        {"user_defined_symbols": ["<keep>", "\n", "▁▁▁▁", "▁▁"]},
        {"normalization_rule_name": "nmt_nfkc", "remove_extra_whitespaces": True},
    ],
    ids=["like Llama's", "no prefix space", "user-defined pieces", "normalised"],
)
def test_a_publishers_sentencepiece_model_gives_sentencepieces_ids_and_text(folder, options):
    reference = train_pieces(folder / "tokenizer.model", **options)
    configure(folder, "tokenization_baichuan.BaichuanTokenizer", add_bos_token=False)
    tokenizer = assert_encodes_like(reference, folder)
    for text in CORPUS:
        assert tokenizer.decode(reference.encode(text)) == reference.decode(reference.encode(text))


def test_internlm2_adds_a_bos_and_its_chat_tokens_take_the_place_of_pieces(folder):
    reference = train_pieces(folder / "tokenizer.model", user_defined_symbols=["[UNUSED_TOKEN_145]"])
    configure(folder, "tokenization_internlm2.InternLM2Tokenizer", {3: "<|im_end|>"})
    tokenizer = assert_encodes_like(reference, folder, before=[1])
    assert tokenizer.encode("one<|im_end|>two</s>") == [1, *reference.encode("one"), 3, *reference.encode("two"), 2]
    assert load(folder).eos_ids == {2}


def test_chatglms_tokens_follow_the_pieces_and_are_not_found_inside_words(folder):
    reference = train_pieces(folder / "tokenizer.model")
    prefix, user, observation = [PIECES + 1, PIECES + 3], PIECES + 6, PIECES + 8
    configure(folder, "tokenization_chatglm.ChatGLMTokenizer")
    assert_encodes_like(reference, folder, prefix, texts=[*CORPUS, "sop eop", "<|user|>"])

    template = "[gMASK]sop<|user|>{{ messages[0].content }}<|assistant|>"
    configure(folder, "tokenization_chatglm.ChatGLMTokenizer", {PIECES + 3: "sop"}, chat_template=template)
    bundle = load(folder)
    converted = transformers.AutoTokenizer.from_pretrained(bundle.engine_config.tokenizer_folder)
    prompt = converted.apply_chat_template([{"role": "user", "content": "philosophy"}], tokenize=False)
    assert bundle.tokenizer("").encode(prompt, False) == [*prefix, user, *reference.encode("philosophy"), PIECES + 7]
    assert bundle.eos_ids == {2, user, observation}


def test_glm4s_ranks_give_tiktokens_ids_after_its_prefix(folder):
    reference = train_ranks(folder / "tokenizer.model", GLM4)
    configure(folder, "tokenization_chatglm.ChatGLM4Tokenizer", {PIECES + 2: "[gMASK]", PIECES + 4: "<sop>"})
    assert_encodes_like(reference, folder, [PIECES + 2, PIECES + 4])


def test_kimis_ranks_give_tiktokens_ids_and_its_special_tokens_keep_theirs(folder):
    reference = train_ranks(folder / "tiktoken.model", KIMI)
    configure(folder, "tokenization_kimi.TikTokenTokenizer", {PIECES: "[BOS]", PIECES + 9: "[EOS]"}, eos_token="[EOS]")
    tokenizer = assert_encodes_like(reference, folder)
    assert tokenizer.encode("[BOS]one[EOS]") == [PIECES, *reference.encode("one"), PIECES + 9]
    assert tokenizer.vocabulary()[:PIECES] == [reference.decode_single_token_bytes(each) for each in range(PIECES)]
    assert load(folder).eos_ids == {PIECES + 9}


@pytest.mark.parametrize("own", [{}, {"pat_str": GLM4}], ids=["usual pattern", "own pattern"])
def test_groks_file_gives_tiktokens_ids_and_bytes(folder, own):
    reference = save_groks(folder, own.get("pat_str", GROK), **own)
    tokenizer, marked = assert_encodes_like(reference, folder), "<|pad|>one<|control1|> two<|eos|>"
    assert tokenizer.encode(marked) == reference.encode(marked, allowed_special="all")
    assert tokenizer.vocabulary()[7:-1] == reference.decode_tokens_bytes(range(7, PIECES + 7))


def test_a_conversion_that_was_cut_short_is_made_again(folder, tmp_path):
    reference = save_groks(folder)
    load(folder)
    [cached] = (tmp_path / "cache").rglob("tokenizer.json")
    cached.write_bytes(cached.read_bytes()[:1000])
    assert_encodes_like(reference, folder)


def test_grok_chats_in_its_publishers_format_and_stops_at_the_end_of_a_turn(folder):
    save_groks(folder)
    turns = [("system", " Be brief. "), ("user", "One?\n"), ("assistant", "Two. "), ("user", "Three?")]
    bundle, messages = load(folder), [{"role": role, "content": content} for role, content in turns]
    spoken = ["System: Be brief.", "Human: One?", "Assistant: Two. ", "Human: Three?", "Assistant:"]
    assert bundle.chat().render(Conversation(messages=messages)) == "<|separator|>\n\n".join(spoken)
    assert bundle.eos_ids == {1, 2}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"word_split": "V2"}, "word_split V2"),
        ({"special_tokens": [{"bytes": 5, "token": 0}]}, "malformed"),
        ({"regular_tokens": []}, "lacks a token"),
        ({"pat_str": "("}, "pattern"),
    ],
)
def test_a_file_of_groks_that_cannot_be_followed_is_refused(folder, changes, message):
    save_groks(folder, **changes)
    with pytest.raises(StartupError, match=message):
        load(folder)


@pytest.mark.parametrize("config", slow_except([{}, {"add_bos_token": True, "legacy": False}], {}))
def test_llamas_sentencepiece_model_gives_sentencepieces_ids(folder, config):
    reference = train_pieces(folder / "tokenizer.model")
    configure(folder, "LlamaTokenizer", **config)
    # transformers puts no second space before a text that starts with one.
    assert_encodes_like(reference, folder, [1], texts=[text for text in TEXTS if not text.startswith(" ")])


@pytest.mark.slow
def test_xlm_robertas_ids_are_sentencepieces_plus_one(folder):
    options = {"normalization_rule_name": "nmt_nfkc", "remove_extra_whitespaces": True, "byte_fallback": False}
    reference = train_pieces(folder / "sentencepiece.bpe.model", model_type="unigram", vocab_size=80, **options)
    (folder / "config.json").write_text('{"vocab_size": 500, "model_type": "xlm-roberta"}')
    tokenizer = load(folder, is_embedding=True).tokenizer("")
    for text in CORPUS[:2]:
        assert tokenizer.encode(text) == [0, *(each + 1 for each in reference.encode(text)), 2]


@pytest.mark.slow
def test_a_word_list_is_read_as_berts(folder):
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "one", "##s", "two", "!"]
    (folder / "vocab.txt").write_text("\n".join(words))
    configure(folder, "BertTokenizer", do_lower_case=True)
    assert load(folder, is_embedding=True).tokenizer("").encode("Ones two three!") == [2, 5, 6, 7, 1, 8, 3]


def test_merges_are_converted_once_and_the_front_end_imports_no_torch(folder):
    vocabulary = {character: byte for byte, character in bytes_to_unicode().items()}
    (folder / "vocab.json").write_text(json.dumps(vocabulary | {"on": 256, "one": 257, "<|endoftext|>": 258}))
    (folder / "merges.txt").write_text("#version: 0.2\no n\non e\n")
    (folder / "config.json").write_text('{"vocab_size": 500, "model_type": "gpt2"}')
    (folder / "transformers.py").write_text("raise SystemExit('it ran')")
    script = (
        "import pathlib, sys; from headrace.frontend.tokenizer.convert import with_tokenizer_json;"
        "print(with_tokenizer_json(pathlib.Path())); assert not {'torch', 'transformers'} & sys.modules.keys()"
    )
    made = subprocess.check_output([sys.executable, "-P", "-c", script], cwd=folder, text=True).strip()
    stamp = Path(made).stat().st_mtime_ns
    bundle = load(folder)
    assert (bundle.engine_config.tokenizer_folder, Path(made).stat().st_mtime_ns) == (made, stamp)
    assert bundle.tokenizer("").encode("one on<|endoftext|>") == [257, 32, 256, 258]
    assert bundle.eos_ids == {258}


def test_changed_files_are_converted_anew(folder):
    configure(folder, "tokenization_internlm2.InternLM2Tokenizer")
    for size in (PIECES, PIECES - 30):
        assert_encodes_like(train_pieces(folder / "tokenizer.model", vocab_size=size), folder, [1], texts=CORPUS)


@pytest.mark.parametrize("kind", ["pieces", "ranks"])
def test_an_engine_follows_a_grammar_with_a_converted_tokenizer(folder, kind, monkeypatch):
    monkeypatch.undo()  # in an empty XDG_CACHE_HOME, the kernels would be built again
    monkeypatch.setattr("headrace.frontend.tokenizer.convert.cache_folder", lambda: folder.parent / "cache")
    random_model(vocab_size=PIECES + 5, bos_token_id=1, eos_token_id=PIECES).save_pretrained(folder)
    if kind == "pieces":
        train_pieces(folder / "tokenizer.model", user_defined_symbols=["<keep>"])
        configure(folder, "tokenization_internlm2.InternLM2Tokenizer", {PIECES: "<|end|>"})
    else:
        train_ranks(folder / "tiktoken.model", KIMI)
        configure(folder, "tokenization_kimi.TikTokenTokenizer", {PIECES: "<|end|>"})
    pattern = "the people (like|read) 你好[0-9]{3}"
    with open_engine(folder) as engine:
        reply = engine.generate("one two", greedy(40, regex=pattern, ignore_eos=False))
    assert re.fullmatch(pattern, reply["text"])


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("tokenization_own.TikTokenTokenizer", "the checkpoint's own code"),
        ("UnheardOfTokenizer", "transformers has no UnheardOfTokenizer"),
        pytest.param("GPT2Tokenizer", "cannot be converted", marks=pytest.mark.slow),
        ("tokenization_kimi.TikTokenTokenizer", "needs tiktoken.model"),
        ("tokenization_chatglm.ChatGLM4Tokenizer", "no file of tiktoken ranks"),
        ("tokenization_chatglm.ChatGLMTokenizer", "no SentencePiece model"),
    ],
)
def test_what_cannot_be_converted_is_refused_with_a_way_out(folder, name, message):
    (folder / "tokenizer.model").write_bytes(b"version https://git-lfs")
    configure(folder, name)
    with pytest.raises(StartupError, match=f"{message}.*--tokenizer-path"):
        load(folder, trust_remote_code=True)
    assert not list((folder.parent / "cache/headrace/tokenizers").iterdir())
    assert not load(folder, skip_tokenizer_init=True).has_tokenizer


def test_a_missing_package_is_named(folder, monkeypatch):
    train_pieces(folder / "tokenizer.model")
    configure(folder, "tokenization_internlm2.InternLM2Tokenizer")
    monkeypatch.setitem(sys.modules, "sentencepiece", None)
    with pytest.raises(StartupError, match="pip install sentencepiece protobuf"):
        load(folder)
