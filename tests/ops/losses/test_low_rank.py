"""`linear_cross_entropy` with a low-rank term in its logits, as LoRA on the head gives."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

import gradbook as gb
from gradbook.measure.accuracy import relative_error
from gradbook_reference.cross_entropy import definition
from watch import Watch

NAMES = ("x", "weight", "bias", "s", "b")


def draw(device, trained, tokens=(3, 7), vocab=75, hidden=24, dtype=torch.float64):
    shapes = (*tokens, hidden), (vocab, hidden), (vocab,), (*tokens, 3), (vocab, 3)
    tensors = [
        (torch.randn(shape, device=device) / 2).to(dtype).requires_grad_(name in trained)
        for name, shape in zip(NAMES, shapes, strict=True)
    ]
    target = torch.randint(vocab, tokens, device=device)
    target[..., 1::3] = -100
    return tensors, target


def ours(x, weight, bias, s, b, target, **options):
    return gb.linear_cross_entropy(x, weight, target, bias=bias, low_rank=(s, b), **options)


def formula(x, weight, bias, s, b, target, **options):
    return definition(x @ weight.T + bias + s @ b.T, target, **options)


def results(function, tensors, target, **options):
    loss = function(*tensors, target, **options)
    upstream = torch.linspace(4, 1, loss.numel()).to(loss).view(loss.shape)
    return [loss.detach(), *torch.autograd.grad(loss, [x for x in tensors if x.requires_grad], upstream)]


@settings(max_examples=25)
@given(
    trained=st.sampled_from([("x", "s", "b"), ("s", "b"), ("b",), ("x", "bias"), NAMES]),
    tokens=st.sampled_from([(3, 7), (3, 7), (0, 2)]),
    options=st.sampled_from([{}, {"reduction": "none"}, {"softcap": 2.0, "label_smoothing": 0.1}]),
    schedule=st.sampled_from(["auto", "recompute"]),
    skip=st.booleans(),
)
def test_matches_the_formula(device, trained, tokens, options, schedule, skip):
    tensors, target = draw(device, trained, tokens)
    got = results(ours, tensors, target, schedule=schedule, skip_ignored=skip, **options)
    assert_close(got, results(formula, tensors, target, **options), rtol=1e-9, atol=1e-11)


@pytest.mark.parametrize("skip", [False, True])
@pytest.mark.parametrize("schedule", ["precompute", "recompute"])
def test_pieces_add_up_and_ignored_tokens_may_hold_nan(device, schedule, skip):
    tensors, target = draw(device, ("x", "bias", "s", "b"))
    want = results(formula, tensors, target)
    for i in (0, 3):
        tensors[i].data[target == -100] = torch.nan
    got = results(ours, tensors, target, schedule=schedule, skip_ignored=skip, workspace_bytes=6000)
    assert_close(got, want, rtol=1e-9, atol=1e-11)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("path", ["auto", "fast"])
def test_16_bits_are_no_worse_than_plain_pytorch(device, dtype, path):
    tensors, target = draw(device, ("x", "s", "b"), (512,), 301, 64, dtype)
    if dtype == torch.float16 and path == "fast":
        with pytest.raises(ValueError, match="does not take float16"):
            ours(*tensors, target, path=path)
        return
    exact = results(formula, [x.detach().double().requires_grad_(x.requires_grad) for x in tensors], target)
    got, plain = results(ours, tensors, target, path=path), results(formula, tensors, target)
    for mine, theirs, truth in zip(got[1:], plain[1:], exact[1:], strict=True):
        assert mine.dtype == dtype
        assert relative_error(mine, truth) <= relative_error(theirs, truth)


@pytest.mark.parametrize("schedule", ["precompute", "recompute"])
@pytest.mark.parametrize("trained", [("x", "s", "b"), ("s", "b")])
def test_a_frozen_weight_is_not_copied_and_only_needed_products_are_made(schedule, trained):
    tensors, target = draw("cpu", trained)
    with Watch() as watch:
        results(ours, tensors, target, schedule=schedule)
    assert (75, 8) in watch.results and (75, 24 + 8) not in watch.results
    reads = 1 + (schedule == "recompute") + ("x" in trained)
    assert watch.matmuls.count(tensors[1].data_ptr()) == reads


@pytest.mark.parametrize("schedule", ["precompute", "recompute"])
def test_it_compiles_and_follows_autocast(device, schedule):
    tensors, target = draw(device, ("x", "s", "b"), dtype=torch.float32)
    torch._dynamo.reset()
    compiled = torch.compile(ours, fullgraph=True, backend="aot_eager")
    with torch.autocast(device.type, torch.bfloat16):
        got, want = (results(f, tensors, target, schedule=schedule) for f in (compiled, ours))
    assert_close(got, want, rtol=0, atol=0)
    narrow = [x.detach().bfloat16() for x in tensors]
    assert_close(got[0], ours(*narrow, target, schedule=schedule), rtol=1e-6, atol=0)


def test_the_module_takes_it():
    (x, weight, bias, s, b), target = draw("cpu", ())
    loss = gb.nn.LinearCrossEntropyLoss()(x, weight, target, bias, low_rank=(s, b))
    assert_close(loss, formula(x, weight, bias, s, b, target))


def test_a_bad_term_is_named():
    (x, weight, _, s, b), target = draw("cpu", ())
    for term, error in [
        (s, TypeError),
        ((s, None), TypeError),
        ((s.float(), b.float()), TypeError),
        ((s[1:], b), ValueError),
        ((s, b[1:]), ValueError),
        ((s, b[:, 1:]), ValueError),
        ((s.to("meta"), b.to("meta")), ValueError),
    ]:
        with pytest.raises(error, match="low_rank"):
            gb.linear_cross_entropy(x, weight, target, low_rank=term)


@pytest.mark.parametrize("schedule", ["precompute", "recompute"])
def test_a_large_head_takes_the_term_inside_its_matmul(kernel_device, monkeypatch, schedule):
    from gradbook.fused import lora_product

    tensors, target = draw(kernel_device, ("x", "s", "b"), (200,), 304, 64, torch.bfloat16)
    if not lora_product.is_tuned(tensors[0]):
        pytest.skip("cuBLAS is faster on this card")
    monkeypatch.setattr(lora_product, "_gains", lambda *shapes: True)
    monkeypatch.setattr("gradbook.head.low_rank.product", None)  # the other way
    exact = results(formula, [x.detach().double().requires_grad_(x.requires_grad) for x in tensors], target)
    got, plain = results(ours, tensors, target, schedule=schedule), results(formula, tensors, target)
    for mine, theirs, truth in zip(got[1:], plain[1:], exact[1:], strict=True):
        assert relative_error(mine, truth) <= relative_error(theirs, truth)
