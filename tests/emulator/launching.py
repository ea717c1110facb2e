"""Hands a kernel's PTX and arguments to the emulator, where TVM would hand them to the driver."""

import ctypes
import functools
import random
import re
import struct
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import tvm_ffi

from tirx_prof.codegen import cache
from tirx_prof.ptx.parser import Entry, integer
from tirx_prof.support.integers import round_up

SPECIAL = ("0", "_", "%tid.x", "%ctaid.x", "%cluster_ctarank", "%laneid", "%ntid.x", "%nctaid.x")
SM_COUNT = 4
_UNWRITTEN = 2**64 - 1  # NaN in any float
_MOST_SHARED_BYTES = 228 * 1024
_TYPE = re.compile(r"\.(bf|[bsuf])(8|16|32|64)(?:x2)?\b|\.(e4m3)")
schedules = random.Random(0)


class EmulatorError(AssertionError):
    """A kernel did what a GPU would not run, or would not run right every time."""


@functools.cache
def _library():
    folder = Path(__file__).parent
    key = cache.cache_key([it.read_text() for it in sorted(folder.glob("*.[hc]*"))])
    with tempfile.TemporaryDirectory() as name:
        path = Path(name, "emulator.so")
        if kept := cache.load(key, (path.name,)):
            path.write_bytes(kept[path.name])
        else:
            flags = [
                "-std=c++20",
                "-O3",
                "-fwrapv",
                "-fno-strict-aliasing",
                "-w",
                "-shared",
                "-fPIC",
            ]
            subprocess.run(["g++", *flags, folder / "scheduler.cc", "-o", path], check=True)
            cache.store(key, {path.name: path.read_bytes()})
        library = ctypes.CDLL(str(path))
    library.launch.restype = ctypes.c_char_p
    return library


def encode_tensor_map(handle, dtype, rank, base, *rest):
    """Stands for cuTensorMapEncodeTiled, and refuses what it refuses."""
    size, swizzle = tvm_ffi.dtype(dtype).itemsize, rest[-3]
    shape, strides, box = rest[:rank], rest[rank : 2 * rank - 1], rest[2 * rank - 1 : 3 * rank - 1]
    assert base.value % 16 == 0, base
    assert all(0 < it < 2**32 for it in shape), shape
    assert all(0 <= it < 2**40 and it % 16 == 0 for it in strides), strides
    assert all(0 < it <= 256 for it in box), box
    assert box[0] * size % 16 == 0, box
    assert not swizzle or box[0] * size == 16 << swizzle, box
    ones = (1,) * (5 - rank)
    fields = base.value, size, *strides, *ones, *shape, *ones, *box, *ones, size, 16 << swizzle
    encoded = struct.pack("6Q12I", *fields)
    ctypes.memmove(handle, encoded, len(encoded))


class Kernel:
    """A kernel that takes its parameters, and then the extents that TVM's `tags` name."""

    def __init__(self, ptx, name, tags):
        self._entry = entry = Entry(ptx, name)
        self._tags, self._offsets = tags, {}
        self._parameters = np.zeros(4096, np.uint8)
        shared = sorted(
            (it for it, variable in entry.variables.items() if variable.space == "shared"),
            key=lambda it: not entry.variables[it].size_bytes,
        )
        self._values = dict.fromkeys(SPECIAL, 0)
        self._shared_slots, self._shared_bytes = len(shared), self._lay_out(shared, 1024)
        self._lay_out(entry.parameters, self._parameters.ctypes.data)
        self._values |= entry.labels
        self._slots = {name: slot for slot, name in enumerate(self._values)}
        self._code = "\n".join(map(self._encoded, entry.instructions)).encode()

    def __call__(self, *arguments):
        entry, count = self._entry, len(self._entry.parameters)
        for name, value in zip(entry.parameters, arguments, strict=False):
            size = entry.variables[name].size_bytes
            if size == 128:
                content = ctypes.string_at(value, size)
            elif isinstance(value, float):
                content = struct.pack("f", value)
            else:
                content = ((getattr(value, "value", value) or 0) % 2**64).to_bytes(8, "little")
            ctypes.memmove(self._values[name], content, size)
        extents = dict(zip(self._tags, arguments[count:], strict=True))
        shared_bytes = self._shared_bytes + extents.get("tirx.use_dyn_shared_memory", 0)
        grid = extents["blockIdx.x"], extents.get("clusterCtaIdx.x", 1), extents["threadIdx.x"]
        assert min(grid) > 0, grid
        assert shared_bytes <= _MOST_SHARED_BYTES, shared_bytes
        registers = np.array(list(self._values.values()), np.uint64)
        sizes = np.array([len(registers), self._shared_slots, *grid, shared_bytes, SM_COUNT], "i")
        seed = schedules.getrandbits(31)
        if fault := _library().launch(self._code, registers.ctypes, sizes.ctypes, seed):
            raise EmulatorError(f"{entry.name}: {fault.decode()}")

    def _lay_out(self, names, start):
        for name in names:
            variable = self._entry.variables[name]
            self._values[name] = round_up(start, variable.alignment)
            start = self._values[name] + variable.size_bytes
        return start

    def _slot(self, word):
        if word not in self._slots:
            value = integer(word)
            assert value is not None or self._entry.bits(word), f"{word} is not emulated"
            self._slots[word] = len(self._values)
            self._values[word] = _UNWRITTEN if value is None else value % 2**64
        return self._slots[word]

    def _encoded(self, instruction):
        """The line of an instruction that `Launch::parse` reads."""
        types = [
            "f 8" if fp8 else f"{'h' if kind == 'bf' else kind} {bits}"
            for kind, bits, fp8 in _TYPE.findall(instruction.opcode)
        ] or ["b 1"]
        guard = self._slot(instruction.guard or "0"), instruction.negated or not instruction.guard
        words = [instruction.opcode, instruction.index, *map(int, guard), types[0], types[-1]]
        words.append(len(instruction.operands))
        for operand in instruction.operands:
            parts = re.findall(r"[^\s\[\]{},|+]+", operand)
            parts += ["0"] * (operand[0] == "[" and len(parts) == 1)
            words += [len(parts), *map(self._slot, parts)]
        return " ".join(map(str, words))
