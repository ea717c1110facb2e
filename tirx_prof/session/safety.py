"""What a kernel's name and its module say of whether it can run again unnoticed."""

import ctypes
import re

from tirx_prof.codegen.cubin import symbols_of
from tirx_prof.cupti.driver import attempt, query
from tirx_prof.session.reach import FORCING, NotReplayableError

_COMMUNICATES = re.compile(r"nccl|nvshmem", re.IGNORECASE)
_HOST_SERVICES = {"vprintf": "printf", "malloc": "malloc", "free": "free"}
# The compiler's literals and tables, and the constants that NVRTC keeps of CUDA's C++ libraries.
_CONSTANT = re.compile(
    r"\$str|__unnamed|__cudart_|_ZN(\d+_INTERNAL_\w+?)?(4cuda|18cooperative_groups)"
)


def check_name(name: str, *, force: bool) -> None:
    """Raise for a kernel of NCCL or NVSHMEM."""
    if (library := _COMMUNICATES.search(name)) and not force:
        raise NotReplayableError(f"it talks to other GPUs through {library[0].upper()}; {FORCING}")


def check_module(cubin: bytes, *, force: bool) -> None:
    """Raise for a module that prints, uses the GPU's heap, or links NCCL or NVSHMEM."""
    for symbol in () if force else symbols_of(cubin):
        check_name(symbol.name, force=force)
        if service := _HOST_SERVICES.get(symbol.name):
            raise NotReplayableError(f"its module calls {service}; {FORCING}")


def variables_of(function: int, cubin: bytes) -> list[range]:
    """The addresses of the `__device__` variables of a function's module, which it may change."""
    found = []
    for it in symbols_of(cubin):
        # The empty objects of CUDA's C++ library have one byte.
        if (
            it.section.startswith(".nv.global")
            and it.size_bytes > 1
            and not _CONSTANT.match(it.name)
        ):
            address, module = ctypes.c_uint64(), query("cuFuncGetModule", function)
            if not attempt(
                "cuModuleGetGlobal_v2", ctypes.byref(address), 0, module, it.name.encode()
            ):
                found.append(range(address.value, address.value + it.size_bytes))
    return found
