"""Multimodal model families: a file for each, with its processor and its encoder."""
