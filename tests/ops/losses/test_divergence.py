"""`linear_divergence` against its definition, at its edges, and in what it costs."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import gradbook as gb
from gradbook.backends import HAS_TRITON
from gradbook.head import divergence as objective
from gradbook.head import loops
from gradbook.measure import eager
from gradbook.measure.accuracy import relative_error
from gradbook.measure.memory import measure, shapes_only
from gradbook.ops.head.linear_divergence import Model, divergence_and_entropy
from gradbook_reference.divergence import definition

every_beta = pytest.mark.parametrize("beta", [0.0, 0.3, 1.0])
both_schedules = pytest.mark.parametrize("reduction", ["mean", "none"])


def make(device, tokens=7, vocab=37, dtype=torch.float64):
    shapes = {"hidden": (tokens, 8), "weight": (vocab, 8), "bias": (vocab,)}
    shapes |= {"teacher_hidden": (tokens, 5), "teacher_weight": (vocab, 5), "teacher_bias": (vocab,)}
    return {name: torch.randn(shape).to(device, dtype) for name, shape in shapes.items()}


def results(function, tensors, **options):
    student = {n: tensors[n].clone().requires_grad_() for n in ("hidden", "weight", "bias") if n in tensors}
    loss = function(**tensors | student, **options)
    upstream = torch.linspace(-1, 2, loss.numel()).view(loss.shape).to(loss)
    return [loss.detach(), *torch.autograd.grad(loss, list(student.values()), upstream)]


def check(tensors, workspace_bytes=None, **options):
    got = results(gb.linear_divergence, tensors, workspace_bytes=workspace_bytes, **options)
    assert_close(got, results(definition, tensors, **options), rtol=1e-9, atol=1e-11)
    return got


def test_the_definition_is_pytorchs_kl():
    x, w, _, tx, tw, _ = make("cpu").values()
    log_q, log_p = (x @ w.T / 2).log_softmax(1), (tx @ tw.T / 2).log_softmax(1)
    log_m = (0.3 * log_p.exp() + 0.7 * log_q.exp()).log()

    def kl(a, b):
        return F.kl_div(b, a, log_target=True, reduction="batchmean")

    want = [kl(log_p, log_q), 0.3 * kl(log_p, log_m) + 0.7 * kl(log_q, log_m), kl(log_q, log_p)]
    assert_close([definition(x, w, tx, tw, beta=beta, temperature=2) for beta in (0, 0.3, 1)], want)


@every_beta
@pytest.mark.parametrize(
    ("reduction", "workspace"), [("mean", None), ("none", None), ("sum", 2048), ("mean", 8192)]
)
def test_every_option_together(device, beta, reduction, workspace):
    tensors, mask = make(device), torch.tensor([1, 0, 1, 1, 0, 1, 1], device=device).bool()
    tensors["hidden"][1], tensors["teacher_hidden"][4] = math.nan, math.inf
    options = {"logit_scale": 0.7, "softcap": 4.0, "teacher_logit_scale": 1.3, "teacher_softcap": 6.0}
    check(tensors, workspace, beta=beta, temperature=1.5, mask=mask, reduction=reduction, **options)


@every_beta
def test_rows_of_several_tiles_whose_maxima_rise(device, beta):
    tensors = make(device, tokens=2, vocab=9001)
    tensors["bias"] += torch.linspace(0, 6, 9001, device=device)
    tensors["teacher_bias"] += torch.linspace(500, 509, 9001, device=device)
    tensors["bias"][:4200] = tensors["teacher_bias"][:4200] = -math.inf
    check(tensors, beta=beta)


@pytest.mark.parametrize("beta", [1e-9, 1 - 1e-9])
def test_a_beta_next_to_its_ends(device, beta):
    tensors = make(device, dtype=torch.float32)
    tensors["weight"] *= 8
    want = results(definition, {n: x.double() for n, x in tensors.items()}, beta=beta)
    got = results(gb.linear_divergence, tensors, beta=beta)
    assert max(map(relative_error, got, want)) < 1e-4


@both_schedules
@pytest.mark.parametrize(
    ("beta", "ruled_out_by"),
    [(0.0, "teacher_bias"), (1.0, "bias"), (0.3, "bias"), (0.3, "teacher_bias")],
)
def test_classes_at_minus_infinity(device, beta, ruled_out_by, reduction):
    tensors = make(device)
    tensors["bias"][0] = tensors["teacher_bias"][0] = tensors[ruled_out_by][3] = -math.inf
    nearly = {name: x.clamp(min=-2000) for name, x in tensors.items()}
    want = results(definition, nearly, beta=beta, reduction=reduction)
    assert_close(results(gb.linear_divergence, tensors, beta=beta, reduction=reduction), want)


@both_schedules
def test_an_infinite_kl_has_no_nan(device, reduction):
    tensors = make(device)
    tensors["bias"][3] = -math.inf
    loss, *gradients = results(gb.linear_divergence, tensors, reduction=reduction)
    nearly = {name: x.clamp(min=-2000) for name, x in tensors.items()}
    assert (loss == math.inf).all()
    assert_close(gradients, results(definition, nearly, reduction=reduction)[1:])
    tensors["bias"][3], tensors["teacher_bias"][3] = 0, -math.inf
    loss, *gradients = results(gb.linear_divergence, tensors, beta=1.0, reduction=reduction)
    assert (loss == math.inf).all()
    assert not any(x.any() for x in gradients)


@every_beta
@pytest.mark.parametrize("name", ["hidden", "teacher_hidden"])
def test_nan_in_a_counted_token_shows(device, beta, name):
    tensors = make(device)
    tensors[name][2, 0] = math.nan
    assert gb.linear_divergence(**tensors, beta=beta, reduction="none").isnan().nonzero().tolist() == [[2]]


@every_beta
@both_schedules
def test_a_student_equal_to_its_teacher_gets_exactly_0(device, beta, reduction):
    tensors = make(device, vocab=300, dtype=torch.bfloat16)
    tensors |= {f"teacher_{name}": tensors[name] for name in ("hidden", "weight", "bias")}
    got = results(gb.linear_divergence, tensors, beta=beta, temperature=0.7, reduction=reduction)
    assert not any(x.any() for x in got)


@both_schedules
def test_nothing_counts(device, reduction):
    mask = torch.zeros(7, dtype=torch.bool, device=device)
    assert not any(x.any() for x in check(make(device), beta=0.5, mask=mask, reduction=reduction))


@every_beta
def test_near_agreement_bf16_keeps_the_gradient_that_eager_loses(device, beta):
    x, w = torch.randn(24, 64, device=device).bfloat16(), (torch.randn(300, 64, device=device) / 2).bfloat16()
    student = (x * (1 + torch.randn(x.shape, device=device) / 512)).bfloat16()
    tensors = {"hidden": student, "weight": w, "teacher_hidden": x, "teacher_weight": w}
    want = results(definition, {n: x.double() for n, x in tensors.items()}, beta=beta)[1:]
    ours, theirs = (
        list(map(relative_error, results(f, tensors, beta=beta)[1:], want))
        for f in (gb.linear_divergence, eager.linear_divergence)
    )
    assert max(ours) < 4e-3
    assert min(theirs) > 0.3


def test_the_teacher_gets_no_gradient_and_may_have_another_dtype(device):
    x, w, _, tx, tw, _ = (x.requires_grad_() for x in make(device, dtype=torch.float32).values())
    loss = gb.linear_divergence(x, w, tx.bfloat16(), tw.bfloat16())
    loss.backward()
    assert_close(loss, definition(x, w, tx.bfloat16(), tw.bfloat16()))
    assert tx.grad is tw.grad is None


@both_schedules
def test_the_students_entropy(device, reduction):
    x, w, b, *teacher = make(device).values()
    mask = torch.arange(7, device=device) != 2
    _, got = divergence_and_entropy(
        Model(x.requires_grad_(), w, b), Model(*teacher), 0.5, 2.0, mask, reduction
    )
    assert_close(got, torch.distributions.Categorical(logits=F.linear(x, w, b) / 2).entropy() * mask)
    assert not got.requires_grad


@pytest.mark.parametrize(
    ("reduction", "frozen", "products"), [("mean", False, 4), ("mean", True, 3), ("none", False, 6)]
)
def test_masked_tokens_and_a_frozen_head_cost_no_products(monkeypatch, reduction, frozen, products):
    work = []

    def spy(module, name):
        stock = getattr(module, name)

        def counting(a, b, out, **keywords):
            work.append(a.shape[1] * out.numel())
            return stock(a, b, out, **keywords)

        monkeypatch.setattr(module, name, counting)

    spy(loops, "matmul")
    spy(objective, "product")
    x, w = torch.randn(10, 8, requires_grad=True), torch.randn(37, 8, requires_grad=not frozen)
    gb.linear_divergence(x, w, x, w, mask=torch.arange(10) < 3, reduction=reduction).sum().backward()
    assert sum(work) == products * 3 * 8 * 37


@pytest.mark.skipif(not HAS_TRITON, reason="needs Triton")
@pytest.mark.parametrize(("workspace", "limit"), [(None, 1126), (376, 376 + 128)])
def test_memory_at_llamas_size(workspace, limit):
    """Beside the workspace, the recompute schedule holds dX in float32."""
    with gb.backend("interpret"), shapes_only():
        x, w = (torch.empty(n, 4096, dtype=torch.bfloat16, requires_grad=True) for n in (8192, 128256))

        def loss(x, w):
            return gb.linear_divergence(x, w, x, w, beta=0.5, workspace_bytes=workspace and workspace * 2**20)

        assert measure(loss, x, w).peak - x.nbytes - w.nbytes <= limit * 2**20


def test_the_least_workspace_is_named_and_works():
    tensors = make("cpu")
    with pytest.raises(ValueError, match="workspace_bytes is 1791, but this call needs at least 1792"):
        gb.linear_divergence(**tensors, workspace_bytes=1791)
    check(tensors, 1792)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"teacher_weight": torch.ones(40, 5), "teacher_bias": None}, ValueError, "37 classes and .* has 40"),
        ({"teacher_hidden": torch.ones(6, 5)}, ValueError, r"teacher_hidden has shape \(6, 5\)"),
        ({"teacher_hidden": torch.ones(7, 4)}, ValueError, r"\(teacher\): hidden has shape \(7, 4\)"),
        ({"mask": torch.ones(7)}, TypeError, "mask has dtype torch.float32, but must be boolean"),
        ({"mask": torch.ones(1, 7).bool()}, ValueError, r"mask has shape \(1, 7\)"),
        ({"beta": 1.5}, ValueError, "beta is 1.5"),
        ({"temperature": 0}, ValueError, "temperature is 0"),
        ({"teacher_softcap": -1}, ValueError, r"\(teacher\): softcap is -1"),
        ({"reduction": "batchmean"}, ValueError, "reduction is 'batchmean'"),
    ],
)
def test_bad_input(change, error, message):
    with pytest.raises(error, match=message):
        gb.linear_divergence(**make("cpu", dtype=torch.float32) | change)


def test_the_module_passes_on_every_argument():
    tensors, mask = make("cpu"), torch.arange(7) != 2
    options = {"beta": 0.3, "temperature": 2.0, "logit_scale": 0.7, "softcap": 4.0, "reduction": "none"}
    options |= {"teacher_logit_scale": 1.3, "teacher_softcap": 6.0}
    module = gb.nn.LinearDivergenceLoss(**options)
    assert_close(module(**tensors, mask=mask), definition(**tensors, mask=mask, **options))
    assert not module.state_dict() and repr(module).startswith("LinearDivergenceLoss(beta=0.3, temp")


def test_accumulate_fp32_rounds_dw_once():
    tensors = make("cpu", tokens=2048, dtype=torch.bfloat16)  # eight chunks of the reference
    want = results(definition, {name: x.double() for name, x in tensors.items()})[2]
    default, once = (
        relative_error(results(gb.linear_divergence, tensors, accumulate_fp32=flag)[2], want)
        for flag in (False, True)
    )
    assert once == pytest.approx(relative_error(want.bfloat16(), want), rel=0.05)
    assert default > 1.5 * once


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16], ids=str)
def test_runs_that_borrow_the_end_of_the_gradient(device, dtype, monkeypatch):
    tensors, lengths = make(device, tokens=41, dtype=dtype), []
    whole = results(gb.linear_divergence, tensors, beta=0.3)
    product = objective.product
    monkeypatch.setattr(objective, "product", lambda x, *rest: lengths.append(len(x)) or product(x, *rest))
    monkeypatch.setattr(objective, "TOKENS", 4)
    got = results(gb.linear_divergence, tensors, beta=0.3)
    assert lengths[0] == 2 * lengths[-4] and sum(lengths) == 2 * 41
    assert_close(got, whole)
