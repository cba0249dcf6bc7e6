"""A wrong argument gets an error that names it."""

import pytest
import torch

import gradbook as gb

X, W, Y = torch.ones(2, 4), torch.ones(3, 4), torch.tensor([0, 2])

LOSSES = {
    "cross_entropy": lambda target=Y, **options: gb.cross_entropy(X @ W.T, target, **options),
    "linear_cross_entropy": lambda target=Y, **options: gb.linear_cross_entropy(X, W, target, **options),
}


@pytest.mark.parametrize("loss", LOSSES.values(), ids=LOSSES)
@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"target": Y.float()}, TypeError, "target has dtype torch.float32"),
        ({"target": Y.bool()}, TypeError, "target has dtype torch.bool"),
        ({"target": Y[None]}, ValueError, r"target has shape \(1, 2\), but must have shape \(2,\)"),
        ({"target": Y.to("meta")}, ValueError, "target is on device meta"),
        ({"target": torch.tensor([0, 3])}, ValueError, "target holds the label 3"),
        ({"target": torch.tensor([-1, 0])}, ValueError, "target holds the label -1"),
        ({"target": torch.tensor([0, 2**32])}, ValueError, "target holds the label 4294967296"),
        ({"excluded_class": 2}, ValueError, r"label 2.*not excluded_class \(2\)"),
        ({"excluded_class": 3}, ValueError, "excluded_class is 3"),
        ({"excluded_class": -1}, ValueError, "excluded_class is -1"),
        ({"ignore_index": 1.5}, TypeError, "ignore_index is of type float"),
        ({"ignore_index": 2**63}, ValueError, "must fit in int64"),
        ({"reduction": "avg"}, ValueError, "reduction is 'avg'"),
        ({"label_smoothing": 1.5}, ValueError, "label_smoothing is 1.5"),
        ({"z_loss": -1}, ValueError, "z_loss is -1"),
        ({"softcap": float("inf")}, ValueError, "softcap is inf"),
        ({"logit_scale": 0}, ValueError, "logit_scale is 0"),
        ({"l2warp": -0.1}, ValueError, "l2warp is -0.1"),
        ({"l2warp": 0.1, "reduction": "none"}, ValueError, "l2warp needs a scalar loss"),
        ({"return_stats": "no"}, TypeError, "return_stats is 'no'"),
        ({"class_weights": torch.ones(4)}, ValueError, r"class_weights has shape \(4,\)"),
        ({"class_weights": torch.ones(3, requires_grad=True)}, ValueError, "class_weights requires grad"),
        ({"token_weights": torch.ones(1)}, ValueError, r"token_weights has shape \(1,\)"),
        ({"token_weights": torch.ones(2, requires_grad=True)}, ValueError, "token_weights requires grad"),
    ],
)
def test_loss_options(loss, arguments, error, message):
    with pytest.raises(error, match=message):
        loss(**arguments)


@pytest.mark.parametrize("op", [gb.linear_cross_entropy, gb.linear_logprobs, gb.linear_token_stats])
@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"weight": W.T}, ValueError, r"hidden has shape \(2, 4\), but must be \[..., 3\]"),
        ({"weight": W[0]}, ValueError, r"weight has shape \(4,\)"),
        ({"weight": W[:0]}, ValueError, r"weight has shape \(0, 4\)"),
        ({"weight": W.double()}, TypeError, "weight has dtype torch.float64"),
        ({"weight": W.to_sparse()}, TypeError, "weight is of layout"),
        ({"bias": torch.ones(4)}, ValueError, r"bias has shape \(4,\)"),
        ({"bias": torch.ones(3).half()}, TypeError, "bias has dtype torch.float16"),
        ({"target": torch.tensor([0, 3])}, ValueError, "target holds the label 3"),
        ({"workspace_bytes": 1e9}, TypeError, "workspace_bytes is of type float"),
        ({"workspace_bytes": 0}, ValueError, "workspace_bytes is 0, but this call needs at least 128"),
        ({"skip_ignored": None}, TypeError, "skip_ignored is None"),
    ],
)
def test_head_arguments(op, arguments, error, message):
    with pytest.raises(error, match=message):
        op(**{"hidden": X, "weight": W, "target": Y, **arguments})


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: gb.linear_logprobs(X, W, Y, temperature=0.0), "temperature is 0.0"),
        (lambda: gb.linear_cross_entropy(X, W, Y, path="quick"), "path is 'quick'"),
        (lambda: gb.linear_cross_entropy(X, W, Y, schedule="early"), "schedule is 'early'"),
        (
            lambda: gb.linear_cross_entropy(X, W, Y, schedule="precompute", reduction="none"),
            "reduction is 'none'",
        ),
        (lambda: gb.linear_cross_entropy(X.half(), W.half(), Y, schedule="precompute"), "float16 gradients"),
        (lambda: gb.cross_entropy(X[:, :0], Y), r"logits has shape \(2, 0\)"),
        (lambda: gb.cross_entropy(X[:, :1], Y, excluded_class=0), "excluded_class is the only class"),
        (lambda: gb.causal_lm_loss(X[None], W, Y[None], label_offset=-1), "label_offset is -1"),
        (lambda: gb.causal_lm_loss(X[None], W, Y), r"hidden has shape \(1, 2, 4\) and labels \(2,\)"),
    ],
)
def test_other_arguments(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.parametrize("dtype", [torch.int32, torch.int8, torch.uint8])
def test_narrow_integer_targets_are_taken(dtype):
    assert gb.linear_cross_entropy(X, W, Y.to(dtype)) == gb.linear_cross_entropy(X, W, Y)
