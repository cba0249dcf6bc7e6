"""Another name for `gradbook.measure.results`."""

from gradbook.measure.results import *  # noqa: F403
