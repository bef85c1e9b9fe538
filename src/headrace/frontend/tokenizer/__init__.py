"""The tokenizer and the incremental detokenizer."""
