"""One line that makes a Hugging Face model, or its trainer, use gradbook's kernels."""

from gradbook.hf.budget import MemoryPlan
from gradbook.hf.logits import LogitsUnavailableError
from gradbook.hf.own_loop import ModelHead, model_head
from gradbook.hf.patching import patch
from gradbook.hf.report import Finding, Patch
from gradbook.hf.tally import FusionLostError, FusionLostWarning
from gradbook.hf.trainer import patch_trainer

__all__ = [
    "Finding",
    "FusionLostError",
    "FusionLostWarning",
    "LogitsUnavailableError",
    "MemoryPlan",
    "ModelHead",
    "Patch",
    "model_head",
    "patch",
    "patch_trainer",
]
