"""Our attention against FlashInfer and cuDNN: checked, timed with a cold L2, traced on request."""

import argparse
import dataclasses
import functools
import sys

import tirx_prof as tp
from bench import program
from bench.workloads.attention import Decode, Prefill
from bench.workloads.flags import DTYPE_NAMES, extents, listed
from tirx_prof.kernels.attention import api, plans
from tirx_prof.kernels.operands import ARCH, OperandError
from tirx_prof.support.terminal import run_program

SHAPES = {"prefill": ["16x1k", "4x4k", "1x16k"], "decode": ["1x64k", "16x8k", "64x4k", "256x1k"]}
MASKS = ("full", "causal")
PREFILL_WIDTH, DECODE_HEADS, DECODE_KV_HEADS = 2048, 32, 8


def problems(arguments: argparse.Namespace) -> list[Prefill | Decode]:
    """The attention problems that the flags ask for."""
    is_prefill, head_dim = arguments.phase == "prefill", arguments.head_dim
    counts = (arguments.heads, arguments.kv_heads, arguments.page_size)
    if any(count is not None and count < 1 for count in counts):
        raise OperandError("--heads, --kv-heads and --page-size must be at least 1")
    heads = arguments.heads or (PREFILL_WIDTH // head_dim if is_prefill else DECODE_HEADS)
    kv_heads = arguments.kv_heads or (heads if is_prefill else DECODE_KV_HEADS)
    forms = ("BATCHxLENGTH", "BATCHxQUERIESxKEYS")[: 1 + is_prefill]
    found: list[Prefill | Decode] = []
    for shape in listed(arguments.shapes) or SHAPES[arguments.phase]:
        batch, *lengths = extents(shape, "--shapes", *forms)
        if min(lengths) < 1:
            raise OperandError(f"lengths must be at least 1; got {shape}")
        common = (batch, lengths[-1], heads, kv_heads, head_dim, DTYPE_NAMES[arguments.dtype])
        if is_prefill:
            found += [Prefill(*common, lengths[0], mask == "causal") for mask in arguments.mask]
        else:
            found.append(Decode(*common, arguments.page_size))
    return list(dict.fromkeys(found))


def capture(problem: Prefill | Decode) -> tp.Capture:
    """Profile one launch. The first one loads the code, so the second is kept."""
    call = problem.prepare()
    name, arguments = next(iter(call.launches.items()))
    profiled = tp.profile(api.make_kernel(call.config), arch=ARCH)[name]
    profiled(*arguments)
    return profiled(*arguments)


def main() -> int:
    """Run the program."""
    parser = program.new_parser("attention", __doc__)
    group = parser.add_argument_group("problems")
    group.add_argument("--phase", choices=SHAPES, default="prefill")
    group.add_argument(
        "--shapes", nargs="+", metavar="BxL", help="such as 4x4k; prefill also BxQxK"
    )
    group.add_argument("--mask", nargs="+", choices=MASKS, default=MASKS, help="prefill only")
    group.add_argument("--head-dim", type=int, choices=plans.HEAD_DIMS, default=128)
    group.add_argument("--heads", type=int, help="default: 2048 / dim for prefill, 32 for decode")
    group.add_argument("--kv-heads", type=int, help="default: as many for prefill, 8 for decode")
    group.add_argument("--page-size", type=int, default=16, help="decode only")
    group.add_argument("--dtype", choices=DTYPE_NAMES, default="bf16")
    program.add_arguments(parser)
    program.add_cluster_arguments(parser)
    arguments = parser.parse_args()
    chosen = problems(arguments)
    builds = [functools.partial(api.build_kernel, problem.config) for problem in chosen]
    workloads = [
        dataclasses.replace(problem.workload(), build=build)
        for problem, build in zip(chosen, builds, strict=True)
    ]
    first = functools.partial(capture, chosen[0])
    return program.Program(arguments, ARCH).run(builds, workloads, first)


if __name__ == "__main__":
    sys.exit(run_program(main))
