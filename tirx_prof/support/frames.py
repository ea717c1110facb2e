"""Places in a kernel's Python source, in a form that can be saved and shown elsewhere."""

import functools
import linecache
import re
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

_LONGEST_TEXT = 160
_STRING_OR_COMMENT = re.compile(r"""#.*|".*?"|'[^']*'""")
_full_paths: dict[str, str] = {}


@dataclass(frozen=True)
class Frame:
    """A statement. `file` is relative to the working folder or the import path, if it can be."""

    file: str
    line: int
    text: str

    def __str__(self) -> str:
        return f"{Path(self.file).name}:{self.line}"


@dataclass(frozen=True)
class Source:
    """A file that frames point into."""

    file: str
    text: str


@functools.lru_cache(maxsize=1 << 14)
def _statement_text(lines: tuple[str, ...]) -> str:
    words: list[str] = []
    for line in lines:
        words += line.partition("  # ")[0].split()
        if words and words[-1].endswith(":"):  # the head of a block stands for all of it
            break
    text = " ".join(words).replace("( ", "(").replace(", )", ")").replace(" )", ")")
    return text if len(text) <= _LONGEST_TEXT else text[: _LONGEST_TEXT - 3] + "..."


def frame_at(path: str, line: int, end_line: int) -> Frame:
    """The statement on these lines of a file, or of a notebook's cell."""
    lines = linecache.getlines(path)[line - 1 : line + 20]
    count = end_line - line + 1
    # A line tracer knows only the first line of a call.
    while 0 < count < len(lines) and _has_open_bracket("".join(lines[:count])):
        count += 1
    return Frame(_short_path(path), line, _statement_text(tuple(lines[:count])))


def _has_open_bracket(text: str) -> bool:
    code = _STRING_OR_COMMENT.sub("", text)
    return code.count("(") > code.count(")")


def full_path(frame: Frame) -> str:
    """Where the file of a frame that this process made is."""
    return _full_paths[frame.file]


def sources_of(frames: Iterable[Frame]) -> tuple[Source, ...]:
    """The text of those frames' files, where it can be read."""
    files = dict.fromkeys(frame.file for frame in frames)
    texts = {file: "".join(linecache.getlines(_full_paths.get(file, file))) for file in files}
    return tuple(Source(file, text) for file, text in texts.items() if text)


@functools.cache
def _short_path(path: str) -> str:
    whole = Path(path).absolute()
    roots = [Path(root).absolute() for root in ("", *sys.path, str(Path(__file__).parents[2]))]
    inside = [str(whole.relative_to(root)) for root in roots if whole.is_relative_to(root)]
    full = str(whole) if whole.is_file() else path
    # Two files can have one relative name, such as kernel.py under two import roots.
    names = [*sorted(inside, key=len), full]
    return next(name for name in names if _full_paths.setdefault(name, full) == full)
