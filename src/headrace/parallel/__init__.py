"""The ranks that run one model together, and what passes between them."""
