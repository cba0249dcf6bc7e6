"""Small inputs on which a plausible loss kernel is silently wrong, each with its right value."""

import math
from functools import partial

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import gradbook as gb
from gradbook.backends import use_triton
from gradbook.measure.memory import MemoryMeter
from gradbook_reference import linear_cross_entropy
from gradbook_reference.statistics import Classes, Terms

WAYS = [(path, schedule) for path in ("general", "fast") for schedule in ("precompute", "recompute")]


@pytest.fixture(params=WAYS, ids="-".join)
def how(request):
    return dict(zip(("path", "schedule"), request.param, strict=True))


def leaf(values, device, dtype=torch.float32):
    return torch.as_tensor(values, dtype=dtype, device=device).clone().requires_grad_()


def through_the_head(z, target, **keywords):
    """The loss of one row of logits, given as a bias, and the gradient of each logit."""
    x, weight = z.new_zeros(1, 8), z.new_zeros(len(z), 8)
    loss = gb.linear_cross_entropy(x, weight, torch.tensor([target], device=z.device), bias=z, **keywords)
    return loss, torch.autograd.grad(loss, z)[0]


def directly(z, target, **keywords):
    loss = gb.cross_entropy(z, torch.tensor(target, device=z.device), **keywords)
    return loss, torch.autograd.grad(loss, z)[0]


@pytest.fixture(params=[None, *WAYS], ids=lambda way: "-".join(way or ["logits"]))
def row_loss(request):
    """A row's loss and gradient, by each route that the library has."""
    if request.param is None:
        return directly
    path, schedule = request.param
    return lambda z, target, **options: through_the_head(z, target, path=path, schedule=schedule, **options)


@pytest.mark.parametrize("path", ["general", "fast"])
def test_an_upstream_gradient_that_differs_by_token(device, path):
    x, weight = torch.zeros(2, 4, device=device), leaf(torch.zeros(2, 4), device)
    x[:, 0] = torch.tensor([1.0, 2.0])
    loss = gb.linear_cross_entropy(
        x, weight, torch.tensor([0, 1], device=device), reduction="none", path=path
    )
    loss.backward(torch.tensor([0.0, 1.0], device=device))
    assert weight.grad[:, 0].tolist() == pytest.approx([1, -1])


def test_logits_that_another_backward_needs_are_left_alone(device):
    z = leaf([[0.0, 1.0]], device)
    gb.cross_entropy(torch.tanh(z), torch.tensor([0], device=device)).backward()
    assert z.grad[0].tolist() == pytest.approx([-0.6817, 0.2863], abs=1e-4)


def test_inplace_backward_reuses_the_logits(device):
    x, target = leaf(torch.randn(2, 3, 50), device), torch.tensor([[1, 2, -100], [4, 5, 6]], device=device)
    (want,) = torch.autograd.grad(gb.cross_entropy(x, target), x)
    z = x * 1
    loss = gb.cross_entropy(z, target, inplace_backward=True)
    (got,) = torch.autograd.grad(loss, z, retain_graph=True)
    assert torch.equal(got, want)
    assert got.data_ptr() == z.data_ptr()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        gb.cross_entropy(torch.tanh(x), target, inplace_backward=True).backward()


def test_inplace_backward_spares_rows_that_overlap(device):
    z, target = leaf([[0.0, 0.0]], device), torch.tensor([0, 0, 1], device=device)
    gb.cross_entropy(z.expand(3, 2), target, reduction="sum", inplace_backward=True).backward()
    assert z.grad.tolist() == [[-0.5, 0.5]]
    assert z.tolist() == [[0, 0]]


def test_whole_blocks_of_minus_infinity(device, row_loss):
    z = torch.full((5000,), -math.inf)
    z[2500] = 1.0
    loss, dz = row_loss(leaf(z, device), 2500)
    assert loss == 0
    assert not dz.any()


def test_a_target_of_minus_infinity_costs_infinity_and_has_a_finite_gradient(device, row_loss):
    loss, dz = row_loss(leaf([0.0, -math.inf, 0.0], device), 1)
    assert loss == math.inf
    assert dz.tolist() == pytest.approx([0.5, -1, 0.5])


def test_a_confident_row_keeps_its_gradient(device, row_loss):
    loss, dz = row_loss(leaf([7.0, 0.0], device, torch.bfloat16), 0)
    assert dz.tolist() == pytest.approx([-9.11e-4, 9.11e-4], rel=6e-3)
    loss, dz = row_loss(leaf([40.0, 0.0], device), 0)
    assert loss.item() == pytest.approx(math.exp(-40), rel=1e-5, abs=0)
    assert dz.tolist() == pytest.approx([-math.exp(-40), math.exp(-40)], rel=1e-5, abs=0)


