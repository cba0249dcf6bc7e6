"""Optimizers."""

from gradbook.optim.adamw import AdamW

__all__ = ["AdamW"]
