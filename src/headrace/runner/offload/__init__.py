"""Copies KV pages between the device and host memory."""
