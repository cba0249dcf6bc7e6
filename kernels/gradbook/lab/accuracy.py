"""Another name for `gradbook.measure.accuracy`."""

from gradbook.measure.accuracy import *  # noqa: F403
