"""The model's own forward, with its head and loss fused."""
