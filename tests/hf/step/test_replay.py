"""`replay=True`: a replayed step is the eager one, whatever has happened since the capture."""

import copy
import math
import random
import weakref
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import transformers
from transformers.models.llama import modeling_llama

import gradbook.hf
from gradbook.hf.core.subclass import override_of
from gradbook.hf.step import obstacles, replay
from gradbook.runtime import graphs as runtime
from padded import DEVICE, finding, flattened, padded, pair, shapes_seen, with_lora
from tiny_models import assert_same, batch, error, step, tiny

pytestmark = [
    pytest.mark.filterwarnings("error::gradbook.hf.FusionLostWarning"),
    pytest.mark.usefixtures("graphs"),
]


def replayed(model="llama", pack=True, **options):
    """As `pair`, once the usual batch has its graphs."""
    model, stock, patch = pair(model, pack=pack, replay=True, **options)
    for _ in range(3):
        step(model, padded())
    assert finding(patch, "replay").fused, str(patch)
    return model, stock, patch


def captures(model):
    return override_of(model.get_decoder()).replay.captures


def never_captures(model):
    """The same filler, and no graphs."""
    override_of(model.get_decoder()).replay._patience = math.inf


def test_one_capture_serves_a_bucket_and_runs_no_python():
    model, stock, patch = replayed(tiny("llama", use_cache=False))
    with mock.patch.object(type(model.model.layers[0].mlp), "__call__", side_effect=AssertionError):
        for seed, lengths in enumerate([(5, 11, 3), (2, 12, 12), (1, 1, 4)]):
            inputs = padded(lengths, 12 + seed, left=seed == 1, seed=seed)
            expected = step(stock, inputs)
            assert_same(step(model, inputs), expected)
        assert_same(step(model, flattened(inputs)), step(stock, inputs))
    assert finding(patch, "replay").detail == "6 of 7 steps, after 1 capture; not 1, as its shape was new"
    assert patch.calls == {"norm": 35, "rope": 14, "attention": 14, "mlp": 14, "head": 7}


def test_a_model_that_numbers_its_tokens_by_their_ids_is_given_those():
    model = tiny("roberta", hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0)
    model, stock, patch = pair(model, pack=True, replay=True)
    with pytest.warns(gradbook.hf.FusionLostWarning, match="pack and replay cannot run"):
        assert_same(step(model, padded(left=True)), step(stock, padded(left=True)))
    assert "needs the token ids" in finding(patch, "replay").detail


@pytest.mark.skipif(DEVICE == "cuda", reason="a test of tapes")
def test_a_rotation_by_complex_numbers():
    model, stock, _ = replayed(tiny("deepseek_v2", num_key_value_heads=2, first_k_dense_replace=2))
    assert_same(step(model, padded(seed=1)), step(stock, padded(seed=1)))


def test_buckets_take_turns_and_gradients_accumulate():
    model, stock, _ = pair(pack=True, replay=True)
    batches = [padded((n, 9, 30), 40, seed=n) for n in (4, 40, 5, 39, 3, 38, 6)]
    batches += [batch(1, n, DEVICE, seed=n) for n in (20, 25, 30)] + [
        batch(2, 8, DEVICE, n) for n in range(3)
    ]
    for each in model, stock:
        optimizer = torch.optim.SGD(each.parameters(), 0.1)
        for i, inputs in enumerate(batches):
            each(**inputs).loss.backward()
            if i % 3 == 2:
                torch.nn.utils.clip_grad_norm_(each.parameters(), 1.0)
                optimizer.step()
                optimizer.zero_grad(set_to_none=i % 2 == 0)
    assert captures(model) == 4
    assert_same(*({n: p.grad for n, p in each.named_parameters()} for each in (model, stock)))


def test_results_outlive_the_next_replay():
    model, _, _ = replayed(trust_code=True)
    inputs = {name: x for name, x in batch(2, 8, DEVICE).items() if name != "labels"}
    for _ in range(2):
        hidden = model.model(**inputs).last_hidden_state
        kept = [hidden, *torch.autograd.grad(hidden.square().sum(), list(model.model.parameters()))]
    copies = [x.clone() for x in kept]
    model.model(inputs["input_ids"].flip(1)).last_hidden_state.sum().backward()
    assert all(map(torch.equal, kept, copies)) and captures(model) == 2


