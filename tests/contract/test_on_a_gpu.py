"""What only a GPU can show: graphs, streams, waiting, races, leaks and sizes."""

import gc
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import gradbook as gb
from every_op import OPS, Size, assert_same_bits, every_op, run, upstream_for
from gradbook.backends import implementation
from gradbook_reference import planner

pytestmark = pytest.mark.gpu

BF16 = torch.bfloat16
RAGGED = {"dtype": BF16, "tokens": 333, "size": Size(264, 4099, 4)}
ROOT = Path(__file__).parents[2]


def python(script, *before):
    paths = [str(ROOT / folder) for folder in ("kernels", "reference", "tests/support")]
    command = [*before, sys.executable, "-c", f"import sys; sys.path[:0] = {paths}\n{script}"]
    return subprocess.run(command, capture_output=True, text=True, check=False)


CAPTURE_AFTER_ONE_CALL = """
import torch, triton
from every_op import OPS, Size, run, upstream_for

def refuse(**compiling):
    raise AssertionError(f"the capture compiles {compiling['repr']}")

for op in [op for op in OPS if "target" in op.inputs and op.has_products]:
    inputs = op.make("cuda", torch.bfloat16, 333, Size(264, 4099, 4))
    upstream, side = upstream_for(op(*[x.detach() for x in inputs])), torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        run(op, inputs, upstream)
    triton.knobs.runtime.jit_cache_hook = refuse
    with torch.cuda.graph(torch.cuda.CUDAGraph(), stream=side):
        run(op, inputs, upstream)
    triton.knobs.runtime.jit_cache_hook = None
"""


def test_capturing_a_head_needs_no_kernel_that_its_warm_up_did_not_build():
    """In a fresh process, since any other test may have built one."""
    result = python(CAPTURE_AFTER_ONE_CALL)
    assert result.returncode == 0, result.stderr


@every_op
def test_a_graph_replays_on_new_data(op):
    inputs = op.make("cuda", **RAGGED)
    upstream, side = upstream_for(op(*[x.detach() for x in inputs])), torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        run(op, inputs, upstream)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=side):
        results = run(op, inputs, upstream)
    fresh = op.make("cuda", **RAGGED)
    with torch.no_grad():
        for old, new, kind in zip(inputs, fresh, op.inputs, strict=True):
            if kind in ("target", "ids"):  # other tokens are ignored, and another number of them
                new.clamp_(min=1)[1, 100:] = -100
            old.copy_(new)
    graph.replay()
    # A graph works on ignored tokens too, so the library's products may sum in another order.
    for got, want in zip(results, run(op, fresh, upstream), strict=True):
        ulps = 2 if op.has_products else 0
        torch.testing.assert_close(got, want, rtol=0, atol=ulps * 2**-8 * want.abs().max().item())


@every_op
def test_the_only_wait_is_for_the_count_of_tokens(op, monkeypatch):
    inputs, waits = op.make("cuda", **RAGGED), []
    upstream = upstream_for(op(*inputs))
    run(op, inputs, upstream)
    wait = torch.cuda.Event.synchronize
    monkeypatch.setattr(torch.cuda.Event, "synchronize", lambda event: (waits.append(event), wait(event)))
    torch.cuda.set_sync_debug_mode("error")
    try:
        run(op, inputs, upstream)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    skips = op.is_loss and op.has_products and op.name not in ("head_capped", "head_family")
    assert len(waits) == skips


@every_op
def test_a_side_stream(op):
    inputs = op.make("cuda", **RAGGED)
    upstream = upstream_for(op(*inputs))
    want = run(op, inputs, upstream)
    late = [torch.zeros_like(x) for x in inputs]
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(20_000_000)  # a kernel on any other stream would find zeros
        late = [
            y.copy_(x.detach()).requires_grad_(x.requires_grad) for x, y in zip(inputs, late, strict=True)
        ]
        got = run(op, late, upstream)
    torch.cuda.synchronize()
    assert_same_bits(got, want)


