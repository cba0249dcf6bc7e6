"""AdamW's launches: how many, how they compile, and what needs a card."""

import pytest
import torch
from torch import nn

import gradbook as gb
from optimizers import assert_same_bits, each_form, everything, give_gradients, masters, run, weights

pytest.importorskip("triton")

from gradbook.runtime import launch, offline

QUICK = ("sm90", "gfx942")
CARDS = [pytest.param(arch, marks=() if arch in QUICK else pytest.mark.slow) for arch in offline.TARGETS]


def test_any_number_of_tensors_take_three_launches():
    launched = []
    with (
        gb.backend("interpret"),
        launch.redirect(offline.TARGETS["sm90"].card, lambda kernel, *_, **__: launched.append(kernel)),
    ):
        run(gb.optim.AdamW(weights([(16, n) for n in range(200)]), max_grad_norm=1.0), 1)
    assert [kernel.fn.__name__ for kernel in launched] == [
        "squares_kernel",
        "count_step_kernel",
        "adamw_kernel",
    ]


@pytest.mark.parametrize(
    ("spans", "turns"),
    [
        ([(0, 16), (16, 32), (32, 48), (16, 16), (16, 16)], [5]),
        ([(0, 16), (16, 32), (0, 16), (0, 16)], [2, 1, 1]),  # as `assign=True` leaves tied weights
        ([(16, 48), (0, 32), (48, 64)], [2, 1]),
        ([(0, 64), (16, 32), (48, 64)], [1, 1, 1]),
    ],
    ids=["apart", "tied", "in part", "within"],
)
def test_parameters_that_share_their_memory_never_share_a_launch(spans, turns):
    buffer, counts = torch.zeros(64), []
    optimizer = gb.optim.AdamW(params := weights([(end - start,) for start, end in spans], torch.float32))

    def record(kernel, grid, table, scalars, *_, **__):
        counts.append(len(scalars))

    with gb.backend("interpret"), launch.redirect(offline.TARGETS["sm90"].card, record):
        run(optimizer, 1)
        for p, (start, end) in zip(params, spans, strict=True):
            p.data = buffer[start:end]
        counts.clear()
        run(optimizer, 2)
    assert counts[::2] == 2 * turns


@pytest.mark.parametrize("shift", [0, 16, 1001])
def test_parameters_that_share_their_memory_each_add_their_update(kernel_device, shift):
    def stepped(kind, device):
        (buffer,) = weights([(8192,)], torch.float32, device)
        params = [nn.Parameter(buffer.detach()[i : i + 4096]) for i in (shift, 0, 2 * shift)]
        return masters(run(kind(params), 2))

    wanted = stepped(torch.optim.AdamW, "cpu")
    torch.testing.assert_close(stepped(gb.optim.AdamW, kernel_device), wanted, rtol=0, atol=1e-7)


def test_many_tensors_each_get_their_own_gradient(kernel_device):
    def stepped():
        shapes = [(16 * (n % 5),) for n in range(70)]
        return masters(run(gb.optim.AdamW(weights(shapes, torch.float32, kernel_device), eps=1.0), 1))

    ours = stepped()
    with gb.backend("reference"):
        torch.testing.assert_close(ours, stepped(), rtol=0, atol=1e-7)


@each_form
@pytest.mark.parametrize("arch", CARDS)
@pytest.mark.parametrize(
    "dtype",
    [torch.bfloat16, *(pytest.param(x, marks=pytest.mark.slow) for x in (torch.float16, torch.float32))],
)
def test_it_compiles_and_fits(dtype, arch, bits):
    with gb.backend("interpret"), offline.compile_for(arch) as launches:
        run(gb.optim.AdamW(weights([(16,), (3,)], dtype), moment_bits=bits, max_grad_norm=1.0), 1)
    assert len(launches) == 6
    for compiled in launches:
        assert compiled.kernel.metadata.shared <= offline.TARGETS[arch].shared_bytes
        assert arch != "sm90" or compiled.resources()["STACK"] == 0
    if arch == "sm90":
        aligned = next(compiled for compiled in launches if compiled.name == "adamw_kernel")
        assert "STG.E.128" in aligned.cuobjdump("-sass")


def test_no_rate_size_or_count_needs_a_new_binary():
    with gb.backend("interpret"), offline.binaries_for("sm90") as binaries:
        for n, lr, decay in (1, 1, 0), (16, 0.0, 1), (17, 1e-5, 0.1):
            run(gb.optim.AdamW(weights([(16 * n,)] * n), lr, weight_decay=decay), 2)
    assert [len(kinds) for kinds in binaries.values()] == [1, 1]


