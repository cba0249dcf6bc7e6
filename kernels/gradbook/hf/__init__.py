"""One line that makes a Hugging Face model, or its trainer, use gradbook's kernels."""

from gradbook.hf import stored  # noqa: F401  (it sets how a patched model is pickled)
from gradbook.hf.core.record import FusionLostError, FusionLostWarning
from gradbook.hf.head.logits import LogitsUnavailableError
from gradbook.hf.head.own_loop import ModelHead, model_head
from gradbook.hf.linear.loading import load_in_4bit
from gradbook.hf.memory.budget import MemoryPlan
from gradbook.hf.patching import patch
from gradbook.hf.report import Finding, Patch
from gradbook.hf.trainers.trainer import patch_trainer

__all__ = [
    "Finding",
    "FusionLostError",
    "FusionLostWarning",
    "LogitsUnavailableError",
    "MemoryPlan",
    "ModelHead",
    "Patch",
    "load_in_4bit",
    "model_head",
    "patch",
    "patch_trainer",
]
