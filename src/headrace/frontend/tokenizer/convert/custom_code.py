"""What the tokenizer classes that publishers ship as code add to their vocabulary files."""

import json
import shutil
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer, processors

from headrace.config.hf_config import GROK_VOCABULARY, read_json
from headrace.errors import StartupError
from headrace.frontend.tokenizer.convert.backends import Added, from_ranks, from_sentencepiece, read_ranks

Config = dict[str, Any]

CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
LEAD = r"[^\r\n\p{L}\p{N}]?"
SIGNS_AND_SPACES = r" ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
NOT_WORDS = rf"\p{{N}}{{1,3}}|{SIGNS_AND_SPACES}"
UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
GLM4_PATTERN = rf"{CONTRACTION}|{LEAD}\p{{L}}+|{NOT_WORDS}"
GROK_PATTERN = rf"{CONTRACTION}|{LEAD}\p{{L}}+|\p{{N}}|{SIGNS_AND_SPACES}"
KIMI_PATTERN = rf"\p{{Han}}+|{LEAD}{UPPER}*{LOWER}+{CONTRACTION}?|{LEAD}{UPPER}+{LOWER}*{CONTRACTION}?|{NOT_WORDS}"
# The publisher writes the last two without brackets, and so they would be found in "philosophy" and "people".
CHATGLM_TOKENS = ("[MASK]", "[gMASK]", "[sMASK]", "<sop>", "<eop>")
CHATGLM_ROLES = ("<|system|>", "<|user|>", "<|assistant|>", "<|observation|>")
GROK_TEMPLATE = r"""
{%- for message in messages -%}
    {%- set speaker = {"system": "System", "user": "Human", "assistant": "Assistant"}[message.role] -%}
    {{- speaker + ": " + (message.content if speaker == "Assistant" else message.content | trim) -}}
    {{- "<|separator|>\n\n" -}}
{%- endfor -%}
{{- "Assistant:" if add_generation_prompt -}}
"""


def llama_like(source: Path, config: Config, added: Added) -> Tokenizer:
    backend = from_sentencepiece(_file(source, "tokenizer.model"), added)
    for name, default in (("bos_token", "<s>"), ("eos_token", "</s>"), ("unk_token", "<unk>")):
        config[name] = config.get(name) or default
    bos, eos = (
        each["content"] if isinstance(each, dict) else each for each in (config["bos_token"], config["eos_token"])
    )
    before, after = [bos] * bool(config.get("add_bos_token", True)), [eos] * bool(config.get("add_eos_token"))
    return _with_special_tokens(backend, before, after)


def chatglm(source: Path, config: Config, added: Added) -> Tokenizer:
    """ChatGLM2 and 3 share a class name. The third has tokens for roles, and stops at another's turn."""
    file = source / "chat_template.jinja"
    template = file.read_text("utf-8-sig") if file.is_file() else config.get("chat_template")
    has_roles = "<|assistant|>" in f"{template}{added}"
    if isinstance(template, str):
        config["chat_template"] = template.replace("[gMASK]sop", "[gMASK]<sop>")
        file.unlink(missing_ok=True)
    if has_roles:
        config["stop_tokens"] = ["<|user|>", "<|observation|>"]
    own = {*CHATGLM_TOKENS, *CHATGLM_ROLES, "sop", "eop"}
    others = {index: token for index, token in added.items() if token["content"] not in own}
    backend = from_sentencepiece(_file(source, "tokenizer.model"), others, CHATGLM_TOKENS + CHATGLM_ROLES * has_roles)
    config["eos_token"] = "</s>"
    return _with_special_tokens(backend, ["[gMASK]", "<sop>"])


def glm4(source: Path, config: Config, added: Added) -> Tokenizer:
    return _with_special_tokens(
        from_ranks(read_ranks(_file(source, "tokenizer.model")), GLM4_PATTERN, added), ["[gMASK]", "<sop>"]
    )


def kimi(source: Path, config: Config, added: Added) -> Tokenizer:
    return from_ranks(read_ranks(_file(source, "tiktoken.model")), KIMI_PATTERN, added)


