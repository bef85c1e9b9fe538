"""Speculative decoding: drafters propose tokens. Verification is ordinary sampling, so the output never changes."""

from headrace.speculative.base import Drafter, DraftModel
from headrace.speculative.mtp import MTP
from headrace.speculative.ngram import NgramDrafter
from headrace.speculative.registry import declare_draft_model

__all__ = ["MTP", "DraftModel", "Drafter", "NgramDrafter", "declare_draft_model"]
