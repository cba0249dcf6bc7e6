"""A replayed step lends its pool to the gradients and to the head, and nobody can tell."""

import copy
import gc
import weakref
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import gradbook as gb
from gradbook.hf.core.subclass import override_of
from gradbook.hf.step import gather, loan
from gradbook.hf.step.captured import Captured
from gradbook.runtime import graphs, spare
from padded import DEVICE, finding, padded, pair, with_lora
from tiny_models import assert_same, batch, error, step, tiny

pytestmark = [
    pytest.mark.filterwarnings("error::gradbook.hf.FusionLostWarning"),
    pytest.mark.usefixtures("graphs", "lent"),
]
LARGE = {"lengths": (40, 39, 9), "width": 40}


@pytest.fixture
def lent():
    """A GPU's forward writes over the pool's gradients. A tape's would not, so they are spoiled first."""
    forward = Captured.forward

    def spoiling(captured, *args):
        for x in captured.weight_grads if DEVICE == "cpu" else ():
            x.data.fill_(torch.nan)
        forward(captured, *args)

    with (
        mock.patch.object(loan, "LEAST_BYTES", 0),
        mock.patch.object(gather, "_BLOCK", 2**13),
        mock.patch.object(Captured, "forward", spoiling),
    ):
        yield


def replay_of(model):
    return override_of(model.get_decoder()).replay


def replayed(model="llama"):
    """As `pair`, with graphs of two sizes."""
    model, stock, patch = pair(model, pack=True, replay=True)
    for inputs in [padded()] * 2 + [padded(**LARGE)] * 2:
        model(**inputs).loss.backward()
        model.zero_grad()
    assert finding(patch, "replay").fused and replay_of(model).captures == 2
    return model, stock, patch


def grads(model):
    return {name: p.grad.clone() for name, p in model.named_parameters() if p.grad is not None}


def weight_of(model):
    return model.get_decoder().layers[0].mlp.up_proj.weight


def is_in_the_pool(model):
    places = {x.data_ptr() for captured in replay_of(model)._graphs.values() for x in captured.weight_grads}
    return weight_of(model).grad.data_ptr() in places


@pytest.mark.parametrize("set_to_none", [True, False])
@pytest.mark.parametrize("accumulated", [1, 3])
def test_training_holds_the_gradients_once_and_keeps_its_graphs(set_to_none, accumulated):
    model, stock, _ = replayed()
    optimizers = [torch.optim.SGD(each.parameters(), 0.1, momentum=0.5) for each in (model, stock)]
    for i in range(6):
        is_fresh = weight_of(model).grad is None
        for each in model, stock:
            each(**padded(seed=i, **LARGE if i % 2 else {})).loss.backward()
        assert is_in_the_pool(model) == is_fresh
        assert_same(grads(model), grads(stock))
        if (i + 1) % accumulated == 0:
            for each, optimizer in zip((model, stock), optimizers, strict=True):
                torch.nn.utils.clip_grad_norm_(each.parameters(), 1.0)
                optimizer.step()
                optimizer.zero_grad(set_to_none)
    assert replay_of(model).captures == 2


def by_hook(weight, backward):
    kept = []
    with weight.register_hook(kept.append):
        backward()
    return lambda: kept[0]


def after_backward(keep, read=lambda x: x):
    def run(weight, backward):
        backward()
        kept = keep(weight.grad)
        return lambda: read(kept)

    return run


KEEPERS = {
    "itself": after_backward(lambda grad: grad),
    "view": after_backward(lambda grad: grad.detach()[1:, 2]),
    "storage": after_backward(
        lambda grad: (grad.untyped_storage(), grad.storage_offset(), grad.shape),
        lambda place: torch.empty(0, device=DEVICE).set_(*place),
    ),
    "dlpack": after_backward(torch.from_dlpack),
    "hook": by_hook,
}


@pytest.mark.parametrize(
    ("keeper", "cleared"), [*((name, True) for name in KEEPERS), ("itself", False), ("view", False)]
)
def test_a_kept_gradient_is_what_it_would_be_without_graphs(keeper, cleared):
    """If `.grad` is not cleared, the next steps add to what was kept."""
    model, stock, patch = replayed()

    def run(each):
        read = KEEPERS[keeper](weight_of(each), lambda: each(**padded(seed=1)).loss.backward())
        for seed in 2, 3:
            if cleared:
                each.zero_grad()
            each(**padded(seed=seed)).loss.backward()
        return grads(each) | {"kept": read()}

    assert_same(run(model), run(stock))
    assert finding(patch, "replay").fused and replay_of(model).captures == 3 and not is_in_the_pool(model)


def test_gradients_from_autograd_grad_outlive_the_next_step():
    model, stock, _ = replayed()
    got, expected = (
        {seed: torch.autograd.grad(each(**padded(seed=seed)).loss, weight_of(each))[0] for seed in range(3)}
        for each in (model, stock)
    )
    assert_same(got, expected)


