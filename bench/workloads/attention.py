"""Attention as something to measure: problems, their inputs and their references."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from bench.workloads import attention_peers as reference
from tirx_prof.kernels.attention import api, decode_kernel, plans, prefill_kernel
from tirx_prof.kernels.attention.paged_cache import PagedCache
from tirx_prof.kernels.attention.sequences import Form
from tirx_prof.kernels.operands import DTYPES, OperandError
from tirx_prof.support.integers import ceil_div
from tirx_prof.timing.check import Check
from tirx_prof.timing.sweep import Workload

_TOLERANCE = 2e-2  # the weights are rounded to 16 bits too
_DECODE_BACKENDS = {
    "flashinfer-fa2": ("fa2", True),
    "flashinfer-fa3": ("fa3", True),
    "flashinfer-cuda-cores": ("fa2", False),
}


@dataclass(frozen=True)
class _Problem:
    batch: int
    keys: int
    heads: int
    kv_heads: int
    head_dim: int
    dtype: str
    window: int | None = field(default=None, kw_only=True)
    device: str = field(default="cuda", kw_only=True)

    def __post_init__(self) -> None:
        plans.check_heads(self.heads, self.kv_heads, self.head_dim)
        if min(self.batch, self.keys) < 1:
            raise OperandError("batch and length must be at least 1")

    def _random(self, *shape: int) -> torch.Tensor:
        return torch.randn(*shape, self.head_dim, device=self.device, dtype=DTYPES[self.dtype])

    def _name(self, lengths: object, kind: str) -> str:
        heads = f"h{self.heads}/{self.kv_heads} d{self.head_dim}"
        window = f" w{self.window}" if self.window else ""
        return f"{self.batch}x{lengths} {kind}{window} {heads} {self.dtype}"

    def _bytes(self, queries: int) -> int:
        return 4 * self.batch * self.head_dim * (queries * self.heads + self.keys * self.kv_heads)


@dataclass(frozen=True)
class Prefill(_Problem):
    """A prefill problem: a batch of sequences of equal length."""

    queries: int
    causal: bool
    _kind = ""

    @property
    def config(self) -> prefill_kernel.Config:
        """The config that `prefill` builds for this problem."""
        kind = self.dtype, self.head_dim, self.causal, self.form
        return prefill_kernel.choose_config(*kind, self.queries)

    @property
    def form(self) -> Form:
        """What the problem has besides dense tensors."""
        return Form(window=self.window is not None)

    @property
    def visible_pairs(self) -> int:
        """The pairs of a query and a key that the mask leaves, in one head."""
        return self._pairs(self.queries, self.keys)

    def make_case(self) -> tuple[Any, ...]:
        """Normal random q, k and v."""
        return self._random(self.batch, self.queries, self.heads), *(
            self._random(self.batch, self.keys, self.kv_heads) for _ in "kv"
        )

    def prepare(self) -> Any:
        """A call on fresh inputs."""
        return api.prepare_prefill(*self.make_case(), **self._options)

    def workload(self) -> Workload:
        """Ours against FlashInfer and, where it can do the same, cuDNN."""

        def input_factory() -> tuple[Any, int]:
            return self.make_case(), self._bytes(self.queries)

        lengths = self.keys if self.queries == self.keys else f"{self.queries}x{self.keys}"
        return Workload(
            name=self._name(lengths, self._kind + ("causal" if self.causal else "full")),
            funcs={"tirx": self._ours},
            input_factory=input_factory,
            references=self._references(),
            check=Check(self._exact, tolerance=self._tolerance),
            flops=self._flops(),
            bytes=self._bytes(self.queries),
        )

    @property
    def _tolerance(self) -> float:
        return _TOLERANCE

    @functools.cached_property
    def _options(self) -> dict[str, Any]:
        return {"causal": self.causal, "window": self.window}

    def _ours(self, case: Any) -> Any:
        return api.prefill(*case, **self._options)

    def _exact(self, case: Any) -> Any:
        q, k, v = case
        return reference.exact_prefill(q, k, v, self.causal, None, torch.float32, self.window)[0]

    def _references(self) -> dict[str, Callable[[], Any]]:
        def flashinfer(backend: str) -> Any:
            planned = self._flashinfer(backend)
            return lambda case: planned(*case)

        is_dense = self.form == Form()
        backends = ("fa3",) if is_dense and self.head_dim <= 128 else ("fa3", "fa2")
        found: dict[str, Any] = {
            f"flashinfer-{it}": functools.partial(flashinfer, it) for it in backends
        }
        if is_dense:
            found["cudnn"] = lambda: (
                lambda case: reference.cudnn(case[0], case[1], case[2], self.causal)
            )
        return found

    def _flashinfer(self, backend: str) -> Callable[..., torch.Tensor]:
        q, k, _ = replace(self, device="meta").make_case()
        return reference.flashinfer_prefill(
            q.shape, k.shape, q.dtype, backend=backend, **self._options
        )

    def _flops(self) -> int:
        return 4 * self.batch * self.heads * self.head_dim * self.visible_pairs

    def _pairs(self, queries: int, keys: int) -> int:
        ends = range(max(keys - queries, 0) + 1, keys + 1)
        return sum(min(it, self.window or it) for it in ends) if self.causal else queries * keys


@dataclass(frozen=True)
class Decode(_Problem):
    """A decode problem: requests of equal length, whose pages are shuffled."""

    page_size: int

    @property
    def config(self) -> decode_kernel.Config:
        """The config that `decode` builds for this problem."""
        return decode_kernel.choose_config(self.dtype, self.head_dim)

    def make_cache(self) -> PagedCache:
        """Normal random pages, always under the same table."""
        each = ceil_div(self.keys, self.page_size)
        table = (
            torch.arange(self.batch + 1) * each,
            torch.randperm(self.batch * each, generator=torch.Generator().manual_seed(0)),
            torch.full((self.batch,), self.keys - (each - 1) * self.page_size),
        )
        indptr, indices, tails = (part.to(self.device, torch.int32) for part in table)
        kv = self._random(self.batch * each, 2, self.page_size, self.kv_heads)
        return PagedCache(kv, indptr, indices, tails)

    def prepare(self) -> plans.Call:
        """A call on fresh inputs."""
        return api.prepare_decode(self._random(self.batch, self.heads), self.make_cache())

    def workload(self) -> Workload:
        """Ours against each of FlashInfer's kernels, and cuDNN on a dense copy of the cache."""

        def flashinfer(backend: str, tensor_cores: bool) -> Any:
            planned = reference.flashinfer_decode(
                self.make_cache(), self.heads, backend, tensor_cores
            )
            return lambda case: planned(case[0], case[1])

        def input_factory() -> tuple[Any, int]:
            cache = self.make_cache()
            dense = (torch.stack(half) for half in zip(*reference.unpaged(cache), strict=True))
            return (self._random(self.batch, self.heads), cache, *dense), self._bytes(1)

        references: dict[str, Any] = {
            n: functools.partial(flashinfer, *how) for n, how in _DECODE_BACKENDS.items()
        }
        references["cudnn-dense"] = lambda: (
            lambda case: reference.cudnn(case[0][:, None], *case[2:])[:, 0]
        )
        return Workload(
            name=self._name(self.keys, f"decode p{self.page_size}"),
            funcs={"tirx": lambda case: api.decode(case[0], case[1])},
            input_factory=input_factory,
            references=references,
            check=Check(
                lambda case: reference.exact_decode(case[0], case[1], dtype=torch.float32)[0],
                tolerance=_TOLERANCE,
            ),
            flops=4 * self.batch * self.heads * self.head_dim * self.keys,
            bytes=self._bytes(1),
        )