@every_op
def test_a_thousand_steps_keep_their_bits_and_leak_nothing(op):
    inputs = op.make("cuda", **RAGGED)
    upstream = upstream_for(op(*inputs))
    with torch.autograd.set_multithreading_enabled(False):
        want = run(op, inputs, upstream)
    gc.disable()  # a reference cycle would hold memory until the collector happened to run
    try:
        same = torch.ones((), dtype=torch.bool, device="cuda")
        allocated = torch.cuda.memory_allocated()
        for step in range(1000):
            # Autograd's own thread lets go of the gradients a moment after it has returned them.
            with torch.autograd.set_multithreading_enabled(False):
                got = run(op, inputs, upstream)
            if step % 10 == 0:
                same &= torch.stack([(a == b).all() for a, b in zip(got, want, strict=True)]).all()
            del got
        assert torch.cuda.memory_allocated() == allocated
        assert same
    finally:
        gc.enable()


@every_op
def test_a_device_that_is_not_the_current_one(op):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    inputs = op.make("cuda:0", **RAGGED)
    elsewhere = [x.detach().to("cuda:1").requires_grad_(x.requires_grad) for x in inputs]
    torch.testing.assert_close(run(op, elsewhere), run(op, inputs), check_device=False)


@pytest.mark.parametrize("label", [3, -1])
def test_a_bad_label_trips_a_device_side_assert(label):
    result = python(
        "import torch, gradbook as gb; x = torch.ones(3, 8, device='cuda').bfloat16().requires_grad_()\n"
        f"print('loss', gb.linear_cross_entropy(x, x, torch.tensor([0, 1, {label}]).cuda()).item())"
    )
    assert result.returncode != 0
    assert "each label in target must be a class from 0 to 2" in result.stdout + result.stderr


@pytest.mark.parametrize(
    ("call", "name"),
    [("linear_soft_cross_entropy(x, x, x.long(), -x)", "probs"), ("cross_entropy(x, -x)", "target")],
)
def test_a_negative_probability_trips_a_device_side_assert(call, name):
    result = python(f"import torch, gradbook as gb; x = torch.ones(3, 8).cuda(); print(gb.{call}.item())")
    assert result.returncode != 0
    assert f"each probability in {name} must be at least 0" in result.stdout + result.stderr


@pytest.mark.slow
@pytest.mark.parametrize("tool", ["memcheck", "racecheck"])
def test_compute_sanitizer(tool, monkeypatch):
    if not shutil.which("compute-sanitizer"):
        pytest.skip("needs compute-sanitizer")
    monkeypatch.setenv("PYTORCH_NO_CUDA_MEMORY_CACHING", "1")  # or a stray access lands in the cache's block
    ours = ("--kernel-name", "regex=^[a-z_]+_kernel$")  # Triton's names are not mangled
    script = "import sanitized; sanitized.main()"
    result = python(script, "compute-sanitizer", "--tool", tool, *ours, "--error-exitcode", "1")
    assert result.returncode == 0, result.stdout[:3000] + result.stderr[:3000]
    assert "finished" in result.stdout


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(2**19 + 1, 4096), (2**23 + 16, 256)], ids=str)
@pytest.mark.parametrize("transposed", [False, True])
def test_logits_with_more_than_2_to_the_31_elements(shape, transposed):
    z = torch.randn(shape[::-1] if transposed else shape, device="cuda", dtype=BF16)
    z = (z.T if transposed else z).requires_grad_()
    target = torch.randint(shape[1], shape[:1], device="cuda")
    for op in (lambda z, y: gb.logsumexp(z), lambda z, y: gb.cross_entropy(z, y, reduction="none")):
        last = z[-1:].detach().contiguous().requires_grad_()
        whole, alone = op(z, target), op(last, target[-1:])
        torch.testing.assert_close(whole[-1:], alone)
        torch.testing.assert_close(
            torch.autograd.grad(whole.sum(), z)[0][-1:], torch.autograd.grad(alone, last)[0]
        )