@pytest.mark.parametrize("offset", [-1000.0, 1000.0])
def test_padding_stays_out(device, row_loss, offset):
    loss, dz = row_loss(leaf([offset] * 769, device), 768)
    assert loss.item() == pytest.approx(math.log(769))
    assert dz.tolist() == pytest.approx([1 / 769] * 768 + [1 / 769 - 1], rel=1e-5)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_logits_far_above_the_target(device, row_loss, dtype):
    z = torch.zeros(700)
    z[5], z[200], z[400], z[699] = 20.0, 624.0, 628.0, 628.0
    loss, dz = row_loss(leaf(z, device, dtype), 0)
    want = z.double().softmax(0)
    want[0] -= 1
    assert loss.item() == pytest.approx(z.logsumexp(0).item())
    torch.testing.assert_close(dz.cpu(), want.to(dtype))


@pytest.mark.parametrize("offset", [2.0**22, -(2.0**22)])
@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize(
    "loss_of",
    [directly, through_the_head, partial(through_the_head, schedule="recompute", workspace_bytes=2**13)],
    ids=["logits", "head", "blocks"],
)
def test_smoothing_does_not_see_a_shift_of_every_logit(device, loss_of, offset, weighted):
    z = (torch.randn(9000) * 4 + torch.linspace(0, 20, 9000)).round() / 2  # exact after the shift too
    w = torch.rand(9000, dtype=torch.float64) + 0.5 if weighted else None
    want = torch.nn.functional.cross_entropy(z.double(), torch.tensor(5), w, label_smoothing=0.3)
    weights = None if w is None else w.float().to(device)
    loss, _ = loss_of(leaf(z + offset, device), 5, label_smoothing=0.3, class_weights=weights)
    assert loss.item() == pytest.approx(want.item(), rel=2e-6)


def test_no_other_loss_sees_that_shift(device):
    z, target = (torch.randn(300, device=device) * 4).round() / 2, torch.tensor([5], device=device)
    head, ids = (z.new_zeros(1, 8), z.new_zeros(300, 8)), torch.tensor([[5, 9]], device=device)

    probs = z.flip(0).softmax(0)

    def losses(z):
        return [
            gb.cross_entropy(z, probs, label_smoothing=0.3),
            gb.linear_logprobs(*head, target, bias=z),
            gb.linear_token_stats(*head, target, bias=z).entropy,
            gb.linear_soft_cross_entropy(*head, ids, ids / 14, bias=z),
            *(
                gb.linear_divergence(*head, *head, beta=b, bias=z, teacher_bias=z.flip(0))
                for b in (0, 0.5, 1)
            ),
        ]

    torch.testing.assert_close(losses(z + 2**22), losses(z))


def test_the_cap_comes_before_the_softmax(device, row_loss):
    assert row_loss(leaf([100.0, 0.0], device), 1, softcap=30.0)[0].item() == pytest.approx(29.924, abs=1e-3)


def test_a_z_loss_that_cancels_the_softmax_term(device, row_loss):
    # logsumexp is exactly −1, so 1 + 2·0.5·logsumexp is 0 and only the target's term is left.
    _, dz = row_loss(leaf([-1.0, -math.inf, -1000.0], device), 2, z_loss=0.5)
    assert dz.tolist() == pytest.approx([0, 0, -1], abs=1e-8)


@pytest.mark.parametrize("skip", [True, False])
def test_nothing_counts(device, how, skip):
    inputs = [leaf(torch.ones(shape), device) for shape in ((2, 8), (3, 8), (3,))]
    target = torch.full((2,), -100, device=device)
    loss = gb.linear_cross_entropy(*inputs[:2], target, bias=inputs[2], skip_ignored=skip, **how)
    assert loss == 0
    assert not any(grad.any() for grad in torch.autograd.grad(loss, inputs))


def test_nothing_counts_among_logits(device):
    loss, dz = directly(leaf([[math.nan, 1.0]], device), [-100], z_loss=0.1, label_smoothing=0.1)
    assert loss == 0
    assert not dz.any()


