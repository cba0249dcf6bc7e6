"""AdamW does what a `torch.optim.Optimizer` is expected to."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.overrides import TorchFunctionMode

import gradbook as gb
from gradbook.measure.memory import shapes_only
from gradbook.optim import state
from optimizers import assert_same_bits, each_form, error, everything, give_gradients, masters, run, weights


def test_groups_a_scheduler_and_parameters_that_miss_steps(device):
    def trained(kind, device):
        a, b, late, never = weights([(130,), (64,), (5, 3), (8,)], torch.float32, device)
        groups = [
            {"params": [a, never], "betas": (0.0, 0.5)},
            {"params": [b], "lr": 0.3, "weight_decay": 0.5},
        ]
        optimizer = kind(groups, 0.1)
        optimizer.add_param_group({"params": [late], "eps": 1.0})
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, [0.1, 0.3, 0.2], 10)  # it moves β₁ too
        for step in range(4):
            give_gradients([a, b, late][: 2 + step % 2], step)
            optimizer.step()
            optimizer.zero_grad()
            scheduler.step()
        assert never not in optimizer.state and optimizer.state[late]["step"] == 2
        return masters(optimizer)

    wanted = trained(torch.optim.AdamW, "cpu")
    torch.testing.assert_close(trained(gb.optim.AdamW, device), wanted, rtol=1e-5, atol=1e-6)


def test_one_optimizer_serves_several_dtypes_and_forms(device):
    params = [weights([(256,)], dtype, device)[0] for dtype in (torch.bfloat16, torch.float32) * 2]
    ours = gb.optim.AdamW([{"params": params[:2]}, {"params": params[2:], "moment_bits": 8}], betas=(0, 0))
    wanted = torch.optim.AdamW([weights([(256,)], torch.float32)[0] for _ in params], betas=(0.0, 0.0))
    start = masters(wanted)
    assert error(run(ours, 2), run(wanted, 2), start) < 1e-3
    forms = [ours.state[p]["second"].dtype for p in params]
    assert forms == [torch.bfloat16, torch.float32, torch.uint8, torch.uint8]


def test_float32_gradients_for_bfloat16_weights(device):
    (p,) = weights([(256,)], device=device)
    p.grad_dtype = torch.float32
    p.grad = torch.full((256,), 1e-3, device=device)
    optimizer = gb.optim.AdamW([p], weight_decay=0)
    optimizer.step()
    torch.testing.assert_close(optimizer.master_weight(p), weights([(256,)])[0].float().to(device) - 1e-3)


LAYOUTS = {
    "transposed": lambda buffer: buffer[:384].view(16, 24).T,
    "with gaps": lambda buffer: buffer[:768:2].view(24, 16),
    "misaligned": lambda buffer: buffer[1:385].view(24, 16),
    "in a larger buffer": lambda buffer: buffer[16:400].view(24, 16),
}


@each_form
@pytest.mark.parametrize("layout", LAYOUTS)
def test_strides_change_nothing_and_no_neighbour_is_written(device, layout, bits):
    (plain,) = weights([(24, 16)], device=device)
    buffer, grads = torch.full((2, 1024), 7.0, dtype=torch.bfloat16, device=device)
    view = nn.Parameter(LAYOUTS[layout](buffer).copy_(plain.detach()))
    pair = [gb.optim.AdamW([p], moment_bits=bits, max_grad_norm=1.0) for p in (plain, view)]
    for step in range(2):
        give_gradients([plain], step)
        view.grad = LAYOUTS[layout](grads).copy_(plain.grad)
        for optimizer in pair:
            optimizer.step()
    assert_same_bits(*map(everything, pair))
    assert (buffer != 7).sum() == 384 and torch.equal(view.grad, plain.grad)


@pytest.mark.parametrize("limit", [0.5, 1e4])
def test_clipping_is_by_the_norm_of_all_groups_and_writes_no_gradient(device, limit):
    shapes = [(300, 128), (7, 37), (0,), (16,)]
    params, its_params = weights(shapes, torch.float32, device), weights(shapes, torch.float32)
    ours = gb.optim.AdamW([{"params": params[:1]}, {"params": params[1:]}], eps=1e-2, max_grad_norm=limit)
    wanted = torch.optim.AdamW(its_params, eps=1e-2)
    start = masters(wanted)
    for step in range(2):
        give_gradients(params, step)
        give_gradients(its_params, step)
        ours.step()
        assert_same_bits([p.grad.cpu() for p in params], [p.grad for p in its_params])
        torch.testing.assert_close(ours.grad_norm.cpu(), nn.utils.clip_grad_norm_(its_params, limit))
        wanted.step()
    assert error(ours, wanted, start) < 1e-4


@each_form
@pytest.mark.parametrize("unscales", [False, True])
def test_a_grad_scaler_is_undone_and_an_overflow_skips_the_step(device, unscales, bits):
    def make():
        dtype = torch.float32 if unscales else torch.float16  # unscale_ refuses float16
        return gb.optim.AdamW(weights([(256,)], dtype, device), eps=1.0, moment_bits=bits, max_grad_norm=3.0)

    ours, scaler = make(), torch.amp.GradScaler(device.type, 256.0)
    (p,) = ours.param_groups[0]["params"]
    for step in None, 0, None, 1:
        scaler.scale(torch.ones((), device=device))
        give_gradients([p], step or 0, scaler.get_scale())
        if step is None:
            p.grad[3] = torch.inf
        if unscales:
            scaler.unscale_(ours)
        scaler.step(ours)
        scaler.update()
    wanted = run(make(), 2)
    assert scaler.get_scale() == 64
    assert_same_bits([everything(ours), ours.grad_norm], [everything(wanted), wanted.grad_norm])


def test_a_loss_scale_whose_square_overflows_still_clips(device):
    """Under bfloat16 nothing overflows, so a GradScaler doubles its scale for good."""
    ours, wanted = (gb.optim.AdamW(weights(device=device), max_grad_norm=1.0) for _ in range(2))
    ours.grad_scale, ours.found_inf = torch.tensor([2.0**70, 0.0], device=device)
    run(ours, 2, 2.0**70)
    run(wanted, 2)
    assert_same_bits([everything(ours), ours.grad_norm], [everything(wanted), wanted.grad_norm])


def test_a_gradient_that_is_negated_lazily(device):
    ours, wanted = (gb.optim.AdamW(weights([(16,)], device=device)) for _ in range(2))
    (p,) = ours.param_groups[0]["params"]
    give_gradients([p], 0, -1.0)
    p.grad = p.grad._neg_view()  # as the imaginary part of a conjugate is
    ours.step()
    assert_same_bits(everything(ours), everything(run(wanted, 1)))


def test_a_step_moves_the_version_of_each_weight_that_it_writes(device):
    stepped, idle = weights([(16,), (16,)], device=device)
    loss, version = stepped.square().sum(), idle._version
    give_gradients([stepped], 0)
    gb.optim.AdamW([stepped, idle]).step()
    assert idle._version == version
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@each_form
@pytest.mark.parametrize("how", ["in place", "through data", "another tensor"])
def test_weights_that_are_written_between_steps_are_respected(device, how, bits):
    (p,) = weights([(384,)], device=device, size=100)
    optimizer = run(gb.optim.AdamW([p], 1.0, moment_bits=bits), 2)
    assert (optimizer.state[p]["remainder"] < 0).any()
    new = torch.tensor([0.0, -0.0, 1.0, -1.0, 3e-5, 0.3]).repeat(64).to(p)
    if how == "another tensor":
        p.data = new.clone()
    else:
        (p.data if how == "through data" else p.detach()).copy_(new)
    optimizer.param_groups[0]["lr"] = 0.0
    run(optimizer, 1)
    assert torch.equal(p, new)


def test_a_step_reads_no_value_on_the_host(device):
    class NoReading(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            assert function.__name__ not in ("item", "tolist", "__bool__", "__float__", "__int__")
            return function(*args, **(kwargs or {}))

    optimizer = gb.optim.AdamW(params := weights(device=device), moment_bits=8, max_grad_norm=1.0)
    optimizer.grad_scale, optimizer.found_inf = torch.tensor([2.0, 0.0], device=device)
    give_gradients(params, 0)
    with NoReading():
        optimizer.step()
    assert optimizer.state[params[0]]["step"] == 1


def test_a_rate_that_is_a_tensor(device):
    made = [gb.optim.AdamW(weights(device=device), lr) for lr in (2**-7, torch.tensor(2**-7, device=device))]
    assert_same_bits(*(everything(run(optimizer, 2)) for optimizer in made))


def test_a_closure_hooks_and_inference_mode():
    (p,), calls = weights([(16,)]), []
    optimizer = gb.optim.AdamW([("weight", p)])
    optimizer.register_step_post_hook(lambda *_: calls.append("hook"))
    with torch.no_grad():
        assert optimizer.step(lambda: p.sum().backward() or 3) == 3
    fresh = gb.optim.AdamW([p])
    with torch.inference_mode():
        fresh.step()
    fresh.step()
    assert calls == ["hook"] and fresh.state[p]["step"] == 2


def test_under_torch_compile_it_gives_the_same_bits(device):
    ours, wanted = (gb.optim.AdamW(weights([(256,)], device=device)) for _ in range(2))
    give_gradients(ours.param_groups[0]["params"], 0)
    torch.compile(lambda: ours.step(), backend="eager")()
    assert_same_bits(everything(ours), everything(run(wanted, 1)))


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_goes_on_as_the_original_does(duplicate):
    first = run(gb.optim.AdamW(weights(), moment_bits=8, max_grad_norm=1.0), 2)
    second = duplicate(first)
    assert_same_bits(everything(run(first, [2])), everything(run(second, [2])))


@pytest.mark.parametrize(("bits", "each"), [(16, 5), (8, 3.2)])
def test_the_size_of_the_state(device, bits, each):
    with shapes_only():
        p = nn.Parameter(torch.empty(4096, 4099, dtype=torch.bfloat16))
        p.grad, optimizer = torch.empty_like(p), gb.optim.AdamW([p], moment_bits=bits, max_grad_norm=1.0)
        with gb.backend("reference" if device.type == "cuda" else "auto"):
            optimizer.step()
    size = sum(x.nbytes for x in optimizer.state[p].values() if isinstance(x, torch.Tensor))
    assert size == state.bytes_for(p, bits) <= each * p.numel() + 4


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("lr", -1.0),
        ("lr", float("nan")),
        ("lr", torch.ones(2)),
        ("betas", (0.9, 1.0)),
        ("betas", 0.9),
        ("eps", -1e-8),
        ("weight_decay", None),
        ("moment_bits", 4),
        ("max_grad_norm", 0),
    ],
)
def test_a_bad_option_is_named(name, value):
    with pytest.raises(ValueError, match=f"{name} is"):
        gb.optim.AdamW(weights(), **{name: value})
    optimizer = gb.optim.AdamW(weights())
    with pytest.raises(ValueError, match=f"{name} is"):
        optimizer.add_param_group({"params": weights(), name: value})
    assert len(optimizer.param_groups) == 1


@pytest.mark.filterwarnings("ignore:optimizer contains a parameter group with duplicate")
def test_what_it_cannot_serve_is_refused_before_any_weight_moves():
    with pytest.raises(ValueError, match="complex64"):
        gb.optim.AdamW(weights(dtype=torch.complex64))
    with pytest.raises(ValueError, match="twice"):
        gb.optim.AdamW(weights()[:1] * 2)
    with pytest.raises(ValueError, match="maximize=True"):
        gb.optim.AdamW([{"params": weights(), "maximize": True}])
    optimizer = gb.optim.AdamW(params := weights([(4,), (4,)]))
    give_gradients(params, 0)
    params[1].grad, start = params[1].grad.to_sparse(), masters(optimizer)
    with pytest.raises(RuntimeError, match="sparse"):
        optimizer.step()
    assert torch.equal(masters(optimizer), start)


def test_a_state_that_is_loaded_in_inference_mode_goes_on():
    ours, wanted = (run(gb.optim.AdamW(weights()), 1) for _ in range(2))
    with torch.inference_mode():
        ours.load_state_dict(ours.state_dict())
    assert_same_bits(everything(run(ours, 1)), everything(run(wanted, 1)))


def test_a_capture_would_freeze_betas_that_a_scheduler_cycles(monkeypatch):
    optimizer = run(gb.optim.AdamW(weights()), 1)
    torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-3, total_steps=10)
    monkeypatch.setattr("gradbook.optim.adamw.is_capturing", lambda device: True)
    with pytest.raises(RuntimeError, match="cycle_momentum=False"):
        optimizer.step()
