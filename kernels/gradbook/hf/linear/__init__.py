"""Describes a model's linear layers, with PEFT's adapters and the weights' formats, and runs them."""
