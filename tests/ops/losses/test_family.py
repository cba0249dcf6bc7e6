"""Every loss option, in combination, against float64 autograd on the definition and against PyTorch's own."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

import gradbook as gb
from gradbook_reference import cross_entropy, linear_cross_entropy
from gradbook_reference.loss import Options, unsupported

DTYPES = st.sampled_from([torch.float64, torch.float64, torch.float32, torch.bfloat16, torch.float16])
# The largest error as a share of the largest value, for a result that is rounded once to that dtype.
ROUNDING = {torch.float64: 1e-11, torch.float32: 1e-5, torch.bfloat16: 2**-8, torch.float16: 2**-11}


def assert_near(got, want, tolerance):
    assert got.shape == want.shape
    largest = want.abs().max().item() if want.numel() else 0
    tiny = 2**-24 if got.dtype == torch.float16 else 1e-14  # its subnormal spacing
    torch.testing.assert_close(got.double(), want.double(), rtol=0, atol=tolerance * largest + tiny)


def strided(draw, x):
    """The same values, in a layout of hypothesis's choosing."""
    layout = draw(st.sampled_from(["contiguous", "contiguous", "gaps", "transposed"]))
    if layout == "gaps" and x.dim() > 0:
        return x.repeat_interleave(2, -1)[..., ::2]
    return x.mT.contiguous().mT if layout == "transposed" and x.dim() > 1 else x


def draw_loss(draw, leading, vocab, device, plain=False):
    """A target, and options. `plain` keeps to those that the fast path takes."""

    def maybe(*values):
        return draw(st.sampled_from(values))

    options = {
        "ignore_index": maybe(-100, 0),
        "reduction": maybe("mean", "sum", "none"),
        "logit_scale": maybe(1.0, 0.6),
        "softcap": maybe(None, 2.5),
        "z_loss": maybe(0.0, 0.05),
        "class_weights": maybe(None, strided(draw, torch.rand(vocab, device=device) + 0.1)),
        "token_weights": maybe(None, strided(draw, torch.randn(leading, device=device))),
    }
    if not plain:
        options["label_smoothing"] = maybe(0.0, 0.2, 1.0)
        options["excluded_class"] = maybe(None, vocab - 1)
        options["l2warp"] = 0.0 if options["reduction"] == "none" else maybe(0.0, 0.3)
    target = torch.randint(vocab - 1, leading, device=device)
    ignored = torch.rand(leading, device=device) < maybe(0.0, 0.4, 0.4, 1.0)
    return strided(draw, target.masked_fill(ignored, options["ignore_index"])), options


def value_and_grads(fn, inputs, needs, upstream):
    leaves = [
        x if x is None else x.detach().requires_grad_(need) for x, need in zip(inputs, needs, strict=True)
    ]
    loss = fn(*leaves)
    wanted = [x for x in leaves if x is not None and x.requires_grad]
    assert loss.requires_grad == bool(wanted)
    return loss, torch.autograd.grad(loss, wanted, upstream.to(loss.dtype)) if wanted else ()


def check_logits_op(data, device):
    draw = data.draw
    torch.manual_seed(draw(st.integers(0, 99)))
    leading = tuple(draw(st.lists(st.sampled_from([3, 1, 7, 0]), max_size=2)))
    vocab, dtype = draw(st.sampled_from([37, 3, 4500])), draw(DTYPES)
    z = strided(draw, (3 * torch.randn(*leading, vocab, device=device)).to(dtype))
    target, options = draw_loss(draw, leading, vocab, device)
    upstream = torch.randn(leading if options["reduction"] == "none" else (), device=device)
    loss, (dz,) = value_and_grads(lambda z: gb.cross_entropy(z, target, **options), [z], [True], upstream)
    want, (want_dz,) = value_and_grads(
        lambda z: cross_entropy.definition(z, target, **options), [z.double()], [True], upstream
    )
    assert (loss.dtype, dz.dtype) == (torch.promote_types(dtype, torch.float32), dtype)
    assert_near(loss, want, ROUNDING[loss.dtype])
    assert_near(dz, want_dz, ROUNDING[dtype])


