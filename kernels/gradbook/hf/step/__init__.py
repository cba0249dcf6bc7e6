"""A decoder's training step without its padding (`pack`), and from CUDA graphs (`replay`)."""
