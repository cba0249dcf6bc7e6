"""Losses on logits that exist, and the checks and outputs that all losses share."""
