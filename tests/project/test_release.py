"""A program written against release 0.1.0 keeps working.

`release/names.json` has the names of that release that the API pages, the manual, the examples and the
lessons show, with their parameters. `release/modules.pt` has its modules, pickled, each with a call and the
result.
"""

import inspect
import json
import pkgutil
from pathlib import Path

import pytest
import torch

from site_tools import need_modules

RELEASE = Path(__file__).parent / "release"
RECORD = json.loads((RELEASE / "names.json").read_text(encoding="utf-8"))


def parameters(function):
    """Each as `name`, `name=default`, `*name` or `**name`, and a lone `*` before the keyword-only ones."""
    found = []
    for p in inspect.signature(
        getattr(function, "fn", function)
    ).parameters.values():  # `fn`: a Triton kernel
        if p.kind is p.KEYWORD_ONLY and not any(name.startswith("*") for name in found):
            found.append("*")
        name = {p.VAR_POSITIONAL: "*", p.VAR_KEYWORD: "**"}.get(p.kind, "") + p.name
        plain = isinstance(p.default, bool | int | float | str | tuple | torch.dtype | None)
        found.append(name if p.default is p.empty else f"{name}={p.default!r}" if plain else f"{name}=...")
    return found


def split(names):
    """The positional parameters, and all the others."""
    end = next((i for i, name in enumerate(names) if name.startswith("*")), len(names))
    return names[:end], set(names[end:]) - {"*"}


def resolve(name):
    if name.startswith("gradbook.fused"):
        pytest.importorskip("triton")
    if name.startswith("gradbook.hf"):
        need_modules("transformers")
    if name.startswith("gradbook.lab"):
        need_modules("matplotlib")
    return pkgutil.resolve_name(name)


@pytest.mark.parametrize("name", RECORD["names"])
def test_a_name_is_there_and_takes_the_same_calls(name):
    value, then = resolve(name), RECORD["names"][name]
    if then is not None:
        now, then = parameters(value), then.split("; ") if then else []
        (old, old_keywords), (new, new_keywords) = split(then), split(now)
        assert new[: len(old)] == old
        assert old_keywords <= {*new, *new_keywords}
        assert all("=" in added or added.startswith("*") for added in set(now) - set(then))


@pytest.mark.parametrize("name", RECORD["fields"])
def test_a_tuple_has_its_fields_in_their_places(name):
    kind, fields = resolve(name), RECORD["fields"][name].split()
    record = kind._make(range(len(kind._fields)))
    assert [getattr(record, field) for field in fields] == list(range(len(fields)))


def test_pickled_modules_and_their_state_dicts_load():
    stored = torch.load(RELEASE / "modules.pt", weights_only=False)
    assert len(stored) == 5
    for module, arguments, state, inputs, want in stored:
        rebuilt = type(module)(*arguments)
        rebuilt.load_state_dict(state)
        torch.testing.assert_close([module(*inputs), rebuilt(*inputs)], [want, want])
