"""Pickling for a worker: lambdas, a script's or a notebook's functions, and their source."""

import io
import linecache
import marshal
import pickle
import types
from typing import Any

import cloudpickle

from tirx_prof.support.errors import BenchError


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Keeps the file names of code, by which TVMScript finds a kernel's source."""

    files: set[str]

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, types.CodeType):
            self.files.add(value.co_filename)
            return marshal.loads, (marshal.dumps(value),)
        return super().reducer_override(value)


def pack(value: Any, what: str) -> bytes:
    """Pickle a value with the source of its code, which another machine lacks.

    Raises:
        BenchError: It cannot be pickled; the message calls it `what`.
    """
    packed = io.BytesIO()
    pickler = _Pickler(packed)
    pickler.files = set()
    try:
        pickler.dump(value)
    except Exception as error:  # each type refuses in its own way
        raise BenchError(f"{what} cannot be sent to another process: {error}") from None
    sources = {name: linecache.getlines(name) for name in sorted(pickler.files)}
    return pickle.dumps((sources, packed.getvalue()))


def unpack(packed: bytes) -> Any:
    """The value that `pack` was given."""
    sources, value = pickle.loads(packed)
    for name, lines in sources.items():
        if lines:
            linecache.cache[name] = (sum(map(len, lines)), None, lines, name)
    return pickle.loads(value)