def check_head_op(data, device):
    draw = data.draw
    torch.manual_seed(draw(st.integers(0, 99)))
    leading = tuple(draw(st.lists(st.sampled_from([5, 1, 9, 0]), max_size=2)))
    vocab, width, dtype = draw(st.sampled_from([37, 3, 300])), draw(st.sampled_from([8, 72])), draw(DTYPES)
    fast = dtype != torch.float16 and draw(st.booleans())
    x = strided(draw, torch.randn(*leading, width, device=device).to(dtype))
    weight = (torch.randn(vocab, width, device=device) / width**0.5).to(dtype)
    weight = weight if fast else strided(draw, weight)
    bias = strided(draw, torch.randn(vocab, device=device).to(dtype)) if draw(st.booleans()) else None
    target, options = draw_loss(draw, leading, vocab, device, plain=fast)
    early = options["reduction"] != "none" and dtype != torch.float16 and draw(st.booleans())
    tight = 12 * (vocab + 64) * 8 if early else max(target.numel(), 1) * 48 * 8
    how = {
        "path": "fast" if fast else "general",
        "schedule": "precompute" if early else "recompute",
        "workspace_bytes": draw(st.sampled_from([tight, None])),
        "skip_ignored": draw(st.booleans()),
    }
    needs = draw(st.tuples(*[st.sampled_from([True, False])] * 3))
    upstream = torch.randn(leading if options["reduction"] == "none" else (), device=device)
    inputs = x, weight, bias
    loss, grads = value_and_grads(
        lambda x, w, b: gb.linear_cross_entropy(x, w, target, bias=b, **how, **options),
        inputs,
        needs,
        upstream,
    )
    want, want_grads = value_and_grads(
        lambda x, w, b: linear_cross_entropy.definition(x, w, target, bias=b, **options),
        [t if t is None else t.double() for t in inputs],
        needs,
        upstream,
    )
    assert loss.dtype == torch.promote_types(dtype, torch.float32)
    if dtype.itemsize == 2 and options.get("l2warp"):
        return  # rounded logits can tie for the largest; wider dtypes cover this option
    # A 16-bit head rounds its logits, G, partial sums and the result. test_accuracy.py has the sharp limits.
    tolerance = ROUNDING[dtype] * (8 if dtype.itemsize == 2 else 1)
    assert_near(loss, want, tolerance)
    for grad, want_grad in zip(grads, want_grads, strict=True):
        assert grad.dtype == dtype
        assert_near(grad, want_grad, tolerance)


@settings(max_examples=40)
@given(data=st.data())
def test_cross_entropy_matches_the_definition(device, data):
    check_logits_op(data, device)


@settings(max_examples=50)
@given(data=st.data())
def test_linear_cross_entropy_matches_the_definition(device, data):
    check_head_op(data, device)


@pytest.mark.slow
@settings(max_examples=600)
@given(data=st.data())
def test_many_more_combinations(device, data):
    check_logits_op(data, device)
    check_head_op(data, device)


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("smoothing", [0.0, 0.1])
@pytest.mark.parametrize("weighted", [False, True])
def test_matches_pytorch(device, reduction, smoothing, weighted):
    x, weight = (torch.randn(n, 6, dtype=torch.float64, device=device) for n in (7, 11))
    target = torch.tensor([0, 10, -100, 3, 3, -100, 5], device=device)
    w = torch.rand(11, dtype=torch.float64, device=device) if weighted else None
    shared = {"reduction": reduction, "label_smoothing": smoothing}
    upstream = torch.randn((7,) if reduction == "none" else (), device=device)
    want, *ours = (
        value_and_grads(fn, [x, weight], [True, True], upstream)
        for fn in (
            lambda x, weight: F.cross_entropy(x @ weight.T, target, weight=w, **shared),
            lambda x, weight: gb.cross_entropy(x @ weight.T, target, class_weights=w, **shared),
            lambda x, weight: gb.linear_cross_entropy(x, weight, target, class_weights=w, **shared),
        )
    )
    for got in ours:
        torch.testing.assert_close(got, want, rtol=1e-11, atol=1e-12)


EVERYTHING = {"label_smoothing": 0.1, "softcap": 2.0, "logit_scale": 0.8, "z_loss": 0.1, "excluded_class": 1}


def test_gradcheck_of_cross_entropy(device):
    z = torch.randn(3, 4, dtype=torch.float64, device=device, requires_grad=True)
    target = torch.tensor([3, -100, 0], device=device)
    assert torch.autograd.gradcheck(lambda z: gb.cross_entropy(z, target, reduction="none", **EVERYTHING), z)


@pytest.mark.parametrize("schedule", ["precompute", "recompute"])
@pytest.mark.parametrize("path", ["fast", "general"])
def test_a_second_backward_with_ignored_tokens_gives_the_same_bits(device, schedule, path):
    inputs = [torch.randn(n, 24, dtype=torch.float64, device=device, requires_grad=True) for n in (4, 300)]
    target = torch.tensor([3, -100, 0, 299], device=device)
    loss = gb.linear_cross_entropy(*inputs, target, schedule=schedule, path=path)
    first, second = (torch.autograd.grad(loss, inputs, retain_graph=True) for _ in range(2))
    torch.testing.assert_close(first, second, rtol=0, atol=0)


