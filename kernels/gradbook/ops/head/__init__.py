"""Losses that include the last matmul, and so never make the whole logits."""
