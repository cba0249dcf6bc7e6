"""The suites `fp8` and `fp8_quality`, on tiny shapes."""

from dataclasses import replace

import pytest

pytest.importorskip("transformers")

from gradbook.bench import fp8, fp8_quality
from gradbook.bench.job import Settings


def measured(suite, **filters):
    jobs = suite(Settings(device="cpu", tiny=True, **filters))
    return [row for job in jobs if job.names for row in job.measure({})]


def test_a_step_in_fp8_is_named_so_and_checked():
    rows = measured(fp8.fp8, cases=("full", "layer"), candidates=("gradbook_fp8",))
    stock, step, layer = fp8.checked(rows)
    assert [row.candidate for row in (stock, step, layer)] == ["eager", "gradbook_fp8", "gradbook_fp8"]
    assert step.ms and layer.ms and 0.02 < step["one_layer_error"] < 0.3
    wrong = replace(rows[1], metrics=rows[1].metrics | {"loss": 1.01 * stock["loss"]})
    for given in [rows[0], wrong], [rows[1]]:
        assert fp8.checked(given)[-1].ms is None


def test_the_gain_in_fp8_is_a_share_of_bf16s():
    rows = measured(fp8_quality.fp8_quality, cases=("lora-seed0",), candidates=("gradbook_fp8",))
    plain, ours = fp8_quality.with_shares(rows)
    assert plain["share"] == 1 != ours["share"] == ours["gain"] / plain["gain"]
