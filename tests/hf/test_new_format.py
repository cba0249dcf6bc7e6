"""A new format of weights needs a class, a reader, and one row of a table. This file adds one."""

import copy
from collections import Counter
from dataclasses import dataclass
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import create_selective_checkpoint_contexts

import gradbook as gb
import gradbook.hf
from gradbook.hf.linear import describe
from gradbook.ops.linear.dense import DENSE
from gradbook.ops.linear.description import Projection
from gradbook.ops.linear.format import Format
from gradbook_reference import tiled_mlp
from tiny_adapters import SEVEN, adapt
from tiny_models import assert_same, step, tiny

pytestmark = pytest.mark.filterwarnings("error::gradbook.hf.FusionLostWarning")

calls = Counter()


class ScaledLinear(nn.Linear):
    """Its matrix is `weight`, with each column times its own factor."""

    def forward(self, x):
        return F.linear(x, self.weight * self.factors, self.bias)


@dataclass(frozen=True, eq=False)
class Scaled(Format[Tensor, Tensor]):
    factors: Tensor

    def shape(self, weight):
        return weight.shape

    def matmul_dtype(self, weight, x, autocast):
        return x.dtype if autocast is None and weight.dtype == x.dtype else None

    def prepare(self, x, fused):
        calls["prepare"] += 1
        return x.t().contiguous()  # a layout of its own, which the other methods undo

    def output(self, x, weight, bias, out, add, fused):
        calls["output"] += 1
        return DENSE.output(x.t(), weight * self.factors, bias, out, add, fused)

    def input_gradient(self, dy, weight, out, add, fused):
        calls["input_gradient"] += 1
        return DENSE.input_gradient(dy, weight * self.factors, out, add, fused)

    def weight_gradient(self, dy, x, total, dtype, fused):
        calls["weight_gradient"] += 1
        return DENSE.weight_gradient(dy, x.t() * self.factors, total, dtype, fused)


def describe_scaled(layer):
    if type(layer) is not ScaledLinear:
        return None
    return Projection(Scaled(layer.factors), layer.weight, layer.bias)


@pytest.fixture(autouse=True)
def the_row(monkeypatch):
    monkeypatch.setattr(describe, "FORMATS", [*describe.FORMATS, describe_scaled])
    calls.clear()


def pair(lora, names=SEVEN, **switches):
    """A model of one layer with those projections in the new format, a patched copy, and the patch."""
    stock = tiny("llama", num_hidden_layers=1, attention_bias=True, use_cache=False)
    for name, layer in stock.named_modules():
        if name.rpartition(".")[2] in names:
            layer.__class__ = ScaledLinear
            layer.register_buffer("factors", torch.rand(layer.in_features) + 0.5)
    stock = adapt(stock) if lora else stock
    stock.enable_input_require_grads()
    model = copy.deepcopy(stock)
    return stock, model, gb.hf.patch(model, **switches)


def test_attention_and_the_mlp_use_its_three_matmuls_and_prepare_each_input_once():
    stock, model, _ = pair(lora=False)
    assert_same(step(model), step(stock))
    assert calls == {"prepare": 2 * 4, "output": 7, "input_gradient": 7, "weight_gradient": 7}


def test_adapters_are_fused_on_it_and_the_report_names_it():
    stock, model, patch = pair(lora=True)
    assert_same(step(model), step(stock))
    assert calls == {"prepare": 4, "output": 7, "input_gradient": 7}
    assert patch.calls["adapter"] == 7 and "LoRA on Scaled" in str(patch)


def test_it_shares_an_input_with_dense_weights():
    stock, model, _ = pair(lora=False, names=["q_proj", "v_proj", "up_proj"])
    assert_same(step(model), step(stock))
    assert calls == {"prepare": 2 * 2, "output": 3, "input_gradient": 3, "weight_gradient": 3}


@pytest.mark.parametrize("lora", [False, True])
def test_it_runs_in_tiles(lora, monkeypatch):
    monkeypatch.setattr(tiled_mlp, "CPU_TILE", 4)
    stock, model, _ = pair(lora, ["gate_proj", "up_proj", "down_proj"], offload=True)
    model.gradient_checkpointing_enable()
    assert_same(step(model), step(stock))
    assert calls["input_gradient"] > 3


@pytest.mark.parametrize("how", ["compiled", "selective"])
def test_it_runs_inside_the_custom_op(how):
    stock, model, _ = pair(lora=True, fuse_compiled=True)
    if how == "compiled":
        torch.compiler.reset()
        model.get_decoder().layers[0].compile(backend="aot_eager", fullgraph=True)
    else:
        contexts = partial(create_selective_checkpoint_contexts, [torch.ops.aten.mm.default])
        model.gradient_checkpointing_enable({"use_reentrant": False, "context_fn": contexts})
    assert_same(step(model), step(stock))
    assert calls["input_gradient"] == 7
