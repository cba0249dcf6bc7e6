"""Decides, for each step, between a replay, a capture and an eager run. It knows nothing of CUDA."""

import time
from collections import Counter
from collections.abc import Hashable, Sequence

import torch
from torch import Tensor, nn

from gradbook.hf.core.decline import Decline, crashed
from gradbook.hf.step.captured import Captured, Function, Shared
from gradbook.hf.step.packing import MOST_TOKENS
from gradbook.runtime import graphs

MOST_GRAPHS = 64
_PAID_OFF = 8  # replays for each capture
_RARE = 32  # steps for each of that size
_RESTLESS = 3  # a first step or two may set attributes once and for all
_NO_ROOM = "graphs of this size would take too much of the free memory"


def _for_now(reason: str) -> Decline:
    return Decline(reason, warns=False)


class Replay:
    """The graphs of one decoder.

    A size runs eagerly when it is first seen, which builds its kernels, and is captured if it comes again.

    Attributes:
        captures: How many captures there have been.
        seconds: How long they took.
        is_rehearsing: Whether the latest step runs eagerly because its size is new.
    """

    def __init__(self) -> None:
        self.captures = 0
        self.seconds = 0.0
        self._patience = 1  # eager steps of a size before it is captured
        self._most_tokens = MOST_TOKENS
        self._graphs: dict[Hashable, Captured] = {}
        self._replays = 0
        self._largest = 0  # tokens in the largest graph
        self.is_rehearsing = False
        self._restless = 0  # rehearsals in a row that changed the model
        self._keeps_state: Decline | None = None
        self._lends = True  # until someone keeps a gradient
        self._shared: Shared | None = None
        self.forget()

    def forget(self, changed: str | None = None) -> None:
        """Drop every graph. If they had not paid off, wait longer for the next ones."""
        if self._graphs:
            self._patience = 1 if self._replays >= _PAID_OFF * len(self._graphs) else 2 * self._patience
        self._change = changed and f"{changed} had changed"
        self._seen: Counter[Hashable] = Counter()
        self._failure: Decline | None = None
        self._release()

    def rehearsed(self, changed: str | None) -> None:
        """Note what an eager step changed in the model, if anything. A replay would not repeat the change."""
        if changed is None:
            self._restless = 0
            return
        self._restless += 1
        self.forget(changed)
        if self._restless >= _RESTLESS:
            self._keeps_state = Decline(f"{changed} changes its Python attributes as it runs")

    def _release(self) -> None:
        held = bool(self._graphs)
        if self._shared is not None:
            self._shared.recall()  # or `.grad` would keep the whole pool
            self._shared.lends = False  # a backward may still follow
        self._graphs = {}
        self._shared = None
        self._replays = 0
        self._largest = 0
        if held:
            torch.cuda.empty_cache()

    def run(
        self,
        function: Function,
        inputs: Sequence[Tensor],
        settings: Hashable,
        modules: Sequence[nn.Module],
        calls: Counter[str],
    ) -> Sequence[Tensor]:
        """`function(*inputs)` by a replay, or else `Decline`.

        Args:
            settings: All that the function depends on, apart from its inputs and the state of `modules`.
            calls: The patch's counts, to which a replay adds the calls that were captured.
        """
        key = settings, *((x.shape, x.dtype, x.device, x.requires_grad) for x in inputs)
        self._seen[key] += 1
        self.is_rehearsing = False
        if self._shared is not None and not self._shared.recall():  # the pool is now its keeper's
            self._lends = False
            self._release()
        if key not in self._graphs:
            tokens = inputs[0].shape[:2].numel()
            try:
                self._admit(key, tokens, inputs[0].device, modules, calls)
            except Decline:
                self._make_room(tokens)
                raise
            self._capture(key, tokens, function, inputs)
        self._replays += 1
        return self._graphs[key](*inputs)

    def _admit(
        self,
        key: Hashable,
        tokens: int,
        device: torch.device,
        modules: Sequence[nn.Module],
        calls: Counter[str],
    ) -> None:
        """Raise `Decline` unless this step should be captured now."""
        failure = self._keeps_state or self._failure
        if failure is not None:
            raise failure.copy()
        if tokens > MOST_TOKENS:
            raise _for_now(f"a batch of more than {MOST_TOKENS:,} tokens keeps the GPU busy without graphs")
        if tokens > self._most_tokens:
            raise _for_now(_NO_ROOM)
        if len(self._graphs) == MOST_GRAPHS:
            raise _for_now(f"{MOST_GRAPHS} other shapes have graphs already")
        if self._shared is None:
            self._shared = Shared(graphs.pool_for(device), modules, calls, self._lends)
        if self._seen[key] <= self._patience:
            self.is_rehearsing = True
            change = self._change
            self._change = None
            raise _for_now(change or "its shape was new")
        if tokens > self._largest > 0 and _RARE * self._seen[key] < self._seen.total():
            raise _for_now("its size was too rare to grow the pool for")

    def _make_room(self, tokens: int) -> None:
        """Free memory for an eager step, which cannot use the pool's."""
        if self._graphs and self._shared is not None:
            pool = self._shared.pool
            if 2 * pool.nbytes * tokens / self._largest > pool.free_bytes():
                self.forget()
            elif tokens <= MOST_TOKENS:  # or its blocks add to those that the last eager step left cached
                torch.cuda.empty_cache()

    def _capture(self, key: Hashable, tokens: int, function: Function, inputs: Sequence[Tensor]) -> None:
        assert self._shared is not None
        self.captures += 1
        start = time.perf_counter()
        try:
            self._graphs[key] = Captured(self._shared, function, inputs)
            for captured in self._graphs.values():
                captured.find_spare()
            self.seconds += time.perf_counter() - start
            # Accumulated gradients, the optimizer and evaluation all need memory outside the pool.
            if 2 * self._shared.pool.nbytes <= self._shared.pool.free_bytes():
                self._largest = max(self._largest, tokens)
                return
            self._most_tokens = tokens - 1
        except torch.OutOfMemoryError:
            self._most_tokens = tokens - 1
        except graphs.WaitError:
            self._failure = Decline("its code waits for the GPU, as reading a value does")
        except Decline as reason:
            self._failure = reason.copy()
        except Exception as error:  # code that we have never seen may fail in any way
            self._failure = crashed(error, "its code does not run in a capture")
        self._release()  # outside the handlers, where the traceback no longer holds the capture's tensors
        torch.cuda.empty_cache()
        raise _for_now(_NO_ROOM) if self._failure is None else self._failure.copy()
