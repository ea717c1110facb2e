"""From a prefill's operands to its launch: the checks, the build and its arguments."""

import functools
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from tirx_prof.kernels import operands
from tirx_prof.kernels.addresses import HeldAddress
from tirx_prof.kernels.attention import plans
from tirx_prof.kernels.attention.paged_cache import require_table
from tirx_prof.kernels.attention.plans import Call, Result, new_lse
from tirx_prof.kernels.attention.prefill_kernel import Config, choose_config
from tirx_prof.kernels.attention.sequences import Form
from tirx_prof.kernels.contract import Tensors
from tirx_prof.kernels.operands import OperandError


class Inputs(NamedTuple):
    """A prefill's inputs, as its operators take them. q, k and v have four axes.

    Ragged tensors have a batch of 1, and a paged k and v have pages for their batch. `key_bounds`
    is `cu_seqlens_k`, `key_range`, or a page table's `indptr`.
    """

    q: torch.Tensor
    k: torch.Tensor
    v: torch.Tensor
    causal: bool = False
    scale: float | None = None
    window: int | None = None
    softcap: float | None = None
    cu_seqlens: Any = None
    key_bounds: Any = None
    indices: Any = None
    last_page_len: Any = None

    @property
    def form(self) -> Form:
        """The form of the kernel that takes these inputs."""
        keys: Any = "dense" if self.key_bounds is None else "bounded"
        keys = keys if self.indices is None else "paged"
        is_ragged = self.cu_seqlens is not None
        return Form(is_ragged, keys, self.window is not None, self.softcap is not None)

    @property
    def sequences(self) -> int:
        """The number of sequences."""
        return self.q.shape[0] if self.cu_seqlens is None else self.cu_seqlens.shape[0] - 1

    @property
    def tables(self) -> dict[str, torch.Tensor]:
        """The tables that are given, in the kernel's order, under the names that users know."""
        bounds = "key_range" if self.cu_seqlens is None else "cu_seqlens_k"
        names = "cu_seqlens", bounds if self.indices is None else "indptr", *self._fields[-2:]
        return {name: it for name, it in zip(names, self[-4:], strict=True) if it is not None}

    def check(self) -> str:
        """Raise unless types and shapes fit together; returns the type."""
        q, k, v = self[:3]
        dtype, form = operands.dtype_name(q=q, k=k, v=v), self.form
        axes = slice(3, 4) if form.keys == "paged" else slice(0, 4, 3)
        if q.ndim != 4 or k.ndim != 4 or k.shape != v.shape or q.shape[axes] != k.shape[axes]:
            raise OperandError(
                "q is [batch, queries, heads, dim], and k and v are [batch, keys, kv_heads, dim], "
                f"or with cu_seqlens they have no batch; got {tuple(q.shape)}, {tuple(k.shape)} "
                f"and {tuple(v.shape)}"
            )
        plans.check_heads(q.shape[2], k.shape[2], q.shape[3])
        if form.window and not self.causal:
            raise OperandError("a window ends at the query's own position; pass causal=True")
        for name, table in self.tables.items():
            require_table(name, table, 2 if name == "key_range" else 1)
        if form.ragged and (self.sequences < 0 or form.keys == "dense"):
            raise OperandError("cu_seqlens has an entry more than there are sequences")
        count = self.sequences
        shapes = {"cu_seqlens_k": (count + 1,), "indptr": (count + 1,), "key_range": (count, 2)}
        for name, table in self.tables.items():
            if table.shape != shapes.get(name, table.shape):
                raise OperandError(
                    f"q has {count} sequences, so {name} must be {shapes[name]}, "
                    f"not {tuple(table.shape)}"
                )
        return dtype