def checkpointed(model, how):
    if how in ("reentrant", "checkpointed"):
        model.gradient_checkpointing_enable({"use_reentrant": how == "reentrant"})
    return {"activation_bytes": 45_000} if how == "budget" else {}


@pytest.mark.parametrize("how", ["kept", "checkpointed", "reentrant", "budget"])
def test_dropout_and_two_forwards_before_two_backwards(how):
    model = tiny("llama")
    options = checkpointed(model, how)
    model, eager, patch = replayed(with_lora(model, lora_dropout=0.3), **options)
    eager_patch = gradbook.hf.patch(eager, pack=True, replay=True, **options)
    never_captures(eager)

    def run(each, seed):
        each.zero_grad()
        torch.manual_seed(seed)
        loss = each(**padded(seed=1)).loss - 0.5 * each(**padded((3, 12, 10), seed=2)).loss
        loss.backward(retain_graph=True)
        loss.backward()
        after = {"loss": loss.detach(), "next": torch.rand(4, device=DEVICE)}
        return after | {n: p.grad for n, p in each.named_parameters() if p.grad is not None}

    first = run(model, 1)
    assert_same(first, run(eager, 1))
    assert error(run(model, 2), first) > 0.01
    assert finding(patch, "replay").fused and not finding(eager_patch, "replay").fused


def test_a_replay_counts_what_a_checkpoint_repeats():
    model = tiny("llama")
    model.gradient_checkpointing_enable()
    model, stock, patch = replayed(model)
    eager = gradbook.hf.patch(stock, pack=True)
    for _ in range(3):
        step(stock, padded())
    assert patch.calls == eager.calls


def new_storage(model):
    weight = model.get_decoder().layers[0].self_attn.o_proj.base_layer.weight
    weight.data = weight.data * 2


def second_adapter(model):
    torch.manual_seed(2)
    model.add_adapter("other", copy.deepcopy(model.peft_config["default"]))
    model.set_adapter("other")
    model.train()


def first(model):
    return model.get_decoder().layers[0]


