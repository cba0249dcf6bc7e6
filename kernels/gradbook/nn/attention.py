"""Self-attention as a `torch.nn` module."""

import torch
from torch import Tensor, nn

import gradbook as gb
from gradbook.nn.layers import RMSNorm, RotaryEmbedding, _check_size
from gradbook.nn.printing import changed_options
from gradbook.ops.core.checks import check_flag, check_float
from gradbook.ops.layers.rope import check_pairs_agree
from gradbook.ops.mixers.attention import WIDEST, check_variant
from gradbook.ops.mixers.checks import check_cu_seqlens
from gradbook.plain import project_each
from gradbook_reference.sequences import sequence_ids


class Attention(nn.Module):
    """A transformer's self-attention: the projections, RoPE, and `gradbook.attention`.

    It loads the state dict of Llama's attention, of Qwen3's with `qk_norm`, and of gpt-oss's with `bias` and
    `sinks`. It is for training, and keeps no cache of keys.

    Args:
        hidden: The width of the input and the output.
        heads: The heads of q.
        key_heads: The heads of k and v. The default is `heads`.
        head_dim: The width of a head. The default is `hidden // heads`.
        bias: Whether the four projections have a bias.
        qk_norm: Whether RMSNorm acts on each head of q and k, before RoPE.
        eps: That norm's.
        rope_base: As `base` in `RotaryEmbedding`. With None, there is no RoPE unless `forward` gets tables.
        causal: As in `gradbook.attention`.
        window: Likewise.
        scale: Likewise.
        softcap: Likewise.
        sinks: Whether each head learns a sink, which starts at 0.
        device: Where the parameters are made.
        dtype: Their dtype.

    Raises:
        ValueError: if `key_heads` does not divide `heads`, or a size or an option is out of range.

    Examples:
        >>> layer = gb.nn.Attention(32, heads=4, key_heads=2, qk_norm=True)
        >>> x, cu_seqlens = torch.randn(1, 7, 32), torch.tensor([0, 3, 7], dtype=torch.int32)
        >>> torch.allclose(layer(x, cu_seqlens=cu_seqlens)[:, 3:], layer(x[:, 3:]), atol=1e-6)
        True
    """

    def __init__(
        self,
        hidden: int,
        heads: int,
        key_heads: int | None = None,
        head_dim: int | None = None,
        *,
        bias: bool = False,
        qk_norm: bool = False,
        eps: float = 1e-6,
        rope_base: float | None = 10000.0,
        causal: bool = True,
        window: int | None = None,
        scale: float | None = None,
        softcap: float | None = None,
        sinks: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        name = "Attention"
        self.hidden = _check_size(name, "hidden", hidden)
        self.heads = _check_size(name, "heads", heads)
        self.key_heads = _check_size(name, "key_heads", heads if key_heads is None else key_heads)
        self.head_dim = _check_size(name, "head_dim", hidden // heads if head_dim is None else head_dim)
        if heads % self.key_heads:
            raise ValueError(f"{name}: key_heads is {key_heads}, but must divide heads, {heads}")
        if self.head_dim > WIDEST:
            raise ValueError(f"{name}: head_dim is {self.head_dim}, but must be at most {WIDEST}")
        check_variant(name, self.head_dim, causal, window, scale, softcap)
        for option, value in ("bias", bias), ("qk_norm", qk_norm), ("sinks", sinks):
            check_flag(name, option, value)
        self.causal = causal
        self.window = window
        self.scale = scale
        self.softcap = softcap
        self.q_proj = nn.Linear(hidden, heads * self.head_dim, bias, device, dtype)
        self.k_proj = nn.Linear(hidden, self.key_heads * self.head_dim, bias, device, dtype)
        self.v_proj = nn.Linear(hidden, self.key_heads * self.head_dim, bias, device, dtype)
        self.o_proj = nn.Linear(heads * self.head_dim, hidden, bias, device, dtype)
        self.q_norm = RMSNorm(self.head_dim, eps, device=device, dtype=dtype) if qk_norm else None
        self.k_norm = RMSNorm(self.head_dim, eps, device=device, dtype=dtype) if qk_norm else None
        self.rotary = None if rope_base is None else RotaryEmbedding(self.head_dim, rope_base)
        self.sinks = nn.Parameter(torch.zeros(heads, device=device, dtype=dtype)) if sinks else None

    def reset_parameters(self) -> None:
        """Initialise the projections as `nn.Linear` does, the norms' gains to 1, and the sinks to 0."""
        for child in (self.q_proj, self.k_proj, self.v_proj, self.o_proj, self.q_norm, self.k_norm):
            if child is not None:
                child.reset_parameters()
        if self.sinks is not None:
            nn.init.zeros_(self.sinks)

    def forward(
        self, x: Tensor, tables: tuple[Tensor, Tensor] | None = None, *, cu_seqlens: Tensor | None = None
    ) -> Tensor:
        """Map `[batch, seq, hidden]` to the same shape.

        Args:
            x: The input.
            tables: `(cos, sin)` as `RotaryEmbedding(head_dim)` lays them out, so that layers can share them,
                or use other positions or frequencies. By default each sequence counts its positions from 0.
            cu_seqlens: The boundaries of packed sequences, as in `gradbook.attention`.
        """
        check_float("Attention", "x", x)
        if x.ndim != 3 or x.shape[2] != self.hidden:
            raise ValueError(
                f"Attention: x has shape {tuple(x.shape)}, but must have shape [batch, seq, {self.hidden}]"
            )
        cu_seqlens = check_cu_seqlens("Attention", cu_seqlens, "x", x)
        projected = project_each((self.q_proj, self.k_proj, self.v_proj), x)
        q, k, v = (y.unflatten(2, (y.shape[2] // self.head_dim, self.head_dim)) for y in projected)
        if self.q_norm is not None and self.k_norm is not None:
            q, k = self.q_norm(q), self.k_norm(k)
        if tables is not None:
            self._check_table(tables[1])
        elif self.rotary is not None:
            tables = self.rotary(_positions(x, cu_seqlens))
        if tables is not None:
            q, k = gb.rope(q, k, *tables, heads_dim=2)
        out = gb.attention(
            q, k, v, cu_seqlens=cu_seqlens, causal=self.causal, window=self.window, scale=self.scale,
            softcap=self.softcap, sinks=self.sinks,
        )  # fmt: skip
        return self.o_proj(out.flatten(2))

    def _check_table(self, sin: Tensor) -> None:
        """`rope` would take the tables of another layout too, and turn the wrong features."""
        check_float("Attention", "sin", sin)
        if sin.shape[-1:] != (self.head_dim,):
            raise ValueError(
                f"Attention: sin has shape {tuple(sin.shape)}, but must be {self.head_dim} wide. "
                "If it has a column for each pair, as gpt-oss's has, pass torch.cat([sin, sin], -1)"
            )
        check_pairs_agree(sin, False, "Attention: the tables' halves must be equal, and so not interleaved")

    def extra_repr(self) -> str:
        changed = changed_options(
            vars(self), {"causal": True, "window": None, "scale": None, "softcap": None}
        )
        return ", ".join([f"heads={self.heads}, key_heads={self.key_heads}", *changed])


def _positions(x: Tensor, cu_seqlens: Tensor | None) -> Tensor:
    """Each token's position in its sequence."""
    token = torch.arange(x.shape[1], device=x.device)
    return token if cu_seqlens is None else token - cu_seqlens[sequence_ids(cu_seqlens, x.shape[1])]
