from functools import partial

import torch
from torch.nn.attention import SDPBackend

import gradbook as gb
from gradbook.bench import attention
from gradbook.bench.job import Settings


def test_every_case_checks_and_measures_ours():
    settings = Settings(device="cpu", tiny=True, rounds=1, candidates=("gradbook",))
    rows = [row for job in attention.attention(settings) for row in job.measure({})]
    assert {"dense", "chat", "sinks", "window", "error_dk"} < {row.case for row in rows}
    assert [row for row in rows if row.failure or not 0 < row["error"] < 1e-2] == []


def test_a_peer_on_padded_rows_gives_the_packed_result():
    q, k, v = (torch.randn(1, 9, heads, 8, requires_grad=True) for heads in (2, 1, 1))
    cu_seqlens = torch.tensor([0, 6, 9], dtype=torch.int32)
    got = attention._padded(partial(attention._sdpa, SDPBackend.MATH), (6, 3), "cpu")(q, k, v, cu_seqlens)
    want = gb.attention(q, k, v, cu_seqlens=cu_seqlens)
    torch.testing.assert_close(*[(y, *torch.autograd.grad(y.square().sum(), (q, k, v))) for y in (got, want)])
