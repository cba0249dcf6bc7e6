"""Nsight Compute's output is read as it prints it, and the recorded reports are as lesson 08 says."""

import pytest

from gradbook import lab
from gradbook.bench.counters import NORMS, STRIDES
from gradbook.measure import counters

OUTPUT = """\
==PROF== Connected to process 1
"ID","Kernel Name","Section Name","Metric Name","Metric Unit","Metric Value","Rule Name"
"0","first","Speed","Duration","ns","196,320",
"0","first","Launch","Cache","","CachePreferNone",
"0","first","Speed","","","","Bottleneck"
"1","second","Speed","DRAM Throughput","%","59.81",
"""


def test_the_numbers_of_each_launch_are_kept_and_saved(tmp_path):
    first, second = counters.parse(OUTPUT)
    assert first == ("first", [("Speed", "Duration", "ns", 196320)])
    counters.save(tmp_path / "counters.json", {"a": first, "b": second}, card="a card")
    assert counters.load(tmp_path / "counters.json") == {"a": first, "b": second}
    assert lab.counters_table({"a": first}, ["Duration"]).text.endswith("`Duration` | µs | 196")
    with pytest.raises(KeyError, match="second has no metric 'Duration'"):
        second.metric("Duration")


def test_the_recorded_reports_are_as_lesson_08_says():
    reports = lab.recorded_counters()
    assert list(reports) == [*NORMS, *STRIDES]

    def rungs(name):
        return [reports[rung].metric(name).value for rung in ("3_loop", "4_two_per_sm", "5_pipelined")]

    loop, two, pipelined = rungs("DRAM Throughput")
    assert 50 < loop < 70 < two < pipelined and max(rungs("Compute (SM) Throughput")) < 30
    assert rungs("dram__bytes_read.sum") == pytest.approx([2**28] * 3, rel=0.01)
    assert rungs("Achieved Occupancy") == pytest.approx([6.25, 12.5, 12.5], rel=0.03)
    assert rungs("Block Limit Registers") == [2, 2, 2]
    waits, cycles = rungs("Stall Long Scoreboard"), rungs("Warp Cycles Per Issued Instruction")
    loop, two, pipelined = (wait / total for wait, total in zip(waits, cycles, strict=True))
    assert 0.5 < loop < two > pipelined
