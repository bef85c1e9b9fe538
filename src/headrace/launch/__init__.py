"""Puts the parts together: `Engine`, the command line, and the engine's thread or process."""
