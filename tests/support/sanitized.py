"""Every op on ragged shapes: the program that `test_on_a_gpu.py` hands to compute-sanitizer."""

import itertools

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from every_op import OPS, OTHER_PATHS, Size, run

aten = torch.ops.aten


def on_host(x):
    return x.cpu().float()


def grouped_product(a, b, ends):
    """Each group is a run of the columns of `a` and the rows of `b`, as in the experts' weight gradient."""
    runs = itertools.pairwise([0, *ends.tolist()])
    return torch.stack([on_host(a[:, start:end]) @ on_host(b[start:end]) for start, end in runs]).to(a)


def scaled_product(a, b, a_scales, b_scales, bias=None, _=None, dtype=None, is_fast=False, out=None):
    result = (on_host(a) * on_host(a_scales)) @ (on_host(b) * on_host(b_scales))
    if bias is not None:
        result += on_host(bias)
    return result.to(a.device, dtype) if out is None else out.copy_(result)


class ProductsOnTheHost(TorchDispatchMode):
    """Keeps library matmuls out. CUDA 13.0's racecheck dies in them on an H100, though it skips them."""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if op.overloadpacket is aten._grouped_mm:
            return grouped_product(*args, **kwargs)
        if op.overloadpacket is aten._scaled_mm:
            return scaled_product(*args, **kwargs)
        if op.overloadpacket not in (aten.mm, aten.addmm, aten.addmm_):
            return op(*args, **kwargs)
        *added, a, b = (x for x in args if isinstance(x, torch.Tensor))
        result = (on_host(a) @ on_host(b)).to(a.device)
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
