"""A new kind of layer needs an override, and one row of a table. This file adds one."""

import pickle

import torch
from torch import nn

import gradbook as gb
import gradbook.hf
from gradbook.hf.core import probe
from gradbook.hf.core.decline import Decline
from gradbook.hf.core.override import Override
from gradbook.hf.layers import table


class SumExp(nn.Module):
    def __init__(self, shift=0.0):
        super().__init__()
        self.shift = shift

    def forward(self, x):
        return x.exp().sum(-1) + self.shift


class FusedSumExp(Override):
    kind = "sum_exp"

    def __init__(self, module):
        super().__init__(module)
        self.facts.code.add_method(type(module), "forward")
        x = probe.sample(2, 3, 8)
        theirs = probe.run(self.facts.spy(module, {}).forward, x)
        if not probe.agree([theirs], [gb.logsumexp(x).exp()], [x]):
            raise Decline("it is no sum of exponentials")

    @staticmethod
    def is_candidate(module):
        return isinstance(module, SumExp)

    def call(self, module, stock, args, kwargs):
        obstacle = self.plan(module)
        if obstacle is not None:
            return self.decline(obstacle, module, stock, args, kwargs)
        self.count(module)
        return gb.logsumexp(*args).exp()

    def describe(self, module):
        return "logsumexp"


def test_one_row_brings_the_report_the_guard_pickling_and_undo(monkeypatch, recwarn):
    monkeypatch.setattr(table, "LAYERS", [*table.LAYERS, FusedSumExp])
    model, x = nn.ModuleList([SumExp(), SumExp(1.0)]), torch.randn(4, 8)
    patch = gb.hf.patch(model)
    assert [finding[2:] for finding in patch.findings] == [
        (True, "logsumexp"),
        (False, "it is no sum of exponentials"),
    ]
    torch.testing.assert_close(model[0](x), x.exp().sum(-1))
    assert patch.calls == {"sum_exp": 1} and "sum_exp fused" in str(patch)
    copy = pickle.loads(pickle.dumps(patch))
    copy.model[0](x)
    assert copy.calls == {"sum_exp": 2}
    model[0].shift = 2.0
    torch.testing.assert_close(model[0](x), x.exp().sum(-1) + 2)
    assert "its shift has changed" in str(recwarn.pop(gb.hf.FusionLostWarning).message)
    patch.undo()
    assert type(model[0]) is SumExp
