"""Opens patched models that were pickled in the first form.

There an override sat in the instance's `forward`, and held its module and less of the probed code. Each is
probed again, and installed as any other.
"""

from typing import Any

from torch import nn

from gradbook.hf.core import probe
from gradbook.hf.core.override import Decline
from gradbook.hf.core.subclass import detach


def migrate(override: Any, module: nn.Module) -> None:
    old = dict(vars(override))
    detach(module)
    vars(module).pop(override.method, None)
    vars(module).pop("_gradbook_patch", None)
    vars(override).clear()
    override.tally = old["tally"]
    arguments = (old["options"], old["fuse_evaluation"]) if override.kind == "head" else ()
    try:
        with probe.isolated():
            type(override).__init__(override, module, *arguments)
    except Decline as reason:
        override.tally.report_loss(override.kind, str(reason))
    else:
        override.install(module, override.tally, old["fuse_compiled"])
