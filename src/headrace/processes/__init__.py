"""Child processes: starting and watching one, the channel to it, and sandboxes."""
