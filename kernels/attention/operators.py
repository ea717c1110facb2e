"""Attention's launchers, and the torch operators that tracing and autograd call instead."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from tirx_prof.kernels import operands
from tirx_prof.kernels.attention import backward_plan, decode_plan, prefill_plan
from tirx_prof.kernels.attention.paged_cache import PagedCache
from tirx_prof.kernels.attention.plans import Result, new_lse
from tirx_prof.kernels.attention.prefill_plan import Inputs
from tirx_prof.kernels.contract import Launcher
from tirx_prof.kernels.operators import define_operator

NO_TABLES = (False,) * 4
_INPUTS = (
    "Tensor q, Tensor k, Tensor v, bool causal=False, float? scale=None, int? window=None, "
    "float? softcap=None, Tensor? cu_seqlens=None, Tensor? key_bounds=None, Tensor? indices=None, "
    "Tensor? last_page_len=None"
)


def run_prefill(inputs: Inputs, out: torch.Tensor | None, with_lse: bool) -> Result:
    """Launch a prefill. The launcher gets the tables that are given, and a flag for each of all."""
    given = tuple(it is not None for it in inputs[7:])
    tables = (it for it in inputs[7:] if it is not None)
    return PREFILL.launch((*inputs[:3], *tables, out), (*inputs[3:7], given, with_lse))


def _plan_prefill(q: Any, k: Any, v: Any, *rest: Any) -> prefill_plan.PrefillPlan:
    *tables, out, causal, scale, window, softcap, given, with_lse = rest
    tables = [tables.pop(0) if it else None for it in given]
    inputs = Inputs(q, k, v, causal, scale, window, softcap, *tables)
    return prefill_plan.plan_prefill(inputs, out, with_lse)


def _plan_decode(q: Any, keys: Any, values: Any, *rest: Any) -> decode_plan.DecodePlan:
    indptr, indices, last_page_len, out, *options = rest
    cache = PagedCache((keys, values), indptr, indices, last_page_len, check=False)
    return decode_plan.plan_decode(q, cache, out, *options)


def _run_prefill(*arguments: Any, with_lse: bool = False) -> Result:
    return run_prefill(Inputs(*arguments), None, with_lse)


def _run_decode(*arguments: Any, with_lse: bool = False) -> Result:
    """The decode operator. torch leaves out the last options while they are None."""
    options = (*arguments[6:], None, None, None)[:3]
    return DECODE.launch((*arguments[:6], None), (*options, with_lse))


def _describe_prefill(*arguments: Any, with_lse: bool = False) -> Result:
    q, k, v = arguments[:3]
    Inputs(*arguments).check()
    operands.refuse_gradients(q=q, k=k, v=v)
    return (torch.empty_like(q), new_lse(q)) if with_lse else torch.empty_like(q)


def _describe_decode(q: Any, keys: Any, values: Any, *table: Any, with_lse: bool = False) -> Result:
    decode_plan.check_decode(q, keys, table[2].shape[0])
    operands.refuse_gradients(q=q, keys=keys, values=values)
    return (q.new_empty(q.shape), new_lse(q)) if with_lse else q.new_empty(q.shape)


def _operators(
    name: str, parameters: str, run: Callable[..., Result], describe: Callable[..., Result]
) -> tuple[Callable[..., Result], Callable[..., Result]]:
    """Register an operator without the log-sum-exp and one with it; returns both."""
    run_both, describe_both = (functools.partial(f, with_lse=True) for f in (run, describe))
    return (
        define_operator(f"{name}({parameters}) -> Tensor", run, describe),
        define_operator(
            f"{name}_with_lse({parameters}) -> (Tensor, Tensor)", run_both, describe_both
        ),
    )


def _differentiable(forward: Callable[..., Result]) -> Callable[..., Result]:
    def checked(_deterministic: bool, *arguments: Any) -> Result:
        inputs = Inputs(*arguments)
        inputs.check()
        backward_plan.require_gradient(inputs)
        return forward(*arguments, with_lse=True)

    return checked


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[torch.Tensor, torch.Tensor]) -> None:
    ctx.deterministic, ctx.options = inputs[0], inputs[4:8]
    ctx.save_for_backward(*output, *inputs[1:4], *inputs[8:])
    ctx.set_materialize_grads(False)


def _backward(ctx: Any, d_out: Any, d_lse: Any) -> tuple[Any, ...]:
    out, lse, q, k, v, *tables = ctx.saved_tensors
    if torch.is_grad_enabled():
        raise operands.OperandError("prefill has no second gradient; leave out create_graph")
    d_out = torch.zeros_like(out) if d_out is None else d_out
    gradients = _BACKWARD(out, lse, d_out, d_lse, ctx.deterministic, q, k, v, *ctx.options, *tables)
    return None, *gradients, *[None] * (len(ctx.needs_input_grad) - 4)


def _run_backward(
    out: Any, lse: Any, d_out: Any, d_lse: Any, deterministic: bool, *inputs: Any
) -> backward_plan.Gradients:
    deterministic = deterministic or torch.are_deterministic_algorithms_enabled()
    return backward_plan.plan_backward(Inputs(*inputs), out, lse, d_out, d_lse, deterministic).run()


PREFILL = Launcher[Result]("prefill", prefill_plan.prefill_key, _plan_prefill)
DECODE = Launcher[Result]("decode", decode_plan.decode_key, _plan_decode)
PREFILL_OPERATORS = _operators("prefill", _INPUTS, _run_prefill, _describe_prefill)
DECODE_OPERATORS = _operators(
    "decode",
    "Tensor q, Tensor keys, Tensor values, Tensor indptr, Tensor indices, Tensor last_page_len, "
    "float? scale=None, int? window=None, float? softcap=None",
    _run_decode,
    _describe_decode,
)
DIFFERENTIABLE_PREFILL = define_operator(
    f"differentiable_prefill(bool deterministic, {_INPUTS}) -> (Tensor, Tensor)",
    _differentiable(_run_prefill),
    _differentiable(_describe_prefill),
    gradient=(_save, _backward),
)
_BACKWARD = define_operator(
    "prefill_backward(Tensor out, Tensor lse, Tensor d_out, Tensor? d_lse, bool deterministic, "
    f"{_INPUTS}) -> (Tensor, Tensor, Tensor)",
    _run_backward,
    lambda *arguments: tuple(map(torch.empty_like, arguments[5:8])),
)
