"""`gated_rms_norm` against its definition."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

import gradbook as gb
from gradbook_reference.gated_rms_norm import ACTIVATIONS, definition
from layer_checks import addresses, assert_matches, dtypes, layouts, leading_shapes, random, saved_by


def test_the_definition_is_pytorchs_norm_times_the_gate():
    x, gate, weight = torch.randn(3, 8), torch.randn(3, 8), torch.randn(8)
    normalised = F.rms_norm(x, (8,), weight, 0.5)
    torch.testing.assert_close(definition(x, gate, weight, 0.5), normalised * F.silu(gate))
    torch.testing.assert_close(definition(x, gate, weight, 0.5, "sigmoid"), normalised * gate.sigmoid())


@settings(max_examples=20)
@given(
    leading_shapes, st.sampled_from([3, 24, 128]), st.sampled_from(ACTIVATIONS),
    dtypes, dtypes, dtypes, layouts, layouts,
)  # fmt: skip
def test_values(device, leading, width, activation, dtype, gate_dtype, weight_dtype, layout, gate_layout):
    x = random((*leading, width), dtype, device, layout)
    gate = random(x.shape, gate_dtype, device, gate_layout)
    weight = random((width,), weight_dtype, device)
    options = {"eps": 0.01, "activation": activation}
    assert_matches(partial(gb.gated_rms_norm, **options), partial(definition, **options), x, gate, weight)


@pytest.mark.parametrize("shape", [(300, 128), (5, 4096), (3, 8192), (3, 2049), (3, 16400)], ids=str)
def test_every_kind_of_tile(kernel_device, shape):
    inputs = [random(each, torch.bfloat16, kernel_device) for each in (shape, shape, shape[1:])]
    assert_matches(gb.gated_rms_norm, definition, *inputs)


def test_no_weight_and_extreme_gates(device):
    x = random((2, 4), torch.float32, device)
    gate = torch.tensor([-1e4, -100.0, 0.0, 100.0], device=device).expand(2, 4)
    assert_matches(partial(gb.gated_rms_norm, weight=None), partial(definition, weight=None), x, gate)


def test_backward_keeps_the_inputs_and_a_number_for_each_row(device):
    inputs = [random(shape, torch.bfloat16, device).requires_grad_() for shape in ((5, 8), (5, 8), (8,))]
    *kept, rstd = saved_by(gb.gated_rms_norm, *inputs)
    assert addresses(kept) == addresses(inputs)
    assert rstd.numel() == 5


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"gate": torch.ones(4)}, "gate has shape"),
        ({"weight": torch.ones(2)}, "weight has shape"),
        ({"eps": -1.0}, "eps is -1.0"),
        ({"activation": None}, "activation is None"),
    ],
)
def test_bad_arguments(change, message):
    with pytest.raises(ValueError, match=message):
        gb.gated_rms_norm(**{"x": torch.ones(2, 4), "gate": torch.ones(2, 4), "weight": None} | change)
