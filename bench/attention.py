"""Our attention against FlashInfer and cuDNN: checked, timed with a cold L2, traced on request."""

import argparse
import dataclasses
import functools
import sys
from collections.abc import Callable

import tirx_prof as tp
from bench import program
from bench.workloads.attention import Decode, Prefill
from bench.workloads.attention_forms import Backward, Paged, Ragged
from bench.workloads.flags import DTYPE_NAMES, extents, listed
from tirx_prof.kernels.attention import api
from tirx_prof.kernels.operands import ARCH, OperandError
from tirx_prof.support.terminal import run_program

_DENSE = ["16x1k", "4x4k", "1x16k"]
SHAPES = {
    "prefill": _DENSE,
    "decode": ["1x64k", "16x8k", "64x4k", "256x1k"],
    "ragged": ["16x8k", "64x2k"],
    "paged": ["4x4k", "8x512x8k"],
    "backward": _DENSE,
}
MASKS = ("full", "causal")
PREFILL_WIDTH, DECODE_HEADS, DECODE_KV_HEADS = 2048, 32, 8


def problems(arguments: argparse.Namespace) -> list[Prefill | Decode]:
    """The attention problems that the flags ask for."""
    phase, head_dim, window = arguments.phase, arguments.head_dim, arguments.window
    counts = (arguments.heads, arguments.kv_heads, arguments.page_size, head_dim, window)
    if any(count is not None and count < 1 for count in counts):
        raise OperandError("heads, --head-dim, --page-size and --window must be at least 1")
    masks = arguments.mask or (("causal",) if window else MASKS)
    if window and (phase in ("decode", "backward") or "full" in masks):
        raise OperandError("--window is for a causal mask, in the phases prefill, ragged and paged")
    if phase == "backward" and head_dim > 128:
        raise OperandError("the backward pass takes a head dimension up to 128")
    if arguments.deterministic and phase != "backward":
        raise OperandError("--deterministic is for --phase backward")
    heads = arguments.heads or (DECODE_HEADS if phase == "decode" else PREFILL_WIDTH // head_dim)
    kv_heads = arguments.kv_heads or (DECODE_KV_HEADS if phase == "decode" else heads)
    forms = ("BATCHxLENGTH", "BATCHxQUERIESxKEYS")[: 1 + (phase in ("prefill", "paged"))]
    kinds: dict[str, Callable[..., Prefill]] = {
        "prefill": Prefill,
        "ragged": Ragged,
        "paged": functools.partial(Paged, page_size=arguments.page_size),
        "backward": functools.partial(Backward, deterministic=arguments.deterministic),
    }
    found: list[Prefill | Decode] = []
    for shape in listed(arguments.shapes) or SHAPES[phase]:
        batch, *lengths = extents(shape, "--shapes", *forms)
        if min(lengths) < 1:
            raise OperandError(f"lengths must be at least 1; got {shape}")
        common = (batch, lengths[-1], heads, kv_heads, head_dim, DTYPE_NAMES[arguments.dtype])
        if phase == "decode":
            found.append(Decode(*common, arguments.page_size))
        else:
            found += [
                kinds[phase](*common, lengths[0], it == "causal", window=window) for it in masks
            ]
    return list(dict.fromkeys(found))


def capture(problem: Prefill | Decode) -> tp.Capture:
    """Profile one launch of the main kernel. The first loads the code, so the second is kept."""
    call = problem.prepare()
    launches = dict(call.launches)
    if "row_terms" in launches:
        api.build_kernel(call.config)["row_terms"](*launches.pop("row_terms"))
    name, arguments = next(iter(launches.items()))
    profiled = tp.profile(api.make_kernel(call.config), arch=ARCH)[name]
    profiled(*arguments)
    return profiled(*arguments)


def main() -> int:
    """Run the program."""
    parser = program.new_parser("attention", __doc__)
    group = parser.add_argument_group("problems")
    group.add_argument("--phase", choices=SHAPES, default="prefill")
    group.add_argument(
        "--shapes", nargs="+", metavar="BxL", help="such as 4x4k; prefill and paged also BxQxK"
    )
    group.add_argument("--mask", nargs="+", choices=MASKS, help="default: both; not for decode")
    group.add_argument("--window", type=int, help="the keys that a query sees")
    group.add_argument("--deterministic", action="store_true", help="backward only")
    group.add_argument("--head-dim", type=int, default=128, help="a multiple of 8 up to 256")
    group.add_argument("--heads", type=int, help="default: 2048 / dim, or 32 for decode")
    group.add_argument("--kv-heads", type=int, help="default: as many, or 8 for decode")
    group.add_argument("--page-size", type=int, default=16, help="decode and paged")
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
