"""A file for each family, with its processor and its tower."""
