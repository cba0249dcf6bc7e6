"""The hazards of `test_hazards.py`, on the other ops that take labels."""

import math

import pytest
import torch

import gradbook as gb
from every_op import OPS, TINY, assert_same_bits, run

with_labels = [op for op in OPS if "target" in op.inputs]
# A divergence takes no labels: its entry turns them into a mask.
with_classes = [op for op in with_labels if op.name not in ("divergence", "jsd")]
# L2Warp is the one term in which ignored tokens take part.
without_l2warp = [op for op in with_labels if not op.name.endswith("family")]


@pytest.mark.parametrize("op", with_classes, ids=lambda op: op.name)
@pytest.mark.parametrize("label", [TINY.vocab, -1])
def test_a_label_outside_the_vocabulary(op, label):
    inputs = op.make("cpu")
    inputs[op.inputs.index("target")][-1, -1] = label
    with pytest.raises(ValueError, match=f"holds the label {label},"):
        op(*inputs)


@pytest.mark.parametrize("op", without_l2warp, ids=lambda op: op.name)
def test_nothing_counts_and_all_is_nan(device, op):
    x, *others, target = op.make(device, torch.bfloat16)
    assert not any(y.any() for y in run(op, [x * math.nan, *others, target.fill_(-100)]))


@pytest.mark.parametrize("op", without_l2warp, ids=lambda op: op.name)
def test_one_ignored_token_holds_nan(device, op):
    x, *others, target = op.make(device, torch.bfloat16)
    target[0, :2] = -100  # the first token's label, shifted or not
    dirty = x.detach().clone()
    dirty[0, 0] = math.nan
    assert_same_bits(run(op, [dirty.requires_grad_(), *others, target]), run(op, [x, *others, target]))


ROUTES = {
    "linear_logprobs": lambda x, w, y, **options: -gb.linear_logprobs(x, w, y, **options),
    "linear_token_stats": lambda x, w, y, **options: -gb.linear_token_stats(x, w, y, **options).logprob,
    "causal_lm_loss": lambda x, w, y, **options: gb.causal_lm_loss(
        torch.cat([x, x[:1]]), w, torch.cat([y[:1], y]), **options
    )[0],
}


@pytest.fixture(params=ROUTES)
def losses(request, device):
    """The loss of a token whose logits are z, and the gradient of z after a factor."""

    def call(z, target, dtype=torch.float32, factor=1.0, **options):
        z = torch.tensor(z, dtype=dtype, device=device, requires_grad=True)
        x, y = z.new_zeros(1, 8), torch.tensor([target], device=device)
        loss = ROUTES[request.param](x, z.new_zeros(len(z), 8), y, bias=z, **options).sum()
        return loss.item(), torch.autograd.grad(factor * loss, z)[0].tolist()

    return call


def test_whole_blocks_of_minus_infinity(losses):
    loss, dz = losses([-math.inf] * 5000 + [1.0] + [-math.inf] * 4999, 5000)
    assert loss == 0
    assert not any(dz)


def test_a_confident_row_keeps_its_gradient(losses):
    assert losses([7.0, 0.0], 0, torch.bfloat16)[1] == pytest.approx([-9.11e-4, 9.11e-4], rel=6e-3)


def test_padding_stays_out(losses):
    assert losses([-1000.0] * 769, 768)[0] == pytest.approx(math.log(769))


def test_the_cap_comes_before_the_softmax(losses):
    assert losses([100.0, 0.0], 1, softcap=30.0)[0] == pytest.approx(29.924, abs=1e-3)


def test_float16_gradients_meet_the_loss_scale_before_they_are_rounded(losses):
    # The other class's probability, e⁻²⁰, is below float16's range.
    _, dz = losses([20.0, 0.0], 0, torch.float16, factor=65536.0)
    assert dz == pytest.approx([-1.351e-4, 1.351e-4], rel=2e-3)
