"""From a sample's offset to its SASS, its CUDA, its Python and its region."""

import collections
import dataclasses
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from tirx_prof.codegen.cubin import disassemble, kernel_code
from tirx_prof.codegen.errors import Error
from tirx_prof.codegen.frames import frame_at
from tirx_prof.readings.samples import Instruction

if TYPE_CHECKING:
    from tirx_prof.codegen.artifact import Artifact

_NOT_ISSUED = "_not_issued"
_LONGEST_CUDA = 200


def attribute(
    symbol: str,
    counts: Mapping[int, collections.Counter[str]],
    cubin: bytes | None,
    builds: Sequence["Artifact"],
) -> tuple[tuple[Instruction, ...], str | None]:
    """A function's sampled instructions, and why less is known of them than could be.

    The source is that of the first of `builds` whose code is that in `cubin`, the one that ran.
    Failing that, it is what the cubin's own line information says.
    """
    instructions = [_unplaced(offset, reasons) for offset, reasons in sorted(counts.items())]
    if cubin is None:
        return tuple(instructions), "CUPTI did not show its cubin"
    try:
        listing, code = disassemble(cubin, symbol), kernel_code(cubin).get(symbol)
        build = next((b for b in builds if kernel_code(b.cubin).get(symbol, b"") == code), None)
        for index, instruction in enumerate(instructions):
            if sass := listing.get(instruction.offset):
                places = () if build else sass.places
                frames = tuple(frame_at(file, line, line) for file, line in places)
                instructions[index] = dataclasses.replace(
                    instruction, sass=sass.text, frames=frames
                )
        if build:
            instructions = _with_source(instructions, build, symbol)
    except Error as error:
        return tuple(instructions), str(error).splitlines()[0]
    return tuple(instructions), None


def _unplaced(offset: int, reasons: collections.Counter[str]) -> Instruction:
    """CUPTI counts a sample under its reason, and again with a suffix if no warp issued."""
    ranked = reasons.most_common()
    return Instruction(
        offset,
        {reason: count for reason, count in ranked if not reason.endswith(_NOT_ISSUED)},
        {r.removesuffix(_NOT_ISSUED): count for r, count in ranked if r.endswith(_NOT_ISSUED)},
    )


def _with_source(
    instructions: Sequence[Instruction], build: "Artifact", kernel: str
) -> list[Instruction]:
    numbers, lines = build.cuda_lines(kernel), build.cuda.split("\n")

    def placed(instruction: Instruction) -> Instruction:
        if (number := numbers.get(instruction.offset)) is None:
            return instruction
        origin = build.origins.get(number)
        return dataclasses.replace(
            instruction,
            cuda_line=number,
            cuda=lines[number - 1].strip()[:_LONGEST_CUDA],
            frames=origin.frames if origin else (),
            regions=origin.regions if origin else (),
        )

    return [placed(instruction) for instruction in instructions]