@pytest.mark.parametrize("skip", [True, False])
def test_an_ignored_token_may_hold_nan(device, how, skip):
    x, weight, target = torch.randn(3, 8), torch.randn(5, 8), torch.tensor([1, -100, 4], device=device)
    token_weights = torch.tensor([1, math.nan, 1], device=device)
    clean = leaf(x, device), leaf(weight, device)
    want = torch.autograd.grad(linear_cross_entropy.definition(*clean, target), clean)
    x[1] = math.nan
    dirty = leaf(x, device), leaf(weight, device)
    loss = gb.linear_cross_entropy(*dirty, target, skip_ignored=skip, token_weights=token_weights, **how)
    torch.testing.assert_close(torch.autograd.grad(loss, dirty), want)


def test_a_counted_nan_is_not_hidden(device, row_loss):
    for target in (0, 1):
        loss, dz = row_loss(leaf([0.0, math.nan, 1.0], device), target)
        assert loss.isnan()
        assert dz.isnan().any()


@pytest.mark.parametrize("schedule", ["precompute", "recompute"])
def test_a_long_sum_in_a_16_bit_gradient(device, schedule):
    # Each token adds 1 to dW[1]; 1 at a time, a bfloat16 sum would stop at 256.
    tokens = 1024
    if schedule == "precompute" and device.type == "cpu" and use_triton(torch.ones(())):
        pytest.skip("1,024 chunks take the interpreter too long, and the loop is the reference's")
    x = torch.full((tokens, 1), 2.0, dtype=torch.bfloat16, device=device)
    weight, target = leaf(torch.zeros(2, 1), device, torch.bfloat16), x.new_zeros(tokens, dtype=torch.int64)

    def loss(workspace_bytes):
        how = {"workspace_bytes": workspace_bytes, "schedule": schedule, "path": "general"}
        return gb.linear_cross_entropy(x, weight, target, reduction="sum", **how)

    with pytest.raises(ValueError, match=r"workspace_bytes is 1, but this call needs at least \d+") as error:
        loss(1)
    least = int(str(error.value).split()[-1])
    with pytest.raises(ValueError, match="workspace_bytes"):
        loss(least - 1)
    loss(least).backward()
    assert weight.grad.tolist() == [[-tokens], [tokens]]


def test_float16_gradients_meet_the_loss_scale_before_they_are_rounded(device):
    # 1 / (tokens · classes) is 2⁻²⁷, which float16 cannot hold.
    classes, share = 512, torch.full((4,), 2.0**-16, device=device)
    x, target = (
        torch.ones(4, 8, dtype=torch.float16, device=device),
        torch.zeros(4, dtype=torch.int64, device=device),
    )
    z, weight = (leaf(torch.zeros(shape), device, torch.float16) for shape in ((4, classes), (classes, 8)))
    (65536 * gb.cross_entropy(z, target, token_weights=share)).backward()
    (65536 * gb.linear_cross_entropy(x, weight, target, token_weights=share)).backward()
    assert z.grad[:, 1:].unique().tolist() == [2**-11]
    assert weight.grad[1:].unique().tolist() == [4 * 2**-11]


def test_the_upstream_gradient_is_not_rounded_to_16_bits(device):
    x, weight = (
        leaf(torch.randn(40, 64), device, torch.bfloat16),
        leaf(torch.randn(9, 64) / 8, device, torch.bfloat16),
    )
    loss = gb.linear_cross_entropy(x, weight, torch.randint(9, (40,), device=device))
    (plain,) = torch.autograd.grad(loss, x, retain_graph=True)
    factor = 1 + 2**-8 - 2**-12  # which bfloat16 rounds to 1
    assert torch.equal(torch.autograd.grad(loss * factor, x)[0], (plain.float() * factor).bfloat16())


def test_autocast_with_mixed_dtypes(device):
    x, weight, bias = (leaf(torch.randn(shape), device) for shape in ((4, 8), (16, 8), (16,)))
    target = torch.tensor([0, 5, 15, -100], device=device)
    rounded = [t.detach().bfloat16().requires_grad_() for t in (x, weight, bias)]
    want = gb.linear_cross_entropy(*rounded[:2], target, bias=rounded[2])
    with torch.autocast(device.type, torch.bfloat16):
        loss = gb.linear_cross_entropy(x, weight, target, bias=bias)
        grads = torch.autograd.grad(loss, (x, weight, bias))
    assert torch.equal(loss, want)
    for grad, want_grad in zip(grads, torch.autograd.grad(want, rounded), strict=True):
        torch.testing.assert_close(grad, want_grad.float(), rtol=0, atol=0)


