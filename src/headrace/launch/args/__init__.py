"""Resolves the flags, and checks that they fit each other."""
