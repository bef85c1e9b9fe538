"""Pydantic types and ranges of request fields, with `sampling_params`. HTTP and `Engine` use the same ones."""

import json
from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import Annotated, Any, ClassVar, Literal, Self, TypeVar

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    JsonValue,
    PositiveInt,
    StrictInt,
    ValidationError,
    ValidationInfo,
    WithJsonSchema,
    model_validator,
)
from pydantic.json_schema import SkipJsonSchema
from pydantic_core import PydanticCustomError

from headrace.errors import RequestError
from headrace.frontend.limits import (
    MAX_BAD_WORDS,
    MAX_GRAMMAR_LENGTH,
    MAX_KEYS,
    MAX_LISTED_TOKENS,
    MAX_MEDIA,
    MAX_NAME_LENGTH,
    MAX_SEQUENCES,
    MAX_STOP_LENGTH,
    MAX_STOPS,
    MAX_TOP_LOGPROBS,
)

CONSTRAINTS = ("regex", "json_schema", "ebnf", "lark", "structural_tag")
MEDIA_FIELDS = frozenset({"image_data", "audio_data", "video_data"})
TILING_FIELDS = frozenset({
    "min_dynamic_patch", "max_dynamic_patch", "image_max_dynamic_patch", "video_max_dynamic_patch", "min_pixels",
    "max_pixels", "mm_processor_kwargs", "media_io_kwargs", "images_config", "video_config", "use_audio_in_video",
})  # fmt: skip
# SGLang's own layers set these, on requests that generate and on those that pool.
INTERNAL_FIELDS = frozenset({"lora_id", "positional_embed_overrides", "background"})
POSITION_FIELDS = dict.fromkeys(("decision_layout", "multi_item_delimiter_indices", "token_indices_to_pool"), ())
NO_WATERMARK: tuple[dict[str, bool], ...] = ({}, {"enabled": False})
QUOTED = 60  # characters of a bad key or value
REMOTE = "remote"  # the context of a body that came over HTTP
MM_ITEM_SCHEMA = {
    "type": ["string", "object", "null"],
    "properties": {"url": {"type": "string"}, "detail": {"enum": ["auto", "low", "high", None]}},
    "required": ["url"],
}


def _bound_batch(raw: Any, info: ValidationInfo) -> Any:
    """Before any entry is looked at. A list of ids is no batch, but one prompt."""
    if info.context == REMOTE and isinstance(raw, list) and len(raw) > MAX_SEQUENCES and not isinstance(raw[0], int):
        sizes = {"entries": len(raw), "most": MAX_SEQUENCES}
        raise PydanticCustomError("batch_size", "it has {entries} entries, and one call may have {most}", sizes)
    return raw


def _bound_media(raw: Any, info: ValidationInfo) -> Any:
    if info.context == REMOTE and isinstance(raw, list):
        count = len(raw) if len(raw) > MAX_MEDIA else sum(len(each) if isinstance(each, list) else 1 for each in raw)
        if count > MAX_MEDIA:
            raise ValueError(f"it has {count} entries, and one call may have {MAX_MEDIA}")
    return raw


def _bound_biases(raw: Any) -> Any:
    if isinstance(raw, Mapping) and len(raw) > MAX_LISTED_TOKENS:
        raise ValueError(f"it has {len(raw)} entries, and may have {MAX_LISTED_TOKENS}")
    return raw


def _or_list(schema: dict[str, Any]) -> dict[str, Any]:
    return {"anyOf": [MM_ITEM_SCHEMA, {"type": "array", "items": schema, "maxItems": MAX_MEDIA}]}


def or_string(kind: Any, expand: Callable[[str], Any], string: Any = str) -> BeforeValidator:
    """For a field of that `kind`, lets such a `string` stand for what `expand` makes of it."""
    return BeforeValidator(lambda raw: expand(raw) if isinstance(raw, str) else raw, string | kind)


