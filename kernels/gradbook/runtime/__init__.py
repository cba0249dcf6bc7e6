"""What runs the kernels: launching, the interpreter, offline builds, and cuBLAS with its workarounds."""


class TritonUnusable(RuntimeError):
    """Triton is installed, but cannot run any kernel here. The message says what to do."""
