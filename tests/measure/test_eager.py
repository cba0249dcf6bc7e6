import pytest
import torch

from gradbook.measure import eager
from gradbook_reference import cross_entropy


@pytest.mark.parametrize(
    "options",
    [
        {"logit_scale": 0.5, "softcap": 2.0},
        {"label_smoothing": 0.1, "class_weights": torch.linspace(0.5, 2, 7)},
        {"z_loss": 0.1, "token_weights": torch.linspace(-1, 2, 4)},
        {"excluded_class": 0},
        {"l2warp": 0.3},
    ],
    ids=lambda options: "-".join(options),
)
def test_the_eager_baseline_is_the_definition(options):
    z, target = torch.randn(4, 7, requires_grad=True), torch.tensor([1, -100, 6, 3])
    ours, theirs = (f(z, target, **options) for f in (eager.cross_entropy, cross_entropy.definition))
    torch.testing.assert_close(
        [ours, *torch.autograd.grad(ours, z)], [theirs, *torch.autograd.grad(theirs, z)]
    )
