import pytest
import torch
import torch.nn.functional as F

import gradbook as gb


def model(device, batch, length):
    shapes = (batch, length, 8), (11, 8)
    return [torch.randn(shape, dtype=torch.float64, device=device, requires_grad=True) for shape in shapes]


@pytest.mark.parametrize(
    ("hidden_len", "labels_len", "offset", "scored"),
    [(5, 5, 0, 4), (5, 9, 2, 4), (5, 6, 3, 2), (7, 4, 0, 3), (1, 5, 0, 0), (0, 0, 0, 0), (5, 3, 7, 0)],
)
def test_each_position_predicts_the_next_label(device, hidden_len, labels_len, offset, scored):
    hidden, weight = model(device, 2, hidden_len)
    labels = torch.randint(11, (2, labels_len), device=device)
    labels[0, -2:] = -100
    norm = torch.nn.LayerNorm(8, dtype=torch.float64, device=device)
    loss_sum, count = gb.causal_lm_loss(hidden, weight, labels, label_offset=offset, norm=norm)
    target = labels[:, offset + 1 : offset + 1 + scored]
    logits = norm(hidden)[:, :scored] @ weight.T
    want = F.cross_entropy(logits.flatten(0, 1), target.flatten(), reduction="sum")
    torch.testing.assert_close(count, (target != -100).sum())
    leaves = hidden, weight, norm.weight
    torch.testing.assert_close(*[(loss, torch.autograd.grad(loss, leaves)) for loss in (loss_sum, want)])


def test_micro_batches_add_up_to_the_whole_batch(device):
    hidden, weight = model(device, 2, 4)
    labels = torch.tensor([[0, 1, -100, -100], [2, 3, 4, 5]], device=device)
    parts = [gb.causal_lm_loss(hidden[i : i + 1], weight, labels[i : i + 1]) for i in range(2)]
    assert [count.item() for _, count in parts] == [1, 3]
    loss = sum(loss_sum for loss_sum, _ in parts) / sum(count for _, count in parts)
    want = F.cross_entropy((hidden[:, :-1] @ weight.T).mT, labels[:, 1:])
    torch.testing.assert_close(*[(x, torch.autograd.grad(x, (hidden, weight))) for x in (loss, want)])


def test_existing_logits_give_the_same_sum_and_count(device):
    hidden, weight = model(device, 2, 4)
    labels = torch.tensor([[0, 1, -100, 7], [2, 3, 4, 5]], device=device)
    logits = hidden @ weight.T
    loss_sum, stats = gb.cross_entropy(
        logits[:, :-1], labels[:, 1:], reduction="sum", return_stats=True, z_loss=0.1
    )
    torch.testing.assert_close(gb.causal_lm_loss(hidden, weight, labels, z_loss=0.1), (loss_sum, stats.count))


def test_token_weights_follow_the_labels_or_the_scored_positions(device):
    hidden, weight = model(device, 2, 4)
    labels, t = torch.randint(11, (2, 4), device=device), torch.randn(2, 4, device=device)
    want = (F.cross_entropy((hidden[:, :-1] @ weight.T).mT, labels[:, 1:], reduction="none") * t[:, 1:]).sum()
    for token_weights in (t, t[:, 1:]):
        torch.testing.assert_close(
            gb.causal_lm_loss(hidden, weight, labels, token_weights=token_weights)[0], want
        )


def test_a_nan_in_an_ignored_token_stays_out_of_the_norm(device):
    hidden, weight = model(device, 1, 4)
    labels, norm = torch.tensor([[0, 1, -100, 7]], device=device), gb.nn.RMSNorm(8).to(hidden)
    dirty = hidden.detach().index_fill(1, torch.tensor([1, 3], device=device), torch.nan).requires_grad_()
    results = [
        torch.autograd.grad(gb.causal_lm_loss(x, weight, labels, norm=norm)[0], (x, weight, norm.weight))
        for x in (dirty, hidden)
    ]
    torch.testing.assert_close(*results)
