"""A watch on the ops that PyTorch runs."""

from torch.utils._python_dispatch import TorchDispatchMode


class Watch(TorchDispatchMode):
    """The shapes of every result, and of each matmul's second operand."""

    def __init__(self):
        super().__init__()
        self.results, self.matmuls = [], []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        self.results.append(tuple(getattr(result, "shape", ())))
        if op.overloadpacket.__name__ in ("mm", "addmm", "addmm_"):
            self.matmuls.append(args[-1].data_ptr())
        return result
