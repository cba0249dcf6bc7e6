import copy
import io

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import gradbook as gb


def trained(**options):
    layer = gb.nn.LoRALinear(12, 7, 3, **options)
    nn.init.normal_(layer.lora_B)
    return layer


@pytest.mark.parametrize("bias", [True, False])
def test_it_is_the_formula_and_merges_into_a_linear(bias, device):
    layer, x = trained(bias=bias, alpha=6, device=device), torch.randn(2, 5, 12, device=device)
    want = F.linear(x, layer.weight + 2 * layer.lora_B @ layer.lora_A, layer.bias)
    got, adapter = layer(x), (layer.lora_A, layer.lora_B)
    assert_close(got, want)
    assert_close(*(torch.autograd.grad(y.square().mean(), adapter) for y in (got, want)))
    with torch.autocast(x.device.type):
        merged = layer.merged()
    assert_close(merged(x), want)


def test_an_adapted_mlp_trains_only_its_adapters_and_can_be_saved():
    mlp, x = gb.nn.GatedMLP(16, 32, dtype=torch.bfloat16), torch.randn(9, 16, dtype=torch.bfloat16)
    before, weight = mlp(x), mlp.up_proj.weight
    for name, linear in list(mlp.named_children()):
        setattr(mlp, name, gb.nn.LoRALinear.from_linear(linear, 4))
    assert mlp.up_proj.weight is weight and mlp.up_proj.lora_A.dtype == torch.float32
    assert_close(mlp(x), before)
    fresh, optimizer = copy.deepcopy(mlp), torch.optim.SGD(mlp.parameters(), 0.1)
    mlp(x).sum().backward()
    optimizer.step()
    changed = {name for name, p in mlp.named_parameters() if not torch.equal(p, fresh.get_parameter(name))}
    assert changed == {f"{name}_proj.lora_B" for name in ("gate", "up", "down")}
    torch.save(mlp.state_dict(), file := io.BytesIO())
    fresh.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    assert torch.equal(fresh(x), mlp(x)) and not torch.equal(mlp(x), before)


def test_dropout_acts_only_in_training_and_only_on_the_adapter():
    layer, x = trained(dropout=1.0), torch.randn(5, 12)
    assert_close(layer(x), F.linear(x, layer.weight, layer.bias))
    assert_close(layer.eval()(x), layer.merged()(x))


def test_it_refuses_a_layer_whose_output_it_would_change():
    hooked = nn.Linear(4, 4)
    hooked.register_forward_hook(lambda module, inputs, y: 2 * y)
    for layer in hooked, nn.utils.parametrizations.weight_norm(nn.Linear(4, 4)), trained():
        with pytest.raises(TypeError, match=r"not a plain torch\.nn\.Linear"):
            gb.nn.LoRALinear.from_linear(layer)
    linear = nn.Linear(4, 4)
    with pytest.raises(ValueError, match="rank"):
        gb.nn.LoRALinear.from_linear(linear, 0)
    assert linear.weight.requires_grad
