"""Fetches a request's images and audio, and expands their placeholders."""
