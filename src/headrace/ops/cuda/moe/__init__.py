"""Fused MoE: top-k routing and grouped GEMMs."""