def grok(source: Path, config: Config, added: Added) -> Tokenizer:
    """The file comes with no config. Its publisher's server supplies the template and the EOS."""
    content = read_json(source / GROK_VOCABULARY)
    try:
        ranks, special = (
            {int(entry["token"]): bytes(iter(entry["bytes"])) for entry in content[kind]}
            for kind in ("regular_tokens", "special_tokens")
        )
        own = {index: {"content": token.decode(), "special": True} for index, token in special.items()}
    except (ValueError, TypeError, KeyError) as error:
        raise StartupError(f"{GROK_VOCABULARY} is malformed ({error!r})") from None
    if content.get("word_split") != "V1":
        raise StartupError(f"{GROK_VOCABULARY} has the word_split {content.get('word_split')}, and only V1 is known")
    config |= {"eos_token": "<|eos|>", "stop_tokens": ["<|separator|>"], "chat_template": GROK_TEMPLATE} | config
    return from_ranks(ranks, content.get("pat_str", GROK_PATTERN), own | dict(added))


# Each may amend the config. A module is named where others use the class's name too.
PUBLISHED: dict[str, Callable[[Path, Config, Added], Tokenizer]] = {
    "BaichuanTokenizer": llama_like,
    "InternLM2Tokenizer": llama_like,
    "ChatGLMTokenizer": chatglm,
    "ChatGLM4Tokenizer": glm4,
    "tokenization_kimi.TikTokenTokenizer": kimi,
    "tokenization_moonshot.TikTokenTokenizer": kimi,
}


def convert_published(source: Path, config: Config, target: Path) -> bool:
    """False if the tokenizer is not one that comes as code."""
    code = config.get("auto_map") or {}
    classes = code.get("AutoTokenizer") if isinstance(code, dict) else code  # the slow one and the fast one
    reference = classes if isinstance(classes, str) else next(filter(None, classes or ()), "")
    name = reference.rpartition("--")[2] or config.get("tokenizer_class") or ""  # a repository may come first
    build = PUBLISHED.get(name) or PUBLISHED.get(name.rpartition(".")[2])
    if (source / GROK_VOCABULARY).is_file():
        build = grok
    if build is None:
        if reference:
            raise StartupError(f"it is the checkpoint's own code ({name}), whose rules are not known")
        return False

    config = read_json(source / "special_tokens_map.json") | config
    try:
        added = {int(index): {"content": token} for token, index in read_json(source / "added_tokens.json").items()}
        declared = (config.get("added_tokens_decoder") or {}).items()
        added |= {int(index): token | {"content": token["content"]} for index, token in declared}
    except (ValueError, TypeError, KeyError, AttributeError) as error:
        raise StartupError(f"its list of added tokens is malformed ({error!r})") from None
    build(source, config, added).save(str(target / "tokenizer.json"), pretty=False)

    settled = ("auto_map", "added_tokens_decoder", "add_bos_token", "add_eos_token")  # tokenizer.json now says these
    config = {key: value for key, value in config.items() if key not in settled}
    (target / "tokenizer_config.json").write_text(json.dumps(config | {"tokenizer_class": "PreTrainedTokenizerFast"}))
    if (source / "chat_template.jinja").is_file():
        shutil.copy(source / "chat_template.jinja", target)
    return True


def _file(source: Path, name: str) -> Path:
    if not (source / name).is_file():
        raise StartupError(f"its class needs {name}")
    return source / name


def _with_special_tokens(backend: Tokenizer, before: Sequence[str], after: Sequence[str] = ()) -> Tokenizer:
    ids = {token: backend.token_to_id(token) for token in (*before, *after)}
    if missing := [token for token, token_id in ids.items() if token_id is None]:
        raise StartupError(f"{missing[0]} has no id")
    single, pair = [*before, "$A", *after], [*before, "$A", "$B", *after]
    backend.post_processor = processors.TemplateProcessing(single=single, pair=pair, special_tokens=list(ids.items()))
    return backend
