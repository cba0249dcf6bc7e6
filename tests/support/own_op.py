"""An op that the course does not contain, `y = w * softmax(x)`, and a switch for each way to get it wrong."""

import torch
import triton
import triton.language as tl

import gradbook as gb

PYTHON_GLOBAL = 1.0


def definition(x, w):
    return w * x.softmax(-1)


def make_inputs(shape):
    return torch.randn(shape, requires_grad=True), torch.randn(shape[-1], requires_grad=True)


@triton.jit
def softmax(X, row, cols, width, BUG: tl.constexpr):
    if BUG == "no other":
        x = tl.load(X + row * width + cols, cols < width).to(tl.float32)
        x = tl.where(cols < width, x, x - 1e30)
    else:
        x = tl.load(X + row * width + cols, cols < width, other=float("-inf")).to(tl.float32)
    e = tl.exp(x if BUG == "overflows" else x - tl.max(x, 0))
    return e / tl.sum(e, 0)


@triton.jit
def forward_kernel(X, W, Y, width, BUG: tl.constexpr, BLOCK: tl.constexpr):
    row, cols = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    y = softmax(X, row, cols, width, BUG) * tl.load(W + cols, cols < width).to(tl.float32)
    if BUG == "wrong value":
        y *= 1.001
    if BUG == "reads a global":
        y *= PYTHON_GLOBAL
    tl.store(Y + row * width + cols, y, cols < (BLOCK if BUG == "no mask" else width))


@triton.jit
def backward_kernel(X, W, DY, DX, PARTIAL, rows, width, BUG: tl.constexpr, BLOCK: tl.constexpr):
    program, cols = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    mask = cols < width
    w, dw = tl.load(W + cols, mask, other=0.0).to(tl.float32), tl.zeros((BLOCK,), tl.float32)
    for row in range(program, rows, tl.num_programs(0)):
        p = softmax(X, row, cols, width, BUG)
        dy = tl.load(DY + row * width + cols, mask, other=0.0).to(tl.float32)
        mean = 0.0 if BUG == "wrong gradient" else tl.sum(dy * w * p, 0)
        tl.store(DX + row * width + cols, p * (dy * w - mean), mask)
        dw += dy * p
        if BUG == "sums in 16 bits":
            dw = dw.to(X.dtype.element_ty).to(tl.float32)
    if BUG == "atomic":
        tl.atomic_add(PARTIAL + cols, dw, mask)
    else:
        tl.store(PARTIAL + program * width + cols, dw, mask)


class WeightedSoftmax(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, w, bug):
        x = x if bug == "strided x" else x.contiguous()
        w = w if bug == "strided w" else w.contiguous()
        width = x.shape[-1]
        rows = len(x) if bug == "matrices only" else x.numel() // width
        block = min(triton.next_power_of_2(width), 1024 if bug == "fixed block" else 2**20)
        y = x.new_empty(x.shape, dtype=torch.float32 if bug == "returns float32" else None)
        gb.launch(forward_kernel, (rows,), x, w, y, width, bug, block)
        ctx.save_for_backward(x, w, *([x.float().exp()] if bug == "saves too much" else []))
        ctx.settings = rows, width, bug, block
        return y

    @staticmethod
    def backward(ctx, dy):
        (x, w, *_), (rows, width, bug, _) = ctx.saved_tensors, ctx.settings
        if not (bug == "strided dy" or (bug == "expanded dy" and 0 in dy.stride())):
            dy = dy.contiguous()
        programs = min(rows, {"large temporary": rows, "sums in 16 bits": 1, "few programs": 4}.get(bug, 128))
        dx = dy if bug == "writes over dy" else x.new_empty(x.shape)
        partial = x.new_zeros((programs, width), dtype=torch.float32)
        gb.launch(backward_kernel, (programs,), x, w, dy, dx, partial, *ctx.settings)
        dw = partial.sum(0)
        if bug == "varies":
            dw *= 1 + 2e-6 * torch.rand_like(dw)
        return dx, dw.to(w.dtype) if ctx.needs_input_grad[0 if bug == "misreads needs" else 1] else None, None


def op(bug=""):
    return lambda x, w: WeightedSoftmax.apply(x, w, bug)
