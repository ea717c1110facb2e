"""Layers of Llama-3-8B's size with our linear and attention against stock torch, after a check."""

import functools
import sys

from bench import program
from bench.workloads.flags import DTYPE_NAMES, extents, listed
from bench.workloads.model import Model
from tirx_prof.kernels.gemm import H100_SM_COUNT, Problem, build_kernel
from tirx_prof.kernels.gemm.menu import choose_from_menu
from tirx_prof.kernels.operands import ARCH, OperandError
from tirx_prof.support.gpu import require_torch_gpu
from tirx_prof.support.terminal import run_program

SHAPES = {"prefill": ["1x4k"], "decode": ["32x2k"], "train": ["2x2k"]}


def main() -> int:
    """Run the program."""
    parser = program.new_parser("model", __doc__)
    group = parser.add_argument_group("problems")
    group.add_argument("--phase", nargs="+", choices=SHAPES, default=list(SHAPES))
    group.add_argument("--shapes", nargs="+", metavar="BxL", help="such as 4x4k")
    group.add_argument("--layers", type=int, default=Model.layers, help="default: %(default)s")
    group.add_argument("--dtype", choices=DTYPE_NAMES, default="bf16")
    group.add_argument("--steps", type=int, help="only run ours so often, for tirx-prof run")
    program.add_arguments(parser, trace=False)
    arguments = parser.parse_args()
    steps = arguments.steps
    models: dict[Model, None] = {}
    for phase in arguments.phase:
        for shape in listed(arguments.shapes) or SHAPES[phase]:
            batch, length = extents(shape, "--shapes", "BATCHxLENGTH")
            if min(batch, length, arguments.layers, 1 if steps is None else steps) < 1:
                raise OperandError("the batch, the length, --layers and --steps must be at least 1")
            model = Model(phase, batch, length, arguments.layers, DTYPE_NAMES[arguments.dtype])
            models[model] = None
    if steps:
        require_torch_gpu()
        for model in models:
            case = model.make_case()
            for _ in range(steps):
                model.step(case, ours=True)
        return 0
    run = program.Program(arguments, ARCH)
    sm_count = run.gpu.sm_count if run.gpu else H100_SM_COUNT
    forward = (Problem(it.batch * it.queries, *nk, it.dtype) for it in models for nk in it.matrices)
    builds = [functools.partial(build_kernel, choose_from_menu(it, sm_count)) for it in forward]
    return run.run(builds, [model.workload() for model in models])


if __name__ == "__main__":
    sys.exit(run_program(main))