@pytest.mark.parametrize("needs", [(a, b, c) for a in (0, 1) for b in (0, 1) for c in (0, 1)], ids=str)
def test_only_some_inputs_need_gradients(device, how, needs):
    values = [[1.0, 0, 0, 0]], [[0.0, 1, 0, 0], [0, 0, 0, 0]], [0.0, 0]
    wants = [[0, -0.5, 0, 0]], [[-0.5, 0, 0, 0], [0.5, 0, 0, 0]], [-0.5, 0.5]
    inputs = [leaf(v, device).requires_grad_(bool(need)) for v, need in zip(values, needs, strict=True)]
    loss = gb.linear_cross_entropy(*inputs[:2], torch.tensor([0], device=device), bias=inputs[2], **how)
    assert loss.item() == pytest.approx(math.log(2))
    assert loss.requires_grad == any(needs)
    if any(needs):
        loss.backward()
    for x, need, want in zip(inputs, needs, wants, strict=True):
        torch.testing.assert_close(x.grad, torch.tensor(want, device=device) if need else None)


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_the_loss_can_be_added_to_in_place(device, reduction):
    x, weight = leaf([[1.0]], device), leaf([[0.0], [0.0]], device)
    target = torch.tensor([0], device=device)
    for loss in (
        gb.linear_cross_entropy(x, weight, target, reduction=reduction),
        gb.cross_entropy(x @ weight.T, target, reduction=reduction),
    ):
        loss += weight.sum()
        assert torch.autograd.grad(loss.sum(), weight)[0].flatten().tolist() == pytest.approx([0.5, 1.5])


def test_a_weight_changed_before_backward_gives_no_wrong_gradient(device, how):
    x, weight, target = leaf(torch.ones(1, 8), device), leaf(torch.randn(3, 8), device), torch.tensor([0])
    first, loss = (gb.linear_cross_entropy(x, weight, target.to(device), **how) for _ in range(2))
    want = torch.autograd.grad(first, (x, weight))
    with torch.no_grad():
        weight *= 2
    if how["schedule"] == "precompute":  # forward has made the gradients already
        torch.testing.assert_close(torch.autograd.grad(loss, (x, weight)), want, rtol=0, atol=0)
    else:
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


def test_a_row_wider_than_the_references_slab():
    z = torch.zeros(2, 200_000, requires_grad=True)
    loss = gb.cross_entropy(z, torch.tensor([0, 199_999])) + gb.logsumexp(z).mean()
    loss.backward()
    assert loss.item() == pytest.approx(2 * math.log(200_000))
    assert z.grad[:, 1].tolist() == pytest.approx([1 / 200_000] * 2)


def test_the_largest_cap_changes_nothing_and_a_larger_one_is_refused(device, row_loss):
    z = leaf([1.0, -2.0, 0.5], device)
    torch.testing.assert_close(row_loss(z, 1, softcap=1e12), row_loss(z, 1))
    with pytest.raises(ValueError, match=r"softcap is 1e\+30, but must be at most 1e12"):
        row_loss(z, 1, softcap=1e30)


def test_a_row_too_wide_for_the_kernels_is_refused(kernel_device):
    z = torch.zeros((), device=kernel_device).expand(2**31 - 1)
    for op in (gb.logsumexp, lambda z: gb.cross_entropy(z, torch.tensor(0, device=kernel_device))):
        with pytest.raises(ValueError, match="the last dimension is 2147483647"):
            op(z)


def test_a_tie_goes_to_the_first_class(device):
    z, target = torch.zeros(1, 9000, device=device), torch.tensor([5], device=device)
    z[0, [40, 4500, 8999]] = 1
    assert gb.cross_entropy(z, target, return_stats=True)[1].argmax == 40
    x = z.new_ones(1, 1)
    assert gb.linear_token_stats(x, z.T, target, workspace_bytes=4 * 4096).argmax == 40


def test_a_few_long_rows_are_shared_among_programs(kernel_device):
    vocab = 2**17 + 3  # four parts, which take tiles in turn
    z, target = torch.randn(3, vocab, device=kernel_device), torch.tensor([vocab - 1, -100, 9000])
    z[0, [3 * 8192 - 1, 8 * 8192]] = 9  # the first class of this tie is in a later part
    options = {"label_smoothing": 0.1, "class_weights": z[1].abs(), "excluded_class": 12345, "l2warp": 0.1}

    def results(x):
        loss, stats = gb.cross_entropy(x.requires_grad_(), target.to(z.device), return_stats=True, **options)
        return loss, stats.argmax, *torch.autograd.grad(loss, x)

    with gb.backend("reference"):
        expected = results(z.double())
    torch.testing.assert_close(results(z.clone()), expected, rtol=1e-5, atol=1e-9, check_dtype=False)


