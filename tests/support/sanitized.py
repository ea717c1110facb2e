"""What compute-sanitizer is run on: our kernels with each kind of probe, and full buffers."""

import sys
import warnings

import torch

import tirx_prof as tp
from bench.workloads import gemm as gemm_workload
from bench.workloads.attention import Decode, Prefill
from bench.workloads.attention_forms import Backward, Paged, Ragged
from tests.support import subjects
from tirx_prof.kernels import gemm
from tirx_prof.kernels.attention import decode


def probes():
    case = gemm_workload.make_case(gemm.Problem(200, 264, 1480))
    config, arguments = gemm.prepare(*case, gemm.Config())
    gemm.build_kernel(config)(*arguments)
    for mode in ("trace", "summary"):
        tp.profile(gemm.make_kernel(config), mode)(*arguments)
        tp.profile(gemm.make_kernel(config), mode, auto=True, hang_timeout=100)(*arguments)

    counts = torch.tensor([300, 7], dtype=torch.int32, device="cuda")
    for kernel in (*map(subjects.counter, (0, 227 * 1024)), subjects.counter_with_idle_warps()):
        profiled = tp.profile(kernel)
        for max_records in (None, 8):
            profiled(counts, counts[:1].clone(), 2, max_records=max_records)
    tp.build(subjects.explicit_instants())(torch.zeros(8, dtype=torch.uint64, device="cuda"), 100)


def products():
    """Each way of the GEMM to load, sum and store, at the edges of dense operands."""
    form = gemm.Form(bias="columns", activation="gelu")
    kinds = {
        gemm.Problem(200, 264, 584, form=form): lambda c: c.cluster == 2 and c.tile_n % 64,
        gemm.Problem(9, 72, 2056): lambda c: c.split == 4 and c.tile_m == 32,
        gemm.Problem(137, 200, 1032, form=form): lambda c: c.passes == 2 and c.tile_m == 128,
        gemm.Problem(75, 264, 584, form=form): lambda c: c.swap,
        gemm.Problem(200, 264, 520): lambda c: c.cluster == 2 and c.cluster_n == 4,
        gemm.Problem(4100, 2056, 200): lambda c: c.cluster_n == 2,
        gemm.Problem(200, 264, 200, form=gemm.Form(True, True)): lambda c: c.tile_m == 192,
        gemm.Problem(
            130, 272, 400, "float8_e4m3fn", gemm.Form(bias="columns", column_scales=True)
        ): lambda c: c.tile_m == 256,
        gemm.Problem(300, 136, 200, form=gemm.Form(groups="ragged"), groups=5): bool,
        gemm.Problem(130, 272, 400, "float8_e4m3fn", gemm.Form(block_scales=True)): bool,
    }
    for problem, is_wanted in kinds.items():
        config = next(filter(is_wanted, gemm.candidates(problem)))
        _, arguments = gemm_workload.prepare(problem, gemm_workload.make_case(problem), config)
        gemm.build_kernel(config)(*arguments)


def attention():
    for head_dim in (64, 128):
        sizes = (2, 300, 4, 2, head_dim, "bfloat16")
        prefills = (kind(*sizes, 400, True) for kind in (Prefill, Ragged, Paged))
        for problem in (*prefills, Decode(*sizes, 16)):
            problem.prepare().run(return_lse=True)
        Backward(*sizes, 400, True, deterministic=head_dim == 64).prepare().run()
        q, cache = Paged(*sizes, 3, True).make_case()
        decode(q, cache, window=70)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    {"probes": probes, "products": products, "attention": attention}[sys.argv[1]]()
    torch.cuda.synchronize()
    print("all ran")
