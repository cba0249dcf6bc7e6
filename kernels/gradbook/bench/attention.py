"""The suite `attention`: `gradbook.attention` beside FlashAttention 2, cuDNN and FlexAttention."""

import functools
import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

import gradbook as gb
from gradbook.bench.comparison import SELDOM, Candidate, Case, Comparison, Inputs
from gradbook.bench.compiler import Compiled
from gradbook.bench.job import Failures, Job, Name, Settings, untimed_rows
from gradbook.measure.accuracy import relative_error
from gradbook.measure.catalogue import Function
from gradbook.measure.results import Row
from gradbook_reference.attention import definition
from gradbook_reference.sequences import sequence_ids

METHOD = (
    " Attention is causal. A shape is batch x length x heads/key heads x width. `chat` packs 8 rows of "
    "148 to 1,105 tokens. flash2 is the FlashAttention 2 in PyTorch: SDPA's flash backend, and for "
    "packed rows its op for variable lengths, which is told the longest. `efficient` is the only kernel of "
    "PyTorch's that takes heads of 512. It gets k and v repeated for each head. cudnn_padded pads the "
    "packed rows for SDPA, and its time includes those copies. "
    "`flex` is compiled, and its block mask is built off the clock. `window` sees 128 tokens and has "
    "sinks, and `sinks` has those alone. The error_ cases are relative errors against float64."
)
CHAT = (148, 412, 236, 790, 301, 187, 1105, 266)
WINDOW = 128
RESULTS = ("out", "dq", "dk", "dv")
_QKV = ("q", "k", "v")


class Shape(NamedTuple):
    """With `lengths`, one packed row."""

    batch: int
    seq: int
    heads: int
    key_heads: int
    dim: int
    lengths: tuple[int, ...] = ()

    def __str__(self) -> str:
        return f"{self.batch}x{self.seq}x{self.heads}/{self.key_heads}x{self.dim}"


def _packed(lengths: tuple[int, ...], heads: int, key_heads: int, dim: int) -> Shape:
    return Shape(1, sum(lengths), heads, key_heads, dim, lengths)


DENSE = (Shape(8, 2048, 32, 8, 64), Shape(2, 2048, 32, 8, 128), Shape(1, 16384, 32, 8, 128))
PACKED = (_packed(CHAT, 32, 8, 64), _packed(CHAT, 32, 8, 128))
WIDE = Shape(2, 2048, 16, 4, 256)
WIDEST = Shape(1, 8192, 8, 2, 512)
GPT_OSS = Shape(1, 4096, 64, 8, 64)
COMPARED_WITH_FLOAT64 = (Shape(1, 2048, 8, 2, 64), Shape(1, 2048, 8, 2, 128), Shape(1, 2048, 8, 2, 256))
_TINY = Shape(1, 16, 8, 2, 16)


def _inputs(shape: Shape, device: str) -> Inputs:
    def draw(*size: int) -> Tensor:
        return torch.randn(size, dtype=torch.bfloat16, device=device)

    heads = {"q": shape.heads, "k": shape.key_heads, "v": shape.key_heads}
    inputs = {name: draw(shape.batch, shape.seq, n, shape.dim).requires_grad_() for name, n in heads.items()}
    inputs["sinks"] = draw(shape.heads).requires_grad_()
    inputs["dout"] = torch.randn_like(inputs["q"])
    inputs["cu_seqlens"] = _boundaries(shape.lengths, device)
    return inputs


def _boundaries(lengths: tuple[int, ...], device: str | torch.device) -> Tensor:
    return torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32, device=device)