def test_the_excluded_class_lies_in_a_later_block(device):
    how = {"schedule": "recompute", "workspace_bytes": 64}  # blocks of 16 classes
    loss, dz = through_the_head(leaf([0.0] * 41, device), 0, excluded_class=20, **how)
    assert loss.item() == pytest.approx(math.log(40))
    assert dz.tolist() == pytest.approx([1 / 40 - 1] + [1 / 40] * 19 + [0] + [1 / 40] * 20)


@pytest.mark.parametrize("factor", [0.25, 0.0, -2.0])
def test_the_upstream_factor_reaches_every_gradient(device, factor):
    inputs = [leaf(torch.randn(shape), device) for shape in ((2, 8), (3, 8), (3,))]
    loss = gb.linear_cross_entropy(*inputs[:2], torch.tensor([0, 2], device=device), bias=inputs[2])
    plain = torch.autograd.grad(loss, inputs, retain_graph=True)
    torch.testing.assert_close(torch.autograd.grad(factor * loss, inputs), [factor * x for x in plain])


def test_a_long_sum_over_blocks_in_a_16_bit_dx():
    # Each of 512 blocks adds 1/512, and a bfloat16 sum would stop at 1/2. Both backends share this loop.
    x, weight = leaf([[0.0]], "cpu", torch.bfloat16), torch.ones(8192, 1, dtype=torch.bfloat16)
    weight[0] = 0
    gb.linear_cross_entropy(x, weight, torch.tensor([0]), workspace_bytes=64).backward()
    assert x.grad == 1


def test_more_tokens_than_one_group_of_tiles(kernel_device):
    from gradbook.fused.linear_cross_entropy import gradient_product

    # The product goes through 16 tiles of 128 tokens at a time. With these terms it writes exp(z).
    x, weight = (torch.randn(n, 4, device=kernel_device) / 2 for n in (17 * 128 + 1, 264))
    zero, out = x.new_zeros(len(x)), x.new_zeros(len(x), len(weight))
    gradient_product(x, weight, None, zero.long(), Classes(), Terms(zero, zero + 1, zero), out)
    torch.testing.assert_close(out[:, 1:], torch.exp(x @ weight[1:].T), rtol=1e-5, atol=0)


@pytest.mark.parametrize("compiled", [False, True])
def test_a_sum_divided_by_a_count_of_zero_has_zero_gradients(device, how, compiled):
    inputs = [leaf(torch.randn(shape), device) for shape in ((2, 8), (3, 8), (3,))]
    target = torch.full((2,), -100, device=device)

    def mean(x, weight, bias):  # as transformers takes it
        total = gb.linear_cross_entropy(x, weight, target, bias=bias, reduction="sum", **how)
        return total / (target != -100).sum()

    torch._dynamo.reset()
    loss = (torch.compile(mean, backend="aot_eager", fullgraph=True) if compiled else mean)(*inputs)
    assert not any(grad.any() for grad in torch.autograd.grad(loss, inputs))


def test_an_infinite_upstream_gradient_still_shows_where_a_token_counts(device, how):
    x, weight = (leaf(torch.randn(shape), device) for shape in ((2, 8), (3, 8)))
    loss = gb.linear_cross_entropy(x, weight, torch.tensor([1, -100], device=device), **how)
    dx, dw = torch.autograd.grad(loss * math.inf, (x, weight))
    assert not dx[0].isfinite().any() and not dw.isfinite().any() and not dx[1].any()


def test_precomputed_gradients_are_dropped_and_offloaded_like_any_saved_tensor(device):
    x, weight = (leaf(torch.randn(shape), device) for shape in ((2, 64), (512, 64)))
    loss = partial(gb.linear_cross_entropy, target=torch.tensor([0, 1], device=device))
    with MemoryMeter() as meter:
        total = sum(checkpoint(loss, x, weight, use_reentrant=False) for _ in range(20))
    assert meter.live < weight.nbytes / 8
    torch.testing.assert_close(*(torch.autograd.grad(y, weight) for y in (total, 20 * loss(x, weight))))

    shapes = []
    with torch.autograd.graph.saved_tensors_hooks(lambda saved: shapes.append(saved.shape), lambda _: None):
        loss(x, weight)
    assert shapes == [x.shape, weight.shape]


def test_the_last_backward_makes_no_copy_of_dw(device):
    x, weight = (leaf(torch.randn(shape), device) for shape in ((2, 64), (512, 64)))
    loss = gb.linear_cross_entropy(x, weight, torch.tensor([0, 1], device=device))
    address = loss.grad_fn.saved_tensors[1].data_ptr()
    (loss / 4).backward()
    assert weight.grad.data_ptr() == address