CHANGES = {
    "storage": new_storage,
    "adapter": second_adapter,
    "scale": lambda model: first(model).mlp.up_proj.scaling.update(default=7.0),
    "unfrozen": lambda model: first(model).input_layernorm.requires_grad_(),
    "frozen": lambda model: first(model).mlp.requires_grad_(False),
    "attribute": lambda model: setattr(first(model).self_attn, "scaling", 1.0),
    "config": lambda model: setattr(model.config, "num_hidden_layers", 1),
    "buffer": lambda model: setattr(r := model.get_decoder().rotary_emb, "inv_freq", r.inv_freq * 2),
    "layer": lambda model: setattr(model.get_decoder(), "norm", torch.nn.Identity()),
    "checkpointing": lambda model: model.gradient_checkpointing_enable(),
    "merged": lambda model: first(model).mlp.up_proj.merge(),
    "dtype": lambda model: model.get_decoder().rotary_emb.half(),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_to_the_model_is_never_stale(change):
    model, stock, patch = replayed(with_lora(tiny("llama")))
    for each in model, stock:
        CHANGES[change](each)
    expected = step(stock, padded())
    for _ in range(4):
        assert_same(step(model, padded()), expected)
    assert captures(model) == 2 and "had changed" in str(patch)


def test_replaced_code_and_autocast_are_never_stale():
    model, stock, patch = replayed(rope=False, trust_code=True)
    with torch.autocast(DEVICE, torch.bfloat16):
        rounded = [model(**padded()).loss for _ in range(3)]
    assert rounded[0] == rounded[2] != step(model, padded())["loss"] and captures(model) == 2
    with mock.patch.object(modeling_llama, "rotate_half", lambda x: x.flip(-1)):
        assert_same(step(model, padded()), step(stock, padded()))
    assert "rotate_half had changed" in str(patch)


@pytest.mark.parametrize(
    "held", [SimpleNamespace(gain=1.0), SimpleNamespace(gain=torch.tensor(1.0))], ids=["number", "scalar"]
)
def test_a_setting_inside_another_object_is_never_stale(held):
    model = faulty(lambda x: held.gain)
    model.model.layers[1].mlp.held = held
    model, stock, _ = replayed(model, mlp=False, trust_code=True)
    held.gain *= 3
    assert_same(step(model, padded()), step(stock, padded()))


class Gained(modeling_llama.LlamaMLP):
    gain = 1.0

    def forward(self, x):
        return super().forward(x) * self.gain


def test_a_class_attribute_of_trusted_code_is_never_stale():
    model = tiny("llama")
    model.model.layers[1].mlp.__class__ = Gained
    model, stock, patch = replayed(model, mlp=False, trust_code=True)
    with mock.patch.object(Gained, "gain", 3.0):
        assert_same(step(model, padded()), step(stock, padded()))
    assert "Gained.gain had changed" in str(patch)


class Appending(modeling_llama.LlamaMLP):
    def forward(self, x):
        self.losses.append(x.square().sum() / 100)
        return super().forward(x)


@pytest.mark.parametrize("trust_code", [False, True])
def test_a_layer_that_appends_a_loss_is_never_captured(trust_code):
    model = tiny("llama")
    model.model.layers[1].mlp.__class__, model.model.layers[1].mlp.losses = Appending, []
    model, stock, _ = pair(model, replay=True, mlp=False, trust_code=trust_code)

    def run(each):
        each.zero_grad()
        loss = each(**padded()).loss + each.model.layers[1].mlp.losses.pop()
        loss.backward()
        return {name: p.grad for name, p in each.named_parameters()}

    cause = "changes its Python attributes" if trust_code else "Appending, which is not library code"
    with pytest.warns(gradbook.hf.FusionLostWarning, match=cause):
        for _ in range(6):
            assert_same(run(model), run(stock))
    assert captures(model) == 0


def test_hooks_run():
    model, stock, patch = replayed()
    for each in model, stock:
        each.model.layers[0].mlp.up_proj.weight.register_hook(lambda grad: 3 * grad)
        each.model.embed_tokens.register_forward_hook(lambda _, x, y: 2 * y)
    for _ in range(3):
        assert_same(step(model, padded()), step(stock, padded()))
    assert finding(patch, "replay").fused
    for each in model, stock:
        each.model.layers[1].register_forward_hook(lambda _, x, y: y / 2)
    with pytest.warns(gradbook.hf.FusionLostWarning, match="layers.1 has a hook"):
        assert_same(step(model, padded()), step(stock, padded()))
    assert not finding(patch, "replay").fused


@pytest.mark.parametrize("in_place", [False, True])
def test_a_weight_that_changes_before_backward_raises(in_place):
    model, _, _ = replayed()
    weight, loss = model.model.norm.weight, model(**padded()).loss
    with torch.no_grad():
        weight.mul_(2) if in_place else setattr(weight, "data", weight.clone())
    with pytest.raises(RuntimeError, match="a weight changed"):
        loss.backward()


def test_a_second_derivative_raises():
    model, _, _ = replayed()
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.autograd.grad(model(**padded()).loss, model.model.norm.weight, create_graph=True)


def test_evaluation_and_generation_keep_the_graphs():
    model, stock, patch = replayed()
    prompt = padded()["input_ids"][:1, :4]
    outputs = [each.eval().generate(prompt, max_new_tokens=3, do_sample=False) for each in (model, stock)]
    torch.testing.assert_close(model(**padded()).loss, stock(**padded()).loss)
    assert_same(step(model.train(), padded(seed=3)), step(stock.train(), padded(seed=3)))
    assert torch.equal(*outputs) and finding(patch, "replay").fused and captures(model) == 1


def test_a_batch_that_is_not_packed_replays_its_exact_shape():
    model, stock, patch = replayed(tiny("mistral", sliding_window=5), pack=False)
    assert_same(step(model, padded((4, 12, 2), seed=1)), step(stock, padded((4, 12, 2), seed=1)))
    assert finding(patch, "replay").fused and captures(model) == 1


@pytest.mark.parametrize("shape", [(1, 20), (3, 12)])
def test_without_pack_the_rows_stay_as_they_are(shape):
    model, stock, patch = pair(replay=True)
    with shapes_seen() as seen:
        for seed in range(3):
            inputs = batch(*shape, DEVICE, seed)
            assert_same(step(model, inputs), step(stock, inputs))
    assert seen == {shape} and finding(patch, "replay").fused


def faulty(fault):
    class Faulty(modeling_llama.LlamaMLP):
        def forward(self, x):
            return super().forward(x) * fault(x)

    model = tiny("llama")
    model.model.layers[1].mlp.__class__ = Faulty
    return model


OUTSIDE = torch.ones((), device=DEVICE, requires_grad=True)
FAULTS = {
    "waits for the GPU": lambda x: 1 + 0 * x.nan_to_num().sum().item(),
    "random numbers on the host": lambda x: 1 + 0 * random.random(),
    "not among its parameters": lambda x: OUTSIDE.to(x.device),
}
if DEVICE == "cuda":
    FAULTS["its code waits"] = lambda x: torch.cuda.synchronize() or 1


@pytest.mark.parametrize("reason", FAULTS)
def test_a_failed_capture_leaves_a_working_model(reason):
    model, stock, patch = pair(faulty(FAULTS[reason]), pack=True, replay=True, mlp=False, trust_code=True)
    weights, expected = list(model.parameters()), step(stock, padded())
    with pytest.warns(gradbook.hf.FusionLostWarning, match=f"replay cannot run: .*{reason}"):
        for _ in range(4):
            assert_same(step(model, padded()), expected)
    assert reason in finding(patch, "replay").detail and captures(model) == 1
    assert all(a is b for a, b in zip(weights, model.parameters(), strict=True)) and patch.calls["rope"] == 8
    replayed()


def test_running_out_of_memory_in_a_capture_spares_smaller_batches():
    def fault(x):
        if x.shape[1] == 96 and x.requires_grad and captures(model) == 2 and not raised:
            raised.append(True)
            torch.empty(2**40, device="cuda") if DEVICE == "cuda" else None
            raise torch.OutOfMemoryError
        return 1

    raised, model = [], faulty(fault)
    model, stock, patch = replayed(model, mlp=False, trust_code=True)
    for inputs in [padded((40, 39, 9), 40)] * 3 + [padded()] * 2:
        assert_same(step(model, inputs), step(stock, inputs))
    assert raised and "too much of the free memory" in str(patch) and finding(patch, "replay").fused


def test_a_large_batch_runs_eagerly_and_takes_the_pools_memory_if_it_must():
    model, stock, patch = replayed()
    pool = override_of(model.model).replay._shared.pool
    pool.nbytes, pool.free_bytes = 2**20, lambda: 3 * 2**20
    with mock.patch.object(replay, "MOST_TOKENS", 64):
        assert_same(step(model, padded((40, 39, 9), 40)), step(stock, padded((40, 39, 9), 40)))
    assert "more than 64 tokens" in str(patch) and override_of(model.model).replay._shared is None


def test_graphs_that_large_batches_keep_dropping_stop_being_captured():
    model, _, _ = replayed()
    graphs = override_of(model.model).replay
    with mock.patch.object(replay, "MOST_TOKENS", 64):
        for _ in range(12):
            if graphs._graphs:
                graphs._shared.pool.free_bytes = lambda: -1
            step(model, padded((40, 39, 9), 40))
            step(model, padded())
    assert captures(model) == 3  # after 1, 2 and 4 eager steps


def test_a_rare_large_size_does_not_grow_the_pool():
    model, _, patch = replayed()
    with mock.patch.object(replay, "_RARE", 2):
        for expected in False, False, True:  # it is captured once it is half of all steps
            step(model, padded((40, 39, 9), 40))
            assert finding(patch, "replay").fused is expected
    assert "too rare" in str(patch)


def test_a_model_that_keeps_changing_stops_being_captured():
    model, _, _ = replayed()
    for i in range(18):
        model.model.layers[0].self_attn.scaling = 1 + i // 3
        step(model, padded())
    assert captures(model) == 2


def test_undo_frees_the_graphs_though_a_loss_is_kept():
    model, _, patch = replayed()
    (loss := model(**padded()).loss).backward()
    pool = weakref.ref(override_of(model.model).replay._shared.pool)
    handle = getattr(pool(), "_handle", None)
    patch.undo()
    assert pool() is None and loss.grad_fn is not None
    if DEVICE == "cuda":
        assert not [s for s in torch.cuda.memory_snapshot() if s["segment_pool_id"] == tuple(handle)]


def test_without_a_gpu_the_report_says_so():
    with mock.patch.object(runtime, "has_graphs", lambda device: False):
        model, stock, patch = pair(pack=True, replay=True, strict=True)
        assert "need a CUDA GPU" in finding(patch, "replay").detail
        assert_same(step(model, padded()), step(stock, padded()))
        assert "need a CUDA GPU" in finding(patch, "replay").detail and finding(patch, "pack").fused


@pytest.mark.parametrize(("ignored", "rows"), [(0, 16), (5, 6), (8, 0)])
def test_the_head_leaves_out_ignored_tokens_without_waiting_for_their_count(ignored, rows):
    model, stock, _ = pair(pack=True, replay=True)
    ids = batch(2, 8, DEVICE)["input_ids"]
    labels = ids.index_fill(1, torch.arange(ignored, device=DEVICE), -100)
    inputs = {"input_ids": ids, "labels": labels, "num_items_in_batch": 7}
    with mock.patch.object(gradbook, "linear_cross_entropy", wraps=gradbook.linear_cross_entropy) as head:
        got, expected = step(model, inputs), step(stock, inputs)
    if rows:
        assert_same(got, expected)
    else:  # all zeros, which have no relative error
        torch.testing.assert_close(got, expected, rtol=0, atol=0)
    assert (len(head.call_args.args[0]), head.call_args.kwargs["skip_ignored"]) == (rows, False)


def test_a_process_group_on_rocm_runs_eagerly():
    with (
        mock.patch.object(torch.version, "hip", "7.0"),
        mock.patch.object(torch.distributed, "is_initialized", lambda: True),
    ):
        assert "on ROCm" in str(obstacles.of_surroundings(padded()["input_ids"]))
    assert obstacles.of_surroundings(padded()["input_ids"]) is None


def test_offloading_runs_eagerly():
    assert "offload copies" in str(pair(replay=True, offload=True)[2])


def test_4_bit_weights_and_their_scales(tmp_path):
    pytest.importorskip("bitsandbytes")
    tiny("llama", hidden_size=64, intermediate_size=128).save_pretrained(tmp_path)
    config = transformers.BitsAndBytesConfig(load_in_4bit=True)
    model = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path, quantization_config=config, device_map=DEVICE
    )
    model, stock, patch = replayed(with_lora(model))
    for each in model, stock:
        state = first(each).mlp.up_proj.base_layer.weight.quant_state
        state.absmax = state.absmax * 2
    assert_same(step(model, padded()), step(stock, padded()))
    assert "its QuantState had changed" in str(patch)


