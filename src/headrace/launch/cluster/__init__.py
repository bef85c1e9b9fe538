"""Starts and supervises ranks, on one node or on several, with or without Ray."""
