"""The GEMM as something to measure: its shapes on a command line, its inputs and its references."""

import argparse
import collections
import dataclasses
import itertools
import math
import random
from collections.abc import Callable, Mapping
from typing import Any

import torch

from bench.workloads.flags import DTYPE_NAMES, extents, listed
from tirx_prof.kernels.gemm import Config, Form, Problem, api
from tirx_prof.kernels.gemm.config import SCALE_BLOCK
from tirx_prof.kernels.gemm.inputs import Inputs
from tirx_prof.kernels.gemm.reference import TORCH_ACTIVATIONS, reference
from tirx_prof.kernels.hopper import ACTIVATIONS, FP8
from tirx_prof.kernels.operands import DTYPES, OperandError
from tirx_prof.support.integers import ceil_div
from tirx_prof.timing.check import Check
from tirx_prof.timing.inputs import tensor_bytes
from tirx_prof.timing.sweep import Workload

Case = tuple[torch.Tensor, ...]  # A, B and C, then any of: two scales, groups' ends, a bias
References = dict[str, Callable[[], Callable[[Case], Any]]]
SUITE = (
    *("1024", "2048", "4096", "8192"),
    *("4096x14336x4096", "4096x4096x14336", "2048x6144x4096", "8192x1280x8192"),
    *("16x8192x8192", "128x8192x8192", "512x4096x4096", "3000x5000x2504"),
)
# The experts, N and K of the layers of Mixtral-8x7B and of Qwen3-30B-A3B.
_MOE_LAYERS = ((8, 14336, 4096), (8, 4096, 14336), (128, 1536, 2048), (128, 2048, 768))
_MOE_ROWS = (512, 2048, 8192, 32768)
# The N and K of Llama-3-8B's layers, and lengths spread evenly up to 16k.
_LLAMA = ("6144x4096", "4096x4096", "28672x4096", "4096x14336"), range(341, 16384, 683)
_DEFAULT_EXTENT = 4096
_FAST_FP8_TOLERANCE = 3e-2
_RANDOM_EXTENTS = ((8, 16384), (128, 32768), (128, 32768))  # of M, N and K
_RANDOM_VOLUMES = range(1 << 24, 1 << 38)
_MOST_RANDOM_SHAPES = 10_000


def add_arguments(parser: argparse.ArgumentParser, *, forms: bool = False) -> None:
    """Give a program the flags that choose problems."""
    group = parser.add_argument_group("problems", "Lists are separated by spaces or commas.")
    for axis in "mnk":
        group.add_argument(f"--{axis}", nargs="+", help=f"default: {_DEFAULT_EXTENT}")
    group.add_argument("--shapes", nargs="+", metavar="MxNxK", help="or one number for a cube")
    group.add_argument("--suite", action="store_true", help="twelve shapes such as models use")
    group.add_argument("--random", type=int, metavar="COUNT", help="so many random shapes")
    group.add_argument("--seed", type=int, default=0, help="of those shapes; default: 0")
    group.add_argument("--dtype", choices=[*DTYPE_NAMES, *["fp8"] * forms], default="bf16")
    if forms:
        group.add_argument(
            "--layout", choices=("nt", "nn", "tt", "tn"), help="default: nt, for A @ B.T"
        )
        group.add_argument("--bias", action="store_true")
        group.add_argument("--activation", choices=ACTIVATIONS)
        group.add_argument(
            "--scales", choices=("tensor", "row", "block"), help="FP8's; default: tensor"
        )
        group.add_argument("--fast-accum", action="store_true", help="FP8's, for torch too")
        group.add_argument("--experts", type=int, help="share each shape's rows among so many")
        group.add_argument("--moe", action="store_true", help="sixteen grouped shapes of models")
        group.add_argument("--linear", action="store_true", help="Llama's shapes, also by linear")


def problems(arguments: argparse.Namespace) -> list[Problem]:
    """The problems of `--suite`, `--shapes` and `--random`, and of the axes' combinations."""
    named = [*SUITE * getattr(arguments, "suite", False), *listed(arguments.shapes)]
    if getattr(arguments, "linear", False):
        named += [f"{m}x{layer}" for layer, m in itertools.product(*_LLAMA)]
    shapes = [extents(shape, "--shapes", "MxNxK", "N") for shape in named]
    dtype = DTYPE_NAMES.get(arguments.dtype, FP8)
    form = _form(arguments, dtype == FP8) if hasattr(arguments, "layout") else Form()
    if getattr(arguments, "random", None) is not None:
        shapes += _random_shapes(arguments.random, arguments.seed, dtype, form)
    axes = {axis: listed(getattr(arguments, axis)) for axis in "mnk"}
    layers = _MOE_LAYERS * getattr(arguments, "moe", False)
    if any(axes.values()) or not (shapes or layers):
        lists = (
            [extents(v, f"--{a}", "N")[0] for v in vs] or [_DEFAULT_EXTENT]
            for a, vs in axes.items()
        )
        shapes += map(list, itertools.product(*lists))
    sized: list[tuple[Any, ...]] = [
        (getattr(arguments, "experts", None), *(shape * 3)[:3]) for shape in shapes
    ]
    sized += [(experts, m, n, k) for experts, n, k in layers for m in _MOE_ROWS]
    return [_problem(dtype, form, *sizes) for sizes in dict.fromkeys(sized)]


