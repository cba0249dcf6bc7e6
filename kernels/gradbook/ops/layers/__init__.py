"""Norms, RoPE and gated units."""