@pytest.mark.parametrize("order", ["together", "in turn", "retained", "cleared after forward"])
def test_forwards_and_backwards_in_any_order(order):
    model, stock, _ = replayed()

    def run(each):
        each(**padded(seed=3)).loss.backward()
        first = each(**padded(seed=1)).loss
        if order == "cleared after forward":
            each.zero_grad()
        second = 3 * each(**padded(seed=2, **LARGE)).loss
        if order == "together":
            (first + second).backward()
            return grads(each)
        each.zero_grad()
        second.backward()
        if order == "retained":
            each.zero_grad()
            first.backward(retain_graph=True)
        (2 * first).backward()
        return grads(each)

    assert_same(run(model), run(stock))
    assert replay_of(model).captures == 2


def test_an_optimizer_that_steps_in_a_hook():
    model, stock, _ = replayed(with_lora(tiny("llama")))

    def update(p):
        p.data.sub_(p.grad)
        p.grad = None

    for each in model, stock:
        for p in each.parameters():
            if p.requires_grad:
                p.register_post_accumulate_grad_hook(update)
        for seed in range(3):
            each(**padded(seed=seed)).loss.backward()
    assert_same(dict(model.named_parameters()), dict(stock.named_parameters()))
    assert replay_of(model).captures == 2


@pytest.mark.parametrize("make", [torch.optim.SGD, gb.optim.AdamW])
def test_gradients_stay_where_a_captured_optimizer_reads_them(make):
    model, stock, patch = replayed()
    optimizer = make(model.parameters(), 0.0)
    model(**padded(seed=1)).loss.backward()
    optimizer.step()
    assert is_in_the_pool(model)
    addresses = [p.grad.data_ptr() for p in model.parameters()]
    if DEVICE == "cuda":
        with torch.cuda.graph(torch.cuda.CUDAGraph()):
            optimizer.step()
    else:
        with mock.patch.object(graphs, "is_capturing", lambda: True):
            optimizer.step()
    for seed in range(3):
        optimizer.zero_grad(set_to_none=False)
        model(**padded(seed=seed, **LARGE)).loss.backward()
    assert [p.grad.data_ptr() for p in model.parameters()] == addresses
    stock(**padded(seed=2, **LARGE)).loss.backward()
    assert_same(grads(model), grads(stock))
    assert finding(patch, "replay").fused


def test_a_compiled_optimizer_steps_on_lent_gradients():
    model, stock, _ = replayed()
    for each in model, stock:
        each(**padded()).loss.backward()
        torch.compile(torch.optim.SGD([weight_of(each)], 0.1).step, backend="eager")()
    assert is_in_the_pool(model)
    assert_same({"weight": weight_of(model)}, {"weight": weight_of(stock)})


def test_graphs_that_were_dropped_after_a_forward_lend_nothing():
    """Nothing would recall the gradients, and they would keep the whole pool."""
    model, stock, patch = replayed()
    losses = [each(**padded()).loss for each in (model, stock)]
    # Held to the end, or a copy could be given the address of one that has been freed.
    pooled = [x for captured in replay_of(model)._graphs.values() for x in captured.weight_grads]
    patch.undo()
    for loss in losses:
        loss.backward()
    assert weight_of(model).grad.data_ptr() not in {x.data_ptr() for x in pooled}
    assert_same(grads(model), grads(stock))


@pytest.mark.parametrize("as_views", [False, True])
def test_ddp(as_views, tmp_path):
    model, stock, _ = replayed()
    dist.init_process_group("gloo", store=dist.FileStore(str(tmp_path / "store"), 1), rank=0, world_size=1)
    try:
        wrapped = DistributedDataParallel(model, gradient_as_bucket_view=as_views)
        for seed in range(3):
            for each in wrapped, stock:
                each.zero_grad()
                if seed == 1:
                    with wrapped.no_sync():
                        each(**padded(**LARGE)).loss.backward()
                each(**padded(seed=seed)).loss.backward()
            assert_same(grads(model), grads(stock))
    finally:
        dist.destroy_process_group()
    assert replay_of(model).captures == 2


def test_undo_and_copies_take_the_gradients_out_of_the_pool():
    model, stock, patch = replayed()
    for each in model, stock:
        each(**padded()).loss.backward()
    copied = copy.deepcopy(weight_of(model).grad)
    pool = weakref.ref(replay_of(model)._shared.pool)
    patch.undo()
    assert pool() is None
    assert_same(grads(model) | {"copy": copied}, grads(stock) | {"copy": weight_of(stock).grad})


