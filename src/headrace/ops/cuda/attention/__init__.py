"""Paged attention for decode, prefill and shared prefixes."""
