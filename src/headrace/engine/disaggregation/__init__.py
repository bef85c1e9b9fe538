"""Prefill-decode disaggregation: the KV connector's two sides."""
