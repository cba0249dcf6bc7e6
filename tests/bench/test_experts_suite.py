"""The suite `experts`, at its tiny shape."""

import pytest

from gradbook.bench import experts
from gradbook.bench.job import Settings


def test_every_case_agrees_with_transformers_and_keeps_less():
    pytest.importorskip("transformers.integrations.moe")
    (job,) = experts.experts(Settings(device="cpu", tiny=True, rounds=1, candidates=("gradbook", "eager")))
    rows = {(row.case, row.candidate): row for row in job.measure({})}
    assert [row.failure for row in rows.values()] == [None] * 8
    for case in ("trained", "frozen", "lora", "nf4"):
        ours, theirs = rows[case, "gradbook"], rows[case, "eager"]
        assert ours.floor_ms and 0 < ours["kept_mib"] < theirs["kept_mib"]
