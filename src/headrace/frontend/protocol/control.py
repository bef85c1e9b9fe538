"""The bodies of control calls, derived from their structs, so that they are validated and described like any other."""

from functools import cache, reduce
from operator import or_
from typing import Annotated, Any, ClassVar, get_args, get_origin

from msgspec import NODEFAULT
from msgspec.structs import fields
from pydantic import Field, create_model

from headrace.contract.control import ControlCall
from headrace.frontend.control import ControlClient
from headrace.frontend.protocol.fields import Fields, Many

BOUNDS = ("gt", "ge", "lt", "le", "min_length", "max_length")  # msgspec and pydantic name these alike


class ControlBody(Fields):
    kind: ClassVar[type[ControlCall[Any]]]

    def call(self) -> Any:
        """An instance of `kind`."""
        call = self.kind(**dict(self))
        call.check()
        return call

    async def run(self, client: ControlClient) -> dict[str, Any]:
        """Returns the fields of the reply, or raises `RequestError`."""
        call: ControlCall[Any] = self.call()
        return call.reply(await client.run(call))


@cache
def body_for(kind: type[ControlCall[Any]]) -> type[ControlBody]:
    declared: dict[str, Any] = {}
    for field in fields(kind):
        default = field.default if field.default_factory is NODEFAULT else field.default_factory()
        declared[field.name] = (_pydantic_type(field.type), ... if field.required else default)
    body = create_model(kind.__name__, __base__=ControlBody, **declared)
    body.kind, body.unsupported, body.accepts_only = kind, kind.unsupported, kind.accepts_only
    return body


def _pydantic_type(annotation: Any) -> Any:
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is Annotated:
        inner, meta = arguments
        return Annotated[inner, Field(**{name: getattr(meta, name) for name in BOUNDS}, **(meta.extra or {}))]
    if origin is list:
        return Many[_pydantic_type(arguments[0])]  # type: ignore[misc]
    if type(None) in arguments:  # an optional
        return reduce(or_, map(_pydantic_type, arguments))
    return annotation
