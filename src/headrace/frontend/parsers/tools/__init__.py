"""The syntaxes of tool calls: how each is parsed, and its grammar."""
