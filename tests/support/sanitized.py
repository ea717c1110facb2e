"""What compute-sanitizer is run on: our kernels with each kind of probe, and full buffers."""

import sys
import warnings

import torch

import tirx_prof as tp
from tests.support import subjects
from tirx_prof.kernels import gemm, gemm_workload
from tirx_prof.kernels.attention.workload import Decode, Prefill


def probes():
    case = gemm_workload.make_case(gemm.Problem(200, 264, 1480))
    config, arguments = gemm.prepare(*case, gemm.Config())
    gemm.build_kernel(config)(*arguments)
    for mode in ("trace", "summary"):
        tp.profile(gemm.make_kernel(config), mode)(*arguments)
        tp.profile(gemm.make_kernel(config), mode, auto=True, hang_timeout=100)(*arguments)

    counts = torch.tensor([300, 7], dtype=torch.int32, device="cuda")
    for shared_bytes in (0, 227 * 1024):
        profiled = tp.profile(subjects.counter(shared_bytes))
        for max_records in (None, 8):
            profiled(counts, counts[:1].clone(), 2, max_records=max_records)
    tp.build(subjects.explicit_instants())(torch.zeros(8, dtype=torch.uint64, device="cuda"), 100)


def attention():
    for head_dim in (64, 128):
        sizes = (2, 300, 4, 2, head_dim, "bfloat16")
        for problem in (Prefill(*sizes, 400, True), Decode(*sizes, 16)):
            problem.prepare().run(return_lse=True)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    {"probes": probes, "attention": attention}[sys.argv[1]]()
    torch.cuda.synchronize()
    print("all ran")
