"""Checks of a whole kernel for mistakes in its use of the building blocks.

Each block notes the statements that it emits as events, and the rules read those once TVMScript has
parsed the function. They emit nothing, and report only what holds whichever way the conditions that
are decided at run time may go.
"""

from tirx_prof.kernels.hopper.checks.events import Bound, Kind, Ring, refusal, warn
from tirx_prof.kernels.hopper.checks.record import is_on_device, noted, require_uncommitted

__all__ = [
    "Bound",
    "Kind",
    "Ring",
    "is_on_device",
    "noted",
    "refusal",
    "require_uncommitted",
    "warn",
]
