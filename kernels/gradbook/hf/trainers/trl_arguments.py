"""The arguments of TRL's private heads, which any release may add to."""

import inspect
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from torch import Tensor
from torch.utils._pytree import tree_leaves

from gradbook.hf.core.decline import Decline
from gradbook.hf.core.override import Arguments, Keywords


class Parameters(NamedTuple):
    """The parameters of one head that we understand. Older releases lack the optional ones."""

    required: Collection[str]
    optional: Collection[str]

    def check(self, signature: inspect.Signature) -> None:
        """Raise `Decline` if no call of a head with that signature could be served."""
        missing = [name for name in self.required if name not in signature.parameters]
        if missing:
            names = ", ".join(signature.parameters)
            raise Decline(f"its head takes ({names}), without {', '.join(missing)}")
        for parameter in self._unknown(signature):
            is_variadic = parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
            if parameter.default is parameter.empty and not is_variadic:
                raise Decline(f"its head needs the unknown argument {parameter.name}")

    def refusal(self, signature: inspect.Signature, given: Mapping[str, Any]) -> Decline | None:
        """Why this call cannot be served: it sets an argument that we do not understand."""
        names: list[str] = []
        for parameter in self._unknown(signature):
            value = given[parameter.name]
            if parameter.kind is parameter.VAR_KEYWORD:
                names += value
                continue
            default = () if parameter.kind is parameter.VAR_POSITIONAL else parameter.default
            if not _equals(value, default):
                names.append(parameter.name)
        if not names:
            return None
        return Decline(f"the trainer sets {' and '.join(names)}, which gradbook does not know")

    def _unknown(self, signature: inspect.Signature) -> list[inspect.Parameter]:
        known = {*self.required, *self.optional}
        return [parameter for name, parameter in signature.parameters.items() if name not in known]


def by_name(signature: inspect.Signature, args: Arguments, kwargs: Keywords) -> dict[str, Any]:
    """Every argument of a call, with the defaults filled in."""
    bound = signature.bind(*args, **kwargs)
    bound.apply_defaults()
    return bound.arguments


def unpadded_head(
    weight: Tensor, bias: Tensor | None, vocab_size: int | None
) -> tuple[Tensor, Tensor | None]:
    """The head without its padding. A whole head is not sliced: a slice's backward copies the gradient."""
    if vocab_size is None or vocab_size == len(weight):
        return weight, bias
    if not 0 < vocab_size < len(weight):
        raise ValueError(
            f"gradbook.hf: TRL's vocab_size is {vocab_size}, but the head has {len(weight)} rows"
        )
    return weight[:vocab_size], None if bias is None else bias[:vocab_size]


def _equals(value: object, default: object) -> bool:
    """Only plain values are compared. Anything else, such as a tensor, must be the default itself."""
    leaves = tree_leaves((value, default))
    are_plain = all(isinstance(x, int | float | str | None) for x in leaves)
    return value is default or (are_plain and value == default)
