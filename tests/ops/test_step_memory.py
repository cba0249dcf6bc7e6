"""The total that the site's calculator shows, against real layers and the recorded peaks."""

import pytest
import torch

import gradbook as gb
from gradbook.bench import adapters, host, memory, models, optimizer, recipes
from gradbook.fused import grouped
from gradbook.hf.step.packing import MOST_TOKENS
from gradbook.measure.results import recorded
from gradbook_reference import layer_bytes, step_memory
from gradbook_reference.budget import KEEP, LAYER
from step_shapes import GEMMA4_12B, run_of, shapes_of

GIB = 2**30


def budgeted(case, **settings):
    """A case of the suites `memory` and `optimizer`, as a recipe and the settings of its run."""
    recipe = case.recipe._replace(full=case.weights is not None, activation_bytes=case.activation_bytes)
    mixed = {"training": "mixed"} if case.weights == torch.float32 else {}
    return recipe, {"offload": case.offload, **mixed, **settings}


CASES = {
    **{("adapters", name): (recipe, {}) for name, recipe in adapters.COMPARED.items()},
    ("adapters", adapters.BUDGETED): (adapters.COMPARED["lora-8b"]._replace(activation_bytes="auto"), {}),
    **{("host", name): (recipe, {}) for name, (recipe, _) in host.CASES.items()},
    **{("models", name): (case.recipe, {}) for name, case in models.CASES.items()},
    **{("memory", name): budgeted(case) for name, case in memory.CASES.items() if name not in memory.BUDGETS},
    **{
        ("optimizer", name): budgeted(case, moment_bits=8 if "8bit" in name else 16)
        for name, case in optimizer._WHOLE.items()
    },
}
del CASES["memory", "full-norms-kept"]  # it has hooks


def rows():
    """gradbook's recorded steps on unpadded rows, of the families that the calculator has."""
    for row in recorded().measured().rows:
        recipe, settings = CASES.get((row.suite, row.case), (None, None))
        is_ours = row.candidate in ("gradbook", "gradbook_replay") and "peak_gib" in row.metrics
        if is_ours and recipe is not None and recipe.lengths == "equal" and shapes_of(recipe.options):
            yield pytest.param(row, recipe, settings, id=f"{row.suite}-{row.case}-{row.candidate}")


@pytest.mark.parametrize(("row", "recipe", "settings"), list(rows()))
def test_the_total_is_a_close_upper_bound_on_the_recorded_peak(row, recipe, settings):
    """The total allows for accumulated gradients, and for a head that does not fit in replay's pool."""
    (model, family), replays = shapes_of(recipe.options), bool(row.metrics.get("replayed"))
    step = step_memory.step(model, run_of(recipe, replay=replays, **settings), 78 * GIB, family)
    assert bool(step.replay) == replays
    allowance = step.gradients + replays * (step.gradients + step.head)
    assert row["peak_gib"] * GIB <= step.total <= 1.1 * row["peak_gib"] * GIB + allowance


def test_the_recorded_peaks_include_experts_in_4_bits_and_a_replay():
    assert {"models-moe-fits-gradbook", "models-moe-lora-gradbook_replay"} <= {case.id for case in rows()}


def test_the_limits_are_those_of_the_patch():
    assert step_memory.REPLAYED_TOKENS == MOST_TOKENS
    assert step_memory.DEQUANTISED_BYTES == grouped.DEQUANTISED_BYTES


_NARROW = {"vocab_size": 256, "hidden_size": 192, "num_attention_heads": 4, "num_key_value_heads": 2}
_NARROW |= {"intermediate_size": 128, "head_dim": 32, "num_hidden_layers": 2}
_FEW = {"num_experts_per_tok": 3}
_DELTA = {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "full_attention_interval": 2}
_DELTA |= {"linear_key_head_dim": 32, "linear_value_head_dim": 32}
FAMILIES = {
    "moe": (models.CASES["moe-lora"].recipe, _FEW | {"num_experts": 5, "moe_intermediate_size": 64}),
    "oss": (models.CASES["oss"].recipe, _FEW | {"num_local_experts": 5}),
    "hybrid": (models.CASES["hybrid"].recipe, _DELTA),
    "gemma": (recipes.Recipe(GEMMA4_12B, 1), {"global_head_dim": 64, "num_hidden_layers": 6}),
}


def narrow(name, **changes):
    recipe, options = FAMILIES[name]
    options = recipe.options | _NARROW | options
    return recipe._replace(options=options, batch=1, length=32, checkpointing=False, **changes)


@pytest.mark.parametrize("name", FAMILIES)
def test_a_familys_layers_keep_the_predicted_bytes(name):
    pytest.importorskip("transformers")
    recipe = narrow(name, rank=0, full=True)
    model, (shapes, family) = recipes.build(recipe, "gradbook", "cpu"), shapes_of(recipe.options)
    patch = gb.hf.patch(model, activation_bytes=GIB)
    model(**recipes.batches(recipe, 1)[0])
    mixers = [layer_bytes.mixer(shapes, family, i, recipe.length) for i in range(shapes.layers)]
    mlp = layer_bytes.mlp(shapes, family)
    costs = [step_memory.layer_cost(mixer, mlp, shapes.hidden, run_of(recipe)) for mixer in mixers]
    predicted = sum(cost.kept[KEEP] - cost.kept[LAYER] for cost in costs)
    assert predicted == pytest.approx(patch.memory.kept - patch.memory.least, rel=0.02)


@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.parametrize("changes", [{"rank": 0, "full": True}, {"rank": 8}], ids=["all", "lora"])
def test_a_familys_weights_are_the_predicted_bytes(name, changes):
    """Biases, convolutions and the heads' norms are left out: about 1% of these narrow models."""
    pytest.importorskip("peft")
    recipe = narrow(name, **changes)
    weights = list(recipes.build(recipe, "eager", "cpu").parameters())
    shapes, family = shapes_of(recipe.options)
    step = step_memory.step(shapes, run_of(recipe), GIB, family)
    assert step.weights == pytest.approx(sum(x.nbytes for x in weights), rel=0.015)
    trained = sum(x.nbytes for x in weights if x.requires_grad)
    assert step.gradients == pytest.approx(trained, rel=0.015 if recipe.full else 0)
