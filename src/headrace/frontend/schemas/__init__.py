"""JSON Schemas: what a grammar can enforce of one, and the check of a finished reply against the rest."""

from headrace.frontend.schemas.responses import ReplyCheck, ResponseSchemas
from headrace.frontend.schemas.translation import Enforceable, enforceable

__all__ = ["Enforceable", "ReplyCheck", "ResponseSchemas", "enforceable"]