Item = TypeVar("Item")
Many = Annotated[list[Item], Field(fail_fast=True)]  # or each of a million wrong items makes an error
Batch = Annotated[Many[Item], BeforeValidator(_bound_batch), Field(json_schema_extra={"maxItems": MAX_SEQUENCES})]
TokenIds = Many[StrictInt]
Name = Annotated[str, Field(max_length=MAX_NAME_LENGTH)]
Media = Annotated[Any, BeforeValidator(_bound_media), WithJsonSchema(_or_list(_or_list(MM_ITEM_SCHEMA)))]
Grammar = Annotated[str, Field(max_length=MAX_GRAMMAR_LENGTH)]
Count = Annotated[int, Field(ge=0, lt=2**31)]
Seed = Annotated[int, Field(ge=-(2**63), lt=2**64)]  # signed or not
TopLogprobs = Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)]
ListedTokens = Annotated[TokenIds, Field(max_length=MAX_LISTED_TOKENS)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
Priority = Annotated[int, Field(ge=-(2**63), lt=2**63)]
Truncation = Literal[-1] | PositiveInt  # the tokens that a prompt may keep; -1 is the context
HiddenStates = bool | Literal["last"]
Stop = Annotated[str, Field(max_length=MAX_STOP_LENGTH)]
StopList = Annotated[Many[Stop], Field(max_length=MAX_STOPS)]
Stops = Annotated[StopList, or_string(StopList, lambda stop: [stop], Stop)]
Biases = Annotated[
    dict[int, float],
    BeforeValidator(_bound_biases),
    Field(json_schema_extra={"propertyNames": {"pattern": "^[0-9]+$"}, "maxProperties": MAX_LISTED_TOKENS}),
]


class Fields(BaseModel):
    """A null means the default. A field that is known but not supported is refused, unless it asks for nothing.

    Both tables of such fields hold for subclasses too, except where one has a field of that name.
    """

    model_config = ConfigDict(allow_inf_nan=False, defer_build=True)
    nullable: ClassVar[frozenset[str]] = frozenset()
    unsupported: ClassVar[frozenset[str]] = frozenset()  # where false, zero or empty asks for nothing
    accepts_only: ClassVar[Mapping[str, tuple[Any, ...]]] = {}  # for the others, what does, beside null

    @classmethod
    def __pydantic_init_subclass__(cls, **options: Any) -> None:
        """Merges both tables with those of the base classes."""
        kinds = [kind for kind in reversed(cls.__mro__) if issubclass(kind, Fields)]
        tables = (kind.accepts_only.items() for kind in kinds)
        cls.accepts_only = MappingProxyType(
            {name: values for table in tables for name, values in table if name not in cls.model_fields}
        )
        cls.unsupported = frozenset(name for kind in kinds for name in kind.unsupported if name not in cls.model_fields)

    @model_validator(mode="before")
    @classmethod
    def _screen(cls, raw: Any) -> Any:
        if not isinstance(raw, Mapping):
            return raw
        if len(raw) > MAX_KEYS:
            raise ValueError(f"an object has {len(raw)} keys, and may have {MAX_KEYS}")
        kept = {}
        for name, value in raw.items():
            if name in cls.unsupported:
                if any(_entries(value)):
                    raise ValueError(f"{name} is not supported")
            elif name in cls.accepts_only:
                accepted = cls.accepts_only[name]
                if any(each is not None and each not in accepted for each in _entries(value)):
                    exception = f", except as {' or '.join(map(json.dumps, accepted))}" if accepted else ""
                    raise ValueError(f"{name} is not supported{exception}")
            elif value is not None or name in cls.nullable:
                kept[name] = value
        return kept


def _entries(value: Any) -> list[Any]:
    """A batch may have a value for each prompt."""
    return value if isinstance(value, list) else [value]


class Verbatim(Fields):
    """Also keeps the object as it came."""

    given: SkipJsonSchema[dict[str, Any]]

    @model_validator(mode="before")
    @classmethod
    def _keep_as_given(cls, raw: Any) -> Any:
        return raw | {"given": raw} if isinstance(raw, dict) else raw


class CommonSampling(Fields):
    """What `sampling_params` and OpenAI's bodies call by the same names."""

    accepts_only = MappingProxyType({"watermark": NO_WATERMARK})

    temperature: Annotated[float, Field(ge=0)] = 1.0
    top_k: Annotated[int, Field(ge=-1)] = -1  # 0, too, is no limit
    top_p: Annotated[float, Field(ge=0, le=1)] = 1.0
    min_p: Annotated[float, Field(ge=0, le=1)] = 0.0
    frequency_penalty: Penalty = 0.0
    presence_penalty: Penalty = 0.0
    repetition_penalty: Annotated[float, Field(gt=0)] = 1.0
    logit_bias: Biases = {}
    allowed_token_ids: Annotated[TokenIds, Field(min_length=1)] | None = None
    bad_words: Annotated[Many[Stop], Field(max_length=MAX_BAD_WORDS)] = []
    max_thinking_tokens: Count | None = None
    n: Annotated[int, Field(ge=1, le=MAX_SEQUENCES)] = 1
    sampling_seed: Seed | None = None
    stream_interval: Annotated[int, Field(ge=1, lt=2**31)] | None = None
    stop: Stops = []
    stop_token_ids: ListedTokens = []
    ignore_eos: bool = False
    no_stop_trim: bool = False
    skip_special_tokens: bool = True
    regex: Grammar = ""
    ebnf: Grammar = ""
    lark: Grammar = ""
    json_schema: Grammar = ""
    structural_tag: Grammar = ""
    stop_regex: Stops = []
    custom_params: dict[str, JsonValue] = {}
    return_original_logprob: bool | None = None  # None leaves it to the environment


class SamplingFields(CommonSampling):
    """`sampling_params`"""

    model_config = ConfigDict(extra="forbid")
    nullable = frozenset({"max_new_tokens"})
    unsupported = frozenset({"ebnf_full_assistant"})
    accepts_only = MappingProxyType({"beam_width": (0, 1)})

    max_new_tokens: Count | None = 128  # None runs to the end of the context
    min_new_tokens: Count = 0
    spaces_between_special_tokens: bool = True  # only slow tokenizers ever add any, here as in transformers

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        if len(self.constraints) > 1:
            raise ValueError(f"{' and '.join(self.constraints)} cannot be set together")
        return self

    @property
    def constraints(self) -> list[str]:
        return [name for name in CONSTRAINTS if getattr(self, name)]


Model = TypeVar("Model", bound=BaseModel)


def parse(model: type[Model], raw: Any, remote: bool = False) -> Model:
    """Only a `remote` caller's batch is bounded: one in this process spends their own memory."""
    try:
        return model.model_validate(raw, context=REMOTE if remote else None)
    except ValidationError as error:
        raise RequestError(_explain(error)) from None


def _explain(error: ValidationError) -> str:
    # A union fails once for each of its branches. The one that got furthest is the one that was meant.
    problem = max(
        error.errors(include_url=False),
        key=lambda each: (each["type"] == "batch_size", len(each["loc"]), not each["type"].endswith("_type")),
    )
    path = ".".join(str(part)[:QUOTED] for part in problem["loc"] if not _names_a_branch(part))
    message = problem["msg"].removeprefix("Value error, ")
    if problem["type"] == "extra_forbidden":
        message = "there is no such field"
    elif problem["type"] == "model_type":
        message = "Input should be an object"
    elif isinstance(problem["input"], int | float | str):
        message += f" (got {problem['input']!a:.{QUOTED}})"
    return f"{path}: {message}" if path else message


def _names_a_branch(part: int | str) -> bool:
    return isinstance(part, str) and (
        "[" in part or part in ("str", "int", "bool", "constrained-int", "constrained-str")
    )
