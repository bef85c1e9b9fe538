"""The types and ranges of request fields. HTTP and Python requests pass through the same ones."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, Self, TypeVar

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    JsonValue,
    StrictInt,
    ValidationError,
    field_validator,
    model_validator,
)

from headrace.contract.errors import RequestError

MAX_SEQUENCES = 4096  # in one call: prompts times n
MAX_MEDIA_BYTES = 1 << 30  # in one call
MAX_STOPS = 32
MAX_STOP_LENGTH = 1024
MAX_TOP_LOGPROBS = 128
MAX_LISTED_TOKENS = 4096  # in stop_token_ids, token_ids_logprob or logit_bias
MAX_GRAMMAR_LENGTH = 1 << 20
MAX_KEYS = 256  # in an object whose fields are known
CONSTRAINTS = ("regex", "json_schema", "ebnf", "structural_tag")
MEDIA_FIELDS = frozenset({"image_data", "audio_data", "video_data"})
TILING_FIELDS = frozenset({
    "min_dynamic_patch", "max_dynamic_patch", "image_max_dynamic_patch", "min_pixels", "max_pixels",
    "mm_processor_kwargs", "images_config",
})  # fmt: skip

Item = TypeVar("Item")
Many = Annotated[list[Item], Field(fail_fast=True)]  # or each of a million wrong items makes an error
TokenIds = Many[StrictInt]
Grammar = Annotated[str, Field(max_length=MAX_GRAMMAR_LENGTH)]
Count = Annotated[int, Field(ge=0, lt=2**31)]
Seed = Annotated[int, Field(ge=-(2**63), lt=2**63)]
TopLogprobs = Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)]
ListedTokens = Annotated[TokenIds, Field(max_length=MAX_LISTED_TOKENS)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
Priority = Annotated[int, Field(ge=-(2**63), lt=2**63)]
HiddenStates = bool | Literal["last"]
Stop = Annotated[str, Field(max_length=MAX_STOP_LENGTH)]


class Fields(BaseModel):
    """A null means the default. A field that is known but not supported is refused, unless it asks for nothing."""

    model_config = ConfigDict(allow_inf_nan=False, defer_build=True)
    nullable: ClassVar[frozenset[str]] = frozenset()
    unsupported: ClassVar[frozenset[str]] = frozenset()

    @model_validator(mode="before")
    @classmethod
    def _screen(cls, raw: Any) -> Any:
        if not isinstance(raw, Mapping):
            return raw
        if len(raw) > MAX_KEYS:
            raise ValueError(f"an object has {len(raw)} keys")
        for name in cls.unsupported.intersection(raw):
            if any(raw[name]) if isinstance(raw[name], list) else raw[name]:
                raise ValueError(f"{name} is not supported")
        return {
            name: value
            for name, value in raw.items()
            if name not in cls.unsupported and (value is not None or name in cls.nullable)
        }


class CommonSampling(Fields):
    """What `sampling_params` and OpenAI's bodies call by the same names."""

    temperature: Annotated[float, Field(ge=0)] = 1.0
    top_k: int = -1
    top_p: Annotated[float, Field(gt=0, le=1)] = 1.0
    min_p: Annotated[float, Field(ge=0, le=1)] = 0.0
    frequency_penalty: Penalty = 0.0
    presence_penalty: Penalty = 0.0
    repetition_penalty: Annotated[float, Field(gt=0, le=2)] = 1.0
    logit_bias: dict[int, float] = {}
    n: Annotated[int, Field(ge=1, le=MAX_SEQUENCES)] = 1
    sampling_seed: Seed | None = None
    stream_interval: Annotated[int, Field(ge=1, lt=2**31)] | None = None
    stop: Annotated[Many[Stop], Field(max_length=MAX_STOPS)] = []
    stop_token_ids: ListedTokens = []
    ignore_eos: bool = False
    no_stop_trim: bool = False
    skip_special_tokens: bool = True
    regex: Grammar = ""
    ebnf: Grammar = ""
    json_schema: Grammar = ""
    structural_tag: Grammar = ""
    stop_regex: Annotated[Many[Stop], Field(max_length=MAX_STOPS)] = []
    custom_params: dict[str, JsonValue] = {}
    return_original_logprob: bool | None = None  # None leaves it to the environment

    @field_validator("stop", "stop_regex", mode="before")
    @classmethod
    def _list_stops(cls, stop: Any) -> Any:
        return [stop] if isinstance(stop, str) else stop

    @field_validator("logit_bias", mode="before")
    @classmethod
    def _bound_biases(cls, biases: Any) -> Any:
        if isinstance(biases, Mapping) and len(biases) > MAX_LISTED_TOKENS:
            raise ValueError(f"it may have at most {MAX_LISTED_TOKENS} entries")
        return biases

    @field_validator("top_k")
    @classmethod
    def _check_top_k(cls, top_k: int) -> int:
        if top_k != -1 and top_k < 1:
            raise ValueError("it must be -1, for no limit, or at least 1")
        return top_k


class SamplingFields(CommonSampling):
    """`sampling_params`"""

    model_config = ConfigDict(extra="forbid")
    nullable = frozenset({"max_new_tokens"})
    unsupported = frozenset({"beam_width"})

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


def parse(model: type[Model], raw: Any) -> Model:
    try:
        return model.model_validate(raw)
    except ValidationError as error:
        raise RequestError(_explain(error)) from None


def _explain(error: ValidationError) -> str:
    # A union fails once for each of its branches. The one that got furthest is the one that was meant.
    problem = max(
        error.errors(include_url=False), key=lambda each: (len(each["loc"]), not each["type"].endswith("_type"))
    )
    path = ".".join(str(part) for part in problem["loc"] if not _names_a_branch(part))
    message = problem["msg"].removeprefix("Value error, ")
    if problem["type"] == "extra_forbidden":
        message = "there is no such field"
    elif problem["type"] == "model_type":
        message = "Input should be an object"
    elif isinstance(problem["input"], int | float | str):
        message += f" (got {problem['input']!a:.60})"
    return f"{path}: {message}" if path else message


def _names_a_branch(part: int | str) -> bool:
    return isinstance(part, str) and (
        "[" in part or part in ("str", "int", "bool", "constrained-int", "constrained-str")
    )
