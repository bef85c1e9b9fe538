"""The `headrace` command and its subcommands."""