def suite() -> list[Problem]:
    """The plain problems of `--suite`."""
    shapes = ((extents(shape, "--suite", "MxNxK", "N") * 3)[:3] for shape in SUITE)
    return [Problem(m, n, k) for m, n, k in shapes]


def group_sizes(problem: Problem) -> list[int]:
    """The rows of each expert, always the same. The one of rank r draws a share of 1 / r."""
    draw, experts = random.Random(0), range(problem.groups)
    shares = [1 / (rank + 1) for rank in draw.sample(experts, len(experts))]
    counts = collections.Counter(draw.choices(experts, shares, k=problem.m))
    return [counts[expert] for expert in experts]


def make_case(problem: Problem, device: str = "cuda") -> Case:
    """Normal random operands, and a C to write."""
    m, n, k, form = problem.m, problem.n, problem.k, problem.form
    wide = DTYPES.get(problem.dtype, DTYPES[form.out_dtype])

    def normal(*shape: int) -> torch.Tensor:
        return torch.randn(shape, device=device, dtype=wide)

    a = normal(k, m).T if form.a_transposed else normal(m, k)
    stack = [problem.groups] if form.groups else []
    b = normal(*stack, k, n).mT if form.b_transposed else normal(*stack, n, k)
    c, rest = normal(m, n), [normal(n)] if form.bias else []
    if form.groups:
        rest.insert(0, torch.tensor(group_sizes(problem), device=device).cumsum(0).int())
    if problem.dtype != FP8:
        return a, b, c, *rest
    shapes = ((m, 1), (*stack, 1, n)) if form.column_scales else ((), ())
    if form.block_scales:
        depth = ceil_div(k, SCALE_BLOCK)
        shapes = (depth, m), (*stack, ceil_div(n, SCALE_BLOCK), depth)
    scale_a, scale_b = (torch.rand(shape, device=device) + 0.5 for shape in shapes)
    scale_a = scale_a.T if form.block_scales else scale_a  # cuBLAS needs them contiguous along M
    return a.to(torch.float8_e4m3fn), b.to(torch.float8_e4m3fn), c, scale_a, scale_b, *rest


def options(problem: Problem, case: Case) -> dict[str, Any]:
    """The keyword arguments of `gemm` or `grouped_gemm` for a case."""
    form = problem.form
    found = {"bias": case[-1] if form.bias else None, "activation": form.activation}
    if form.groups:
        found["ends"] = case[-2 if form.bias else -1]
    if problem.dtype == FP8:
        return found | {"scale_a": case[3], "scale_b": case[4], "fast_accum": form.fast_accum}
    return found


def prepare(
    problem: Problem, case: Case, config: Config | None = None
) -> tuple[Config, tuple[Any, ...]]:
    """The config and the kernel's arguments for a case."""
    return api.prepare(case[0], case[1], case[2], config, **options(problem, case))


def workload(
    problem: Problem,
    funcs: Mapping[str, Callable[[Case], Any]],
    references: Mapping[str, Callable[[], Any]],
) -> Workload:
    """Implementations that write C, checked against the result in float32.

    With an activation or groups they return their result instead, as torch's functions do.
    """

    def input_factory() -> tuple[Case, int]:
        case = make_case(problem)
        return case, tensor_bytes(case)

    check = Check(
        lambda case: reference(Inputs(case[0], case[1], **options(problem, case))),
        None if problem.form.activation or problem.form.groups else lambda case: case[2],
    )
    if problem.form.fast_accum:
        check = dataclasses.replace(check, tolerance=_FAST_FP8_TOLERANCE)
    read = sum(map(bool, group_sizes(problem))) if problem.form.groups else 1  # matrices of B
    return Workload(
        name=" ".join([str(problem), problem.dtype, *_words(problem)]),
        funcs=funcs,
        input_factory=input_factory,
        references=references,
        check=check,
        flops=problem.flops,
        bytes=dataclasses.replace(problem, groups=read).bytes,
    )


def cublas(case: Case) -> None:
    """Run the plain GEMM through torch, which calls cuBLAS."""
    torch.mm(case[0], case[1].T, out=case[2])


