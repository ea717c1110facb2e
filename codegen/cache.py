"""A disk cache of compiler output and of whole builds, with a size limit.

An entry is one zip file that appears by rename, so processes need no lock, and one that is
killed leaves no entry. The zip's checksums turn a damaged entry into a miss.
"""

import contextlib
import contextvars
import hashlib
import json
import math
import os
import re
import tempfile
import time
import warnings
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from tirx_prof.support.errors import CompileWarning, Error
from tirx_prof.support.files import PARTIAL_SUFFIX, replacing

CACHE_VARIABLE, LIMIT_VARIABLE = "TIRX_PROF_CACHE", "TIRX_PROF_CACHE_MIB"
TUNING_FOLDER = "tuning"
_DEFAULT_LIMIT_MIB = 2048
# The folder may hold other files too, which are never counted or deleted.
_BUILD = re.compile(r"[0-9a-f]{32}\.zip|failed-[0-9a-f]{8}-kernel\.\w+")
_TUNING = re.compile(r".*-[0-9a-f]{32}\.json")
_ABANDONED_AFTER_S = 3600
_temporary: contextvars.ContextVar[Path | None] = contextvars.ContextVar("cache", default=None)


def cache_folder() -> Path:
    """The cache's folder, which is safe to delete at any time."""
    if temporary := _temporary.get():
        return temporary
    base = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    folder = Path(os.environ.get(CACHE_VARIABLE) or Path(base, "tirx-prof"))
    try:
        return folder.expanduser()
    except RuntimeError:
        raise Error(
            f"the cache {folder} has an unknown home folder; set {CACHE_VARIABLE}"
        ) from None


@contextlib.contextmanager
def temporary_cache() -> Iterator[None]:
    """Within the block, this thread has an empty cache, which is deleted afterwards."""
    with tempfile.TemporaryDirectory(prefix="tirx-prof-") as folder:
        token = _temporary.set(Path(folder))
        try:
            yield
        finally:
            _temporary.reset(token)


def cache_key(*parts: object) -> str:
    """A hash of the parts, which must be everything that decides the output."""
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:32]


def load(key: str, names: Sequence[str]) -> dict[str, bytes] | None:
    """The named files of an entry, or None."""
    path = cache_folder() / f"{key}.zip"
    try:
        with zipfile.ZipFile(path) as entry:
            files = {name: entry.read(name) for name in names}
    except (OSError, EOFError, KeyError, ValueError, RuntimeError, zipfile.BadZipFile, zlib.error):
        return None
    with contextlib.suppress(OSError):  # a cache may be read-only
        os.utime(path)
    return files


def store(key: str, files: Mapping[str, bytes]) -> None:
    """Keep an entry, and drop those that were used longest ago until the limit is met.

    A cache that cannot be written costs time, so it only warns.
    """
    folder, limit = cache_folder(), size_limit()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with (
            replacing(folder / f"{key}.zip") as scratch,
            zipfile.ZipFile(scratch, "w", zipfile.ZIP_DEFLATED) as entry,
        ):
            for name, content in files.items():
                entry.writestr(name, content)
    except (OSError, Error) as error:
        message = f"builds are not cached ({error}); set {CACHE_VARIABLE} to a writable folder"
        warnings.warn(message, CompileWarning, stacklevel=2)
        return
    for partial in folder.glob(f".*.zip.*{PARTIAL_SUFFIX}"):
        with contextlib.suppress(OSError):
            if time.time() - partial.stat().st_mtime > _ABANDONED_AFTER_S:
                partial.unlink()
    for path, found in sorted(build_files().items(), key=lambda it: -it[1].st_mtime_ns):
        limit -= found.st_size
        if limit < 0:
            with contextlib.suppress(OSError):
                path.unlink()


def size_limit() -> int:
    """The most bytes that the builds may take. Raises an `Error` for a bad setting."""
    setting = os.environ.get(LIMIT_VARIABLE, "").strip() or str(_DEFAULT_LIMIT_MIB)
    with contextlib.suppress(ValueError):
        if 0 <= float(setting) < math.inf:
            return int(float(setting) * (1 << 20))
    raise Error(f"{LIMIT_VARIABLE} is a number of MiB, such as 500, not {setting!r}")


def build_files() -> dict[Path, os.stat_result]:
    """The entries, and the sources that were kept of failed builds."""
    return _files(cache_folder(), _BUILD)


def tuning_files() -> dict[Path, os.stat_result]:
    """The kept results of searches. They took GPU time, so the limit does not apply to them."""
    return _files(cache_folder() / TUNING_FOLDER, _TUNING)


def delete(paths: Iterable[Path]) -> None:
    """Delete files, or raise an `Error` that says why one stays."""
    for path in paths:
        try:
            path.unlink(missing_ok=True)
        except OSError as error:
            raise Error(f"cannot delete {path}: {error.strerror}") from None


def _files(folder: Path, pattern: re.Pattern[str]) -> dict[Path, os.stat_result]:
    found = {}
    for path in folder.glob("*"):
        if pattern.fullmatch(path.name):
            with contextlib.suppress(FileNotFoundError):  # another process has dropped it
                found[path] = path.stat()
    return found