@pytest.mark.gpu
@each_form
def test_a_step_never_waits_for_the_gpu(bits):
    params = weights(device="cuda")
    optimizer = gb.optim.AdamW(params, torch.tensor(1e-3, device="cuda"), moment_bits=bits, max_grad_norm=1.0)
    scaler = torch.amp.GradScaler()
    params[:] = [nn.Parameter(p.half()) for p in params]
    scaled = gb.optim.AdamW(params, moment_bits=bits)
    scaler.scale(torch.ones((), device="cuda"))
    give_gradients([*params, *optimizer.param_groups[0]["params"]], 0)
    torch.cuda.set_sync_debug_mode("error")
    try:
        for _ in range(2):
            optimizer.step()
            scaler.step(scaled)
            scaler.update()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert scaled.state[params[0]]["step"] == 2


@pytest.mark.gpu
@each_form
def test_a_captured_step_follows_its_scheduler(bits):
    def trained(captures):
        params, inputs = weights(device="cuda"), weights(device="cuda")
        rate = torch.tensor(1e-3, device="cuda")
        optimizer = gb.optim.AdamW(params, rate, moment_bits=bits, max_grad_norm=1.0)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)

        def step():
            for p, x in zip(params, inputs, strict=True):
                p.grad = x.detach() + p.detach()  # at a new address, in the graph's pool
            optimizer.step()

        step()
        if captures:
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                step()
            step = graph.replay
        for _ in range(4):
            scheduler.step()
            step()
            run(gb.optim.AdamW(weights(device="cuda")), 1)  # other tables come and go
        return everything(optimizer)

    assert_same_bits(trained(True), trained(False))


@pytest.mark.gpu
def test_a_captured_step_outlives_the_tables_of_eager_ones():
    def trained(captures):
        optimizer = run(gb.optim.AdamW(params := weights(device="cuda")), 1)
        grads, step = [p.grad for p in params], optimizer.step
        with torch.cuda.stream(side := torch.cuda.Stream()):
            side.wait_stream(torch.cuda.default_stream())
            step()
        torch.cuda.synchronize()
        if captures:
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=side):
                step()
            step = graph.replay
        with torch.cuda.stream(side):
            run(optimizer, [1, 2, 3])
            for p, grad in zip(params, grads, strict=True):
                p.grad = grad
            step()
            optimizer.step()
        torch.cuda.synchronize()
        return everything(optimizer)

    assert_same_bits(trained(True), trained(False))


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
def test_a_capture_that_would_go_wrong_is_refused():
    optimizer = gb.optim.AdamW(params := weights(device="cuda"))
    give_gradients(params, 0)
    with pytest.raises(RuntimeError, match="take a step before"), torch.cuda.graph(torch.cuda.CUDAGraph()):
        optimizer.step()
    torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    optimizer.step()
    with pytest.raises(RuntimeError, match="learning rate"), torch.cuda.graph(torch.cuda.CUDAGraph()):
        optimizer.step()


@pytest.mark.gpu
def test_weights_on_the_host_and_on_the_card_share_a_norm():
    params = [*weights([(256,)], device="cuda"), *weights([(256,)])]
    ours = run(gb.optim.AdamW(params, eps=1.0, max_grad_norm=1.0), 2)
    wanted = run(gb.optim.AdamW([*weights([(256,)]), *weights([(256,)])], eps=1.0, max_grad_norm=1.0), 2)
    torch.testing.assert_close(masters(ours), masters(wanted), rtol=1e-4, atol=1e-7)


@pytest.mark.gpu
@pytest.mark.slow
@each_form
def test_more_than_two_billion_elements(bits):
    p = nn.Parameter(torch.zeros(2**31 + 4096, dtype=torch.bfloat16, device="cuda"))
    p.grad = torch.ones_like(p)
    p.grad[-16:] = -1
    optimizer = gb.optim.AdamW([p], 0.5, moment_bits=bits, max_grad_norm=1e9)
    optimizer.step()
    assert [float(x) for x in (*p[:-16].detach().aminmax(), *p[-16:].detach().aminmax())] == [
        -0.5,
        -0.5,
        0.5,
        0.5,
    ]
    assert float(optimizer.grad_norm) == pytest.approx(p.numel() ** 0.5)
