import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import gradbook as gb
from gradbook_reference.logsumexp import definition


def value_and_grad(fn, x, upstream=None, **options):
    x = x.detach().requires_grad_()
    y = fn(x, **options)
    return y, torch.autograd.grad(y, x, torch.ones_like(y) if upstream is None else upstream.to(y))[0]


@pytest.mark.parametrize("options", [{}, {"logit_scale": 0.3, "softcap": 0.7}])
def test_gradcheck(device, options):
    x = torch.randn(2, 5, dtype=torch.float64, device=device, requires_grad=True)
    assert torch.autograd.gradcheck(lambda x: gb.logsumexp(x, **options), x)


@settings(max_examples=25)
@given(
    leading=st.lists(st.integers(0, 3), max_size=3),
    width=st.sampled_from([1, 17, 769, 4096, 9001]),
    step=st.sampled_from([1, 2]),
    dtype=st.sampled_from([torch.float64, torch.float32, torch.bfloat16, torch.float16]),
    softcap=st.sampled_from([None, 3.0, 1e5]),
)
def test_matches_the_definition(device, leading, width, step, dtype, softcap):
    x = (4 * torch.randn(*leading, width * step, device=device)).to(dtype)[..., ::step]
    upstream = torch.randn(leading, device=device)
    y, dx = value_and_grad(gb.logsumexp, x, upstream, logit_scale=0.7, softcap=softcap)
    want, want_dx = value_and_grad(definition, x.double(), upstream, logit_scale=0.7, softcap=softcap)
    assert (y.dtype, dx.dtype) == (torch.promote_types(dtype, torch.float32), dtype)
    torch.testing.assert_close(y, want.to(y.dtype))
    torch.testing.assert_close(dx, want_dx.to(dtype))


@pytest.mark.parametrize("offset", [-1e30, -1000.0, 1000.0, 1e30])
def test_padding_and_huge_values_stay_out_of_the_softmax(device, offset):
    y, dx = value_and_grad(gb.logsumexp, torch.full((2, 769), offset, device=device))
    torch.testing.assert_close(y, torch.full_like(y, offset + math.log(769)))
    torch.testing.assert_close(dx, torch.full_like(dx, 1 / 769), atol=0, rtol=1e-6)


def test_a_few_long_rows_are_shared_among_programs(device):
    x = torch.randn(2, 2**17 + 3, device=device) + torch.linspace(-9, 9, 2**17 + 3, device=device)
    got, want = value_and_grad(gb.logsumexp, x), value_and_grad(definition, x.double())
    torch.testing.assert_close(got, want, rtol=1e-5, atol=0, check_dtype=False)


@pytest.mark.parametrize("width", [20_000, 2**16])
def test_infinities_and_nan(device, width):
    x = torch.full((4, width), -math.inf, device=device)
    x[0, 10_000], x[2, 10_000], x[3, 10_000] = 3.0, math.inf, math.nan
    y, dx = value_and_grad(gb.logsumexp, x)
    torch.testing.assert_close(y.cpu(), torch.tensor([3.0, -math.inf, math.inf, math.nan]), equal_nan=True)
    assert dx[0, 10_000] == 1
    assert dx[:2].count_nonzero() == 1


def test_an_empty_row_sums_to_nothing(device):
    y, dx = value_and_grad(gb.logsumexp, torch.empty(3, 0, device=device))
    assert y.tolist() == [-math.inf] * 3
    assert dx.shape == (3, 0)


@pytest.mark.parametrize(
    ("x", "options", "error", "message"),
    [
        (torch.tensor(1.0), {}, ValueError, "x has shape"),
        (torch.ones(2, dtype=torch.int64), {}, TypeError, "x has dtype torch.int64"),
        ([1.0], {}, TypeError, "x is of type list"),
        (torch.ones(2), {"softcap": 0.0}, ValueError, "softcap is 0.0"),
        (torch.ones(2), {"logit_scale": math.nan}, ValueError, "logit_scale is nan"),
        (torch.ones(2), {"logit_scale": torch.tensor(2.0)}, TypeError, "logit_scale is of type Tensor"),
    ],
)
def test_bad_input(x, options, error, message):
    with pytest.raises(error, match=message):
        gb.logsumexp(x, **options)


def test_a_maximum_that_rises_from_block_to_block(device):
    x = torch.linspace(0, 9, 9000, device=device)
    torch.testing.assert_close(gb.logsumexp(x), x.double().logsumexp(0).float())
