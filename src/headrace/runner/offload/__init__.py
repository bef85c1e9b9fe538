"""KV offload for the hierarchical cache and PD disaggregation: copies pages between device and host memory."""
