"""The host's side of a profiled call: a fresh buffer for each launch, and reading it back."""

import contextlib
import contextvars
import ctypes
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import tvm_ffi

from tirx_prof.capture.layouts import HEADER_WORDS, PREFIX_WORDS, Header
from tirx_prof.capture.managed import LaunchBuffer
from tirx_prof.probes.recorders.hangs import hang_log
from tirx_prof.probes.recorders.plan import LAUNCH_FIELDS, LAUNCH_HOOK, KernelPlan
from tirx_prof.probes.recorders.record_buffer import RecordBuffer
from tirx_prof.probes.recorders.sizing import choose_blocks, choose_capacity
from tirx_prof.support.errors import DeviceError, Error, MarkerError, TraceError

_GATHER_WORDS = 1 << 24
_current: contextvars.ContextVar["Collector | None"] = contextvars.ContextVar(
    "collector", default=None
)


@dataclass(frozen=True)
class _Allocation:
    layout: RecordBuffer
    buffer: torch.Tensor
    lanes: torch.Tensor  # a view with a row for each lane
    table: torch.Tensor | None
    fields: dict[str, int]


class Collector:
    """Allocates a record buffer for each launch of a call, while it is `active`."""

    def __init__(
        self,
        plans: Sequence[KernelPlan],
        device: int,
        *,
        blocks: Sequence[int] | None = None,
        max_records: int | None = None,
        expected_records: int = 0,
        hang_timeout_s: float | None = None,
    ) -> None:
        self._hang_timeout_s = hang_timeout_s
        self.finished_ns = 0  # on the host's clock
        self._plans, self._device = plans, torch.device("cuda", device)
        self._blocks, self._max_records, self._expected = blocks, max_records, expected_records
        self._allocations: list[_Allocation] = []
        self._launches = 0
        self._error: Error | None = None

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        """Serve one call. Further ones write over its buffers, which is only good for timing."""
        self._launches, token = 0, _current.set(self)
        try:
            yield
        except Exception:
            if self._error is None:
                raise
            raise type(self._error)(*self._error.args) from None
        finally:
            _current.reset(token)

    @property
    def launches(self) -> int:
        """How many kernels the last call got as far as launching."""
        return self._launches

    def wait(self) -> None:
        """Wait for the GPU; raises a `DeviceError` if a kernel failed."""
        try:
            torch.cuda.synchronize(self._device)
        except RuntimeError as error:
            raise DeviceError(f"the kernel failed: {str(error).splitlines()[0]}") from None
        self.finished_ns = time.time_ns()

    def collect(self) -> list[LaunchBuffer]:
        """Copy each launch's records to the host, after `wait`."""
        return [_fetch(it) for it in self._allocations if len(it.layout.blocks)]

    def answer(self, kernel: int, grid_blocks: int, threads: int) -> dict[str, int]:
        """Where the launch that is about to start puts its records."""
        if self._launches == len(self._allocations):
            try:
                self._allocations.append(self._allocate(self._plans[kernel], grid_blocks, threads))
            except Error as error:
                self._error = error
                raise
        self._launches += 1
        return self._allocations[self._launches - 1].fields

    def _allocate(self, plan: KernelPlan, grid_blocks: int, threads: int) -> _Allocation:
        if torch.cuda.is_current_stream_capturing():
            raise MarkerError("a profiled call waits for its records, so no CUDA graph can hold it")
        device, groups = self._device, plan.groups(threads)
        chosen = choose_blocks(self._blocks, grid_blocks, groups)
        lanes = len(chosen) * groups
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        capacity = choose_capacity(
            plan,
            lanes,
            free_bytes=torch.cuda.mem_get_info(device)[0] + cached,
            max_records=self._max_records,
            expected_records=self._expected,
            earlier_launches=len(self._allocations),
        )
        layout = RecordBuffer(plan, grid_blocks, chosen, groups, capacity)
        try:
            buffer = torch.empty(layout.words, dtype=torch.int64, device=device)
            places = layout.table()
            table = None if places is None else torch.from_numpy(places).to(device)
        except torch.OutOfMemoryError:
            raise TraceError(
                f"no GPU memory is left for the records of {lanes} lanes; record fewer with "
                'blocks= or max_records=, or use mode="summary"'
            ) from None
        # A trace's headers say how much of the rest counts, so only they need clearing.
        rows = buffer[PREFIX_WORDS:].view(layout.shape)
        buffer[:PREFIX_WORDS].zero_()
        rows[:, : None if plan.encoding.sites else HEADER_WORDS].zero_()
        torch.cuda.current_stream(device).synchronize()  # the kernel may run on a stream of TVM's
        fields = layout.fields(buffer.data_ptr(), 0 if table is None else table.data_ptr())
        if self._hang_timeout_s is not None:
            with torch.cuda.device(device):
                fields["hang_log"] = hang_log().ctypes.data
            fields["hang_timeout_ns"] = int(self._hang_timeout_s * 1e9)
        return _Allocation(layout, buffer, rows, table, fields)


def _fetch(allocation: _Allocation) -> LaunchBuffer:
    lanes = allocation.lanes
    headers = lanes[:, :HEADER_WORDS].cpu().numpy()
    width = allocation.layout.used_words(int(allocation.buffer[0]), headers)
    columns = torch.arange(width, device=lanes.device)
    parts = []
    for rows in lanes.split(max(1, _GATHER_WORDS // max(width, 1))):
        used = columns < rows[:, Header.WORDS_STORED, None]
        parts.append(rows[:, HEADER_WORDS : HEADER_WORDS + width][used].cpu().numpy())
    return allocation.layout.contents(headers, parts)


def _before_launch(kernel: int, grid_blocks: int, threads: int, answer: Any) -> int:
    """The launch hook. Outside a profiled call it answers with zeros, and no block records."""
    collector = _current.get()
    fields = collector.answer(kernel, grid_blocks, threads) if collector else {}
    words = (ctypes.c_int64 * len(LAUNCH_FIELDS)).from_address(answer.value)
    words[:] = [fields.get(name, 0) for name in LAUNCH_FIELDS]
    return 0


tvm_ffi.register_global_func(LAUNCH_HOOK, _before_launch, override=True)
