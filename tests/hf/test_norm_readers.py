"""Under autocast, a norm that feeds only matmuls writes 16 bits. That changes no result."""

import pytest
import torch

import gradbook as gb
import gradbook.hf
from gradbook.hf.core.subclass import override_of
from tiny_models import batch, error, step, tiny


def marked(layer):
    return [
        name for name, child in layer.named_children() if getattr(override_of(child), "feeds_matmuls", False)
    ]


@pytest.mark.parametrize(
    ("family", "norms"),
    [
        ("llama", ["input_layernorm", "post_attention_layernorm"]),
        ("gemma2", ["input_layernorm", "pre_feedforward_layernorm"]),
        ("mixtral", ["input_layernorm"]),  # the router and the experts read the other
        ("olmo2", []),  # its norms write to the residual stream
    ],
)
def test_which_norms(family, norms):
    gb.hf.patch(model := tiny(family))
    assert marked(model.model.layers[0]) == norms and not marked(model.model)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_the_results_are_those_of_a_float32_output(device, dtype):
    model, inputs, seen = tiny("llama", num_hidden_layers=1).to(device), batch(device=device), []
    gb.hf.patch(model, head=False)
    layer = model.model.layers[0]
    layer.mlp.register_forward_pre_hook(lambda _, args: seen.append(args[0].dtype))
    with torch.autocast(device.type, dtype):
        got = step(model, inputs)
        for name in marked(layer):
            layer.get_submodule(name).register_forward_hook(lambda *_: None)
        assert error(got, step(model, inputs)) < 1e-5
    assert seen == [dtype, torch.float32]
