"""The projection: every linear layer, in any format, with or without adapters and a gated unit."""
