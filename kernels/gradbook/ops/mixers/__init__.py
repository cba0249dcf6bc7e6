"""Token mixers: the ops in which a token reads other tokens of its sequence."""
