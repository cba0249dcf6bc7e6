"""Where a saved tensor waits for backward: on its device, or in pinned host memory."""

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, UntypedStorage


class Held:
    """A saved tensor that stays on its device."""

    def __init__(self, x: Tensor, is_weight: bool = False) -> None:
        self.value: Any = x.detach()  # after `hand_to`, whatever the hook returned
        self.version = x._version
        self.is_weight = is_weight
        self._unpack: Callable[[Any], Tensor] | None = None

    def storage(self) -> UntypedStorage | None:
        """The device memory that it keeps alive, if it is an activation."""
        if self.is_weight or self.value.layout != torch.strided:
            return None
        return self.value.untyped_storage()

    def hand_to(self, pack: Callable[[Tensor], Any], unpack: Callable[[Any], Tensor]) -> None:
        """Let a pair of saved-tensor hooks keep it."""
        if self.value._version == self.version:  # or else `get` raises
            with torch.no_grad():
                self.value = pack(self.value)
            self._unpack = unpack

    def get(self) -> Tensor:
        if self._unpack is not None:
            return self._unpack(self.value)
        if self.value._version != self.version:  # autograd leaves this check to saved-tensor hooks
            raise RuntimeError(
                f"gradbook.hf.patch: a tensor of shape {tuple(self.value.shape)} that backward needs has "
                "been modified by an inplace operation"
            )
        return self.value


@functools.cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


class Offloaded(Held):
    """A layer's input. It is copied out while its layer runs, and back while the next one's backward runs.

    Device memory is allocated on the compute stream, and freed only after that stream has been told to wait
    for the copy. `record_stream` would hold each block until the host saw the copy end, many layers later.
    """

    _copied: torch.cuda.Event | None = None  # a copy that the compute stream has not waited for

    def __init__(self, x: Tensor, earlier: "Offloaded | None") -> None:
        super().__init__(x)
        self._device = x.device
        self._earlier = None if earlier is None else weakref.ref(earlier)
        self._later: weakref.ref[Offloaded] | None = None
        if earlier is not None:
            earlier._later = weakref.ref(self)
        self._host = torch.empty_like(self.value, device="cpu", pin_memory=True)
        self._copy(self._host, self.value)

    def _copy(self, destination: Tensor, source: Tensor) -> None:
        side = _side_stream(self._device)
        self._stream = torch.cuda.current_stream(self._device)
        side.wait_stream(self._stream)
        with torch.cuda.stream(side):
            destination.copy_(source, non_blocking=True)
        self._copied = side.record_event()

    def _wait(self) -> None:
        if self._copied is not None:
            self._stream.wait_event(self._copied)
            self._copied = None

    __del__ = _wait

    def leave_device(self) -> None:
        """Free the device's copy, unless it has been modified: then `get` raises."""
        self._wait()
        if self.value is not None and self.value._version == self.version:
            self.value = None

    def _fetch(self) -> None:
        if self.value is None:
            self.value = torch.empty_like(self._host, device=self._device)
            self._copy(self.value, self._host)
            self.version = self.value._version

    def storage(self) -> None:
        return None

    def hand_to(self, pack: Callable[[Tensor], Any], unpack: Callable[[Any], Tensor]) -> None:
        """Does nothing: the tensor has left the device already."""

    def get(self) -> Tensor:
        later = None if self._later is None else self._later()
        if later is not None:  # it is still alive if the graph is retained
            later.leave_device()
        self._fetch()
        self._wait()
        earlier = None if self._earlier is None else self._earlier()
        if earlier is not None:
            earlier._fetch()
        return super().get()
