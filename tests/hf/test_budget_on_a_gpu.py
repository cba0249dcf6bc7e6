"""What needs a card: offloading, "auto", and a budget inside a CUDA graph."""

import gc

import pytest
import torch

import gradbook as gb
import gradbook.hf
from gradbook.hf.memory import free_memory
from gradbook_reference.step_memory import FRAGMENT_BYTES, USABLE
from tiny_adapters import adapt
from tiny_models import assert_same, batch, step, tiny

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("error::gradbook.hf.FusionLostWarning")]


def wide(**overrides):
    sizes = {"hidden_size": 256, "intermediate_size": 1024, "num_attention_heads": 4, "head_dim": 64}
    return tiny("llama", num_hidden_layers=8, use_cache=False, **sizes, **overrides).cuda()


def kept(model, inputs):
    before, hidden = torch.cuda.memory_allocated(), model.get_decoder()(inputs["input_ids"]).last_hidden_state
    return torch.cuda.memory_allocated() - before - hidden.nbytes


@pytest.mark.parametrize("limit", [None, 2**26, 2**28])
def test_offloaded_inputs_leave_the_card_and_come_back(limit):
    model, inputs = wide(attention_dropout=0.1), batch(16, 256, "cuda")
    model.gradient_checkpointing_enable()
    gb.hf.patch(model)
    expected, resident, size = step(model, inputs), kept(model, inputs), 16 * 256 * 256 * 4
    patch = gb.hf.patch(model, activation_bytes=limit, offload=True)
    for _ in range(2):
        torch.cuda._sleep(10**8)  # the host runs ahead of the copies
        assert_same(step(model, inputs), expected)
    assert patch.memory.offloaded in (6 * size, 7 * size)  # not the last, nor the first if it is a leaf
    assert kept(model, inputs) <= (limit or resident - 6 * size)


def test_auto_fills_a_capped_card_and_fits():
    model, inputs = wide(), batch(64, 256, "cuda")
    optimizer, patch = torch.optim.AdamW(model.parameters()), gb.hf.patch(model, activation_bytes="auto")
    step(model, inputs)
    assert set(patch.memory.recomputed) == {"nothing"}
    model.zero_grad()
    weights = list(model.parameters())
    assert free_memory.unallocated_bytes(weights) == 3 * sum(p.nbytes for p in weights)
    gc.collect()
    torch.cuda.empty_cache()
    cap = torch.cuda.memory_reserved() + patch.memory.kept + int(FRAGMENT_BYTES / USABLE)
    torch.cuda.set_per_process_memory_fraction(cap / torch.cuda.mem_get_info()[1])
    try:
        for _ in range(3):
            step(model, inputs)
            optimizer.step()
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert 0.8 * patch.memory.budget <= patch.memory.kept <= patch.memory.budget
    assert set(patch.memory.recomputed) != {"nothing"}
    assert free_memory.unallocated_bytes(list(model.parameters())) == 0


@pytest.mark.parametrize("limit", ["auto", 2**24])
def test_a_graph_captures_the_eager_plan_and_repeats_dropouts_masks(limit):
    def run():
        hidden = decoder(ids, attention_mask=mask).last_hidden_state
        return dict(enumerate(torch.autograd.grad(hidden.square().mul(weights).mean(), trained)))

    model, ids = adapt(wide(), lora_dropout=0.2), batch(2, 256, "cuda")["input_ids"]
    decoder, trained = model.get_decoder(), [p for p in model.parameters() if p.requires_grad]
    mask, weights = torch.ones(2, 1, 256, 256, device="cuda").tril().bool(), torch.randn(256, device="cuda")
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        stream.wait_stream(torch.cuda.default_stream())
        gb.hf.patch(model)
        torch.manual_seed(1)
        expected, patch = run(), gb.hf.patch(model, activation_bytes=limit)
        run()
    eager, graph = patch.memory, torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream):
        got = run()
    assert patch.memory == eager and (limit == "auto" or "layer" in eager.recomputed)
    torch.manual_seed(1)
    graph.replay()
    assert_same(got, expected)