@pytest.mark.parametrize("reentrant", [False, True])
def test_small_gradients_are_gathered_though_a_weight_gets_two(reentrant):
    model = tiny("llama")
    model.model.layers[1].mlp = model.model.layers[0].mlp
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    model, stock, _ = replayed(model)
    assert_same(step(model, padded(seed=1)), step(stock, padded(seed=1)))
    found = [p.grad for p in model.model.layers.parameters()]
    ends = {x.data_ptr() + x.nbytes for x in found}
    assert sum(x.data_ptr() in ends for x in found) > len(found) / 2


def test_gaps_are_what_the_blocks_leave_of_each_segment():
    found = graphs.gaps([(100, 50), (0, 40), (200, 8)], [(110, 10), (0, 10), (20, 5), (140, 10)])
    assert [gap for gap in found if gap[1]] == [(10, 10), (25, 15), (100, 10), (120, 20), (200, 8)]


@pytest.mark.parametrize(
    ("room", "trained", "deterministic", "used"),
    [
        (3000, True, False, 2048),
        (1500, False, False, 1024),
        (1500, True, False, 0),
        (1500, False, True, 0),
        (1000, False, False, 0),
    ],
)
def test_the_head_works_in_spare_memory_if_enough_is_on_offer(room, trained, deterministic, used):
    """All in tokens. Only a frozen head takes smaller chunks."""
    torch.manual_seed(0)
    hidden = torch.randn(2048, 16, device=DEVICE, requires_grad=True)
    weight = torch.randn(64, 16, device=DEVICE, requires_grad=trained)
    target = torch.randint(64, (2048,), device=DEVICE)

    def run():
        with (
            mock.patch("gradbook_reference.planner.default_chunk", lambda _: 2048),
            mock.patch("torch.are_deterministic_algorithms_enabled", lambda: deterministic),
        ):
            loss = gb.linear_cross_entropy(hidden, weight, target)
        return dict(enumerate([loss, *torch.autograd.grad(loss, [hidden, weight][: 1 + trained])]))

    memory = torch.full((room, 64), torch.nan, device=DEVICE)
    offer = spare.Offer(memory.view(torch.uint8).flatten())
    with mock.patch("gradbook.ops.head.run._plan", gb.ops.head.run.planner.plan):
        got = run()
        assert memory.isfinite().all(1).sum() == used
        del offer
        memory.fill_(torch.nan)
        assert_same(got, run())
    assert memory.isnan().all()


def test_memory_is_on_offer_only_between_a_forward_and_its_backward():
    model, _, _ = replayed()
    like = weight_of(model)
    for captured in replay_of(model)._graphs.values():
        if DEVICE == "cpu":
            captured._spare = torch.empty(8, dtype=torch.uint8)
    loss = model(**padded()).loss
    assert spare.nbytes(like) > 0
    loss.backward()
    assert spare.nbytes(like) == 0


@pytest.mark.gpu
@pytest.mark.parametrize("expandable", [True, False])
def test_backward_reads_nothing_of_the_spare_memory(expandable):
    model = tiny("llama", hidden_size=256, intermediate_size=1024, max_position_embeddings=2048)
    model, stock, patch = pair(model, pack=True, replay=True)
    settings = torch.cuda.memory._snapshot()["allocator_settings"]
    with mock.patch.object(graphs, "_can_expand", lambda device: expandable):
        for length in 512, 512, 2048, 2048, 512, 2048:
            inputs = batch(2, length, DEVICE)
            model.zero_grad()
            loss = model(**inputs).loss
            spare.empty(loss, 1, spare.nbytes(loss), torch.uint8).fill_(255)
            room = spare.nbytes(loss)
            loss.backward()
            assert error(grads(model) | {"loss": loss}, step(stock, inputs)) < 1e-4
    assert finding(patch, "replay").fused and room > 2**20
    assert torch.cuda.memory._snapshot()["allocator_settings"] == settings


@pytest.mark.gpu
def test_another_stream_may_read_a_gradient_that_it_has_recorded():
    model, stock, _ = replayed()
    side = torch.cuda.Stream()
    model(**padded(seed=1)).loss.backward()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        torch.cuda._sleep(10**9)
        read = weight_of(model).grad.clone()
        weight_of(model).grad.record_stream(side)
    model.zero_grad()
    model(**padded(seed=2)).loss.backward()
    side.synchronize()
    stock(**padded(seed=1)).loss.backward()
    assert_same({"grad": read}, {"grad": weight_of(stock).grad})


@pytest.mark.gpu
def test_a_gradient_outlives_its_model():
    model, stock, patch = replayed()
    for each in model, stock:
        each(**padded()).loss.backward()
    kept = weight_of(model).grad
    del model, patch
    gc.collect()
    torch.cuda.empty_cache()
    bystanders = [torch.ones(2**18, device="cuda") for _ in range(32)]
    assert_same({"grad": kept}, {"grad": weight_of(stock).grad})
    assert all((x == 1).all() for x in bystanders)
