"""CUDA graphs that share one pool of memory. All that `hf.step.replay` needs of CUDA is here."""

import functools
import gc
import sys
import warnings
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from types import SimpleNamespace
from typing import Any, Protocol

import torch
from torch import Tensor

Work = Callable[[], None]
Block = tuple[int, int]  # an address, and a number of bytes
_WAITS = ("when stream is capturing", "during CUDA graph capture")  # in CUDA's errors, and in PyTorch's


class WaitError(RuntimeError):
    """The captured code waited for the GPU, which runs nothing during a capture."""


class Pool(Protocol):
    """Graphs that write over each other's memory, so that only the latest replay's results are valid."""

    nbytes: int  # the memory that it holds
    is_one_range: bool  # whether its large blocks merge when they are free

    def capture(self, work: Work) -> Work:
        """Record the kernels that `work` launches. The result launches them again, on the same addresses."""

    def place_for(self, x: Tensor) -> Tensor:
        """In a capture: contiguous memory that each replay expects to be filled with a tensor like `x`."""

    def borrow(self, x: Tensor) -> Tensor:
        """A contiguous tensor's memory, without a claim on it: later captures may use it too.

        The result keeps the pool from being freed.
        """

    def in_use(self) -> Sequence[Block]:
        """The blocks that tensors own now."""

    def largest_gap(self, blocks: Sequence[Block]) -> Tensor:
        """The longest run of the pool's bytes that avoids those blocks, borrowed."""

    def synchronize(self) -> None:
        """Wait for every stream of the device."""

    def free_bytes(self) -> int:
        """What the process could still allocate outside the pool."""

    @property
    def generator(self) -> torch.Generator:
        """A replay draws its random numbers from this, as the kernels would have."""


def has_graphs(device: torch.device) -> bool:
    """Whether `pool_for` serves that device."""
    return device.type == "cuda"


def pool_for(device: torch.device) -> Pool:
    """A new pool."""
    return CudaPool(device)


class CudaPool:
    def __init__(self, device: torch.device) -> None:
        self.device, self.nbytes = device, 0
        self.is_one_range = _can_expand(device)
        self._handle = torch.cuda.graph_pool_handle()
        self._graphs: list[torch.cuda.CUDAGraph] = []  # the allocator keeps a pool for as long as its graphs
        self._segments: list[Block] = []

    @property
    def generator(self) -> torch.Generator:
        return torch.cuda.default_generators[self.device.index]

    def capture(self, work: Work) -> Work:
        stream, graph = _capture_stream(self.device), torch.cuda.CUDAGraph()
        _prepare_cublas(stream)
        growing = _expandable() if self.is_one_range else nullcontext()
        self.synchronize()
        torch.cuda.empty_cache()  # the pool cannot use cached blocks, and a capture cannot free them
        with torch.cuda.stream(stream), growing, _undisturbed():
            graph.capture_begin(self._handle, capture_error_mode="thread_local")
            try:
                work()
            except RuntimeError as error:
                if any(words in str(error) for words in _WAITS):
                    raise WaitError from error
                raise
            finally:
                is_spoiled = not self._end(graph)
        if is_spoiled:  # the work caught the error itself
            raise WaitError
        stream.synchronize()
        if not self._graphs:  # freeing expandable memory waits only for the stream of the capture
            weakref.finalize(self, torch.cuda.synchronize, self.device).atexit = False
        self._graphs.append(graph)
        self._segments = [(x["address"], x["total_size"]) for x in self._snapshot()]
        self.nbytes = sum(size for _, size in self._segments)
        return graph.replay

    def _end(self, graph: torch.cuda.CUDAGraph) -> bool:
        """False after an illegal CUDA call. PyTorch then leaves its allocator and generator capturing."""
        try:
            graph.capture_end()
        except RuntimeError:
            with suppress(RuntimeError):
                torch._C._cuda_endAllocateToPool(self.device.index, self._handle)
                torch._C._cuda_releasePool(self.device.index, self._handle)
            empty = torch.cuda.CUDAGraph()
            empty.capture_begin(capture_error_mode="thread_local")
            empty.capture_end()
            return False
        return True

    def place_for(self, x: Tensor) -> Tensor:
        return x.new_empty(x.shape)

    def borrow(self, x: Tensor) -> Tensor:
        return self._bytes(x.data_ptr(), x.nbytes).view(x.dtype).view(x.shape)

    def _bytes(self, address: int, size: int) -> Tensor:
        layout = {"shape": (size,), "typestr": "|u1", "data": (address, False), "version": 2}
        owner = SimpleNamespace(__cuda_array_interface__=layout, pool=self)
        return torch.as_tensor(owner, device=self.device)

    def _snapshot(self) -> list[dict[str, Any]]:
        return torch.cuda.memory_snapshot(self._handle)

    def in_use(self) -> Sequence[Block]:
        blocks = [block for segment in self._snapshot() for block in segment["blocks"]]
        return [(x["address"], x["size"]) for x in blocks if x["state"] != "inactive"]

    def largest_gap(self, blocks: Sequence[Block]) -> Tensor:
        return self._bytes(*max(gaps(self._segments, blocks), key=lambda gap: gap[1]))

    def synchronize(self) -> None:
        torch.cuda.synchronize(self.device)

    def free_bytes(self) -> int:
        free, total = torch.cuda.mem_get_info(self.device)
        reserved = torch.cuda.memory_reserved(self.device)
        limit = min(free + reserved, int(total * torch.cuda.get_per_process_memory_fraction(self.device)))
        return limit - torch.cuda.memory_allocated(self.device) - self.nbytes


