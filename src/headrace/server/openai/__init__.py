"""OpenAI's completion, chat and embedding routes."""
