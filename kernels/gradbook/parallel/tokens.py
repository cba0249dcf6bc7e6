"""Tokens sharded, weight replicated: each rank runs the ordinary op, and only sums pass between ranks."""

import math
from typing import Any

from torch import Tensor
from torch.distributed.tensor import DTensor, Replicate, Shard

import gradbook as gb
from gradbook.ops.core.checks import check_flag, check_float, check_integer, check_tensor
from gradbook.ops.head.run import check_head
from gradbook.ops.losses.checks import check_options, check_target, check_weights
from gradbook.parallel.ranks import add_up, gather_sizes, shared
from gradbook.parallel.style import LossStyle, Spread, from_local
from gradbook_reference.loss import Options
from gradbook_reference.precision import compute_dtype


class LinearLossParallel(LossStyle):
    r"""Shards the tokens of a `LinearCrossEntropyLoss` over a mesh, with the weight and bias replicated.

    The mean is over the counted tokens of all ranks $r$, however unevenly they fall:

    $$
    L = \frac{\sum_r \sum_{i \in r} \ell_i}{\sum_r \text{count}_r}
    $$

    Every rank gets the same loss, as a plain tensor, and must call `backward`. The gradients are those of
    one process on the whole batch, each placed like its input. A DTensor is redistributed if it needs to be.
    A plain `hidden` is this rank's tokens, of any number. A plain `weight` or `bias` is the same on every
    rank, and gets the whole gradient. A plain `target` or `token_weights` is for this rank's tokens or for
    all tokens, as its shape says.

    Args:
        sequence_dim: The dimension of `hidden` that is sharded. Use 0 for `[tokens, hidden]`.
        use_local_output: Return per-token results as this rank's plain tensors. Otherwise they are sharded
            DTensors if `hidden` is a DTensor.

    Raises:
        TypeError: if it is applied to another kind of module.
        ValueError: from a call, if `sequence_dim` is no dimension of the tokens, or a DTensor is on another
            mesh; and as in `linear_cross_entropy`.

    Examples:
        >>> from gradbook.parallel import LinearLossParallel
        >>> from torch.distributed.tensor.parallel import parallelize_module
        >>> def sharded_loss(mesh):
        ...     return parallelize_module(gb.nn.LinearCrossEntropyLoss(), mesh, LinearLossParallel())
    """

    def __init__(self, *, sequence_dim: int = 1, use_local_output: bool = False) -> None:
        super().__init__()
        self.sequence_dim = check_integer("LinearLossParallel", "sequence_dim", sequence_dim)
        self.use_local_output = check_flag("LinearLossParallel", "use_local_output", use_local_output)

    def __repr__(self) -> str:
        return (
            f"LinearLossParallel(sequence_dim={self.sequence_dim}, use_local_output={self.use_local_output})"
        )

    def _loss(self, on: Spread, hidden: Any, weight: Any, target: Any, bias: Any, **options: Any) -> Any:
        tokens = _Tokens(on, hidden, self.sequence_dim)
        weight = shared(on.local("weight", weight, Replicate()), on.group)
        bias = shared(on.local("bias", bias, Replicate()), on.group)
        target = tokens.mine("target", target)
        options["token_weights"] = tokens.mine("token_weights", options["token_weights"])
        x, weight, bias = check_head(on.op, tokens.hidden, weight, bias)
        given = check_options(on.op, Options(*[options[name] for name in Options._fields]), len(weight))
        labels = check_target(on.op, target, "this rank's hidden", tokens.hidden)
        w, t = check_weights(on.op, options["class_weights"], options["token_weights"], target, len(weight))

        # The divisor goes into the token weights, so that precomputed gradients need no scaling afterwards.
        if given.reduction == "mean":
            dtype, counts = compute_dtype(x.dtype), labels != given.ignore_index
            if w is not None:  # a counted label that the clamp changes is refused by the op
                counts = w[labels.clamp(0, len(w) - 1)].where(counts, 0)
            divisor = add_up(counts.sum(dtype=dtype), on.group)
            share = 1 / divisor.masked_fill(divisor == 0, math.inf)
            t = share.expand(len(x)) if t is None else t.to(dtype) * share
            options.update(reduction="sum", token_weights=t.view(target.shape))
        if given.l2warp:  # the op divides by this rank's number of tokens; the floor keeps its choice of path
            options["l2warp"] = given.l2warp * max(len(x), 1) / max(tokens.total(), 1)

        result = gb.linear_cross_entropy(x.view(tokens.hidden.shape), weight, target, bias=bias, **options)
        value, stats = result if given.return_stats else (result, None)
        place = tokens.sharded if isinstance(hidden, DTensor) and not self.use_local_output else lambda x: x
        value = place(value) if given.reduction == "none" else add_up(value, on.group)
        if stats is None:
            return value
        count = add_up(stats.count, on.group)
        z_loss = add_up(stats.logsumexp.square().sum(), on.group) / count.clamp(min=1)
        return value, gb.LossStats(*[place(x) for x in stats[:3]], z_loss, count)  # type: ignore[call-arg]


class _Tokens:
    """This rank's hidden states, and where they lie among all ranks'."""

    def __init__(self, on: Spread, hidden: Any, dim: int) -> None:
        if not isinstance(hidden, Tensor):
            check_tensor(on.op, "hidden", hidden)
        if not -hidden.dim() <= dim < hidden.dim() - 1 or dim == -1:
            raise ValueError(
                f"{on.op}: sequence_dim is {dim}, but must be a dimension of hidden, which has shape "
                f"{tuple(hidden.shape)}, other than the last"
            )
        self.on, self.dim, self.shape = on, dim % hidden.dim(), hidden.shape[:-1]
        self.hidden = on.local("hidden", hidden, Shard(self.dim))
        check_float(on.op, "hidden", self.hidden)
        # Always sent, since one rank cannot tell whether another needs them; but seldom read.
        sizes = [self.hidden.shape[self.dim], math.prod(self.hidden.shape[:-1])]
        self.sizes = gather_sizes(sizes, self.hidden, on.group, on.ranks)

    def total(self) -> int:
        return int(self.sizes[:, 1].sum())

    def mine(self, name: str, x: Any) -> Any:
        """This rank's part of something that has an entry for each token."""
        is_cut = isinstance(x, DTensor) and x.placements == (Shard(self.dim),)
        x = self.on.local(name, x, Shard(self.dim) if is_cut else Replicate())
        length = self.hidden.shape[self.dim]
        if is_cut or not isinstance(x, Tensor) or x.dim() != len(self.shape) or x.shape[self.dim] == length:
            return x
        lengths = self.sizes[:, 0].tolist()
        if x.shape[self.dim] != sum(lengths):
            raise ValueError(
                f"{self.on.op}: {name} has shape {tuple(x.shape)}, but its dimension {self.dim} must have "
                f"this rank's length, {length}, or that of all ranks together, {sum(lengths)}"
            )
        return x.narrow(self.dim, sum(lengths[: self.on.rank]), length)

    def sharded(self, x: Tensor) -> Tensor:
        return from_local(x, self.on.mesh, Shard(self.dim), self.shape)
