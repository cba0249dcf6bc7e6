"""What every op uses: the binding to autograd and the compiler, argument checks, and autocast."""