@pytest.mark.slow
@pytest.mark.parametrize("path", ["fast", "general"])
@pytest.mark.parametrize("schedule", ["precompute", "recompute"])
@pytest.mark.parametrize(
    "shape",
    [(2**15 + 8, 64, 2**16 + 8), (2**19 + 1, 4096, 256), (16, 4096, 2**19 + 1)],
    ids=["logits", "hidden", "weight"],
)
def test_a_head_with_more_than_2_to_the_31_elements(shape, schedule, path):
    tokens, hidden, vocab = shape
    x, weight = (torch.randn(n, hidden, device="cuda", dtype=BF16) for n in (tokens, vocab))
    weight.mul_(hidden**-0.5).requires_grad_()
    target = torch.full((tokens,), vocab - 1, device="cuda")
    last_only = torch.zeros(tokens, device="cuda").index_fill_(0, torch.tensor(tokens - 1).cuda(), 1)

    def results(x, target, **keywords):
        x = x.detach().requires_grad_()
        loss = gb.linear_cross_entropy(
            x, weight, target, reduction="sum", schedule=schedule, path=path, **keywords
        )
        dx, dw = torch.autograd.grad(3 * loss, (x, weight))
        return loss.bfloat16(), dx[-1], dw[-1].clone()

    got = results(x, target, token_weights=last_only, workspace_bytes=2**33)
    for ours, alone in zip(got, results(x[-1:], target[-1:]), strict=True):
        torch.testing.assert_close(ours, alone, rtol=0, atol=2**-6 * alone.abs().max().item())


@pytest.mark.slow
@pytest.mark.parametrize("workspace", [None, 2**29])
def test_131072_tokens_keep_to_their_scratch_memory(workspace):
    tokens, hidden, vocab = 131_072, 1024, 128_256
    x = torch.randn(tokens, hidden, device="cuda", dtype=BF16, requires_grad=True)
    weight = (torch.randn(vocab, hidden, device="cuda", dtype=BF16) / 32).requires_grad_()
    target = torch.randint(vocab, (tokens,), device="cuda")
    (want,) = torch.autograd.grad(
        gb.linear_cross_entropy(x[-128:], weight, target[-128:], reduction="sum"), x
    )
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    loss = gb.linear_cross_entropy(x, weight, target, reduction="sum", workspace_bytes=workspace)
    dx, dw = torch.autograd.grad(loss, (x, weight))
    extra = torch.cuda.max_memory_allocated() - before - dx.nbytes - dw.nbytes
    plan = planner.plan(planner.Problem(tokens, hidden, vocab), workspace)
    assert plan.scratch_bytes <= (workspace or 2**30 + 2**29 + 2**25)
    assert extra <= plan.scratch_bytes + 2 * x.nbytes  # a float32 dX, which the vocabulary does not grow
    torch.testing.assert_close(dx[-128:], want[-128:], rtol=0, atol=2**-6 * want.abs().max().item())


@pytest.mark.parametrize("shape", [(2**19 - 1, 4096), (2**19 + 1, 4096)], ids=str)
def test_a_gradient_of_about_2_to_the_31_elements_is_scaled(shape):
    x = torch.ones(shape, device="cuda", dtype=BF16)
    implementation(True).scaling.scale_in_place(x, torch.tensor(3.0, device="cuda"))
    assert x.min() == x.max() == 3


def test_a_float16_head_sums_in_float32_whatever_pytorch_allows(monkeypatch):
    (head,) = (op for op in OPS if op.name == "head")
    inputs = head.make("cuda", **RAGGED | {"dtype": torch.float16})
    want = run(head, inputs)
    monkeypatch.setattr(torch.backends.cuda.matmul, "allow_fp16_accumulation", True)
    for ours, theirs in zip(run(head, inputs), want, strict=True):
        torch.testing.assert_close(ours, theirs, rtol=0, atol=2**-8 * theirs.abs().max().item())


@every_op
def test_the_compilers_own_graphs_replay_on_new_data(op):
    torch.compiler.reset()
    compiled = torch.compile(lambda *inputs: op(*inputs), fullgraph=True, mode="reduce-overhead")
    for step in range(4):
        inputs = op.make("cuda", **RAGGED)
        if "target" in op.inputs:
            inputs[op.inputs.index("target")][1, : 50 * step] = -100
        want = run(op, inputs)
        torch.compiler.cudagraph_mark_step_begin()
        for ours, theirs in zip(run(compiled, inputs), want, strict=True):
            torch.testing.assert_close(ours, theirs, rtol=0, atol=2**-7 * theirs.abs().max().item())


def test_rotary_tables_are_made_without_waiting():
    positions = torch.arange(300, device="cuda")
    torch.cuda.set_sync_debug_mode("error")
    try:
        cos, _ = gb.nn.RotaryEmbedding(8)(positions)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    torch.testing.assert_close(cos[:, 0], positions.float().cos())
