"""`glu_linear` on a batch so large that the unit's backward runs in the epilogue of dh's matmul."""

from functools import partial
from unittest import mock

import pytest
import torch

import gradbook as gb
from gradbook.lab.memory import shapes_only
from gradbook_reference.glu import ACTIVATIONS, definition
from layer_checks import assert_rounded_once, random

pytest.importorskip("triton")

from gradbook.fused import glu_linear, tiled_product
from gradbook.runtime.launch import card, launch

BF16, FEATURES, OUTPUTS, CAPS = torch.bfloat16, 7 * 256 + 16, 72, {"gate_cap": 0.7, "up_cap": 1.3}


@pytest.fixture
def draw(kernel_device):
    """Draws a gate with just enough rows, and ragged both ways."""
    like = torch.empty(0, dtype=BF16, device=kernel_device)
    if not tiled_product.is_tuned(like):
        pytest.skip("cuBLAS makes dh on this card")
    rows = card(like).processors * 64 + 3
    return lambda width=FEATURES, dtype=BF16, layout="contiguous": random(
        (2, rows, width), dtype, kernel_device, layout
    )


def check(gate, up, activation="swiglu", needs=(True, True, True), dy_layout="contiguous"):
    """Returns whether the kernel ran. dy and the weight hold small whole numbers, so dh is exact."""
    width = gate.shape[-1] // (2 if up is None else 1)
    weight = random((OUTPUTS, width), gate.dtype, gate.device).round_()
    dy = random((*gate.shape[:-1], OUTPUTS), gate.dtype, gate.device, dy_layout).round_()
    inputs = [x if x is None else x.requires_grad_(n) for x, n in zip((gate, up, weight), needs, strict=True)]
    with mock.patch.object(glu_linear, "launch", wraps=launch) as launched:
        gb.glu_linear(*inputs, activation=activation, **CAPS).backward(dy)

    halves = [x for x in (gate, up) if x is not None]
    wide = [x.detach().double().requires_grad_() for x in halves]
    h = definition(*wide, activation=activation, **CAPS)
    for x, exact in zip(halves, torch.autograd.grad(h, wide, dy.double() @ weight.double()), strict=True):
        if x.requires_grad:
            assert_rounded_once(x.grad, exact)
    if weight.requires_grad:
        dw = dy.double().flatten(0, 1).T @ h.flatten(0, 1)
        assert ((weight.grad - dw).norm(dim=0) / dw.norm(dim=0)).max() < torch.finfo(weight.dtype).eps
    return launched.called


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_each_unit(draw, activation):
    assert check(draw(), draw(), activation) == (activation == "swiglu")


def test_float16(draw):
    assert check(draw(dtype=torch.float16), draw(dtype=torch.float16))


def test_a_packed_gate_goes_to_cublas(draw):
    assert not check(draw(2 * FEATURES), None)


@pytest.mark.parametrize("needs", [(True, True, False), (False, True, True)])
def test_only_needed_gradients(draw, needs):
    assert check(draw(), draw(), needs=needs) == all(needs[:2])


@pytest.mark.parametrize("case", ["few rows", "ragged", "transposed", "unaligned", "sliced dy"])
def test_other_operands_go_to_cublas(draw, case):
    def unaligned():
        x = draw()
        return x.new_empty(x.numel() + 1)[1:].view_as(x).copy_(x)

    make = {
        "few rows": lambda: draw()[:, :-4].contiguous(),
        "ragged": partial(draw, FEATURES + 8),
        "transposed": partial(draw, layout="transposed"),
        "unaligned": unaligned,
    }.get(case, draw)
    assert not check(make(), make(), dy_layout="sliced" if case == "sliced dy" else "contiguous")


@pytest.mark.parametrize(("rows", "runs"), [(2**19 - 1, True), (2**19, False)])
def test_offsets_stay_within_32_bits(rows, runs):
    with shapes_only(), mock.patch.object(glu_linear, "launch") as launched:
        dy, gate, weight = (torch.empty(shape, dtype=BF16) for shape in [(rows, 8), (rows, 4096), (8, 4096)])
        glu_linear.backward(dy, gate, gate, weight)
    assert launched.called == runs


@pytest.mark.gpu
def test_a_graph_replays_it_on_new_data(draw):
    gate, up, dy, weight = draw(), draw(), draw(OUTPUTS), random((OUTPUTS, FEATURES), BF16, "cuda")
    backward = partial(glu_linear.backward, dy, gate, up, weight, needs=(True, True, False, False))
    backward()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        replayed = backward()
    dy.normal_()
    graph.replay()
    torch.testing.assert_close(replayed[:2], backward()[:2], rtol=0, atol=0)
