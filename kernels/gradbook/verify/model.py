"""Takes the head and the hidden states from a Hugging Face model as it reads a text."""

import importlib.util
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from gradbook.measure.accuracy import relative_error
from gradbook.measure.real_rows import RealRows
from gradbook.terminal import CommandError
from gradbook_reference.softcap import scale_and_cap

LEAST_TOKENS = 16  # with fewer, one row's rounding decides the errors
_WINDOW = 1024


def read_rows(name: str, text: str, tokens: int, device: str) -> RealRows:
    """The model's head, and its hidden state at each of the text's first `tokens` tokens.

    Raises:
        CommandError: if the model cannot be loaded, the text is too short, or the model's logits are not a
            linear head with at most a scale and a cap.
    """
    if importlib.util.find_spec("transformers") is None:
        raise CommandError("--model needs transformers, which is not installed: pip install 'gradbook[hf]'")
    import transformers

    transformers.logging.disable_progress_bar()
    tokenizer = _load(transformers.AutoTokenizer, name)
    ids = tokenizer(text[: 100 * (tokens + 1)], verbose=False).input_ids[: tokens + 1]
    if len(ids) <= LEAST_TOKENS:
        raise CommandError(f"the text is too short: it has {len(ids)} tokens, and needs {LEAST_TOKENS + 1}")
    # Most CPUs are slow in bf16.
    model = _load(transformers.AutoModelForCausalLM, name, dtype=torch.float32 if device == "cpu" else "auto")
    return rows_of(model.to(device).eval(), name, torch.tensor(ids, device=device))


def _load(loader: Any, name: str, **options: Any) -> Any:
    try:
        return loader.from_pretrained(name, trust_remote_code=False, **options)
    except Exception as error:  # the hub, the tokenizers and each model raise errors of their own
        cause = " ".join(str(error).split())[:300]
        raise CommandError(
            f"cannot load {name!r} as a Hugging Face causal language model: {cause}"
        ) from error


@torch.no_grad()
def rows_of(model: Any, name: str, ids: Tensor) -> RealRows:
    """Each token but the last, scored against the next. The result is checked against the model's logits."""
    head = model.get_output_embeddings()
    if not isinstance(head, torch.nn.Linear):
        raise CommandError(f"the head of {name} is {type(head).__name__}, but must be a linear layer")
    if int(ids.max()) >= head.out_features:
        raise CommandError(
            f"the tokenizer of {name} gives tokens that its head, of {head.out_features}, lacks"
        )
    scale, cap = _scale_and_cap(model, head)
    window = min(getattr(model.config, "max_position_embeddings", None) or _WINDOW, _WINDOW)
    states: list[Tensor] = []
    with head.register_forward_pre_hook(lambda _, args: states.append(args[0][0])):
        for part in ids[:-1].split(window):
            logits = model(input_ids=part[None]).logits[0]
            ours = scale_and_cap(F.linear(states[-1], head.weight, head.bias).float(), scale, cap)
            error = relative_error(ours, logits) if ours.shape == logits.shape else torch.inf
            if not error <= max(1e-5, torch.finfo(head.weight.dtype).eps):
                raise CommandError(f"{name} does more to its logits than scale and cap them")
    hidden, weight = (x.detach().bfloat16().cpu() for x in (torch.cat(states), head.weight))
    bias = None if head.bias is None else head.bias.detach().bfloat16().cpu()
    return RealRows(name, hidden, weight, ids[1:].cpu(), bias, scale, cap)


def _scale_and_cap(model: Any, head: torch.nn.Linear) -> tuple[float, float | None]:
    """What the patch's probe finds. Where it finds nothing, the check against the model's logits decides."""
    from gradbook.hf.core import probe
    from gradbook.hf.core.decline import Decline
    from gradbook.hf.head import probe as head_probe

    try:
        with probe.isolated():
            options = head_probe.probe_head(model, head_probe.path_of(head, model)).transform.options()
    except Decline:
        return 1.0, None
    return options["logit_scale"], options.get("softcap")
