"""CUDA graphs that share one pool of memory. All that `hf.step.replay` needs of CUDA is here."""

import functools
import gc
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from types import SimpleNamespace
from typing import Protocol

import torch
from torch import Tensor

Work = Callable[[], None]
_WAITS = ("when stream is capturing", "during CUDA graph capture")  # in CUDA's errors, and in PyTorch's


class WaitError(RuntimeError):
    """The captured code waited for the GPU, which runs nothing during a capture."""


class Pool(Protocol):
    """Graphs that write over each other's memory, so that only the latest replay's results are valid."""

    nbytes: int  # the memory that it holds

    def capture(self, work: Work) -> Work:
        """Record the kernels that `work` launches. The result launches them again, on the same addresses."""

    def place_for(self, x: Tensor) -> Tensor:
        """In a capture: contiguous memory that each replay expects to be filled with a tensor like `x`."""

    def borrow(self, x: Tensor) -> Tensor:
        """A contiguous tensor's memory, without a claim on it: later captures may use it too."""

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
        self._handle = torch.cuda.graph_pool_handle()

    @property
    def generator(self) -> torch.Generator:
        return torch.cuda.default_generators[self.device.index]

    def capture(self, work: Work) -> Work:
        stream, graph = _capture_stream(self.device), torch.cuda.CUDAGraph()
        _prepare_cublas(stream)
        torch.cuda.synchronize(self.device)
        torch.cuda.empty_cache()  # the pool cannot use cached blocks, and a capture cannot free them
        before = torch.cuda.memory_reserved(self.device)
        with torch.cuda.stream(stream), _undisturbed():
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
        self.nbytes += torch.cuda.memory_reserved(self.device) - before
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
        layout = {"shape": (x.nbytes,), "typestr": "|u1", "data": (x.data_ptr(), False), "version": 2}
        memory = torch.as_tensor(SimpleNamespace(__cuda_array_interface__=layout), device=self.device)
        return memory.view(x.dtype).view(x.shape)

    def free_bytes(self) -> int:
        free, total = torch.cuda.mem_get_info(self.device)
        reserved = torch.cuda.memory_reserved(self.device)
        limit = min(free + reserved, int(total * torch.cuda.get_per_process_memory_fraction(self.device)))
        return limit - torch.cuda.memory_allocated(self.device) - self.nbytes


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
