"""The probes' CUDA, with the constants of the record layouts in front."""

import functools
from importlib import resources

from tirx_prof.capture import layouts

_SCALARS = (
    "BEGIN",
    "END",
    "INSTANT",
    "FINALIZE",
    "KIND_BITS",
    "TAG_BITS",
    "TVM_LANE_BITS",
    "OVERFLOW_EVENT",
    "PACKET_FIELDS",
    "PACKET_WORDS",
    "LAYOUT_BITS",
    "MBARRIER_SHIFT",
    "SYNC_LAYOUT",
    "CONTROL_PACKETS",
    "END_SM_SHIFT",
    "ROLE_SHIFT",
    "HANG_LINES",
    "HEADER_WORDS",
    "PREFIX_WORDS",
)


@functools.cache
def device_code(file_name: str) -> str:
    """One of this folder's .cuh files, safe to emit several times in one module."""
    text = resources.files(__package__).joinpath(file_name).read_text(encoding="utf-8")
    constants = (
        {name: getattr(layouts, name) for name in _SCALARS}
        | {f"HEADER_{word.name}": word.value for word in layouts.Header}
        | {f"HANG_{word.name}": word.value for word in layouts.Hang}
        | {"HANG_WORDS": len(layouts.Hang)}
    )
    definitions = ", ".join(f"{name} = {value}" for name, value in constants.items())
    return _once(
        "layouts", f"namespace tirx_prof {{\nconstexpr uint32_t {definitions};\n}}\n"
    ) + _once(file_name.removesuffix(".cuh"), text)


def _once(name: str, text: str) -> str:
    guard = f"TIRX_PROF_{name.upper()}"
    # The code before ours can be a user's, and need not end its last line.
    return f"\n#ifndef {guard}\n#define {guard}\n{text}#endif\n"
