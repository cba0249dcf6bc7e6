"""`gradbook bench`: each op's time and memory on a GPU, beside other implementations."""