@pytest.mark.parametrize("schedule", ["precompute", "recompute"])
@pytest.mark.parametrize("path", ["fast", "general"])
def test_gradcheck_of_the_head(device, schedule, path):
    shapes = (3, 2), (4, 2), (4,)
    inputs = [torch.randn(shape, dtype=torch.float64, device=device, requires_grad=True) for shape in shapes]
    target = torch.tensor([3, -100, 0], device=device)
    options = EVERYTHING if path == "general" else {"softcap": 2.0, "logit_scale": 0.8, "z_loss": 0.1}

    def loss(x, weight, bias):
        return gb.linear_cross_entropy(x, weight, target, bias=bias, schedule=schedule, path=path, **options)

    assert torch.autograd.gradcheck(loss, inputs, fast_mode=True)


@pytest.mark.parametrize(
    "how", [None, {"schedule": "precompute"}, {"schedule": "recompute", "workspace_bytes": 640}]
)
def test_return_stats(device, how):
    x = torch.randn(1, 5, 4, dtype=torch.float64, device=device, requires_grad=True)
    weight = torch.randn(40, 4, dtype=torch.float64, device=device)
    target = torch.tensor([[3, -100, 39, 0, 7]], device=device)
    z, counted = x.detach() @ weight.T, target != -100
    excluded = int(z[0, 0].argmax())
    token_weights = torch.tensor([[0.0, 1, 2, -1, 1]], device=device)
    options = {**EVERYTHING, "excluded_class": excluded, "token_weights": token_weights}
    if how is None:
        loss, stats = gb.cross_entropy(x @ weight.T, target, return_stats=True, **options)
    else:
        loss, stats = gb.linear_cross_entropy(x, weight, target, return_stats=True, **how, **options)
    u = 2.0 * torch.tanh(0.8 * z / 2.0)
    u[..., excluded] = -torch.inf
    torch.testing.assert_close(loss, cross_entropy.definition(z, target, **options))
    torch.testing.assert_close(stats.cross_entropy, F.cross_entropy(u.mT, target, reduction="none"))
    torch.testing.assert_close(stats.logsumexp, u.logsumexp(-1) * counted)
    torch.testing.assert_close(stats.argmax, u.argmax(-1).where(counted, -1))
    torch.testing.assert_close(stats.z_loss, u.logsumexp(-1)[counted].square().mean())
    torch.testing.assert_close(stats.count, torch.tensor(4, device=device))
    assert loss.requires_grad
    assert not any(field.requires_grad for field in stats)


def test_l2warp_pulls_on_the_largest_raw_logit_of_every_row(device):
    z = torch.tensor([[1.0, 50.0, 2.0], [4.0, 4.0, 0.0]], device=device, requires_grad=True)
    target, options = torch.tensor([0, -100], device=device), {"softcap": 3.0, "excluded_class": 1}
    plain, warped = (gb.cross_entropy(z, target, l2warp=l2warp, **options) for l2warp in (0.0, 0.1))
    assert plain == warped
    pull = torch.autograd.grad(3 * warped, z)[0] - torch.autograd.grad(3 * plain, z)[0]
    torch.testing.assert_close(pull.cpu(), 3 * 0.1 / 2 * torch.tensor([[0, 50.0, 0], [4.0, 0, 0]]))


def test_an_option_that_is_not_listed_is_not_supported():
    options = Options(z_loss=0.1, softcap=30.0, excluded_class=0)
    assert unsupported(Options(), ()) is None
    assert unsupported(options, ("softcap", "excluded_class")) == "z_loss"
    assert unsupported(options, ("softcap", "z_loss")) == "excluded_class"
    assert unsupported(options, ("softcap", "z_loss", "excluded_class")) is None


def test_the_fast_path_refuses_what_it_cannot_do():
    x, target = torch.ones(2, 8), torch.tensor([0, 0])
    gb.linear_cross_entropy(x, x, target, z_loss=0.1, softcap=30.0, logit_scale=2.0, path="fast")
    for name, value in {
        "label_smoothing": 0.1,
        "excluded_class": 1,
        "l2warp": 0.1,
        "return_stats": True,
    }.items():
        with pytest.raises(ValueError, match=f"does not take {name}"):
            gb.linear_cross_entropy(x, x, target, path="fast", **{name: value})
    with pytest.raises(ValueError, match="does not take float16"):
        gb.linear_cross_entropy(x.half(), x.half(), target, path="fast")
