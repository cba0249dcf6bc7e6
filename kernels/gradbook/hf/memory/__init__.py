"""Holds a decoder's activations to a budget."""
