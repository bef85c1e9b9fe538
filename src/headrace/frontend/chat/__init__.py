"""From a conversation to a prompt, through the chat template."""
