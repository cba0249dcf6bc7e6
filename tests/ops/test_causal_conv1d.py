"""`causal_conv1d` against its definition, and against PyTorch's convolution."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

import gradbook as gb
from gradbook.backends import implementation
from gradbook_reference.causal_conv1d import definition
from layer_checks import addresses, assert_matches, dtypes, layouts, random, saved_by

F64 = torch.float64
activations = st.sampled_from([None, "silu"])


def boundaries(lengths, device):
    return torch.tensor([0, *lengths], device=device).cumsum(0).int()


def test_the_definition_is_pytorchs_depthwise_convolution():
    x, weight, bias = torch.randn(2, 9, 5), torch.randn(5, 4), torch.randn(5)
    theirs = F.conv1d(x.mT, weight[:, None], bias, padding=3, groups=5)[..., :9].mT
    torch.testing.assert_close(definition(x, weight, bias, activation="silu"), F.silu(theirs))


@settings(max_examples=15)
@given(
    st.tuples(st.integers(1, 3), st.sampled_from([1, 2, 7, 19]), st.sampled_from([1, 5, 32])),
    st.sampled_from([1, 2, 3, 4, 7]), st.booleans(), activations, dtypes, dtypes, layouts, layouts,
)  # fmt: skip
def test_rows_of_a_batch(device, shape, width, has_bias, activation, dtype, weight_dtype, layout, upstream):
    inputs = [random(shape, dtype, device, layout), random((shape[2], width), weight_dtype, device, layout)]
    if has_bias:
        inputs.append(random(shape[2:], weight_dtype, device, layout))
    ours = partial(gb.causal_conv1d, activation=activation)
    assert_matches(ours, partial(definition, activation=activation), *inputs, upstream_layout=upstream)


@settings(max_examples=12)
@given(st.lists(st.sampled_from([0, 0, 1, 2, 3, 13, 16]), min_size=1, max_size=7), activations, dtypes)
def test_packed_rows(device, lengths, activation, dtype):
    options = {"cu_seqlens": boundaries(lengths, device), "activation": activation}
    inputs = [random(shape, dtype, device) for shape in ((1, sum(lengths), 6), (6, 4), (6,))]
    assert_matches(partial(gb.causal_conv1d, **options), partial(definition, **options), *inputs)


def test_many_empty_sequences_and_several_blocks_of_channels(device):
    options = {"cu_seqlens": boundaries([0] * 300 + [5, 0, 0, 9] + [0] * 700, device), "activation": "silu"}
    inputs = random((1, 14, 1040), torch.bfloat16, device), random((1040, 4), torch.float32, device)
    assert_matches(partial(gb.causal_conv1d, **options), partial(definition, **options), *inputs)


@pytest.mark.parametrize("packed", [False, True])
def test_not_even_nan_crosses_a_boundary(device, packed):
    shape = (1, 30, 4) if packed else (3, 10, 4)
    cu_seqlens = boundaries([10, 0, 10, 10], device) if packed else None
    weight = random((4, 4), torch.float32, device)

    def others(x, dy):
        x = x.view(shape).requires_grad_()
        y = gb.causal_conv1d(x, weight, cu_seqlens=cu_seqlens, activation="silu")
        return [each.view(3, 10, 4)[::2] for each in (y, *torch.autograd.grad(y, x, dy.view(shape)))]

    x, dy = torch.randn(2, 3, 10, 4, device=device)
    clean = others(x.clone(), dy)
    x[1], dy[1] = torch.nan, torch.inf
    torch.testing.assert_close(others(x, dy), clean, rtol=0, atol=0)


def test_groups_of_channels_that_lie_apart(kernel_device):
    """As Qwen3-Next keeps q: a slice of each head's block. Its gradient is written in the same way."""
    x = random((2, 9, 3, 20), F64, kernel_device)[..., 4:12]
    weight, dy = random((24, 4), F64, kernel_device), random(x.shape, F64, kernel_device)
    results = []
    for conv in implementation(True).causal_conv1d, implementation(False).causal_conv1d:
        room, position = x.new_zeros(2, 9, 3, 20), conv.positions(x, None)
        dw, _ = conv.backward(dy, x, weight, None, position, "silu", room[..., 4:12], (True, False))
        results.append((conv.forward(x, weight, None, position, "silu"), room, dw))
    torch.testing.assert_close(*results, rtol=1e-12, atol=1e-12)


def test_backward_keeps_the_inputs_and_a_position_for_each_token(device):
    x, weight = (random(shape, torch.bfloat16, device).requires_grad_() for shape in ((2, 5, 8), (8, 4)))
    *inputs, position = saved_by(partial(gb.causal_conv1d, activation="silu"), x, weight)
    assert addresses(inputs) == addresses([x, weight])
    assert position.nbytes == 4 * 10


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"x": torch.ones(5, 3)}, ValueError, r"\[batch, seq, channels\]"),
        ({"weight": torch.ones(3, 1, 4)}, ValueError, r"\[3, width\]"),
        ({"weight": torch.ones(3, 0)}, ValueError, r"\[3, width\]"),
        ({"bias": torch.ones(4)}, ValueError, "bias has shape"),
        ({"activation": "gelu"}, ValueError, "activation is 'gelu'"),
        ({"cu_seqlens": torch.tensor([0, 5])}, TypeError, "must be int32"),
        ({"cu_seqlens": torch.tensor([0, 4]).int()}, ValueError, "end at the number of tokens"),
    ],
)
def test_bad_arguments(change, error, message):
    with pytest.raises(error, match=message):
        gb.causal_conv1d(**{"x": torch.ones(1, 5, 3), "weight": torch.ones(3, 4)} | change)


@pytest.mark.gpu
def test_at_the_size_of_a_model():
    options = {"cu_seqlens": boundaries([700, 0, 1, 1300, 47], "cuda"), "activation": "silu"}
    inputs = [random(shape, torch.bfloat16, "cuda") for shape in ((1, 2048, 8192), (8192, 4), (8192,))]
    assert_matches(partial(gb.causal_conv1d, **options), partial(definition, **options), *inputs)
