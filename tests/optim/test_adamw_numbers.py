"""AdamW against PyTorch's on float32 weights, and the kernel against the reference."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import gradbook as gb
from gradbook_reference import adamw, narrow
from optimizers import SHAPES, each_form, error, give_gradients, masters, run, weights

DTYPES = [torch.bfloat16, torch.float16, torch.float32, torch.float64]


def noise(n_blocks, seed=0, step=1):
    rows, columns = narrow.noise_keys(n_blocks, seed, torch.tensor(step))
    return rows ^ columns


@each_form
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_it_follows_pytorch(device, dtype, bits):
    options = {"lr": 1e-3, "betas": (0.8, 0.9), "eps": 0.1, "weight_decay": 3.0}
    wanted = torch.optim.AdamW(weights(dtype=torch.float64), **options)
    start = masters(wanted)
    ours = run(gb.optim.AdamW(weights(dtype=dtype, device=device), **options, moment_bits=bits), 3)
    limit = 1e-2 if bits == 8 else {torch.float32: 3e-6, torch.float64: 1e-13}.get(dtype, 3e-3)
    assert error(ours, run(wanted, 3), start) < limit


@each_form
@pytest.mark.parametrize("dtype", DTYPES[:3], ids=str)
def test_the_kernel_rounds_as_the_reference_does(kernel_device, dtype, bits):
    """Another noise would change half the values. A fused multiply-add changes a few."""

    def stepped():
        params = weights([(300, 128), (33, 1001), *SHAPES], dtype, kernel_device)
        return run(gb.optim.AdamW(params, moment_bits=bits), 3), params

    ours, params = stepped()
    with gb.backend("reference"):
        wanted, its_params = stepped()
    torch.testing.assert_close(masters(ours), masters(wanted), rtol=1e-4, atol=5e-5)
    for p, q in zip(params[:2], its_params, strict=False):
        for name, x in ours.state[p].items():
            if isinstance(x, torch.Tensor) and x.dtype != torch.float32:
                assert (x != wanted.state[q][name]).float().mean() < 0.02, name


@each_form
@pytest.mark.parametrize(("lr", "limit"), [(1e-5, 0.01), (1e-6, 0.04)])
def test_small_updates_add_up(lr, limit, bits):
    def make(kind, dtype, **options):
        return kind(weights([(32, 128)], dtype), lr, **options)

    wanted = make(torch.optim.AdamW, torch.float32)
    start = masters(wanted)
    ours = run(make(gb.optim.AdamW, torch.bfloat16, moment_bits=bits), 200)
    assert error(ours, run(wanted, 200), start) < limit
    moved, truth = masters(ours) - start, masters(wanted) - start
    assert abs(moved @ truth / (truth @ truth) - 1) < 2e-3
    assert error(run(make(torch.optim.AdamW, torch.bfloat16), 200), wanted, start) > 0.5


@each_form
def test_an_update_below_the_remainder_survives_and_so_does_weight_decay(bits):
    pushed, decayed = (nn.Parameter(torch.ones(4096, dtype=torch.bfloat16)) for _ in range(2))
    groups = [{"params": [pushed], "weight_decay": 0}, {"params": [decayed], "weight_decay": 1.0}]
    optimizer = gb.optim.AdamW(groups, 2**-20, moment_bits=bits)
    pushed.grad, decayed.grad = torch.ones_like(pushed), torch.zeros_like(pushed)
    for _ in range(200):
        optimizer.step()
    for p in pushed, decayed:
        assert (1 - optimizer.master_weight(p)).mean() / (200 * 2**-20) == pytest.approx(1, abs=0.02)


@each_form
def test_the_moments_decay(bits):
    """Half of each block stops getting gradients, so no shared scale can do the decaying."""
    (p,) = weights([(32, 128)])
    optimizer = gb.optim.AdamW([p], moment_bits=bits)
    p.grad = torch.ones_like(p)
    for _ in range(100):
        optimizer.step()
    p.grad[:, ::2] = 0
    for _ in range(700):
        optimizer.step()
    m, v = optimizer.moments(p)
    assert v[:, ::2].mean() / ((1 - 0.999**100) * 0.999**700) == pytest.approx(1, abs=0.01)
    assert v[:, 1::2].mean() / (1 - 0.999**800) == pytest.approx(1, abs=0.01)
    assert m[:, ::2].abs().max() < 1e-30


def test_eight_bits_serve_gradients_of_any_size_within_a_block():
    sizes = torch.logspace(-6, 0, 128)
    wanted = torch.optim.AdamW(weights([(64, 128)], torch.float32), 1e-4)
    start = masters(wanted)
    ours = run(gb.optim.AdamW(weights([(64, 128)]), 1e-4, moment_bits=8), 100, sizes)
    moved, truth = ((masters(x) - start).view(64, 8, 16) for x in (ours, run(wanted, 100, sizes)))
    along = (moved * truth).sum((0, 2)) / truth.square().sum((0, 2))
    assert (along - 1).abs().max() < 0.02


@each_form
def test_a_weight_whose_gradient_is_always_zero_stays_where_it_is(device, bits):
    (p,) = weights([(3, 128)], device=device)
    first, live = p.detach().clone(), torch.rand(3, 128).round() * torch.tensor([[1], [1], [0]])
    optimizer = run(gb.optim.AdamW([p], weight_decay=0, moment_bits=bits), 3, live)
    assert torch.equal((optimizer.master_weight(p) != first).cpu() * (1 - live), torch.zeros(3, 128))
    for moment in optimizer.moments(p):
        assert not moment[live == 0].any() and moment.any()


@each_form
@pytest.mark.parametrize("dtype", DTYPES[:3], ids=str)
def test_a_bad_gradient_shows_in_its_weight_and_in_no_other(device, dtype, bits):
    (p,) = weights([(4, 128)], dtype, device)
    optimizer = gb.optim.AdamW([p], moment_bits=bits)
    for step in range(3):
        give_gradients([p], step)
        if step == 0:
            p.grad[:3, 5] = torch.tensor([torch.nan, torch.inf, -torch.inf])
        optimizer.step()
    assert (~p.isfinite()).nonzero().tolist() == [[0, 5], [1, 5], [2, 5]]


@each_form
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_an_infinite_weight_stays_as_it_is(device, dtype, bits):
    """Such as a bias that masks some logits. Those that are written later meet remainders of both signs."""
    params = weights([(256,), (256,)], dtype, device)
    groups = [{"params": params[:1], "weight_decay": 0.0}, {"params": params[1:], "weight_decay": 50.0}]
    optimizer = gb.optim.AdamW(groups, moment_bits=bits)
    wanted = torch.tensor([-torch.inf, torch.inf]).repeat(32).to(params[0])
    for step in range(2):
        for p in params:
            p.detach()[64 * step : 64 * step + 64] = wanted
        run(optimizer, [step])
    for p in params:
        for values in p.detach(), optimizer.master_weight(p):
            assert values[:128].tolist() == 2 * wanted.tolist() and values[128:].isfinite().all()


@pytest.mark.parametrize("dtype", DTYPES[:2], ids=str)
def test_every_16_bit_value_survives_a_step_of_nothing(device, dtype):
    values = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype)
    p = nn.Parameter(values[values.isfinite()].to(device))
    first, optimizer = p.detach().clone(), gb.optim.AdamW([p], 0.0)
    run(optimizer, 1)
    assert torch.equal(p, first) and not optimizer.state[p]["remainder"].any()


@given(st.floats(-6e4, 6e4, width=32), st.sampled_from(DTYPES[:2]))
def test_a_split_weight_is_the_nearest_and_has_no_bias(value, dtype):
    master = torch.full((256,), value)
    weight, remainder = narrow.split_weight(master, dtype, torch.arange(256, dtype=torch.int32))
    gap = torch.finfo(dtype).eps * max(abs(value), torch.finfo(dtype).tiny)
    assert (weight.double() - value).abs().max() <= gap * (1 / 2 + 1 / 256)
    assert abs(narrow.join_weight(weight, remainder).double().mean() - value) <= gap / 2**13


@pytest.mark.parametrize("form", [torch.bfloat16, torch.uint8], ids=str)
def test_rounded_moments_keep_their_mean(form):
    v = torch.rand(128).add(0.1).expand(2**15, 128)
    m = torch.randn(128) * v.sqrt()
    back = adamw.read_moments(*adamw.write_moments(m, v, form, noise(2**15)))
    assert ((back[0].mean(0) - m[0]).abs() / v[0].sqrt()).max() < 1e-3
    bias = (back[1].mean(0) / v[0] - 1).abs()
    low, high = back[1].aminmax(dim=0)
    bends = (low.sqrt().log2().floor() != high.sqrt().log2().floor()) & (form == torch.uint8)
    assert bias[~bends].max() < 2e-4 and (bias[bends] < (high / low - 1)[bends] / 8).all()


def test_no_two_tensors_steps_rows_or_columns_share_their_noise():
    def coins(**which):
        return (noise(512, **which) >> 7 & 1) * 2.0 - 1

    first = coins()
    for other in coins(seed=1), coins(step=2), coins(seed=1, step=0), first.roll(1, 0), first.roll(1, 1):
        assert (first * other).mean().abs() < 0.3
    over_time = torch.stack([coins(step=step)[:4] for step in range(400)]).flatten(1)
    assert (over_time.T @ over_time / 400 - torch.eye(512)).abs().max() < 0.3


def test_equal_weights_round_apart(device):
    a, b = (weights([(1024,)], device=device)[0] for _ in range(2))
    optimizer = gb.optim.AdamW([a, b], 1e-5)
    a.grad = b.grad = torch.ones_like(a)
    optimizer.step()
    assert (optimizer.master_weight(a) != optimizer.master_weight(b)).float().mean() > 0.1
