"""docs/architecture.md lists the files between a patched model's call and a kernel. These are they."""

import inspect
import re
from pathlib import Path
from unittest import mock

import pytest

import gradbook as gb
from padded import padded, pair, with_lora
from site_tools import ROOT
from tiny_models import tiny


class Reached(Exception):
    pass


def test_the_page_has_every_file_on_the_stack(kernel_device):
    from gradbook.fused import lora

    def launch(*args, **kwargs):
        paths = [Path(frame.filename) for frame in reversed(inspect.stack(0))]
        files = [path.relative_to(package).as_posix() for path in paths if path.is_relative_to(package)]
        if "hf/layers/mlp.py" in files:
            raise Reached([*dict.fromkeys(files), "runtime/launch.py"])
        return real(*args, **kwargs)

    package, real = Path(gb.__file__).parent, lora.launch
    model, _, _ = pair(with_lora(tiny("llama", num_hidden_layers=1)).bfloat16(), pack=True)
    with mock.patch.object(lora, "launch", launch), pytest.raises(Reached) as reached:
        model(**padded())
    page = (ROOT / "docs/architecture.md").read_text(encoding="utf-8")
    section = page.partition("### The way of a patched step")[2].partition("###")[0]
    assert re.findall(r"^\| \d+ \| \[`(.*?)`", section, re.MULTILINE) == reached.value.args[0]
