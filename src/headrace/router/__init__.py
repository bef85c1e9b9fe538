"""Spreads requests over several engines."""
