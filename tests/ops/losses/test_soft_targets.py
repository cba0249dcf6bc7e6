"""Targets that are probabilities: at K ids under the head, and for every class in `cross_entropy`."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import gradbook as gb
from gradbook.head import loops
from gradbook.measure import accuracy
from gradbook.measure.accuracy import relative_error
from gradbook.ops.head import run as head
from gradbook_reference import soft_targets, sparse

OPTIONS = {"logit_scale": 0.7, "softcap": 4.0, "temperature": 1.5}


@pytest.fixture(params=["general", "fast"])
def path(request, monkeypatch):
    """The loss has no `path` argument, and would be fast for bfloat16 on an H100 alone."""

    def check_settings(op, operands, options, workspace, skip, _):
        return head.check_settings(op, operands, options, workspace, skip, request.param)

    monkeypatch.setattr("gradbook.ops.head.linear_soft_cross_entropy.check_settings", check_settings)
    return request.param


def make(device):
    x, w, b, probs = (torch.randn(s).to(device, torch.float64) for s in [(6, 8), (150, 8), (150,), (6, 4)])
    ids = [[3, 149, 3, 0], [-100] * 4, [-100, 7, 7, 7], [140, -100, 20, 1], [5, 6, 7, 8], [9, 8, 9, 8]]
    ids, probs = torch.tensor(ids, device=device), probs.abs()
    x[1], probs[1], probs[3, 1], probs[4] = math.nan, math.nan, math.inf, 0
    probs[2, 0] = -1  # in an empty slot
    return x, w, b, ids, probs


def results(function, leaves, *others, **options):
    leaves = [x.clone().requires_grad_() for x in leaves]
    loss = function(*leaves, *others, **options)
    upstream = torch.linspace(-1, 2, loss.numel()).view(loss.shape).to(loss)
    return [loss.detach(), *torch.autograd.grad(loss, leaves, upstream)]


def with_bias(function):
    return lambda x, w, b, *others, **options: function(x, w, *others, bias=b, **options)


@pytest.mark.parametrize(
    ("reduction", "workspace"), [("mean", None), ("none", None), ("sum", 1600), ("mean", 6000)]
)
def test_a_sparse_teacher(device, path, reduction, workspace):
    *leaves, ids, probs = make(device)
    options = OPTIONS | {"reduction": reduction}
    want = results(with_bias(sparse.definition), leaves, ids, probs, **options)
    ours = with_bias(gb.linear_soft_cross_entropy)
    got = results(ours, leaves, ids, probs, workspace_bytes=workspace, **options)
    assert_close(got, want, rtol=1e-8, atol=1e-9)


def test_it_is_pytorchs_cross_entropy_on_the_dense_teacher_and_learns_probs():
    x, w, ids, probs = torch.randn(5, 8), torch.randn(9, 8), torch.randint(9, (5, 4)), torch.rand(5, 4)
    want = results(
        lambda x, w, p: F.cross_entropy(x @ w.T, torch.zeros(5, 9).scatter_add(1, ids, p)), (x, w, probs)
    )
    assert_close(results(lambda x, w, p: gb.linear_soft_cross_entropy(x, w, ids, p), (x, w, probs)), want)


@pytest.mark.parametrize("workspace", [None, 1600])
@pytest.mark.parametrize("way", ["general", "fast"])
def test_logprobs_at_k_ids(device, way, workspace):
    *leaves, ids, _ = make(device)
    want = results(with_bias(sparse.logprobs_definition), leaves, ids, **OPTIONS)
    got = results(with_bias(gb.linear_logprobs), leaves, ids, path=way, workspace_bytes=workspace, **OPTIONS)
    assert_close(got, want, rtol=1e-8, atol=1e-9)


@pytest.mark.parametrize("way", ["general", "fast"])
def test_upstream_gradients_that_sum_to_zero(device, way):
    def weighted(function, **options):
        return lambda x, w, b: (function(x, w, ids, bias=b, **options) * signed).sum()

    *leaves, ids, _ = make(device)
    signed = torch.tensor([2, -0.5, -2.5, 1], device=device)
    got = results(weighted(gb.linear_logprobs, path=way), leaves)
    assert_close(got, results(weighted(sparse.logprobs_definition), leaves), rtol=1e-8, atol=1e-9)


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_classes_at_minus_infinity(device, path, reduction):
    x, w, b, ids, probs = make(device)
    b[[5, 6, 20, 33]], probs[3, 2] = -math.inf, 0  # in slots of probability 0, in an anchor, and in no slot
    want = results(with_bias(sparse.definition), (x, w, b.clamp(min=-2000)), ids, probs, reduction=reduction)
    got = results(with_bias(gb.linear_soft_cross_entropy), (x, w, b), ids, probs, reduction=reduction)
    assert_close(got, want)


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_nothing_counts(device, path, reduction):
    *leaves, ids, probs = make(device)
    got = results(
        with_bias(gb.linear_soft_cross_entropy), leaves, ids.fill_(-100), probs, reduction=reduction
    )
    assert not any(x.any() for x in got)


def test_confident_rows_keep_their_gradient_in_bf16(device):
    x, w, target, _ = accuracy.confident(16, 64, 300, device=device)
    ids = torch.stack([(target + 1) % 300, target], 1)
    probs = torch.tensor([0.0, 1.0], device=device).expand(16, 2)
    want = results(sparse.definition, (x.double(), w.double()), ids, probs)
    got = results(gb.linear_soft_cross_entropy, (x, w), ids, probs)
    assert ((got[1] - want[1]).norm(dim=1) / want[1].norm(dim=1)).max() < 2e-2
    assert relative_error(got[2], want[2]) < accuracy.LIMITS.norm


def test_a_scalar_loss_makes_its_logits_once(monkeypatch):
    monkeypatch.delattr(loops, "recompute_backward")
    *leaves, ids, probs = make("cpu")
    assert results(with_bias(gb.linear_soft_cross_entropy), leaves, ids, probs)[1].any()


@pytest.mark.parametrize(
    ("ids", "probs", "error", "message"),
    [
        (torch.ones(2).long(), torch.ones(2), ValueError, r"ids has shape \(2,\), but must have K ids"),
        (torch.ones(2, 0).long(), torch.ones(2, 0), ValueError, "at least one"),
        (torch.ones(2, 3).long(), torch.ones(2, 2), ValueError, r"probs has shape \(2, 2\)"),
        (torch.ones(2, 3), torch.ones(2, 3), TypeError, "ids has dtype torch.float32"),
        (torch.full((2, 3), 5), torch.ones(2, 3), ValueError, "ids holds the label 5, but .* from 0 to 4"),
    ],
)
def test_bad_sparse_input(ids, probs, error, message):
    with pytest.raises(error, match=message):
        gb.linear_soft_cross_entropy(torch.ones(2, 8), torch.ones(5, 8), ids, probs)


@pytest.mark.parametrize("trains", [False, True], ids=["recompute", "precompute"])
def test_a_negative_probability_is_refused_by_name(trains):
    x, probs = torch.ones(2, 3, requires_grad=trains), torch.tensor([[0.5, 0.5, 0], [1, -0.25, 0.25]])
    with pytest.raises(ValueError, match=r"^probs holds -0\.25, but each probability must be at least 0"):
        gb.linear_soft_cross_entropy(x, torch.ones(5, 3), torch.ones(2, 3).long(), probs)
    with pytest.raises(ValueError, match=r"^target holds -0\.25"):
        gb.cross_entropy(x, probs)


def test_a_bad_class_is_named_as_the_caller_passed_it():
    x, w, bad = torch.ones(2, 3, 8, requires_grad=True), torch.ones(5, 8), torch.full((2, 3), 5)
    with pytest.raises(ValueError, match=r"^ids holds the label 5"):
        gb.linear_soft_cross_entropy(x[:, 0], w, bad, torch.ones(2, 3))
    with pytest.raises(ValueError, match=r"^target holds the label 5"):
        gb.linear_logprobs(x[:, 0], w, bad)
    with pytest.raises(ValueError, match=r"^labels holds the label 5"):
        gb.causal_lm_loss(x, w, bad)


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("vocab", [1, 11, 4500])
def test_probabilities_as_in_pytorch(device, vocab, reduction):
    z, target, w = (torch.rand(s).to(device, torch.float64) for s in [(3, vocab), (3, vocab), (vocab,)])
    leaves, options = (z + torch.linspace(0, 9, vocab).to(z), target), {"label_smoothing": 0.1}
    want = results(F.cross_entropy, leaves, weight=w, reduction=reduction, **options)
    module = gb.nn.CrossEntropyLoss(class_weights=w, reduction=reduction, **options)
    assert_close(results(module, leaves), want)


@pytest.mark.parametrize("inplace", [False, True])
def test_probabilities_with_the_other_options(device, inplace):
    z, target, t = (torch.rand(s).to(device, torch.float64) for s in [(2, 3, 11), (2, 3, 11), (2, 3)])
    options = {"logit_scale": 3.0, "softcap": 2.0, "z_loss": 0.1, "token_weights": t - 0.5}
    want = results(soft_targets.definition, (z, target), **options)
    assert_close(results(gb.cross_entropy, (z, target), inplace_backward=inplace, **options), want)


def test_a_class_at_minus_infinity_with_probability_0(device):
    z = torch.tensor([[0.0, -math.inf, 0.0]], device=device)
    target = torch.tensor([[0.25, 0.0, 0.75]], device=device).bfloat16()
    loss, dz = results(gb.cross_entropy, (z,), target)
    assert_close([loss.item(), dz.tolist()], [math.log(2), [[-0.25, 0.0, 0.25]]], rtol=0, atol=1e-6)


@pytest.mark.parametrize(
    "option", [{"ignore_index": 0}, {"excluded_class": 1}, {"l2warp": 0.1}, {"return_stats": True}], ids=str
)
def test_options_that_need_classes_are_refused(option):
    with pytest.raises(ValueError, match=f"target holds probabilities, but .*{next(iter(option))}"):
        gb.cross_entropy(torch.ones(2, 3), torch.ones(2, 3), **option)


def test_the_sparse_module_passes_on_every_argument():
    x, w, b, ids, probs = make("cpu")
    ids, options = ids.where(ids >= 0, -1), OPTIONS | {"ignore_index": -1, "reduction": "sum"}
    got = gb.nn.LinearSoftCrossEntropyLoss(**options)(x, w, ids, probs, b)
    assert_close(got, sparse.definition(x, w, ids, probs, bias=b, **options))
