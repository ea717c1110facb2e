"""From a sample's offset to its SASS, its CUDA, its Python and its region."""

import collections
import re
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Protocol

from tirx_prof.capture.instructions import Instruction, Stalls
from tirx_prof.codegen.cubin import Sass, disassemble, kernel_code
from tirx_prof.support.errors import Error
from tirx_prof.support.frames import frame_at

if TYPE_CHECKING:
    from tirx_prof.codegen.lines import Origin

_NOT_ISSUED = "_not_issued"
_LONGEST_CUDA = 200
_INSTRUCTION_BYTES = 16
_BARRIER = re.compile(r"\bBAR\.(SYNC|RED)|UCGABAR_WAIT")
_WGMMA = re.compile(r"GMMA|WARPGROUP\.DEPBAR")
_COPY_WAIT = "DEPBAR.LE SB"
_MOST_RUN_AHEAD = 8


class Mappable(Protocol):
    """A build whose instructions can be traced to its source, such as an `Artifact`."""

    @property
    def cubin(self) -> bytes:
        """Its machine code."""

    @property
    def cuda(self) -> str:
        """Its generated source."""

    @property
    def origins(self) -> Mapping[int, "Origin"]:
        """The statement behind each line of `cuda`."""

    def cuda_lines(self, kernel: str) -> Mapping[int, int]:
        """The line of `cuda` behind each of a kernel's instructions, by its offset."""


def attribute(
    symbol: str,
    counts: Mapping[int, Stalls],
    cubin: bytes | None,
    builds: Sequence[Mappable],
) -> tuple[tuple[Instruction, ...], str | None]:
    """A function's sampled instructions, and why less is known of them than could be.

    The source is that of the first of `builds` whose code is that in `cubin`, the one that ran.
    Failing that, it is what the cubin's own line information says.
    """
    listing: Mapping[int, Sass] = {}
    build, why = None, None
    try:
        if cubin is None:
            raise Error("CUPTI did not show its cubin")
        listing, code = disassemble(cubin, symbol), kernel_code(cubin).get(symbol)
        if not counts.keys() <= listing.keys():
            listing = {}
            raise Error("its cubin does not hold the code that ran, as with cuBLAS's nvjet kernels")
        build = next((b for b in builds if kernel_code(b.cubin).get(symbol, b"") == code), None)
        numbers = build.cuda_lines(symbol) if build else {}
        origins = build.origins if build else {}
    except Error as error:
        numbers, origins, why = {}, {}, str(error).splitlines()[0]
    lines = build.cuda.split("\n") if build else []
    instructions = []
    for offset, reasons in sorted(_blame_barriers(counts, listing).items()):
        sass, number = listing.get(offset), numbers.get(offset)
        places = sass.places if sass and not build else ()
        origin = origins.get(number or 0)
        ranked = reasons.most_common()
        instructions.append(
            Instruction(
                offset,
                # CUPTI counts a sample under its reason, and again with a suffix if no warp issued.
                {r: n for r, n in ranked if not r.endswith(_NOT_ISSUED)},
                {r.removesuffix(_NOT_ISSUED): n for r, n in ranked if r.endswith(_NOT_ISSUED)},
                sass=sass.text if sass else None,
                cuda_line=number,
                cuda=lines[number - 1].strip()[:_LONGEST_CUDA] if number else None,
                frames=origin.frames if origin else tuple(frame_at(f, n, n) for f, n in places),
                regions=origin.regions if origin else (),
            )
        )
    return tuple(instructions), why


def _blame_barriers(counts: Mapping[int, Stalls], listing: Mapping[int, Sass]) -> dict[int, Stalls]:
    """A warp that waits at a barrier or for cp.async is seen an instruction or a few after it."""
    moved: dict[int, Stalls] = collections.defaultdict(Stalls)
    for offset, reasons in counts.items():
        causes, before = {"barrier": _barrier_before(offset, listing)}, offset - _INSTRUCTION_BYTES
        if before in listing and _COPY_WAIT in listing[before].text:
            causes["long_scoreboard"] = before
        for reason, count in reasons.items():
            moved[causes.get(reason.removesuffix(_NOT_ISSUED), offset)][reason] += count
    return moved


def _barrier_before(offset: int, listing: Mapping[int, Sass]) -> int:
    """`offset` itself if there is none, or if the wait may be for a wgmma, which reads the same."""
    for distance in range(_MOST_RUN_AHEAD + 1):
        before = offset - distance * _INSTRUCTION_BYTES
        if before not in listing or _WGMMA.search(listing[before].text):
            break
        if distance and _BARRIER.search(listing[before].text):
            return before
    return offset
