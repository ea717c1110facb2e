"""From generated CUDA back to the Python behind it.

TVM's code generator drops spans. So a copy of the kernel gets a call before each statement, and its
CUDA is laid beside the real one. That copy is never compiled, so it cannot change an instruction.
"""

import bisect
import difflib
import functools
import linecache
import re
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from tirx_prof.codegen import ir
from tirx_prof.codegen.callback import generate_cuda
from tirx_prof.codegen.compiler import SOURCE_NAME, Compilation, reassemble
from tirx_prof.codegen.cubin import disassemble
from tirx_prof.codegen.ir import IRModule, Stmt, is_entry
from tirx_prof.support.files import write_text
from tirx_prof.support.frames import Frame, full_path

_TAG = "tirx_prof_line"
_TAG_LINE = re.compile(rf"\s*{_TAG}\((\d+)\);")
_LOCATION = re.compile(r"\s*\.loc\s+(\d+ \d+ \d+)(?:.*\binlined_at (\d+ \d+ \d+))?")
_FILE = re.compile(r'^\s*\.file\s+(\d+)\s+"(.*?)"', re.MULTILINE)


@dataclass(frozen=True)
class Origin:
    """Where a statement came from: its frames from the kernel inwards, and its regions."""

    frames: tuple[Frame, ...]
    regions: tuple[str, ...] = ()


@dataclass(frozen=True)
class Tagged:
    """A module in which call number i stands before a statement from `origins[i]`."""

    module: IRModule
    origins: Sequence[Origin]


def tag_statements(
    module: IRModule, regions_of: Callable[[Stmt], tuple[str, ...] | None] = lambda _: ()
) -> Tagged:
    """A copy of a module with a numbered call before each device statement.

    `regions_of` sees each statement in the order of the source, and gives None to skip one.
    """
    origins: list[Origin] = []

    def visit(statement: Stmt, on_device: bool, in_vector: bool) -> Stmt:
        regions, frames = regions_of(statement), ir.frames(statement)
        is_code = not (
            isinstance(statement, ir.SeqStmt | ir.AttrStmt) or ir.is_thread_id(statement)
        )
        # TVM would not vectorise a loop with a call in it, so its tag stands for its body.
        is_vector = getattr(statement, "kind", None) == ir.ForKind.VECTORIZED
        if is_vector and not isinstance(body := ir.blocks_of(statement)[0], ir.SeqStmt):
            frames = ir.frames(body) or frames
        tags = []
        if on_device and is_code and frames and regions is not None and not in_vector:
            tags = [ir.Evaluate(ir.device_call(_TAG, len(origins), source=""))]
            origins.append(Origin(frames, regions))
        on_device |= is_entry(statement)
        in_vector |= is_vector
        blocks = [visit(block, on_device, in_vector) for block in ir.blocks_of(statement)]
        return ir.sequence(*tags, ir.with_blocks(statement, blocks))

    tagged = ir.map_functions(module, lambda _, f: visit(f.body, False, False))
    return Tagged(tagged, origins)


def map_lines(cuda: str, tagged: Tagged, arch: str) -> dict[int, Origin]:
    """The origin of each line of `cuda` that has one, by its number."""
    return match_lines(cuda, generate_cuda(tagged.module, arch), tagged)


def match_lines(cuda: str, tagged_cuda: str, tagged: Tagged) -> dict[int, Origin]:
    """`map_lines`, given the CUDA of the tagged module."""
    texts: list[str] = []
    origins: list[Origin | None] = []
    current: Origin | None = None
    openers: dict[int, Origin | None] = {}
    for line in tagged_cuda.split("\n"):
        if tag := _TAG_LINE.fullmatch(line):
            current = tagged.origins[int(tag[1])]
            continue
        indent = len(line) - len(line.lstrip())
        if line[indent:].startswith("}"):
            current = openers.get(indent) if indent else None
        openers[indent] = current
        texts.append(line)
        origins.append(current)
    lines = cuda.split("\n")
    if texts == lines:
        return {index + 1: origin for index, origin in enumerate(origins) if origin}
    # The calls have changed what TVM folds away or how it numbers names.
    before, after = ([re.sub(r"(?<=[_v])\d+", "", t).strip() for t in ts] for ts in (texts, lines))
    return {
        second + step + 1: origin
        for first, second, size in difflib.SequenceMatcher(
            None, before, after
        ).get_matching_blocks()
        for step in range(size)
        if (origin := origins[first + step])
    }


def instruction_lines(lined: Compilation, kernel: str) -> dict[int, int]:
    """The CUDA line of each instruction by its offset, after `point_at_python` without origins."""
    listing = disassemble(lined.cubin, kernel)
    numbers = {
        offset: sass.places[0][1]
        for offset, sass in listing.items()
        if sass.places and sass.places[0][0].endswith(SOURCE_NAME)
    }
    # ptxas gives a wgmma no line of its own, so it seems to belong to whatever was scheduled just
    # before it. The instructions that set up its operands do have its line.
    mma_lines = {at[1] for line, at in _located(lined.ptx) if at and "wgmma.mma_async" in line}
    known = [offset for offset, number in numbers.items() if number in mma_lines]
    for offset in (o for o, sass in listing.items() if known and "GMMA." in sass.text):
        numbers[offset] = numbers[known[max(bisect.bisect_right(known, offset) - 1, 0)]]
    return numbers


def point_at_python(compilation: Compilation, origins: Mapping[int, Origin]) -> Compilation:
    """A build with line information that points at Python where `origins` can say, or else CUDA.

    No line of an inlined function is left: ptxas would give all neighbours on one such line, as the
    retries of mbarrier waits are, to the first caller.
    """
    files = {int(number): name for number, name in _FILE.findall(compilation.ptx)}
    numbers: dict[str, int] = {}
    lines = []
    for line, at in _located(compilation.ptx):
        if not (at and _LOCATION.match(line)):
            lines.append(line)
            continue
        file, number = at
        if files[file].endswith(SOURCE_NAME) and number in origins:
            frame = origins[number].frames[-1]
            file = numbers.setdefault(full_path(frame), max(files) + 1 + len(numbers))
            number = frame.line
        lines.append(f"\t.loc\t{file} {number} 1")
    lines += [f'\t.file\t{number} "{_nameable(path)}"' for path, number in numbers.items()]
    return reassemble(compilation, "\n".join([*lines, ""]))


def _located(ptx: str) -> Iterator[tuple[str, tuple[int, int] | None]]:
    """Each line with the file and line of the outermost function that it was inlined into."""
    outermost: dict[str, str] = {}
    at = None
    for line in ptx.split("\n"):
        if location := _LOCATION.match(line):
            here, caller = location.groups()
            outermost[here] = outermost.get(caller, caller) if caller else here
            file, number, _ = map(int, outermost[here].split())
            at = (file, number)
        yield line, at


@functools.cache
def _nameable(path: str) -> str:
    """A path that PTX can name: the file itself, or a copy of an oddly named file or a cell."""
    if Path(path).is_file() and re.fullmatch(r"[ !#-\[\]-~]+", path):
        return path
    copy = Path(
        tempfile.mkdtemp(prefix="tirx-prof-"), re.sub(r"[^A-Za-z0-9.]", "_", Path(path).name)
    )
    write_text(copy, "".join(linecache.getlines(path)))
    return str(copy)
