"""What runs the kernels: launching, the interpreter, offline builds, and cuBLAS with its workarounds."""
