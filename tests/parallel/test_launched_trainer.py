"""`SFTTrainer` through accelerate on two CPU ranks, with each way of sharding."""

import os
import subprocess
import sys

import pytest
import torch

from tiny_models import error
from two_ranks import PATIENCE, ROOT


@pytest.mark.slow
@pytest.mark.parametrize(
    ("mode", "kinds"),
    [("fsdp2", {"norm", "attention", "head"}), ("zero2", {"norm", "attention", "head"}), ("zero3", {"norm"})],
    ids=["fsdp2", "zero2", "zero3"],
)
def test_the_weights_are_the_stock_ones(mode, kinds, tmp_path):
    if mode != "fsdp2":
        pytest.importorskip("deepspeed")
    paths = [str(ROOT / name) for name in ("kernels", "reference", "tests/support")]
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join([*paths, *filter(None, [os.environ.get("PYTHONPATH")])]),
        "CUDA_VISIBLE_DEVICES": "",
        "DS_ACCELERATOR": "cpu",
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    }
    launch = [sys.executable, "-m", "torch.distributed.run", "--nproc_per_node=2", "--master_addr=127.0.0.1"]
    script = ROOT / "tests/support/launched_trainer.py"
    subprocess.run([*launch, script, mode, tmp_path], env=environment, check=True, timeout=PATIENCE)
    for rank in range(2):
        for (expected, _), (got, calls) in torch.load(tmp_path / f"{rank}.pt").values():
            assert error(got, expected) < 1e-4  # of an update, which is a difference of rounded weights
            assert calls.keys() >= kinds
