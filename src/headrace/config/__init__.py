"""Configuration: the server arguments, and the JSON files of a checkpoint."""
