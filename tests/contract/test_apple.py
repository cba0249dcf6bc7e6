"""The reference serves Apple's GPUs. Without one, check that it asks for nothing that they lack."""

import re
from pathlib import Path

import pytest
import torch
import torchgen
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from every_op import every_op, run


@pytest.fixture(scope="module")
def on_mps():
    """Whether each operator has a kernel for MPS, or for any device, by PyTorch's own table."""
    table = (Path(torchgen.__file__).parent / "packaged/ATen/native/native_functions.yaml").read_text("utf-8")
    entries = {entry.split("(")[0]: entry for entry in re.sub("#.*", "", table).split("\n- func: ")[1:]}

    def served(name):
        entry = entries[name]
        if re.search(r"\b(MPS|Composite\w+)[,:]", entry):
            return True
        delegate = re.search(r"structured_delegate: (\S+)", entry)
        return served(delegate[1]) if delegate else "dispatch:" not in entry and "ufunc" not in entry

    assert not served("mkldnn_linear")
    return served


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names, self.dtypes = set(), set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        self.names.add(func.name().removeprefix("aten::"))
        self.dtypes.update(x.dtype for x in tree_leaves(result) if isinstance(x, torch.Tensor))
        return result


@every_op
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_the_reference_needs_no_float64_and_no_missing_operator(on_mps, op, dtype):
    inputs = op.make("cpu", dtype)
    with Recorder() as used:
        run(op, inputs)
    assert torch.float64 not in used.dtypes
    assert not {name for name in used.names if not on_mps(name)}


@pytest.mark.skipif(not torch.backends.mps.is_available(), reason="needs an Apple GPU")
@every_op
def test_mps_agrees_with_the_cpu(op):
    inputs = op.make("cpu")
    moved = [x.detach().to("mps").requires_grad_(x.requires_grad) for x in inputs]
    torch.testing.assert_close([x.cpu() for x in run(op, moved)], run(op, inputs))
