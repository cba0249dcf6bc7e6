"""Patches every causal LM in transformers that can be built tiny, and tabulates what was fused.

python tests/support/model_table.py > docs/models.md
"""

import contextlib
import re
import sys
import warnings
from collections import Counter, defaultdict
from typing import NamedTuple

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import gradbook.hf
from gradbook.lab.tape import tapes_for_graphs
from padded import flattened, padded
from tiny_models import DEFAULT, batch, counting, error, step, tiny

MODEL_TYPES = sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
MIXERS = ("delta_rule", "conv")
COLUMNS = [("norm",), ("rope",), MIXERS, ("mlp",), ("experts",), ("head",), ("pack",), ("replay",)]
RANDOM = re.compile("^p$|drop|jitter")
TOLERANCE = 1e-4

# Tried in turn, until the unpatched model trains. Four layers reach the attention of most hybrid models.
ATTEMPTS = [
    {"num_hidden_layers": layers, **heads}
    for layers in (4, DEFAULT)
    for heads in (
        {},
        {"num_key_value_heads": 2, "head_dim": DEFAULT},
        {"num_key_value_heads": 2, "head_dim": 8},
        {"num_heads": 4},
    )
]


# What a config needs beyond the common sizes in order to be valid, or to use all its layers.
NEEDS = {
    "codegen": {"n_head": 4},
    "dbrx": {
        "attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0},
        "ffn_config": {"hidden_size": 32, "ffn_hidden_size": 32},
    },
    "dots1": {"n_shared_experts": 1},
    "falcon_h1": {"mamba_d_ssm": 64},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]]},
    "kimi_linear": {"linear_num_heads": 2, "linear_head_dim": 8},
    "kolibri1_1": {"index_num_heads": 1},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2, "num_hidden_layers": 4},
    "xmod": {"default_language": "en_XX"},
    "zamba": {
        "attention_hidden_size": DEFAULT,
        "num_hidden_layers": 6,
        "attn_layer_period": 2,
        "attn_layer_offset": 0,
    },
    "zamba2": {"use_mem_rope": True},
    "zaya": {"num_experts_per_tok": 1},
}

# With fewer keys than queries, their latent attention fails as soon as there is a mask.
NEEDS |= {
    name: {"num_key_value_heads": 2}
    for name in ("axk1", "deepseek_v2", "deepseek_v3", "glm4_moe_lite", "minicpm3", "sarvam_mla", "youtu")
}

# Any other model that does not build is a failure.
KNOWN_UNBUILDABLE = {
    "blt", "cohere_compass_text", "dots3_note", "dots3_note_text", "gemma3n", "gemma4_assistant",
    "gemma4_unified_assistant", "git", "musicgen", "musicgen_melody", "qwen4_exp", "qwen4_exp_text",
    "reformer",
}  # fmt: skip


PAGE = """\
# Models

What [`gradbook.hf.patch`](hugging-face.md) fuses in each causal LM of transformers {transformers}. The patch
has no list of models: this page records what its probes found in a tiny model of each type. A real
checkpoint's config may choose other layers, so `print(patch)` has the last word.

Of {types} model types, {built} could be built. Of those, {heads} have a fused head, {packed} pack and
{replayed} replay. Against the unpatched model, the largest relative error of the loss or of any gradient is
{worst:.0e}.

| a cell says | meaning |
|---|---|
| yes, some, no | All, some or none of those layers are fused. The rest run the model's own code. |
| a number | The [reason](#reasons), in the report's words |
| – | The patch found no such layer to probe. |

"Linear attention" is [the gated delta rule and LFM2's short convolution](hybrids.md), and not Mamba's scan.
[Attention](attention.md) has no column, since each call chooses its kernel. The last two columns are for
[`pack` and `replay`](packing.md), on a batch that is padded on the right, with dropout set to 0.

| model type | norm | RoPE | linear attention | MLP | experts | head | pack | replay |
|---|---|---|---|---|---|---|---|---|
{rows}

## Reasons

{reasons}

## Not tried

Even unpatched, these do not build with the tiny sizes, or do not train on token ids alone: {unbuilt}.

## Method

Each model has tiny sizes, random weights and, where it can, its config's other defaults. It takes a float32
training step on the CPU (torch {torch}, reference backend), unpatched and then patched. With `pack` and
`replay`, it is then compared on each of these batches that it accepts: padded on the right, padded on the
left, and flattened. A CPU has no CUDA graphs, so a recording of the step's operations is replayed instead.

`python tests/support/model_table.py > docs/models.md` writes this page, and `make test-full` makes the same
comparisons."""


class Unbuildable(Exception):
    pass


class Result(NamedTuple):
    findings: list
    calls: Counter
    error: float
    step_findings: list

    def idle(self):
        """The kinds of layer that are reported as fused, though their op never ran."""
        ran = set(self.calls) | ({"mlp"} if "glu" in self.calls else set())
        return {f.kind for f in self.findings if f.fused} - ran


