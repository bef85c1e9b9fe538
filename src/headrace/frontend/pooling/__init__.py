"""Embedding, classification, scoring and reranking requests."""
