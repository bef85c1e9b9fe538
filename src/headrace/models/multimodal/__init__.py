"""Multimodal processors and encoders, mostly from transformers. Importing this imports that, which takes seconds."""

from headrace.models.multimodal.encoder import MultiModalEncoder
from headrace.models.multimodal.registry import load_encoder, open_processor

__all__ = ["MultiModalEncoder", "load_encoder", "open_processor"]