def references(problem: Problem) -> References:
    """Builders for each way in which torch computes a problem."""
    form = problem.form
    activate = TORCH_ACTIVATIONS[form.activation]

    def scaled_mm(case: Case) -> torch.Tensor:
        a, b, c, scale_a, scale_b = case[:5]
        bias, fast = case[5] if form.bias else None, form.fast_accum
        scale_b = scale_b.T if form.block_scales else scale_b
        return torch._scaled_mm(
            a, b.T, scale_a, scale_b, bias, out_dtype=c.dtype, use_fast_accum=fast, out=c
        )

    def mm(case: Case) -> torch.Tensor:
        a, b, c = case[:3]
        return torch.addmm(case[3], a, b.T, out=c) if form.bias else torch.mm(a, b.T, out=c)

    def fused(case: Case) -> torch.Tensor:
        a, b, c, bias = case
        return torch._addmm_activation(bias, a, b.T, use_gelu=form.activation != "relu", out=c)

    def grouped_mm(case: Case) -> torch.Tensor:
        product = torch._grouped_mm(case[0], case[1].mT, case[3])
        return activate(product + case[4] if form.bias else product)

    if form.groups:
        return {} if problem.dtype == FP8 else {"grouped_mm": lambda: grouped_mm}
    if problem.dtype == FP8:
        return {"scaled_mm": lambda: lambda case: activate(scaled_mm(case))}
    found: References = {"cublas": lambda: lambda case: activate(mm(case))}
    if form.bias and form.activation not in (None, "silu"):  # its GELU is the one with tanh
        found["cublas fused"] = lambda: fused
    return found


def _form(arguments: argparse.Namespace, is_fp8: bool) -> Form:
    layout = arguments.layout or "nt"
    if not is_fp8 and (arguments.scales or arguments.fast_accum):
        raise OperandError("--scales and --fast-accum need --dtype fp8")
    if is_fp8 and layout != "nt":
        raise OperandError("the tensor cores take FP8 only in --layout nt")
    if arguments.scales == "block" and arguments.fast_accum:
        raise OperandError("--scales block rules out --fast-accum")
    return Form(
        a_transposed=layout[0] == "t",
        b_transposed=layout[1] == "n",
        bias="columns" if arguments.bias else None,
        activation=arguments.activation,
        column_scales=arguments.scales == "row",
        fast_accum=arguments.fast_accum,
        block_scales=arguments.scales == "block",
    )


def _random_shapes(count: int, seed: int, dtype: str, form: Form) -> list[list[int]]:
    """Each extent is uniform in its logarithm. Half the shapes are round, as those of models."""
    if not 1 <= count <= _MOST_RANDOM_SHAPES:
        raise OperandError(f"--random must be from 1 to {_MOST_RANDOM_SHAPES}, not {count}")
    if seed < 0:
        raise OperandError(f"--seed cannot be negative; got {seed}")
    draw, least = random.Random(seed), 16 if dtype == FP8 else 8
    shapes: dict[tuple[int, ...], None] = {}
    while len(shapes) < count:
        multiples = draw.choice([(8, 128, 128), (8 if form.a_transposed else 1, least, least)])
        shape = tuple(
            round(low * (high / low) ** draw.random() / multiple) * multiple
            for (low, high), multiple in zip(_RANDOM_EXTENTS, multiples, strict=True)
        )
        if math.prod(shape) in _RANDOM_VOLUMES:
            shapes[shape] = None
    return [list(shape) for shape in shapes]


def _problem(dtype: str, form: Form, experts: int | None, *shape: int) -> Problem:
    m, n, k = shape
    if experts is None:
        return _dense(Problem(m, n, k, dtype, form))
    if experts < 1 or form.a_transposed:
        raise OperandError("--experts must be at least 1, and groups need --layout nt or nn")
    grouped = dataclasses.replace(form, groups="ragged")
    return _dense(Problem(m, n, k, dtype, grouped, groups=experts))


def _dense(problem: Problem) -> Problem:
    multiple = 16 // problem.element_bytes
    rows = (problem.n, problem.k, problem.m if problem.form.a_transposed else 0)
    if any(length % multiple for length in rows):
        axes = "M, N and K" if problem.form.a_transposed else "N and K"
        raise OperandError(
            f"{axes} must be multiples of {multiple}, as TMA needs rows of whole 16 bytes; "
            f"got {problem}"
        )
    return problem


def _words(problem: Problem) -> list[str]:
    form = problem.form
    layout = "nt"[form.a_transposed] + "tn"[form.b_transposed]
    words = {
        layout: layout != "nt",
        f"{problem.groups} experts": form.groups,
        "row scales": form.column_scales,
        "block scales": form.block_scales,
        "fast accum": form.fast_accum,
        "bias": form.bias,
        str(form.activation): form.activation,
    }
    return [word for word, applies in words.items() if applies]
