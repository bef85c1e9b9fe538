"""Engine startup: the offline `Engine`, the server's entry point, and the engine core's thread or process."""
