"""The model families: one file for each, or for a few related ones. Every file here is imported automatically."""
