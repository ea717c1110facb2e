"""The host side of prefill's backward pass: what has a gradient, and the launches that give it."""

from dataclasses import dataclass
from typing import Any

import torch

from tirx_prof.kernels import operands
from tirx_prof.kernels.addresses import HeldAddress
from tirx_prof.kernels.attention import plans
from tirx_prof.kernels.attention.backward_kernel import TILE_ROWS, Config, choose_config
from tirx_prof.kernels.attention.prefill_plan import Inputs
from tirx_prof.kernels.attention.row_terms import TERMS
from tirx_prof.kernels.attention.sequences import grid_for
from tirx_prof.kernels.hopper.host import TMA_ALIGNMENT_BYTES
from tirx_prof.kernels.operands import OperandError

Gradients = tuple[torch.Tensor, torch.Tensor, torch.Tensor]


@dataclass(frozen=True)
class Backward:
    """A checked backward pass: the arguments of each function of the config's module.

    Unless it is deterministic, the kernel adds dQ to `sums`, so it gives its result only once.
    """

    config: Config
    launches: dict[str, tuple[Any, ...]]
    gradients: Gradients
    sums: torch.Tensor | None = None

    def run(self) -> Gradients:
        """Launch on the current stream; returns the gradients of q, k and v."""
        plans.run_launches(self.config, self.launches)
        if self.sums is not None:
            self.gradients[0].copy_(self.sums)
        return self.gradients


def require_gradient(inputs: Inputs) -> None:
    """Raise unless the backward pass covers these inputs, which are checked already."""
    lacking = {
        "a paged cache": inputs.indices is not None,
        "softcap": inputs.softcap is not None,
        "a head dimension above 128": inputs.q.shape[3] > 128,
    }
    for name, is_used in lacking.items():
        if is_used:
            raise OperandError(f"prefill has no gradient with {name}; use torch.no_grad()")


def plan_backward(
    inputs: Inputs, out: Any, lse: Any, d_out: Any, d_lse: Any, deterministic: bool
) -> Backward:
    """Check the operands of a backward pass, and allocate its results and workspaces."""
    dtype, form, tables, (q, k, v) = inputs.check(), inputs.form, inputs.tables, inputs[:3]
    require_gradient(inputs)
    operands.dtype_name(q=q, out=out, d_out=d_out)
    if not plans.has_tma_strides(d_out) or d_out.data_ptr() % TMA_ALIGNMENT_BYTES:
        d_out = d_out.clone(memory_format=torch.contiguous_format)  # as that of a sum is
    plans.require_views(q=q, k=k, v=v, out=out)
    gpu = operands.hopper_of(q=q, k=k, v=v, out=out, lse=lse, d_out=d_out, **tables)
    batch, queries, heads, dim = q.shape
    config = choose_config(dtype, dim, bool(inputs.causal), form, deterministic)
    if not (inputs.sequences and q.numel() and k.numel()):
        return Backward(config, {}, (torch.zeros_like(q), torch.zeros_like(k), torch.zeros_like(v)))

    q, k, v, out, lse, d_out = operands.detached((q, k, v, out, lse, d_out))
    new = torch.zeros_like if "key_range" in tables else torch.empty_like
    dq, dk, dv = torch.empty_like(q), new(k), new(v)
    terms = lse.new_empty(batch, heads, queries, TERMS).transpose(1, 2)
    sums = None if deterministic else torch.zeros_like(dq, dtype=torch.float32)
    scale = plans.checked_scale(inputs.scale, dim)
    last = (*tables.values(), *(plans.checked_window(inputs.window),) * form.window)

    def arguments(*results: torch.Tensor) -> tuple[Any, ...]:
        _, rows, columns, _ = results[0].shape
        work = (batch * columns, rows, TILE_ROWS, config.causal, gpu.sm_count)
        grid = grid_for(*work, inputs.sequences if form.ragged else 1)
        return scale, *grid, q, k, v, d_out, terms, *results, *last

    if d_lse is not None and (d_lse.shape, d_lse.device) != (lse.shape, lse.device):
        raise OperandError("the gradient of the log-sum-exp must have its shape and device")
    d_lse_at = 0 if d_lse is None else HeldAddress(d_lse.float().contiguous())
    launches = {"row_terms": (d_lse_at, out, d_out, terms, lse)}
    if sums is None:
        launches |= {"key_gradients": arguments(dk, dv), "query_gradients": arguments(dq)}
    else:
        launches["key_gradients"] = arguments(dk, dv, sums)
    return Backward(config, launches, (dq, dk, dv), sums)
