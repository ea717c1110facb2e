"""The autotuner: it builds configs in parallel, checks and times each, and keeps the results."""

from tirx_prof.tuning.api import Tuned, autotune, screen
from tirx_prof.tuning.results import Trial, Tuning, load_tuning

__all__ = ["Trial", "Tuned", "Tuning", "autotune", "load_tuning", "screen"]
