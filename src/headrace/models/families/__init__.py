"""Model families. Each has up to three files:

- `NAME.py` composes the decoder, under `@family`.
- `NAME.toml` has its `ModelInfo`, which is read without torch.
- `NAME_mm.py` has its multimodal processor and encoder. It is imported only for a model whose `ModelInfo` names it.
"""
