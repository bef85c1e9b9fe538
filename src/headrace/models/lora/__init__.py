"""Reads PEFT's LoRA adapters, and packs them for the device."""
