"""The model loader: reads a checkpoint's tensors into a declared model."""
