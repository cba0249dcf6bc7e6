"""`activation_bytes` and `offload`. Bytes are checked against the meter, and work by counting matmuls."""

import copy
import gc
import pickle
import re
import weakref
from unittest import mock

import peft
import pytest
import torch
import transformers
from torch.utils.flop_counter import FlopCounterMode

import gradbook as gb
import gradbook.hf
from gradbook.hf import FusionLostWarning
from gradbook.hf.layers.mlp import tiled
from gradbook.hf.linear import run as projections
from gradbook.hf.memory.budget import Budget
from gradbook.hf.memory.forward_pass import ForwardPass
from gradbook.hf.memory.free_memory import head_bytes
from gradbook.measure.memory import MemoryMeter, measure
from gradbook_reference import budget, tiled_mlp
from tiny_adapters import adapt, quantise
from tiny_models import assert_same, batch, error, step, tiny
from watch import Watch

pytestmark = pytest.mark.filterwarnings("error::gradbook.hf.FusionLostWarning")

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
AMPLE = 2**40
INPUTS = batch(2, 24, DEVICE)


def deep(family="llama", layers=4, **overrides):
    return tiny(family, num_hidden_layers=layers, **overrides).to(DEVICE)


def limits(model, inputs=INPUTS):
    """The least budget, and the bytes with nothing recomputed."""
    patch = gb.hf.patch(model, activation_bytes=AMPLE)
    model(**inputs)
    assert set(patch.memory.recomputed) == {"nothing"}
    return patch.memory.least, patch.memory.kept


def saved_bytes(model, ids=INPUTS["input_ids"]):
    """What a caller's saved-tensor hooks are given by the decoder, apart from weights."""
    weights, seen = {p.untyped_storage() for p in model.parameters()}, set()
    with torch.autograd.graph.saved_tensors_hooks(
        lambda x: seen.add(x.untyped_storage()) or x.detach(), lambda x: x
    ):
        model.get_decoder()(input_ids=ids)
    rng = torch.get_rng_state().nbytes  # torch 2.10 saves this state too, in a compiled checkpoint
    return sum(storage.nbytes() for storage in seen - weights if storage.nbytes() != rng)


def held_bytes(model, ids=INPUTS["input_ids"]):
    """What is alive after the decoder's forward, however it is held."""
    with MemoryMeter() as meter:
        output = model.get_decoder()(input_ids=ids)
    return meter.live - output.last_hidden_state.nbytes


MORE = "mistral gemma2 olmo2 cohere qwen2_moe qwen3_moe deepseek_v3 gpt_neox granite"
SLOW = [pytest.param(family, marks=pytest.mark.slow) for family in MORE.split()]


