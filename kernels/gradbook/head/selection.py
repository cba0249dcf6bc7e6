"""Which tokens the head's matmuls work on.

To leave ignored tokens out, the host must know how many count, and asking a GPU means waiting for it. So the
copy of the count starts at once, and is awaited as late as possible. On the fast path that is after the first
matmul has been queued, so the GPU is never idle.
"""

from torch import Tensor

from gradbook.runtime.reading import later
from gradbook_reference.labels import Labels
from gradbook_reference.pieces import Record, each, has_values
from gradbook_reference.statistics import IGNORED


class Selection:
    """The tokens to work on, numbered from 0 to `count`.

    Args:
        labels: Sorted, if ignored tokens are to be skipped.
        ignored: What becomes of the tokens that do not count: "skip" leaves them out, "blank" works on zeros
            in their place, and "keep" works on them as they are.
        count: How many tokens count, if an earlier pass has found out.

    Attributes:
        count: The number of selected tokens; until `settle`, only an upper bound.
        pending: Until `settle`, that number on the device. Rows beyond it need no work.
    """

    def __init__(self, labels: Labels, ignored: str, count: int | None = None) -> None:
        target = labels.target
        self.labels, self.ignored = labels, ignored
        self.total = self.count = target.shape[0]
        self.pending: Tensor | None = None
        if ignored == "skip" and has_values(target):
            self.pending = labels.counted
            # A known count also waits for `settle`, so that every pass has the same shapes and bits.
            self._answer = later(self.pending) if count is None else lambda: count

    def settle(self) -> int:
        """Wait for the count, and for nothing that was queued after it. Returns it."""
        if self.pending is not None:
            self.count, self.pending = self._answer(), None
        return self.count

    @property
    def is_everything(self) -> bool:
        return self.pending is None and self.count == self.total

    def index(self, rows: slice = slice(None)) -> slice | Tensor:
        """Where those of the selected tokens are among all tokens."""
        return rows if self.is_everything else self._selected(self.labels.order, rows)

    def take(self, hidden: Tensor, rows: slice = slice(None)) -> tuple[Tensor, Tensor]:
        """Their hidden states and targets."""
        if not self.is_everything:
            where, y = self._selected(self.labels.order, rows), self._selected(self.labels.ordered, rows)
            return hidden.index_select(0, where), y
        x, y = hidden[rows], self.labels.target[rows]
        if self.ignored == "blank":  # selected away, since a gradient of 0 would not cancel a NaN
            x = x.contiguous().where(y[:, None] != IGNORED, 0)
        return x, y

    def spread(self, x: Tensor) -> Tensor:
        """From a row for each selected token to a row for every token, with zeros between."""
        self.settle()
        if self.is_everything:
            return x
        where = self._selected(self.labels.order, slice(None))
        return x.new_zeros(self.total, *x.shape[1:]).index_copy_(0, where, x[: self.count])

    def spread_all(self, record: Record) -> Record:
        """`spread` for each field of a NamedTuple."""
        return each(self.spread, record)

    def _selected(self, in_order: Tensor | None, rows: slice) -> Tensor:
        assert in_order is not None
        return in_order[slice(*rows.indices(self.count))]