def _head_by_head(q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None = None, **options: Any) -> Tensor:
    """The definition, holding one head's scores at a time."""
    group = q.shape[2] // k.shape[2]
    k, v = k.float(), v.float()  # so that a group's gradients are summed before they are rounded
    outputs = []
    for head in range(q.shape[2]):
        one = q[:, :, head, None], k[:, :, head // group, None], v[:, :, head // group, None]
        sink = None if sinks is None else sinks[head, None]
        outputs.append(checkpoint(definition, *one, sinks=sink, use_reentrant=False, **options))
    return torch.cat(outputs, dim=2)


def _for_each_head(q: Tensor, k: Tensor, v: Tensor) -> list[Tensor]:
    return [q, *(x.repeat_interleave(q.shape[2] // x.shape[2], dim=2) for x in (k, v))]


def _sdpa(backend: SDPBackend, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    if backend == SDPBackend.EFFICIENT_ATTENTION:
        q, k, v = _for_each_head(q, k, v)
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    with sdpa_kernel(backend):
        out = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=k.shape != q.shape)
    return out.transpose(1, 2)


def _packed_flash(longest: int, q: Tensor, k: Tensor, v: Tensor, cu_seqlens: Tensor) -> Tensor:
    q, k, v = (x.squeeze(0) for x in (q, k, v))  # an index would fill and copy each gradient
    sizes = cu_seqlens, cu_seqlens, longest, longest
    return torch.ops.aten._flash_attention_forward(q, k, v, *sizes, 0.0, True, False)[0][None]


def _padded(attention: Function, lengths: tuple[int, ...], device: str) -> Function:
    """`attention` on a packed row that is padded first, and packed again afterwards."""

    @functools.cache
    def indices() -> tuple[Tensor, Tensor]:
        position = torch.arange(max(lengths), device=device)
        cu_seqlens = _boundaries(lengths, device)
        source = (cu_seqlens[:-1, None] + position) % sum(lengths)  # no real token sees what follows it
        return source.flatten(), (position < cu_seqlens.diff()[:, None]).flatten().nonzero()[:, 0]

    def call(q: Tensor, k: Tensor, v: Tensor, cu_seqlens: Tensor) -> Tensor:
        source, real = indices()
        rows = [x.squeeze(0).index_select(0, source).unflatten(0, (len(lengths), -1)) for x in (q, k, v)]
        return attention(*rows).flatten(0, 1).index_select(0, real)[None]

    return call


def _flex(shape: Shape, device: str, window: int | None = None) -> Function:
    from torch.nn.attention.flex_attention import AuxRequest, create_block_mask, flex_attention

    @functools.cache
    def block_mask() -> Any:
        ids = sequence_ids(_boundaries(shape.lengths, device), shape.seq) if shape.lengths else None

        def sees(batch: Tensor, head: Tensor, i: Tensor, j: Tensor) -> Tensor:
            near = i >= j if window is None else (i >= j) & (i - j < window)
            return near if ids is None else near & (ids[i] == ids[j])

        return create_block_mask(sees, None, None, shape.seq, shape.seq, device)

    def attend(mask: Any, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None) -> Tensor:
        flex: Any = partial(flex_attention, block_mask=mask, enable_gqa=True)
        q, k, v = (x.transpose(1, 2) for x in (q, k, v))
        if sinks is None:
            return flex(q, k, v).transpose(1, 2)
        out, aux = flex(q, k, v, return_aux=AuxRequest(lse=True))
        return (out * torch.sigmoid(aux.lse - sinks[:, None])[..., None]).to(q.dtype).transpose(1, 2)

    compiled = Compiled(attend)
    return lambda q, k, v, sinks=None: compiled(block_mask(), q, k, v, sinks)


def _dense(shape: Shape, device: str) -> Case:
    candidates = [Candidate("gradbook", gb.attention)]
    if shape.dim > 256:
        candidates.append(Candidate("efficient", partial(_sdpa, SDPBackend.EFFICIENT_ATTENTION), SELDOM))
    else:
        candidates.append(Candidate("flash2", partial(_sdpa, SDPBackend.FLASH_ATTENTION)))
        candidates.append(Candidate("cudnn", partial(_sdpa, SDPBackend.CUDNN_ATTENTION)))
        candidates.append(Candidate("flex", _flex(shape, device)))
    return Case("dense", _QKV, ("dout",), _head_by_head, tuple(candidates))


def _chat(shape: Shape, device: str) -> Case:
    def packed(attention: Function) -> Function:
        return lambda q, k, v, cu_seqlens: attention(q, k, v, cu_seqlens=cu_seqlens)

    flex = _flex(shape, device)
    candidates = (
        Candidate("gradbook", packed(gb.attention)),
        Candidate("flash2", partial(_packed_flash, max(shape.lengths))),
        Candidate("cudnn_padded", _padded(partial(_sdpa, SDPBackend.CUDNN_ATTENTION), shape.lengths, device)),
        Candidate("flex", lambda q, k, v, cu_seqlens: flex(q, k, v)),
    )
    return Case("chat", (*_QKV, "cu_seqlens"), ("dout",), packed(_head_by_head), candidates)


def _with_sinks(name: str, shape: Shape, device: str, window: int | None) -> Case:
    def ours(q: Tensor, k: Tensor, v: Tensor, sinks: Tensor) -> Tensor:
        return gb.attention(q, k, v, window=window, sinks=sinks)

    candidates = Candidate("gradbook", ours), Candidate("flex", _flex(shape, device, window))
    return Case(name, (*_QKV, "sinks"), ("dout",), partial(_head_by_head, window=window), candidates)


@dataclass(frozen=True)
class Errors:
    """A `Job`: the errors of the output and of each gradient in bf16, against float64."""

    size: Shape
    settings: Settings

    suite = "attention"
    compile_seconds = 3.0
    turns = 1
    needs_own_process = False

    @property
    def shape(self) -> str:
        return str(self.size)

    @property
    def case(self) -> Case:
        return _dense(self.size, self.settings.device)

    @property
    def names(self) -> list[Name]:
        names = itertools.product((f"error_{name}" for name in RESULTS), ("gradbook", "flash2", "cudnn"))
        return [(case, who) for case, who in names if self.settings.wants(case, self.shape, who)]

    def prepare(self) -> None:
        self.case.run(gb.attention, self.case.tensors(_inputs(self.size, self.settings.device)))

    def measure(self, failures: Failures) -> list[Row]:
        torch.manual_seed(0)
        case = self.case
        tensors = case.tensors(_inputs(self.size, self.settings.device))
        truth = case.run(definition, [x.detach().double().requires_grad_() for x in tensors])
        functions = {candidate.name: candidate.function for candidate in case.candidates}

        def figures(result: str, candidate: str) -> dict[str, float]:
            index = RESULTS.index(result.removeprefix("error_"))
            return {"error": relative_error(case.run(functions[candidate], tensors)[index], truth[index])}

        return untimed_rows(self, failures, self.settings.device, figures)


def attention(settings: Settings) -> Iterator[Job]:
    """The times of dense, packed and windowed rows, then the errors."""
    device, tiny = settings.device, settings.tiny

    def comparison(shape: Shape, *cases: Case) -> Comparison:
        return Comparison("attention", str(shape), partial(_inputs, shape, device), cases, settings)

    for shape in (_TINY,) if tiny else (*DENSE, WIDE, WIDEST):
        yield comparison(shape, _dense(shape, device))
    for shape in (_packed((5, 11), 2, 1, 16),) if tiny else PACKED:
        yield comparison(shape, _chat(shape, device))
    shape = _TINY if tiny else GPT_OSS
    yield comparison(
        shape, _with_sinks("sinks", shape, device, None), _with_sinks("window", shape, device, WINDOW)
    )
    for shape in (_TINY,) if tiny else COMPARED_WITH_FLOAT64:
        yield Errors(shape, settings)
