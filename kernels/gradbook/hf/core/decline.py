"""The one way to say why the model's own code must run."""

import logging


class Decline(Exception):
    """A reason not to use an op, `pack` or `replay`. A probe raises one, and a check returns one or None.

    Attributes:
        warns: Whether the user has lost something for good, and should be told. A reason that lies in one
            batch, or in the model's own code, is only reported.
        passing: Whether it may no longer hold once the layer is called, as when FSDP gathers a weight.
    """

    def __init__(self, text: str, warns: bool = True, passing: bool = False) -> None:
        self.text = text
        self.warns = warns
        self.passing = passing

    def __str__(self) -> str:
        return self.text

    def copy(self) -> "Decline":
        """Keep or raise a copy: one that has been raised holds its traceback, and with that the model."""
        return Decline(self.text, self.warns, self.passing)


REPLACED = Decline("another library has replaced its forward")
EVALUATING = Decline(
    "the model is trained in evaluation mode, as from_pretrained leaves it; call model.train()"
)
MORE_INPUTS = Decline("it is given more than one input", warns=False)


def crashed(error: Exception, text: str = "its code does not run in the probe") -> Decline:
    """The reason for an error in a probe. That error is about a hollow module, so it is only logged."""
    logging.getLogger("gradbook").debug(text, exc_info=error)
    return Decline(text)
