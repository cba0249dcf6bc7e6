"""Every op on ragged shapes: the program that `test_on_a_gpu.py` hands to compute-sanitizer."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from every_op import OPS, OTHER_PATHS, Size, run

aten = torch.ops.aten


class ProductsOnTheHost(TorchDispatchMode):
    """Keeps cuBLAS out. On an H100, CUDA 13.0's racecheck dies in its kernels, even if told to skip them."""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if op.overloadpacket not in (aten.mm, aten.addmm, aten.addmm_):
            return op(*args, **kwargs)
        *added, a, b = (x for x in args if isinstance(x, torch.Tensor))
        result = (a.cpu().float() @ b.cpu().float()).to(a.device)
        if added and kwargs.get("beta", 1):
            result += added[0]
        if op.overloadpacket is aten.addmm_:
            return args[0].copy_(result)
        dtype = args[-1] if isinstance(args[-1], torch.dtype) else a.dtype
        return kwargs["out"].copy_(result) if "out" in kwargs else result.to(dtype)


def main(device="cuda"):
    cases = [(op, 333, Size(264, 4099, 4)) for op in OPS] + [(op, 9, size) for op, size in OTHER_PATHS]
    for op, tokens, size in cases:
        with ProductsOnTheHost():
            results = run(op, op.make(device, torch.bfloat16, tokens, size))
        assert all(x.isfinite().all() for x in results), op.name
    print("finished")
