"""The plain kernels that lessons 03 and 08 measure. Every tensor is contiguous, and a row fits in a block."""

import triton
import triton.language as tl


@triton.jit
def copy_kernel(X, Y, n, STRIDE: tl.constexpr, BLOCK: tl.constexpr):
    """Y = X[::STRIDE]. The programs take the blocks in turn, however few programs there are."""
    for block in range(tl.program_id(0), tl.cdiv(n, BLOCK), tl.num_programs(0)):
        i = block * BLOCK + tl.arange(0, BLOCK)
        tl.store(Y + i, tl.load(X + i * STRIDE, i < n), i < n)


@triton.jit
def forward_kernel(X, W, Y, RSTD, width, eps, BLOCK: tl.constexpr):
    row, cols = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    at, mask = row * width + cols, cols < width
    x = tl.load(X + at, mask, other=0.0).to(tl.float32)
    w = tl.load(W + cols, mask, other=0.0).to(tl.float32)
    rstd = tl.rsqrt(tl.sum(x * x, 0) / width + eps)
    tl.store(Y + at, x * rstd * w, mask)
    tl.store(RSTD + row, rstd)


@triton.jit
def one_row(X, RSTD, DY, DX, w, row, cols, width):
    """Store this row of dx, and return the row's term of dw."""
    at, mask = row * width + cols, cols < width
    rstd = tl.load(RSTD + row)
    x_hat = tl.load(X + at, mask, other=0.0).to(tl.float32) * rstd
    dy = tl.load(DY + at, mask, other=0.0).to(tl.float32)
    along = tl.sum(dy * w * x_hat, 0) / width
    tl.store(DX + at, rstd * (dy * w - along * x_hat), mask)
    return dy * x_hat


@triton.jit
def row_backward_kernel(X, W, RSTD, DY, DX, PARTIAL_DW, width, ATOMIC: tl.constexpr, BLOCK: tl.constexpr):
    row, cols = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    w = tl.load(W + cols, cols < width, other=0.0).to(tl.float32)
    term = one_row(X, RSTD, DY, DX, w, row, cols, width)
    if ATOMIC:
        tl.atomic_add(PARTIAL_DW + cols, term, cols < width, sem="relaxed")
    else:
        tl.store(PARTIAL_DW + row * width + cols, term, cols < width)


@triton.jit
def loop_backward_kernel(
    X, W, RSTD, DY, DX, PARTIAL_DW, rows, width, STAGES: tl.constexpr, BLOCK: tl.constexpr
):
    program, cols = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    w = tl.load(W + cols, cols < width, other=0.0).to(tl.float32)
    dw = tl.zeros((BLOCK,), tl.float32)
    for row in tl.range(program, rows, tl.num_programs(0), num_stages=STAGES):
        dw += one_row(X, RSTD, DY, DX, w, row, cols, width)
    tl.store(PARTIAL_DW + program * width + cols, dw, cols < width)