@pytest.mark.parametrize("family", ["llama", "qwen3", "gemma3_text", "phi3", "mixtral", "gpt2", *SLOW])
def test_every_budget_is_kept_and_changes_no_gradient(family):
    model = deep(family, n_layer=4, sliding_window=8, attention_dropout=0.1, output_router_logits=True)
    gb.hf.patch(model)
    expected, (least, most), seen = step(model, INPUTS), limits(model), set()
    for limit in (least, (3 * least + most) // 4, most - 1):
        patch = gb.hf.patch(model, activation_bytes=limit)
        assert_same(step(model, INPUTS), expected)
        assert patch.memory.kept <= limit and saved_bytes(model) <= limit
        if "moe" not in family and family not in (
            "mixtral",
            "deepseek_v3",
        ):  # they return the routers' logits
            assert held_bytes(model) <= limit
        seen.update(patch.memory.recomputed)
    assert seen == {"nothing", "mlp", "layer"}
    gb.hf.patch(model, activation_bytes=least - 1)
    with pytest.raises(ValueError, match=f"at least {least}$"):
        step(model, INPUTS)


@pytest.mark.slow
def test_a_budget_is_used_and_more_of_it_repeats_less_work():
    model, work = deep(layers=16, intermediate_size=112), []
    least, most = limits(model)
    for limit in torch.linspace(least, most, 6).round().int().tolist():
        gb.hf.patch(model, activation_bytes=limit)
        assert 0.8 * limit <= saved_bytes(model) <= limit
        with FlopCounterMode(display=False) as counter, pytest.warns(FusionLostWarning):  # it hooks modules
            step(model, INPUTS)
        work.append(counter.get_total_flops())
    assert work == sorted(set(work), reverse=True)


def test_unlike_layers_give_up_their_cheapest_bytes_first():
    # With fewer key heads, a GPU's float32 attention would keep the scores in every layer.
    model = deep(use_cache=False, intermediate_size=112, num_key_value_heads=2)
    model.model.layers[2].self_attn.config = eager = copy.deepcopy(model.config)
    eager._attn_implementation = "eager"  # it keeps the scores, at no more work
    inputs = batch(1, 256, DEVICE)
    expected, (_, most) = step(model, inputs), limits(model, inputs)
    patch = gb.hf.patch(model, activation_bytes=most - 2 * 256 * 256 * 4)
    assert_same(step(model, inputs), expected)
    assert patch.memory.recomputed == ("nothing", "nothing", "layer", "nothing")


def test_layers_that_backward_does_not_reach_are_not_recomputed():
    model = adapt(deep(), layers_to_transform=[2, 3])
    expected, patch = step(model, INPUTS), gb.hf.patch(model, activation_bytes=limits(model)[0])
    assert_same(step(model, INPUTS), expected)
    assert patch.memory.recomputed == ("nothing", "nothing", "layer", "layer")


def test_each_level_repeats_only_the_matmuls_that_backward_needs():
    model = deep(layers=3)
    least, most = limits(model)
    for limit in range(least, most, (most - least) // 20):
        patch = gb.hf.patch(model, activation_bytes=limit)
        with Watch() as watch:
            step(model, INPUTS)
        if patch.memory.recomputed == ("layer", "mlp", "nothing"):
            break
    names = ["self_attn.q_proj", "self_attn.o_proj", "mlp.up_proj", "mlp.down_proj"]
    weights = [[layer.get_submodule(name).weight for name in names] for layer in model.model.layers]
    counts = [[watch.matmuls.count(weight.data_ptr()) for weight in layer] for layer in weights]
    assert counts == [[3, 3, 3, 2], [2, 2, 3, 2], [2, 2, 2, 2]]  # forward and dx make two


@pytest.mark.skipif(
    DEVICE != "cpu", reason="a GPU's attention repeats k and v in float32, and pads its statistics"
)
@pytest.mark.parametrize(
    ("dtype", "mixed"), [(torch.float32, False), (torch.bfloat16, False), (torch.float32, True)]
)
def test_the_bytes_predicted_from_the_shapes_are_the_meters(dtype, mixed):
    model, (rows, length) = deep(use_cache=False).to(dtype), INPUTS["input_ids"].shape
    model.model.forward = torch.autocast("cpu", enabled=mixed)(model.model.forward)
    shape = budget.Decoder(4, hidden=32, intermediate=48, heads=2, kv_heads=1, head_dim=16)
    cost = budget.layer_cost(shape, tokens := rows * length, length, 2 if mixed else dtype.itemsize, mixed)
    least, most = limits(model)
    assert most - least == 4 * (cost.kept[budget.KEEP] - cost.kept[budget.LAYER])
    ends = least - 4 * cost.kept[budget.LAYER]
    for limit in range(least, most, (most - least) // 5):
        patch, levels = gb.hf.patch(model, activation_bytes=limit), budget.plan([cost] * 4, limit - ends)
        held, predicted = held_bytes(model), ends + sum(cost.kept[level] for level in levels)
        assert patch.memory.kept == predicted and 0 <= predicted - held <= 16 * tokens


@pytest.mark.parametrize("lora", [False, True])
@pytest.mark.parametrize("autocast", [False, True])
def test_a_norms_output_is_rebuilt_not_kept(lora, autocast):
    model = adapt(deep(use_cache=False)) if lora else deep(use_cache=False)
    model.enable_input_require_grads()
    gb.hf.patch(model)
    with torch.autocast(DEVICE, enabled=autocast, cache_enabled=False):
        expected, rebuilt = step(model, INPUTS), held_bytes(model)
        for name, module in model.named_modules():
            if name.endswith("layernorm"):
                module.register_forward_hook(lambda *_: None)  # a hooked norm's output is kept
        kept = held_bytes(model)
        torch.testing.assert_close(step(model, INPUTS), expected, atol=0 if DEVICE == "cpu" else 1e-3, rtol=0)
    assert kept - rebuilt == 2 * 4 * 48 * 32 * (2 if autocast else 4)


def test_a_norms_output_that_was_changed_in_place_is_kept():
    model = deep(layers=1)
    model.model.layers[0].mlp.register_forward_pre_hook(lambda _, args: args[0].add_(1))
    expected = step(model, INPUTS)
    gb.hf.patch(model)
    assert_same(step(model, INPUTS), expected)


@pytest.fixture
def small_tiles(monkeypatch):
    monkeypatch.setattr(tiled_mlp, "CPU_TILE", 10)
    monkeypatch.setattr(tiled_mlp, "TILE", 10)


KINDS = {
    "plain": lambda: deep(),
    "packed": lambda: deep("phi3", resid_pdrop=0.1),
    "biases": lambda: deep(mlp_bias=True),
    "lora": lambda: adapt(deep(), lora_dropout=0.3),
    "packed lora": lambda: adapt(deep("phi3"), ["gate_up_proj"]),
    "qlora": lambda: adapt(quantise(deep().cpu(), DEVICE, quant_type="nf4"), lora_dropout=0.3),
}


@pytest.mark.parametrize("kind", KINDS)
def test_a_long_batch_runs_its_recomputed_mlps_in_tiles(kind, small_tiles):
    model = KINDS[kind]()
    gb.hf.patch(model)
    expected, (least, most) = step(model, INPUTS), limits(model)
    for limit in (2 * least + most) // 3, least:
        patch = gb.hf.patch(model, activation_bytes=limit, head=False)
        with Watch() as watch:
            assert_same(step(model, INPUTS), expected)
        assert patch.memory.kept <= limit and (10, 48) in watch.results
    with Watch() as watch:
        model.get_decoder()(INPUTS["input_ids"]).last_hidden_state.sum().backward()
    assert (10, 48) in watch.results and not {(48, 48), (2, 24, 48), (48, 96), (2, 24, 96)} & set(
        watch.results
    )


@pytest.mark.parametrize("kind", ["plain", "biases", "lora"])
def test_tiles_round_a_gradient_no_more_than_the_whole_mlp(kind, small_tiles):
    def gradients(function, mlp, x):
        return torch.autograd.grad(function(x), list(mlp.parameters()), dy.to(x))

    model, (x, dy) = KINDS[kind]().bfloat16(), torch.randn(2, 1, 400, 32, device=DEVICE).bfloat16()
    mlp = model.get_decoder().layers[0].mlp.eval().requires_grad_()
    exact = gradients(wide := copy.deepcopy(mlp).double(), wide, x.double())
    gb.hf.patch(model)
    for whole, in_tiles, truth in zip(
        gradients(mlp, mlp, x), gradients(lambda x: tiled(mlp, x), mlp, x), exact, strict=True
    ):
        assert (in_tiles - truth).norm() < 1.05 * (whole - truth).norm()


@pytest.mark.parametrize("kind", ["plain", "qlora", pytest.param("lora", marks=pytest.mark.slow)])
@pytest.mark.parametrize("tiles", [False, True])
def test_autocast(kind, tiles, request):
    def run():
        model.zero_grad()
        torch.manual_seed(1)
        with torch.autocast(DEVICE, torch.bfloat16):
            loss = model(**INPUTS).loss
        loss.backward()
        return {name: p.grad for name, p in model.named_parameters() if p.requires_grad}

    model = KINDS[kind]()
    gb.hf.patch(model)
    expected = run()
    if tiles:
        request.getfixturevalue("small_tiles")
    with torch.autocast(DEVICE, torch.bfloat16):
        least, most = limits(model)
    patch = gb.hf.patch(model, activation_bytes=(2 * least + most) // 3)
    assert error(run(), expected) < (2e-2 if tiles or DEVICE == "cuda" else 1e-9)  # tiles round dW otherwise
    assert set(patch.memory.recomputed) != {"nothing"}


def test_a_budget_takes_the_place_of_the_models_checkpointing_until_undo():
    model = deep()
    expected, patch = step(model, INPUTS), gb.hf.patch(model, activation_bytes=AMPLE)
    model.gradient_checkpointing_enable()  # as Trainer does, after the patch
    assert_same(step(model, INPUTS), expected)
    assert patch.calls["mlp"] == 4 and model.is_gradient_checkpointing and "keeps everything" in str(patch)
    kept = saved_bytes(model)
    patch.undo()
    assert type(model.model.layers[0]) is transformers.models.llama.modeling_llama.LlamaDecoderLayer
    assert saved_bytes(model) < kept / 4 and patch.memory is None


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_has_a_budget_of_its_own_and_del_frees_a_model(clone):
    model = deep()
    expected, (least, _) = step(model, INPUTS), limits(model)
    patch = gb.hf.patch(model, activation_bytes=least)
    model(**INPUTS)
    other = clone(model)
    patch.undo()
    assert_same(step(other, INPUTS), expected)
    assert saved_bytes(other) <= least < saved_bytes(model)
    gc.disable()
    try:
        other(**INPUTS)  # with no backward
        weight = weakref.ref(other.model.layers[0].mlp.up_proj.weight)
        del other
        assert weight() is None
    finally:
        gc.enable()


def test_two_forwards_a_retained_graph_and_the_callers_hooks():
    def run():
        model.zero_grad()
        with torch.autograd.graph.save_on_cpu():
            loss = model(**INPUTS).loss + model(**batch(2, 20, DEVICE, seed=1)).loss
        loss.backward(retain_graph=True)
        loss.backward()
        return {name: p.grad for name, p in model.named_parameters()}

    model = deep()
    expected, (least, most) = run(), limits(model)
    gb.hf.patch(model, head=False, activation_bytes=(2 * least + most) // 3, offload=True)
    assert_same(run(), expected)


def test_a_layer_that_runs_twice_shares_the_budget():
    model = deep(layers=5)
    first, second, _, _, last = model.model.layers
    model.model.layers = torch.nn.ModuleList([first, second, first, second, last])
    expected, (least, most) = step(model, INPUTS, use_cache=False), limits(model)
    patch = gb.hf.patch(model, activation_bytes=(least + most) // 2)
    assert_same(step(model, INPUTS), expected)
    assert len(patch.memory.recomputed) == 5 and saved_bytes(model) <= (least + most) // 2


def test_layers_that_peft_repeats_share_the_budget():
    repeat = {"layer_replication": [[0, 3], [1, 4]]}
    stock, model = adapt(deep(), **repeat), deep()
    expected, limit = step(stock, INPUTS), sum(limits(stock)) // 2
    patch = gb.hf.patch(model, activation_bytes=limit)
    copy.deepcopy(model.model.layers[0], memo := {})
    assert id(model.lm_head.weight) not in memo
    model = adapt(model, **repeat)
    assert_same(step(model, INPUTS), expected)
    assert len(patch.memory.recomputed) == 6 and saved_bytes(model) <= limit


@pytest.mark.parametrize("index", [0, 2, 3])
def test_a_layer_in_evaluation_mode_keeps_to_the_budget_of_a_training_step(index):
    model = deep(attention_dropout=0.1)
    model.model.layers[index].eval().requires_grad_(False)
    expected, (least, _) = step(model, INPUTS), limits(model)
    patch = gb.hf.patch(model, activation_bytes=least)
    assert_same(step(model, INPUTS), expected)
    assert patch.memory.recomputed == ("layer",) * 4 and saved_bytes(model) <= least


def test_backward_frees_each_layer_as_it_goes():
    def peak(**keywords):
        gb.hf.patch(model, **keywords)
        return measure(lambda: model.model(ids).last_hidden_state).peak

    model, ids = deep(layers=8, use_cache=False), batch(8, 64, DEVICE)["input_ids"]
    least, _ = limits(model, {"input_ids": ids})
    ours = peak(activation_bytes=least)
    model.gradient_checkpointing_enable()
    assert ours <= 1.05 * peak()


def test_a_saved_tensor_that_is_changed_in_place_raises():
    model = deep()
    gb.hf.patch(model, activation_bytes=limits(model)[0])
    output = model(**INPUTS, output_hidden_states=True)
    output.hidden_states[3].detach().mul_(2)
    with pytest.raises(RuntimeError, match="inplace"):
        output.loss.backward()


def test_caches():
    model, ids = deep(), INPUTS["input_ids"]
    generated = model.generate(ids, max_new_tokens=3, do_sample=False)
    with torch.no_grad():
        filled = model(ids, use_cache=True)
    name = "cache" if "cache" in filled else "past_key_values"
    expected = step(model, INPUTS, **{name: copy.deepcopy(filled[name])})
    gb.hf.patch(model, activation_bytes=limits(model)[0])
    assert torch.equal(model.generate(ids, max_new_tokens=3, do_sample=False), generated)
    with pytest.warns(FusionLostWarning, match="continues from a cache"):
        assert_same(step(model, INPUTS, **{name: filled[name]}), expected)
    with pytest.raises(RuntimeError, match="cache is empty"):
        model(ids, **{name: model(ids, use_cache=True)[name]})


def test_compiled_layers_are_all_recomputed_and_say_so():
    model = deep(layers=2)
    expected, (least, _) = step(model, INPUTS), limits(model)
    patch = gb.hf.patch(model, activation_bytes=2 * least)
    for layer in model.model.layers:
        layer.compile(backend="aot_eager")
    with pytest.warns(FusionLostWarning, match="under torch.compile"):
        assert_same(step(model, INPUTS), expected)
    assert saved_bytes(model) <= least and "under torch.compile" in str(patch)


@pytest.mark.skipif(DEVICE != "cpu", reason="for machines without a GPU")
@pytest.mark.parametrize("checkpointing", [False, True])
def test_auto_and_offload_on_a_cpu(checkpointing):
    model = deep()
    if checkpointing:
        model.gradient_checkpointing_enable()
    expected, patch = step(model, INPUTS), gb.hf.patch(model, offload=True)
    assert_same(step(model, INPUTS), expected)
    assert set(patch.memory.recomputed) == {"layer" if checkpointing else "nothing"}
    assert "offload does nothing" in str(patch)
    gb.hf.patch(model, activation_bytes="auto")
    assert_same(step(model, INPUTS), expected)
    assert re.search("keeps everything.*no limit", str(patch))


def test_auto_counts_a_shape_again_only_when_room_is_short(monkeypatch):
    def counted_step(room, inputs=INPUTS):
        monkeypatch.setattr(Budget, "room", lambda *_: (room, 0))
        with mock.patch.object(ForwardPass, "count", autospec=True, side_effect=ForwardPass.count) as count:
            return step(model, inputs), count.called

    model = deep()
    expected, (_, most), patch = (
        step(model, INPUTS),
        limits(model),
        gb.hf.patch(model, activation_bytes="auto"),
    )
    for room, counts in (AMPLE, True), (AMPLE, False), (most, True), (AMPLE, False):
        got, counted = counted_step(room)
        assert_same(got, expected)
        assert counted == counts and (patch.memory.kept == most) == (room == AMPLE)
        assert patch.memory.kept <= patch.memory.budget
    assert counted_step(AMPLE, batch(2, 20, DEVICE))[1]


def test_auto_counts_again_once_more_layers_are_trained(monkeypatch):
    model = deep(layers=8)
    _, most = limits(model)
    monkeypatch.setattr(Budget, "room", lambda *_: (most, 0))
    model.requires_grad_(False).model.layers[-1].requires_grad_()
    patch = gb.hf.patch(model, activation_bytes="auto")
    step(model, INPUTS)
    assert set(patch.memory.recomputed) == {"nothing"}
    step(model.requires_grad_(), INPUTS)
    assert saved_bytes(model) <= patch.memory.budget


def test_auto_runs_a_long_mlp_whole_only_if_it_has_room_to_keep_it(small_tiles, monkeypatch):
    model, whole_mlps = deep(layers=8, intermediate_size=112), set()
    _, most = limits(model)
    for room in range(most // 4, 2 * most // 3, most // 12):
        monkeypatch.setattr(Budget, "room", lambda *_, room=room: (room, 0))
        patch = gb.hf.patch(model, activation_bytes="auto")
        with mock.patch.object(projections, "project_in_tiles", wraps=projections.project_in_tiles) as op:
            model(**INPUTS)
        assert op.call_count == 8 - patch.memory.recomputed.count("nothing")
        whole_mlps.add(8 - op.call_count)
    assert {0, 1} <= whole_mlps


@pytest.mark.parametrize(
    ("value", "kind"), [(-1, ValueError), ("4GB", ValueError), (float("nan"), ValueError), (True, TypeError)]
)
def test_bad_budgets(value, kind):
    with pytest.raises(kind, match="activation_bytes"):
        gb.hf.patch(torch.nn.Linear(2, 2), activation_bytes=value)
    with pytest.raises(ValueError, match="Linear has none"):
        gb.hf.patch(torch.nn.Linear(2, 2), offload=True)


def test_under_trainer(tmp_path):
    def train(**keywords):
        model = deep()
        arguments = transformers.TrainingArguments(
            tmp_path, max_steps=2, per_device_train_batch_size=2, gradient_checkpointing=True, report_to=[],
            save_strategy="no", optim="sgd", learning_rate=0.1, dataloader_pin_memory=False,
        )  # fmt: skip
        rows = [{"input_ids": row, "labels": row} for row in batch(4, 24)["input_ids"]]
        trainer = transformers.Trainer(model, arguments, train_dataset=rows)
        patch = gb.hf.patch_trainer(trainer, **keywords) if keywords else None
        trainer.train()
        return model.state_dict(), patch

    got, patch = train(activation_bytes=sum(limits(deep())) // 2)
    assert_same(got, train()[0])
    assert len(set(patch.memory.recomputed)) > 1


@pytest.mark.parametrize("level", ["mlp", "layer"])
def test_recomputation_runs_the_hooks_that_forward_ran(level):
    def gradients(model):
        gate = model.model.layers[0].mlp.gate_proj
        model.zero_grad()
        with gate.register_forward_hook(lambda module, args, y: y + 1):
            loss = model(**INPUTS).loss
        loss.backward()
        assert not gate._forward_hooks
        return {name: p.grad for name, p in model.named_parameters()}

    model, stock = deep(), deep()
    least, kept = limits(model)
    patch = gb.hf.patch(model, activation_bytes=least if level == "layer" else kept - 1)
    assert_same(gradients(model), gradients(stock))
    assert patch.memory.recomputed[0] == level


@pytest.mark.filterwarnings("ignore:Unsupported layer type")
@pytest.mark.parametrize(
    "config",
    [
        peft.LNTuningConfig(task_type="CAUSAL_LM"),
        peft.LoraConfig(task_type="CAUSAL_LM", alora_invocation_tokens=[5], init_lora_weights=False),
    ],
    ids=["norms", "alora"],
)
def test_other_peft_methods(config):
    model, stock = (peft.get_peft_model(deep(), copy.deepcopy(config)).train() for _ in range(2))
    inputs = INPUTS | {"input_ids": INPUTS["input_ids"].index_fill(1, torch.tensor([3], device=DEVICE), 5)}
    patch = gb.hf.patch(model, activation_bytes=limits(model, inputs)[0])
    assert_same(step(model, inputs), step(stock, inputs))
    assert patch.memory.recomputed[0] == "layer"


def test_an_adapter_on_a_frozen_head_is_given_no_room_for_the_heads_gradient():
    model, x = tiny("llama", tie_word_embeddings=False), torch.empty(2, 8, 32)
    gradbook.hf.patch(model)
    trained = head_bytes(model, x)
    peft.get_peft_model(model, peft.LoraConfig(target_modules=["lm_head"]))
    assert head_bytes(model, x) == trained - model.config.vocab_size * x[0, 0].nbytes
