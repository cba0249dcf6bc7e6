"""Two real processes on gloo. They start once for a test module, and then run any function of that module."""

import contextlib
import datetime
import functools
import os
import runpy
import subprocess
import sys
import traceback
from multiprocessing.connection import Connection, Pipe
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

PATIENCE = 300  # seconds
ROOT = Path(__file__).parents[2]


class Pair:
    """`pair(job, *args)` runs `job(mesh, *args)` on both ranks, and fails if it raises on either."""

    def __init__(self, folders):
        self.folders, self.ranks = folders, []

    def start(self):
        store = self.folders.mktemp("ranks") / "store"
        paths = [str(ROOT / name) for name in ("kernels", "reference", "tests/support")]
        environment = os.environ | {
            "PYTHONPATH": os.pathsep.join([*paths, *filter(None, [os.environ.get("PYTHONPATH")])]),
            "OMP_NUM_THREADS": "1",
            "PYTHONFAULTHANDLER": "1",  # a rank that crashes shows where it was
            "CUDA_VISIBLE_DEVICES": "",
            "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        }
        for rank in range(2):
            ours, theirs = Pipe()
            command = [sys.executable, __file__, str(rank), str(store), str(theirs.fileno())]
            self.ranks.append((subprocess.Popen(command, env=environment, pass_fds=[theirs.fileno()]), ours))
            theirs.close()

    def stop(self):
        for process, pipe in self.ranks:
            process.kill()
            process.wait()
            pipe.close()
        self.ranks = []

    def __call__(self, job, *args):
        if not self.ranks:
            self.start()
        for _, pipe in self.ranks:
            pipe.send((job.__code__.co_filename, job.__name__, args))
        failures = []
        for rank, (_, pipe) in enumerate(self.ranks):
            try:
                failure = pipe.recv() if pipe.poll(5 if failures else PATIENCE) else "no answer"
            except EOFError:
                failure = "the process died"
            if failure:
                failures.append(f"rank {rank}: {failure}")
        if failures:
            self.stop()  # a collective may be half done
            pytest.fail("\n".join(failures), pytrace=False)


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    if sys.platform == "win32" or not (dist.is_available() and dist.is_gloo_available()):
        pytest.skip("needs gloo, on a POSIX system")
    with contextlib.ExitStack() as stack:
        ranks = Pair(tmp_path_factory)
        stack.callback(ranks.stop)
        yield ranks


def whole(x):
    """All of a DTensor; anything else as it is."""
    return x.full_tensor() if hasattr(x, "full_tensor") else x


def serve(rank, store, pipe):
    timeout = datetime.timedelta(seconds=PATIENCE)
    dist.init_process_group("gloo", store=dist.FileStore(store, 2), rank=rank, world_size=2, timeout=timeout)
    mesh = dist.init_device_mesh("cpu", (2,))
    load = functools.cache(runpy.run_path)
    while True:
        path, name, args = pipe.recv()
        try:
            torch.manual_seed(0)
            load(path)[name](mesh, *args)
        except BaseException:
            pipe.send(traceback.format_exc())
        else:
            pipe.send(None)


if __name__ == "__main__":
    serve(int(sys.argv[1]), sys.argv[2], Connection(int(sys.argv[3])))