def build(model_type, settings):
    """The first tiny model that trains, its state, and the results of a step from that state."""
    inputs = batch()
    for overrides in ATTEMPTS:
        try:
            model = tiny(model_type, **{"use_cache": False} | overrides | settings)
            if model_type == "big_bird":  # its first short input makes it rebuild its attention layers
                step(model, inputs)
            state = {name: x.clone() for name, x in model.state_dict().items()}
            expected = step(model, inputs)
            if expected["loss"].dim() == 0 and all(x.isfinite().all() for x in expected.values()):
                break
            reason = "no finite loss"
        except Exception as failure:
            reason = f"{type(failure).__name__}: {str(failure)[:150]}"
    else:
        raise Unbuildable(reason)
    model.load_state_dict(state)  # some routers update a buffer as they train
    return model, state, expected


def try_model(model_type):
    """One float32 training step of the tiny model, unpatched and patched."""
    model, state, expected = build(model_type, NEEDS.get(model_type, {}))
    patch = gradbook.hf.patch(model)
    with counting() as calls:
        got = step(model, batch())
    calls.update({kind: patch.calls[kind] for kind in MIXERS if patch.calls[kind]})
    findings = patch.findings
    patch.undo()
    step_findings, errors = try_pack_and_replay(model, state)
    worst = torch.tensor([error(got, expected), *errors]).max().item()  # Python's max would drop a NaN
    return Result(findings, calls, worst, step_findings)


def try_pack_and_replay(model, state):
    """What the options did with a padded batch, and the error of each step on any kind of batch."""
    for module in model.modules():  # packed rows draw other masks
        for holder in module, getattr(module, "config", module):
            chances = [name for name, x in vars(holder).items() if type(x) is float and RANDOM.search(name)]
            vars(holder).update(dict.fromkeys(chances, 0.0))

    def steps(inputs, count):
        for _ in range(count):
            model.load_state_dict(state)
            yield step(model, {name: x.cpu() for name, x in inputs.items()})

    batches, errors, findings = [], [], None
    for inputs in padded(), padded(left=True), flattened(padded()):
        with contextlib.suppress(Exception):  # the unpatched model does not take every kind
            (expected,) = steps(inputs, 1)
            if all(x.isfinite().all() for x in expected.values()):
                batches.append((inputs, expected))
    if not batches:
        raise Unbuildable("it takes no batch with a mask or with positions")
    with tapes_for_graphs():
        patch = gradbook.hf.patch(model, pack=True, replay=True)
        for inputs, expected in batches:
            errors += [error(got, expected) for got in steps(inputs, 3 if findings is None else 2)]
            findings = findings or [latest(finding) for finding in patch.step_findings]
    return findings or [], errors


def latest(finding):
    """The finding, without its counts of steps and the layers' numbers."""
    reasons = [
        reason
        for reason in finding.detail.split("; ")
        if not re.match(r"its shape|see |.* had changed", reason)
    ]
    return finding._replace(detail=re.sub(r"\.\d+", ".*", reasons[0] if reasons else finding.detail))


def cell(findings, notes):
    if not findings:
        return "–"
    fused = sum(finding.fused for finding in findings)
    reasons = {finding.detail for finding in findings if not finding.fused}
    reasons = {reason.partition(" (")[0] for reason in reasons}
    marks = ", ".join(map(str, sorted(notes[reason] for reason in sorted(reasons))))
    return "yes" if not reasons else f"{'some' if fused else 'no'} ({marks})"


def table(results, unbuilt):
    notes = defaultdict(lambda: len(notes) + 1)
    rows = [
        f"| `{name}` | "
        + " | ".join(
            cell([f for f in r.findings + r.step_findings if f.kind in kinds], notes) for kinds in COLUMNS
        )
        + " |"
        for name, r in results.items()
    ]
    heads = sum(result.calls["head"] > 0 for result in results.values())
    used = Counter(f.kind for result in results.values() for f in result.step_findings if f.fused)
    worst = max(result.error for result in results.values())
    return PAGE.format(
        transformers=transformers.__version__,
        torch=torch.__version__.split("+")[0],
        types=len(MODEL_TYPES),
        built=len(results),
        heads=heads,
        packed=used["pack"],
        replayed=used["replay"],
        worst=worst,
        rows="\n".join(rows),
        reasons="\n".join(f"{number}. `{reason}`" for reason, number in notes.items()),
        unbuilt=", ".join(f"`{name}`" for name in unbuilt),
    )


def main(model_types):
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    results, unbuilt, wrong = {}, [], []
    for name in model_types:
        try:
            results[name] = result = try_model(name)
        except Unbuildable as reason:
            (unbuilt if name in KNOWN_UNBUILDABLE else wrong).append(name)
            print(name, "not built:", reason, file=sys.stderr)
            continue
        print(
            name,
            f"{result.error:.0e}",
            dict(result.calls),
            result.idle() or "",
            *(f.detail for f in result.step_findings),
            sep=" | ",
            file=sys.stderr,
        )
        if not result.error < TOLERANCE or result.idle():
            wrong.append(name)
    print(table(results, unbuilt))
    return f"not built, changed by the patch, or wrongly reported: {wrong}" if wrong else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:] or MODEL_TYPES))