def gaps(segments: Sequence[Block], blocks: Sequence[Block]) -> Iterator[Block]:
    """What is left of the segments without those blocks. Some gaps are empty."""
    waiting = sorted(blocks, reverse=True)
    for start, length in sorted(segments):
        end = start + length
        while waiting and waiting[-1][0] < end:
            address, size = waiting.pop()
            yield start, address - start
            start = address + size
        yield start, end - start


@contextmanager
def _expandable() -> Iterator[None]:
    """In the block, a pool grows as one range of addresses, in which neighbouring free blocks merge.

    Otherwise each large tensor gets a segment of its own, which only smaller ones can reuse.
    """
    settings = torch.cuda.memory._snapshot()["allocator_settings"]
    own = settings["PYTORCH_CUDA_ALLOC_CONF"]  # setting one option resets others

    def set_to(value: bool) -> None:
        options = [own.strip().rstrip(","), f"expandable_segments:{value}"]
        torch._C._accelerator_setAllocatorSettings(",".join(filter(None, options)))

    set_to(True)
    try:
        yield
    finally:
        set_to(settings["expandable_segments"])
        torch._C._accelerator_setAllocatorSettings(own)


@functools.cache
def _can_expand(device: torch.device) -> bool:
    """Some virtual GPUs cannot map memory, and a limit on the address space may leave no room."""
    if sys.platform != "linux" or torch.version.hip:
        return False
    try:
        with torch.cuda.stream(_capture_stream(device)), _expandable():
            torch.empty(2**21, dtype=torch.uint8, device=device)
    except RuntimeError:
        return False
    return True


@functools.cache
def _capture_stream(device: torch.device) -> torch.cuda.Stream:
    """PyTorch hands the same few streams to everyone. Those of high priority seldom run a matmul."""
    return torch.cuda.Stream(device, priority=-1)


@functools.cache
def _workspaces(device: torch.device) -> tuple[int, int]:
    """The id of a pool that holds cuBLAS's workspaces alone, and is never released."""
    return torch.cuda.graph_pool_handle()


def _prepare_cublas(stream: torch.cuda.Stream) -> None:
    """Give `stream` its cuBLAS workspaces, in memory that stays valid for as long as any graph does.

    A graph bakes their addresses in, but anyone may free them: Inductor does, and so does the end of another
    graph. Freed there, they go back to a pool that nothing else uses. Made in a capture, they would pin the
    graphs' pool for ever.
    """
    index, pool = stream.device.index, _workspaces(stream.device)
    with torch.cuda.stream(stream), torch.autocast("cuda", enabled=False):
        x, y = torch.zeros(2, 64, 64, dtype=torch.float16, device=stream.device)
        torch._C._cuda_beginAllocateCurrentThreadToPool(index, pool)
        try:
            torch.mm(x, x, out=y)
            torch.addmm(x[0], x, x, out=y)  # with a bias it runs cuBLASLt, which has a workspace of its own
        finally:
            torch._C._cuda_endAllocateToPool(index, pool)


@contextmanager
def _undisturbed() -> Iterator[None]:
    """Backward runs on the capturing thread, and no collection destroys another graph meanwhile."""
    collects = gc.isenabled()
    with warnings.catch_warnings(), torch.autograd.set_multithreading_enabled(False):
        warnings.filterwarnings("ignore", "The CUDA Graph is empty")
        gc.disable()
        try:
            yield
        finally:
            if collects:
                gc.enable()