@pytest.mark.gpu
@pytest.mark.parametrize("four_bit", [False, True])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_sixteen_bits_with_loss_scaling_and_dropout(dtype, four_bit, tmp_path):
    if four_bit:
        pytest.importorskip("bitsandbytes")
    tiny("llama", hidden_size=64, intermediate_size=128).save_pretrained(tmp_path)
    config = (
        transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_use_double_quant=True)
        if four_bit
        else None
    )

    def train(eager):
        load = transformers.AutoModelForCausalLM.from_pretrained
        model = load(tmp_path, dtype=dtype, quantization_config=config, device_map={"": 0})
        model.gradient_checkpointing_enable()
        patch = gradbook.hf.patch(model := with_lora(model, lora_dropout=0.1), pack=True, replay=True)
        if eager:
            never_captures(model)
        trained = {name: p for name, p in model.named_parameters() if p.requires_grad}
        optimizer, scaler = torch.optim.SGD(trained.values(), 0.05), torch.amp.GradScaler(init_scale=2.0**20)
        finite = []
        for i in range(12):
            optimizer.zero_grad()
            with torch.autocast("cuda", dtype):
                loss = model(**padded(seed=i)).loss
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            if all(p.grad.isfinite().all() for p in trained.values()):
                finite.append({name: p.grad for name, p in trained.items()})
        assert finding(patch, "replay").fused is not eager, str(patch)
        assert len(finite) >= 3  # the other steps overflowed, and the scaler skipped them
        return finite[-1], len(finite), scaler.get_scale()

    (got, *history), (expected, *expected_history) = train(eager=False), train(eager=True)
    assert history == expected_history
    assert error(got, expected) < 2 * torch.finfo(dtype).eps