@dataclass(frozen=True)
class PrefillPlan(plans.AttentionPlan):
    """A prefill's build and grid. Its tensors are q, k, v, any tables, and out.

    `scalars` come before the tables among the kernel's arguments, and `last_scalars` after them.
    `for_other_lengths` are built at the first launch too, so that no later length waits for one.
    """

    last_scalars: tuple[float, ...]
    for_other_lengths: frozenset[Config]
    entry = "prefill"

    @functools.cached_property
    def _function(self) -> Callable[..., Any]:
        for config in self.for_other_lengths:
            plans.build_kernel(config)
        return super()._function

    def launch(self, tensors: Tensors) -> Result:
        """Run the prefill."""
        if self.is_empty:
            return self.prepare(*tensors).run(self.with_lse)
        q, k, v, *tables, out = tensors
        out = torch.empty_like(q) if out is None else out
        if not self.with_lse:
            self._function(q, k, v, out, 0, 0, *self.scalars, *tables, *self.last_scalars)
            return out
        lse = new_lse(q)
        rest = (*self.scalars, *tables, *self.last_scalars)
        self._function(q, k, v, out, lse.data_ptr(), lse.numel(), *rest)
        return out, lse

    def prepare(self, *tensors: Any) -> Call:
        """What `launch` would do, with its results allocated."""
        q, k, v, *tables, out = tensors
        out = torch.empty_like(q) if out is None else out
        lse = new_lse(q) if self.with_lse else q.new_empty(1, dtype=torch.float32)
        if self.is_empty:
            return self._empty_call(out, lse)
        arguments = (*operands.detached((q, k, v, out)), HeldAddress(lse), lse.numel())
        rest = (*self.scalars, *tables, *self.last_scalars)
        return Call(self.config, {"prefill": arguments + rest}, out, lse)


def prefill_key(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, *others: Any) -> Hashable:
    """What a prefill's plan depends on. The kernel's host code checks the rest."""
    *tables, out = others
    strides = q.stride(), k.stride(), v.stride(), out is None or out.stride()
    return q.shape, k.shape, q.dtype, q.get_device(), strides, *[it.shape for it in tables]


def plan_prefill(
    inputs: Inputs, out: Any, with_lse: bool, config: Config | None = None
) -> PrefillPlan:
    """Check all of a prefill's operands, and choose its build and grid."""
    dtype, form, tables, (q, k, v) = inputs.check(), inputs.form, inputs.tables, inputs[:3]
    batch, queries, heads, head_dim = q.shape
    log2_scale, cap_factor = plans.score_factors(inputs.scale, inputs.softcap, head_dim)
    window = plans.checked_window(inputs.window)
    written = plans.checked_output(q, out, q=q, k=k, v=v, **tables)
    plans.require_views(q=q, k=k, v=v, **written)
    if max(q.numel(), 0 if form.keys == "paged" else k.numel()) > plans.MOST_ELEMENTS:
        raise OperandError(
            f"q and k have at most {plans.MOST_ELEMENTS} elements each; split the batch"
        )
    gpu = operands.hopper_of(q=q, k=k, v=v, **tables, **written)
    choose = functools.partial(choose_config, dtype, head_dim, bool(inputs.causal), form)
    others = frozenset(() if config else (choose(), choose(queries=1)))
    config = config or choose(queries)
    if config.head_dim < head_dim:
        raise OperandError(f"the config is for a head dimension up to {config.head_dim}")
    if config.form != form:
        raise OperandError(f"the config is for {config.form}, but the call has {form}")
    is_empty = not (inputs.sequences and all(it.numel() for it in (q, k, *tables.values())))
    tensors = (q, k, v, *tables.values(), out)
    spans_bytes = tuple(0 if it is None else operands.span_bytes(it) for it in tensors)
    sequences = inputs.sequences if form.ragged else 1
    grid = () if is_empty else config.launch(batch * heads, queries, gpu.sm_count, sequences)
    last = (window,) * form.window + (cap_factor,) * form.softcap
    scalars = (log2_scale, *grid)
    return PrefillPlan(spans_bytes, is_empty, config, bool(with_lse), scalars, last, others)
