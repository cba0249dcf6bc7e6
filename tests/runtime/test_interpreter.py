from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

triton = pytest.importorskip("triton")
tl = pytest.importorskip("triton.language")
private = pytest.importorskip("triton.runtime.interpreter")


@pytest.fixture
def interpreter():
    from gradbook.runtime import interpreter

    return interpreter


@triton.jit
def copy_kernel(X, Y, n, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(Y + i, tl.load(X + i, i < n), i < n)


@triton.jit
def twice(x):
    return 2 * x


@triton.jit
def sum_kernel(X, Y, blocks, BLOCK: tl.constexpr):
    total = 0.0
    for block in range(blocks):
        x = twice(tl.load(X + block * BLOCK + tl.arange(0, BLOCK)))
        total += x.sum() + tl.max(x)
    tl.store(Y, total)


@triton.jit
def product_kernel(A, B, C, SIZE: tl.constexpr):
    at = tl.arange(0, SIZE)[:, None] * SIZE + tl.arange(0, SIZE)[None, :]
    tl.store(C + at, tl.dot(tl.load(A + at), tl.load(B + at)))


@triton.jit
def guarded_kernel(X, Y, LIMIT, n, BLOCK: tl.constexpr):
    i, is_on = tl.arange(0, BLOCK), tl.load(LIMIT) > 0
    tl.store(Y + i, tl.load(X + i, (i < n) & is_on, -1), is_on | (i >= n))


@triton.jit
def failing_kernel(X):
    tl.static_assert(False, "on purpose")


def copied(interpreter, x, dtype):
    y = torch.empty_like(x, dtype=dtype)
    interpreter.interpret(copy_kernel, (1,), x, y, len(x), BLOCK=triton.next_power_of_2(len(x)))
    return y


def test_bfloat16_rounds_as_pytorch_does(interpreter):
    every = torch.arange(-(2**15), 2**15, dtype=torch.int32) << 16
    # Each bfloat16 value; then just below, on and just above the tie with its neighbour.
    x = torch.cat([every + low for low in (0, 0x7FFF, 0x8000, 0x8001)]).view(torch.float32)
    exact = {"rtol": 0, "atol": 0, "equal_nan": True}
    torch.testing.assert_close(copied(interpreter, x, torch.bfloat16), x.bfloat16(), **exact)
    torch.testing.assert_close(
        copied(interpreter, x.bfloat16(), torch.float32), x.bfloat16().float(), **exact
    )


def test_bfloat16_products_sum_in_float32(interpreter):
    a, b, c = torch.randn(16, 16).bfloat16(), torch.randn(16, 16).bfloat16(), torch.empty(16, 16)
    interpreter.interpret(product_kernel, (1,), a, b, c, SIZE=16)
    torch.testing.assert_close(c, a.float() @ b.float())


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64, torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize(("limit", "expected"), [(1, [5, 6, -1, -1]), (0, [0, 0, -1, -1])])
def test_a_comparison_of_scalars_can_be_part_of_a_mask(interpreter, dtype, limit, expected):
    x, y = torch.tensor([5.0, 6.0]), torch.zeros(4)
    interpreter.interpret(guarded_kernel, (1,), x, y, torch.tensor(limit, dtype=dtype), 2, BLOCK=4)
    assert y.tolist() == expected


def summed(interpreter, x):
    y = torch.empty(1)
    interpreter.interpret(sum_kernel, (1,), x, y, len(x) // 4, BLOCK=4)
    return y.item()


def test_helpers_methods_and_loops_run(interpreter):
    assert summed(interpreter, torch.arange(8.0)) == 2 * (28 + 3 + 7)


def test_watch_reports_unmasked_accesses_until_its_block_ends(interpreter):
    x, y, seen = torch.ones(6), torch.empty(6, dtype=torch.float16), []
    with interpreter.watch(seen.append):
        interpreter.interpret(copy_kernel, (2,), x, y, 6, BLOCK=4)
    copied(interpreter, x, torch.float32)
    assert [(a.kind, a.program[0], len(a.addresses), a.itemsize) for a in seen] == [
        ("load", 0, 4, 4),
        ("store", 0, 4, 2),
        ("load", 1, 2, 4),
        ("store", 1, 2, 2),
    ]
    assert seen[-1].addresses.tolist() == [y[4:].data_ptr(), y[5:].data_ptr()]


def patchable():
    owners = [
        tl,
        tl.core,
        tl.math,
        tl.tensor,
        tl.dtype,
        triton.JITFunction,
        private,
        private.InterpreterBuilder,
    ]
    members = {(owner, name): getattr(owner, name) for owner in owners for name in vars(owner)}
    return {key: member for key, member in members.items() if callable(member)}


def test_every_patch_is_undone_even_after_a_failure(interpreter):
    before, options = patchable(), private.interpreter_builder.options
    with interpreter.watch(lambda access: None):
        summed(interpreter, torch.ones(4))
        with pytest.raises(Exception, match="on purpose"):
            interpreter.interpret(failing_kernel, (1,), torch.ones(1))
    after = patchable()
    assert [key for key, member in before.items() if after.get(key) != member] == []
    assert private.interpreter_builder.options is options


def test_a_kernel_still_compiles_after_it_was_interpreted(interpreter):
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource

    from gradbook.runtime.options import pinned

    summed(interpreter, torch.ones(4))
    signature = {"X": "*fp32", "Y": "*fp32", "blocks": "i32", "BLOCK": "constexpr"}
    with triton.knobs.compilation.scope():
        triton.knobs.compilation.always_compile = True
        source = ASTSource(sum_kernel, signature, {"BLOCK": 4})
        kernel = triton.compile(source, GPUTarget("cuda", 90, 32), pinned({}))
    assert "ld.global" in kernel.asm["ptx"]


def test_threads_take_turns(interpreter):
    before = patchable()
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda n: summed(interpreter, torch.full((32,), float(n))), range(12)))
    assert results == [2 * (32 + 8) * n for n in range(12)]
    assert before.items() <= patchable().items()
