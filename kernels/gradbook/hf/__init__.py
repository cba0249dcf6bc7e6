"""One line that makes a Hugging Face model train with gradbook's kernels."""

from gradbook.hf.logits import LogitsUnavailableError
from gradbook.hf.patching import Finding, Patch, patch

__all__ = ["Finding", "LogitsUnavailableError", "Patch", "patch"]
