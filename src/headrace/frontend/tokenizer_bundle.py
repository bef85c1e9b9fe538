"""The front end's view of a checkpoint: the tokenizer, the chat template, EOS ids and sampling defaults."""

import logging
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from headrace.config.hf_config import read_config, read_json
from headrace.config.model_info import model_info, named_chat_template
from headrace.config.pooling import read_pooling
from headrace.config.server_args import Flags
from headrace.contract.messages import EngineConfig
from headrace.contract.multimodal import Modality, PlaceholderExpander
from headrace.errors import RequestError, StartupError
from headrace.frontend.chat.prompt import Chat
from headrace.frontend.chat.template_files import choose_templates, saved_templates
from headrace.frontend.multimodal.placeholders import Attachment, Attachments, Prompt
from headrace.frontend.protocol.fields import CommonSampling, parse
from headrace.frontend.tokenizer.convert import with_tokenizer_json
from headrace.frontend.tokenizer.tokenizer import Tokenizer

SPECIAL_TOKENS = ("bos_token", "eos_token", "unk_token", "pad_token", "sep_token", "cls_token", "mask_token")
DEFAULTED = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")
NO_ENCODERS = "it has no multimodal encoders, or they are not loaded (see --enable-multimodal)"

logger = logging.getLogger(__name__)


class TokenizerBundle:
    def __init__(
        self, flags: Flags, model_folder: Path, tokenizer_folder: Path,
        open_expander: Callable[[], PlaceholderExpander] | None = None, trusted: bool = False,
        why_no_media: str = NO_ENCODERS,
    ) -> None:  # fmt: skip
        """Without `open_expander`, a caller who sends media is told `why_no_media`."""
        self.text_only = f"This model takes only text: {why_no_media}."
        self.config = read_config(model_folder, flags.json_model_override_args)
        info = model_info(self.config)
        generation_config = read_json(model_folder / "generation_config.json")
        saved = saved_templates(tokenizer_folder)
        if not flags.skip_tokenizer_init and (converted := with_tokenizer_json(tokenizer_folder)) != tokenizer_folder:
            tokenizer_folder = converted
            saved |= saved_templates(converted)
        tokenizer_config = read_json(tokenizer_folder / "tokenizer_config.json")
        special_tokens = _special_tokens(read_json(tokenizer_folder / "special_tokens_map.json"))
        special_tokens |= _special_tokens(tokenizer_config)

        self.pooling = read_pooling(model_folder, self.config, flags.is_embedding)
        self._tokenizer = None
        if not flags.skip_tokenizer_init:
            self._tokenizer = Tokenizer(tokenizer_folder, tokenizer_config, generates=self.pooling is None)
        self._attachments = None
        if open_expander and self._tokenizer:
            self._attachments = Attachments(flags, self._tokenizer, open_expander, trusted)
        sources = choose_templates(flags.chat_template or (self.pooling.template if self.pooling else None), saved)
        if sources.default is None:
            sources = sources._replace(default=named_chat_template(info.chat_template))
        # Multimodal templates are written for transformers' processors, which add the BOS that the template omits.
        implies_bos = sources.omits_bos or (info.is_multimodal and not self.pooling)
        bos = special_tokens.get("bos_token") if implies_bos else None
        self._chat = None
        if self._tokenizer:
            self._chat = Chat(flags, sources, special_tokens, self._tokenizer, self._attachments, bos, self.text_only)
            if flags.chat_template and self._chat.drops_messages():
                raise StartupError(
                    f"--chat-template {flags.chat_template} leaves the user's message out of the prompt. It must be "
                    "a Jinja template that writes `messages`, or a .json file in SGLang's form."
                )
        self.templated = self._chat if sources.default else None  # unlike `chat`, also if the model generates nothing
        self.chat_defaults = _chat_defaults(generation_config) if flags.sampling_defaults == "model" else {}

        declared = [self.config.get("eos_token_id"), generation_config.get("eos_token_id")]
        if self._tokenizer and "eos_token" in special_tokens:
            declared.append(self._tokenizer.token_id(special_tokens["eos_token"]))
        if self._tokenizer:  # a converted tokenizer lists those that only its publisher's code knew
            declared += map(self._tokenizer.token_id, tokenizer_config.get("stop_tokens") or ())
        listed = (token_id for entry in declared for token_id in (entry if isinstance(entry, list) else [entry]))
        if not isinstance(vocab_size := self.config.get("vocab_size"), int):
            raise StartupError(f"{self.config.get('architectures')} is not supported: config.json has no vocab_size.")
        self.eos_ids = frozenset(token for token in listed if isinstance(token, int) and 0 <= token < vocab_size)
        thinking = self._chat.format.thinking_ids if self._chat else None
        self.engine_config = EngineConfig(
            flags=flags,
            model_folder=str(model_folder),
            tokenizer_folder=str(tokenizer_folder),
            vocab_size=vocab_size,
            eos_ids=sorted(self.eos_ids),
            thinking=thinking,
            pooling=self.pooling,
            takes_media=bool(open_expander),
        )

    @property
    def has_tokenizer(self) -> bool:
        return self._tokenizer is not None

    def open_processor(self) -> PlaceholderExpander | None:
        """The multimodal processor, if the model has one. The first call takes seconds."""
        return self._attachments.expander if self._attachments else None

    def takes(self, modality: Modality) -> bool:
        return self._attachments is not None and self._attachments.takes(modality)

    def fetch(self, prompts: Sequence[Sequence[Attachment]]) -> Sequence[Sequence[Attachment]]:
        """The attachments of all a call's prompts, each with its file."""
        return self._attachments.fetch(prompts) if self._attachments and any(prompts) else prompts

    def bind(self, prompt: str | list[int], attachments: Sequence[Attachment]) -> Prompt:
        if self._attachments is None:
            raise RequestError(self.text_only)
        return self._attachments.bind(prompt, attachments, add_special_tokens=True)

    def bound_by_context(self, context_length: int) -> None:
        if self._tokenizer:
            self._tokenizer.context_length = context_length

    def tokenizer(self, needed_for: str) -> Tokenizer:
        if self._tokenizer is None:
            raise RequestError(f"{needed_for} needs the tokenizer, which --skip-tokenizer-init has left out.")
        return self._tokenizer

    def check_generates(self) -> None:
        if self.pooling:
            routes = "/classify, /v1/classify or /v1/rerank" if self.pooling.classifies else "/v1/embeddings or /encode"
            raise RequestError(f"This model generates no text. Use {routes}.")

    def chat(self) -> Chat:
        self.tokenizer("Chat")
        self.check_generates()
        assert self._chat is not None
        return self._chat


def _special_tokens(config: Mapping[str, Any]) -> dict[str, str]:
    tokens = {name: config[name] for name in SPECIAL_TOKENS if config.get(name)}
    return {name: token["content"] if isinstance(token, dict) else token for name, token in tokens.items()}


def _chat_defaults(generation_config: Mapping[str, Any]) -> dict[str, Any]:
    defaults = {name: generation_config[name] for name in DEFAULTED if generation_config.get(name) is not None}
    if defaults.get("top_k") == 0:  # in transformers, 0 means no limit
        defaults["top_k"] = -1
    try:
        parse(CommonSampling, defaults)
    except RequestError as error:
        raise StartupError(f"generation_config.json, {error}. --sampling-defaults openai ignores it.") from None
    if defaults:
        logger.info("Where a chat request is silent, generation_config.json decides: %s.", defaults)
    return defaults
