"""What packing and replay did in each training step, for the report."""

from collections import Counter

from gradbook.hf.step.packing import Packing


class Log:
    """Counts steps by the reason why each option was not used, or by None if it was."""

    padded_in_a_row = 0  # the latest steps that were not packed

    def __init__(self) -> None:
        self.steps: dict[str, Counter[str | None]] = {"pack": Counter(), "replay": Counter()}
        self.latest: dict[str, str | None] = {}
        self.tokens = self.real = 0

    def note(self, option: str, reason: str | None) -> None:
        self.latest[option] = reason
        self.steps[option][reason] += 1
        if option == "pack":
            self.padded_in_a_row = 0 if reason is None else self.padded_in_a_row + 1

    def note_packed(self, packing: Packing) -> None:
        self.note("pack", None)
        self.tokens, self.real = self.tokens + packing.shape.numel(), self.real + packing.real

    def finding(self, kind: str, captures: int) -> tuple[bool, str]:
        """Whether the latest step used that option, and the story of all steps."""
        steps = self.steps[kind]
        reasons = [(reason, count) for reason, count in steps.most_common() if reason is not None]
        if not steps[None]:
            return False, "; ".join(reason for reason, _ in reasons)
        used = f"{steps[None]:,} of {steps.total():,} steps, "
        if kind == "pack":
            used += f"which were {1 - self.real / self.tokens:.0%} padding"
        else:
            used += f"after {captures} capture{'s' * (captures != 1)}"
        others = [f"not {count:,}, as {reason}" for reason, count in reasons]
        return self.latest[kind] is None, "; ".join([used, *others])
