"""Drafters guess the next tokens. A guess only saves steps: verifying it is sampling, so the text never changes."""

from headrace.drafting.declare import declare_draft_model
from headrace.drafting.drafter import Drafter, DraftModel
from headrace.drafting.nextn import NextN
from headrace.drafting.ngram import NgramDrafter

__all__ = ["DraftModel", "Drafter", "NextN", "NgramDrafter", "declare_draft_model"]
