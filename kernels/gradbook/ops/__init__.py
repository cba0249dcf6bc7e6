"""The public functions. Each checks its arguments, chooses a backend and joins its code to autograd."""
