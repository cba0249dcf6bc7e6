"""`tiled_mlp` over several tiles. `tests/contract` covers the rest of its contract."""

import pytest
import torch

import gradbook as gb
from gradbook.measure import eager
from gradbook.measure.memory import measure, shapes_only
from gradbook_reference import tiled_mlp


def inputs(device, dtype, tokens=11, packed=False):
    shapes = [(2, tokens, 8), (48 if packed else 24, 8), None if packed else (24, 8), (6, 24)]
    return [shape and (torch.randn(shape) / 2).to(device, dtype).requires_grad_() for shape in shapes]


def results(function, tensors, dy, **keywords):
    y = function(*tensors, **keywords)
    return [y, *torch.autograd.grad(y, [x for x in tensors if x is not None and x.requires_grad], dy.to(y))]


@pytest.mark.parametrize(
    ("activation", "packed", "frozen"),
    [("swiglu", False, ()), ("situ_glu", True, ()), ("geglu", False, (0, 1, 2)), ("swiglu", False, (1, 3))],
)
def test_it_is_the_definition(device, activation, packed, frozen):
    tensors, dy = inputs(device, torch.float64, packed=packed), torch.randn(2, 11, 6)
    for i in frozen:
        tensors[i].requires_grad_(False)
    got = results(gb.tiled_mlp, tensors, dy, activation=activation, tile=8)
    torch.testing.assert_close(got, results(tiled_mlp.definition, tensors, dy, kind=(activation, 4.0, 25.0)))


def test_many_tiles_round_dw_no_more_than_one():
    device = "cuda" if torch.cuda.is_available() else "cpu"
    tensors, dy = inputs(device, torch.bfloat16, tokens=512), torch.randn(2, 512, 6).bfloat16()
    exact = results(tiled_mlp.definition, [x.double() for x in tensors], dy)[2:]
    one, many = (results(gb.tiled_mlp, tensors, dy, tile=tile)[2:] for tile in (1024, 4))
    for a, b, truth in zip(one, many, exact, strict=True):
        assert (b - truth).norm() < 1.05 * (a - truth).norm()


def test_nothing_as_wide_as_the_mlp_grows_with_the_tokens():
    def memory(function, tokens):
        shapes = [(tokens, 4096), (14336, 4096), (14336, 4096), (4096, 14336)]
        with shapes_only():
            return measure(
                function, *[torch.empty(s, dtype=torch.bfloat16, requires_grad=True) for s in shapes]
            )

    short, long = (memory(gb.tiled_mlp, tokens) for tokens in (2048, 4096))
    assert long.held == 0 and long.peak - short.peak == 2 * 2048 * 4096 * 2  # y and dx
    assert memory(eager.mlp, 4096).held == 4 * 4096 * 14336 * 2


def test_bad_arguments():
    x, gate, up, down = inputs("cpu", torch.float32)
    with pytest.raises(ValueError, match=r"up_weight has shape \(23, 8\), but must have shape \(24, 8\)"):
        gb.tiled_mlp(x, gate, up[1:], down)
    with pytest.raises(ValueError, match=r"gate_weight .* \(48, 8\)"):
        gb.tiled_mlp(x, gate, None, down)
    with pytest.raises(TypeError, match="down_weight has dtype"):
        gb.tiled_mlp(x, gate, up, down.double())
    with pytest.raises(ValueError, match="tile is 0"):
        gb.tiled_mlp(x, gate, up, down, tile=0)
