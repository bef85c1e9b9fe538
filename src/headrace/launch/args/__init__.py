"""Server arguments: resolves the flags and validates them against each other."""
