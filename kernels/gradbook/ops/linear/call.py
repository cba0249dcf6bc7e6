"""The projection's forward and backward: layers that share an input, their adapters, and a gated unit.

`gradbook_reference.projection` derives it. Here the adapters' `a` are stacked, so that x is read once for
them all, and a gated unit's kernels compute the thin products that need its output h.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from gradbook.backends import implementation
from gradbook.ops.core.binding import Tensors
from gradbook.ops.linear.encoding import Record
from gradbook.ops.linear.format import AnyFormat
from gradbook.ops.linear.operands import Gradients, Inputs, Operands, T, ThroughWeights, splitter
from gradbook.ops.linear.work import Begun
from gradbook_reference.glu import Unit
from gradbook_reference.lora import Masks, operand_dtype, runs
from gradbook_reference.pieces import as_rows


@dataclass
class Call(Record):
    """The `Work` of one call.

    Attributes:
        fused: Whether the Triton twins run.
        formats: Each layer's format.
        widths: The features of each layer's output.
        weight_dtypes: The dtype in which each weight is stored, and wants its gradient.
        adapted: The numbers of the layers that have adapters.
        scales: The scale of each of those.
        masks: The adapters' dropout, if any has one.
        keeps_x: Whether backward reads x. Frozen layers without a unit do not.
        is_direct: Whether the matmuls run at once, and make their own outputs. That costs the host least,
            and a selective checkpoint can cache no other kind. It is not for layers with adapters.
    """

    fused: bool
    dtype: torch.dtype
    unit: Unit | None
    formats: Sequence[AnyFormat]
    widths: Sequence[int]
    weight_dtypes: Sequence[torch.dtype]
    adapted: Sequence[int]
    scales: Sequence[float]
    masks: Masks | None
    keeps_x: bool
    is_direct: bool = False

    def named(self, flat: Sequence[T]) -> Inputs[T]:
        """Autograd's sequence as a record."""
        return Inputs(*splitter(len(self.formats))(flat))

    def operands(self, tensors: Tensors) -> Operands:
        """The tensors by name, with `a` and the weights in the dtypes of their matmuls."""
        x, up, a, weights, biases, bs = splitter(len(self.formats))(tensors)
        if a is not None and a.dtype != self.dtype:
            a = a.to(operand_dtype(self.dtype, a.dtype))
        weights = list(weights)
        for i, format in enumerate(self.formats):
            if format.casts_weight and weights[i].dtype != self.dtype:
                weights[i] = weights[i].to(self.dtype)
        return Inputs(x, up, a, weights, biases, bs)

    def keep(self, tensors: Tensors) -> Tensors:
        return self.operands(tensors).flat()

    def allocate(self, tensors: Tensors) -> tuple[tuple[Tensor, ...], Tensor | None]:
        x, _, a, *_ = self.operands(tensors)
        return self.empty_outputs(x), None if a is None else a.new_empty(as_rows(x).shape[0], a.shape[0])

    def empty_outputs(self, x: Tensor) -> tuple[Tensor, ...]:
        """Room for each layer's output."""
        *leading, _ = x.shape
        outputs = []
        for width in self.widths:
            outputs.append(x.new_empty((*leading, width), dtype=self.dtype))
        return tuple(outputs)

    # Forward

    def begin(self, tensors: Tensors) -> Begun:
        operands = self.operands(tensors)
        x, up, a, weights, biases, bs = operands
        kept = (x, up, a, *weights, *[None] * len(biases), *bs)
        if self.is_direct:
            *leading, _ = x.shape
            outputs = []
            for y in self.multiply(operands, None, None, None):
                shaped = y.view(*leading, y.shape[1])
                # Autograd would not let a caller change a view in place.
                outputs.append(shaped.detach() if shaped._is_view() else shaped)
            return Begun(tuple(outputs), kept, None, None)
        h, s = self.shrink(operands)
        empty = self.empty_outputs(x)
        return Begun(empty, kept, s, functools.partial(self.multiply, operands, h, s, empty))

    def shrink(self, operands: Operands) -> tuple[Tensor, Tensor] | tuple[None, None]:
        """h as a matrix, and s = dropout(h) · aᵀ. Without adapters, neither is needed yet."""
        if operands.a is None:
            return None, None
        lora = implementation(self.fused).lora
        x = as_rows(operands.x)
        if self.unit is None:
            return x, lora.shrink(x, operands.a, self.masks)
        up = None if operands.up is None else as_rows(operands.up)
        h, s = lora.glu_shrink(x, up, self.unit, operands.a, self.masks)
        return h.to(self.dtype), s

    def _h(self, operands: Operands) -> Tensor:
        """The layers' input, as a matrix."""
        if self.unit is None:
            return as_rows(operands.x)
        h = implementation(self.fused).glu.forward(operands.x, operands.up, self.unit)
        return as_rows(h).to(self.dtype)

    def multiply(
        self, operands: Operands, h: Tensor | None, s: Tensor | None, outputs: Sequence[Tensor] | None
    ) -> list[Tensor]:
        """Fill the outputs, or new ones, from what `shrink` gave. Returns them as matrices.

        An adapter's term and the bias are written first, and the wide matmul adds to them, unless one kernel
        can do both.
        """
        h = self._h(operands) if h is None else h
        ys: list[Any] = [None] * len(self.formats) if outputs is None else list(map(as_rows, outputs))
        biases = operands.biases
        is_whole = s is not None and self.fused and self._with_terms_inside(operands, h, s, ys)
        if s is not None and not is_whole:
            their_biases = []
            their_ys = []
            for i in self.adapted:
                their_biases.append(biases[i])
                their_ys.append(ys[i])
            implementation(self.fused).lora.expand(s, operands.bs, self.scales, their_biases, their_ys)
        prepared = {}
        for i, format in enumerate(self.formats):
            add = i in self.adapted
            if add and is_whole:
                continue
            kind = type(format)
            if kind not in prepared:
                prepared[kind] = format.prepare(h, self.fused)
            bias = None if add else biases[i]
            ys[i] = format.output(prepared[kind], operands.weights[i], bias, ys[i], add, self.fused)
        return ys

    def _with_terms_inside(self, operands: Operands, h: Tensor, s: Tensor, ys: Sequence[Tensor]) -> bool:
        """Fill the outputs of the layers with adapters by `lora_product`. False if it does not serve them."""
        from gradbook.fused import lora_product

        _, _, _, weights, biases, bs = operands
        theirs = [weights[i] for i in self.adapted if self.formats[i].has_matrix]
        if len(theirs) < len(bs) or not lora_product.serves(h, theirs, bs):
            return False
        ranks = runs([b.shape[1] for b in bs])
        for i, run, b, scale in zip(self.adapted, ranks, bs, self.scales, strict=True):
            weight = self.formats[i].float_matrix(weights[i], self.dtype, self.fused)
            lora_product.product(h, weight, biases[i], s[:, run], b, scale, ys[i])
            del weight  # before the next is dequantised
        return True

    # Backward

    def backward(self, needs: Sequence[bool], kept: Tensors, s: Tensor | None, dys: Tensors) -> Tensors:
        split = splitter(len(self.formats))
        wanted = Inputs(*split(needs))
        operands = Inputs(*split(kept))
        rows: list[Tensor | None] = []
        for dy in dys:
            rows.append(None if dy is None else as_rows(dy))
            if dy is not None:
                *leading, _ = dy.shape
        dx, dup, da, dws, dbiases, dbs = self.gradients(wanted, operands, s, rows)
        dx = None if dx is None else dx.view(*leading, dx.shape[-1])
        dup = None if dup is None else dup.view(*leading, dup.shape[-1])
        return dx, dup, da, *dws, *dbiases, *dbs

    def gradients(
        self, needs: Inputs[bool], kept: Operands, s: Tensor | None, dys: Sequence[Tensor | None],
        totals: Operands | None = None, through_weights: ThroughWeights | None = None,
    ) -> Inputs[Tensor | None]:  # fmt: skip
        """The gradients, for `dys` that are matrices.

        A loop over tiles gives `totals`. dx is then written to `totals.x` if that is there, and the weights'
        and biases' gradients are added to theirs.
        """
        through_weights = through_weights or self._through_weights
        need_dh = needs.x or bool(needs.up)
        need_h = any(needs.weights)
        ds = dup = da = h = None
        dbs: Sequence[Tensor | None] = ()
        if s is not None:
            ds, dbs = self._through_bs(needs, kept, s, dys)
        if self.unit is not None and need_dh:
            dx, dup, da, h = self._through_unit(self.unit, needs, kept, ds, dys, through_weights)
        else:
            dx = None if totals is None else totals.x
            if needs.a or need_h:
                h = self._h(kept)
            if ds is not None:
                if need_dh and dx is None:
                    dx = ds.new_empty((ds.shape[0], kept.a.shape[1]), dtype=self.dtype)
                lora = implementation(self.fused).lora
                da = lora.shrink_backward(ds, h if needs.a else None, kept.a, self.masks, dx)
            if need_dh:
                dx = through_weights(kept, dys, dx, ds is not None)
        dws: Gradients = [None] * len(dys)
        dbiases = dws
        if need_h or any(needs.biases):
            dws, dbiases = self._of_layers(needs, h, dys, totals)
        return Inputs(dx, dup, da, dws, dbiases, dbs)

    def _through_bs(
        self, needs: Inputs[bool], kept: Operands, s: Tensor, dys: Sequence[Tensor | None]
    ) -> tuple[Tensor | None, Sequence[Tensor | None]]:
        """ds, and each db. The kernel reads every adapted layer's dy, so an unused output has zeros."""
        theirs = []
        unused = []
        for j, i in enumerate(self.adapted):
            dy = dys[i]
            if dy is None:
                dy = s.new_zeros((s.shape[0], self.widths[i]), dtype=self.dtype)
                unused.append(j)
            theirs.append(dy)
        need_ds = needs.x or bool(needs.up) or needs.a
        lora = implementation(self.fused).lora
        ds, dbs = lora.expand_backward(theirs, s, kept.bs, self.scales, need_ds, any(needs.bs))
        if unused:
            dbs = [None if j in unused else db for j, db in enumerate(dbs)]
        return ds, dbs

    def _through_weights(
        self, kept: Operands, dys: Sequence[Tensor | None], dh: Tensor | None, add: bool
    ) -> Tensor:
        """dh = Σ dy · W. Each matmul adds its term to the sum so far."""
        for format, weight, dy in zip(self.formats, kept.weights, dys, strict=True):
            if dy is not None:
                dh = format.input_gradient(dy, weight, dh, add, self.fused)
                add = True
        assert dh is not None
        return dh

    def _through_unit(
        self, unit: Unit, needs: Inputs[bool], kept: Operands, ds: Tensor | None,
        dys: Sequence[Tensor | None], through_weights: ThroughWeights,
    ) -> tuple[Tensor | None, Tensor | None, Tensor | None, Tensor | None]:  # fmt: skip
        """dgate, dup, da, and h if a weight's gradient needs it."""
        code = implementation(self.fused)
        need_h = any(needs.weights)
        dh = through_weights(kept, dys, None, False)
        if ds is None:  # the unit's backward writes h over dh
            shaped = dh.view(*kept.x.shape[:-1], dh.shape[1])
            wanted = needs.x, bool(needs.up)
            dgate, dup = code.glu.backward(shaped, kept.x, kept.up, unit, wanted, shaped if need_h else None)
            return dgate, dup, None, dh if need_h else None
        gate = as_rows(kept.x)
        up = None if kept.up is None else as_rows(kept.up)
        (dgate, dup), da = code.lora.glu_shrink_backward(dh, ds, gate, up, unit, kept.a, self.masks)
        del dh
        return dgate, dup, da, self._h(kept) if need_h else None

    def _of_layers(
        self, needs: Inputs[bool], h: Tensor | None, dys: Sequence[Tensor | None], totals: Operands | None
    ) -> tuple[Gradients, Gradients]:
        """The weights' gradients, and the biases'."""
        dws: Gradients = [None] * len(dys)
        dbiases: Gradients = [None] * len(dys)
        prepared = {}
        for i, (format, dy) in enumerate(zip(self.formats, dys, strict=True)):
            if dy is not None and h is not None and needs.weights[i]:
                kind = type(format)
                if kind not in prepared:
                    prepared[kind] = format.prepare(h, self.fused)
                total = None if totals is None else totals.weights[i]
                dws[i] = format.weight_gradient(dy, prepared[kind], total, self.weight_dtypes[i], self.fused)
            if dy is not None and needs.biases[i]:
                total = None if totals is None else totals.biases[i]
                dbiases[i] = dy.sum(0) if total is None else total.add_(dy.sum(0, dtype=total.dtype))
        return dws, dbiases
