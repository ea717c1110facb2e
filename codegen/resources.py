"""What a kernel takes of an SM, read from the log of `ptxas -v`."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from tirx_prof.codegen.arch import limits
from tirx_prof.support.integers import round_up


@dataclass(frozen=True)
class KernelResources:
    """One kernel's registers, shared memory and spills; None where only the launch decides.

    An instrumented build has the plain one as its `baseline`, and warns only of what it adds.
    """

    name: str
    arch: str
    registers: int
    static_shared_bytes: int
    stack_bytes: int
    spill_store_bytes: int
    spill_load_bytes: int
    performance_notes: tuple[str, ...] = ()
    dynamic_shared_bytes: int | None = None
    threads: int | None = None
    baseline: "KernelResources | None" = field(default=None, repr=False)

    @property
    def shared_bytes(self) -> int:
        """Static and, where known, dynamic shared memory of a block."""
        return self.static_shared_bytes + (self.dynamic_shared_bytes or 0)

    @property
    def blocks_per_sm(self) -> int | None:
        """How many blocks fit on an SM at once."""
        sm = limits(self.arch)
        if sm is None or self.threads is None or self.dynamic_shared_bytes is None:
            return None
        return sm.blocks_per_sm(self.threads, self.registers, self.shared_bytes)

    @property
    def array_bytes(self) -> int:
        """The least local memory of a thread that does not hold spills."""
        # Each slot of a spill is stored to at least once, and the frame is rounded up to 8 bytes.
        return max(self.stack_bytes - round_up(self.spill_store_bytes, 8), 0)

    @property
    def warnings(self) -> list[str]:
        """Plain words for what ptxas did that costs speed."""
        found = self._own_costs() if self.baseline is None else self._added_costs(self.baseline)
        return [f"{self.name}: {cost}" for cost in found]

    def _own_costs(self) -> Iterator[str]:
        yield from self.performance_notes
        if self.spill_store_bytes or self.spill_load_bytes:
            yield (
                f"ptxas spills registers to local memory ({self.spill_store_bytes} bytes stored, "
                f"{self.spill_load_bytes} loaded): more values are live than the thread's "
                "registers hold; use smaller tiles or fewer threads"
            )
        if self.array_bytes:
            yield (
                f"ptxas keeps {self.array_bytes} bytes a thread in local memory (LDL and STL): an "
                "array whose index is not constant, or the arguments of a call such as printf; "
                "unroll the loops that index the array, or put it in shared memory"
            )

    def _added_costs(self, plain: "KernelResources") -> Iterator[str]:
        for note in (it for it in self.performance_notes if it not in plain.performance_notes):
            yield f"only with instrumentation, {note}"
        if self.spill_store_bytes > plain.spill_store_bytes:
            yield (
                f"the instrumentation makes ptxas spill {self.spill_store_bytes} bytes, where the "
                f"kernel itself spills {plain.spill_store_bytes}: the probes need registers that "
                f"it has not left free at {plain.registers} a thread, or in a role that has fewer. "
                "That slows this build, and is no fault of the kernel. The other mode, or fewer "
                "regions, may avoid it"
            )

    def __str__(self) -> str:
        dynamic = self.dynamic_shared_bytes
        parts = [
            f"{self.registers} registers",
            f"shared memory {self.static_shared_bytes} B static"
            + ("" if dynamic is None else f" + {dynamic} B dynamic"),
            f"stack {self.stack_bytes} B",
            f"spills {self.spill_store_bytes} B stored, {self.spill_load_bytes} B loaded",
        ]
        if self.blocks_per_sm is not None:
            parts.append(f"{self.blocks_per_sm} x {self.threads} threads per SM")
        return f"{self.name}: {'; '.join(parts)}"


class Resources(Mapping[str, KernelResources]):
    """The resources of a module's kernels, by name. Its `main` or only one's are attributes too."""

    def __init__(self, kernels: Mapping[str, KernelResources]) -> None:
        self._kernels = dict(sorted(kernels.items()))
        self.main: str | None = None

    def __getitem__(self, name: str) -> KernelResources:
        return self._kernels[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._kernels)

    def __len__(self) -> int:
        return len(self._kernels)

    def __getattr__(self, name: str) -> object:
        if name.startswith("_"):
            raise AttributeError(name)
        if self.main is not None:
            return getattr(self[self.main], name)
        if len(self) != 1:
            raise AttributeError(f"there are {len(self)} kernels; write resources[kernel].{name}")
        return getattr(next(iter(self.values())), name)

    @property
    def warnings(self) -> list[str]:
        """The warnings of all kernels."""
        return [warning for kernel in self.values() for warning in kernel.warnings]

    def __str__(self) -> str:
        return "\n".join([*map(str, self.values()), *(f"warning: {w}" for w in self.warnings)])

    __repr__ = __str__


def parse_ptxas_log(log: str, arch: str) -> Resources:
    """The resources of each entry function in the log."""
    sections = re.split(r"Compiling entry function '([^']+)'", log)
    kernels = {}
    for name, text in zip(sections[1::2], sections[2::2], strict=True):
        kernels[name] = KernelResources(
            name=name,
            arch=arch,
            registers=_number(r"Used (\d+) registers", text),
            static_shared_bytes=_number(r"(\d+) bytes smem", text),
            stack_bytes=_number(r"(\d+) bytes stack frame", text),
            spill_store_bytes=_number(r"(\d+) bytes spill stores", text),
            spill_load_bytes=_number(r"(\d+) bytes spill loads", text),
            performance_notes=_performance_notes(log, name),
        )
    return Resources(kernels)


def _number(pattern: str, text: str) -> int:
    match = re.search(pattern, text)
    return int(match[1]) if match else 0


def _performance_notes(log: str, kernel: str) -> tuple[str, ...]:
    notes = []
    for note in re.findall(r"Potential Performance Loss: (.*)", log):
        named = re.search(r" (?:in|for) (?:the )?function '([^']+)'", note)
        if named and named[1] != kernel:
            continue
        cause = (note.replace(named[0], "") if named else note).strip(" .")
        if "serialized" in cause:
            reason = cause.partition("serialized")[2].strip()
            cause = f"ptxas serialised wgmma, so each MMA waits for the last one, {reason}"
        notes.append(cause)
    return tuple(dict.fromkeys(notes))
