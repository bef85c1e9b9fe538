"""Flags, and the JSON files of a checkpoint."""
