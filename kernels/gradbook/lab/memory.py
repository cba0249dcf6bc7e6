"""Another name for `gradbook.measure.memory`."""

from gradbook.measure.memory import *  # noqa: F403
