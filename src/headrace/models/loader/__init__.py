"""Reads a checkpoint's tensors into a declared model."""
