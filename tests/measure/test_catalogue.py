import inspect

import torch.nn.functional as F

import gradbook as gb
from every_op import contract_ops, run
from gradbook.cli import main
from gradbook.measure import catalogue
from gradbook.measure.catalogue import Benchmark, Op
from gradbook.measure.results import load


def test_every_public_op_has_an_entry():
    public = {name for name in gb.__all__ if name.islower() and inspect.isfunction(getattr(gb, name))}
    nodes = {"projection", "gated_delta_layer"}
    assert {op.function_name for op in catalogue.ops()} == public - {"backend", "launch"} | nodes


def test_one_entry_brings_contract_tests_a_verify_row_and_bench_rows(monkeypatch, tmp_path, capsys):
    bench = Benchmark(None, ("logits",), [(64, 32, 128)])
    new = Op("new_op", ("x", "weight"), F.linear, F.linear, F.linear, bench, has_matmuls=True)
    others = catalogue.layer_ops()
    monkeypatch.setattr(catalogue, "layer_ops", lambda: [new, *others])

    op = contract_ops(catalogue.ops())[0]
    assert [tuple(x.shape) for x in run(op, op.make("cpu"))] == [(2, 5, 40), (2, 5, 16), (40, 16)]

    assert main(["verify", "--op", "new_op"]) == 0
    assert "new_op" in capsys.readouterr().out

    filters = ["--case", "new_op,tiny_new_op", "--candidates", "gradbook"]
    assert main(["bench", "--tiny", *filters, "--output", str(tmp_path)]) == 0
    rows = [(row.case, row.shape, row.floor_ms) for row in load(tmp_path).measured()]
    assert rows == [("new_op", "8x640x640", None), ("tiny_new_op", "16x640x640", None)]
