"""Kernels in TIRx-lite, the DSL of tirx-kernels, and the survey of that package."""

import dataclasses
import json

import pytest

import tirx_prof as tp
from tests.support.commands import python
from tirx_prof.codegen import ir
from tirx_prof.probes.passes.reach import Reach
from tirx_prof.probes.passes.roles import Roles
from tirx_prof.probes.passes.sites import name_sites, sites_of
from tirx_prof.session.builds import signatures_in
from tirx_prof.support.frames import Frame

txl = pytest.importorskip("tirx_kernels.tirx_lite")
pytestmark = pytest.mark.compiler
IMPORTED_LATE = """
import tirx_kernels.tirx_lite as txl
def meet():
    txl.ptx.bar.sync(txl.uint32(0))
@txl.kernel(warps=4, arch="sm_90a")
def early(x: txl.gptr[txl.f32]):
    for index in range(2):
        txl.ptx["st.global.f32"](x.ptr_to([index]), txl.float32(1))
        meet()
import tirx_prof as tp
print(*tp.profile(early, auto=True).regions, sep="\\n")
"""


def meet(barrier=0):
    txl.ptx.bar.sync(txl.uint32(barrier))


def meet_twice():
    meet(1)
    meet(2)


def phases(arch="sm_90a", marked=False):
    @txl.kernel(warps=4, arch=arch, grid=64)
    def phases(x: txl.gptr[txl.f32, (1 << 20,)]):
        meet()
        if marked:
            tp.CudaProfiler().instant("between")
        txl.ptx["st.global.f32"](x.ptr_to([txl.thread_id() * 64]), txl.float32(1))
        for _ in range(2):
            meet(
                3,
            )
        meet_twice()
        meet_twice()

    return phases


def test_each_way_to_a_helper_is_a_site_named_by_the_kernels_line():
    profiled = tp.profile(phases(marked=True), auto=True, arch="sm_90a")
    marker, *places = profiled.places
    assert [frame.text for frame in marker.frames] == ['tp.CudaProfiler().instant("between")']
    first, looped, *nested = places
    assert first.region == f"{first.frames[0]} meet()"
    assert looped.region == f"{looped.frames[0]} meet(3)"
    assert first.frames[-1].text == "txl.ptx.bar.sync(txl.uint32(barrier))"
    assert [it.region for it in nested] == [
        f"{it.frames[1]} meet({barrier}) < line {it.frames[0].line}"
        for it, barrier in zip(nested, (1, 2, 1, 2), strict=True)
    ]


def test_sites_stay_apart_in_a_kernel_from_before_our_import(tmp_path):
    (tmp_path / "early.py").write_text(IMPORTED_LATE)
    done = python("early.py", cwd=tmp_path)
    assert done.stdout.splitlines() == [
        f"early.py:4 txl.ptx.bar.sync(txl.uint32(0)) #{number} after early.py:8"
        for number in (1, 2)
    ]
    assert "import tirx_prof before the kernel is defined" in done.stderr


def test_build_and_check_take_a_kernel_and_without_a_gpu_its_architecture():
    gpu = tp.find_gpu()
    assert tp.build(phases("sm_100a")).arch == (gpu.arch if gpu else "sm_100a")
    (finding,) = (it for it in tp.check(phases()) if it.kind == "uncoalesced")
    assert "st.global.f32" in finding.frames[-1].text
    helped = dataclasses.replace(finding, frames=(*finding.frames, Frame("utils.py", 3, "st()")))
    assert f"at utils.py:3: st()\n   from {finding.frames[0]}: txl.ptx" in str(helped)
    (entry,) = ir.device_entries("phases", phases().func)
    assert [it.text for it in entry.grid_frames] == ["@txl.kernel(warps=4, arch=arch, grid=64)"]
    assert "test_lite.py" in entry.place


def test_a_required_block_size_does_not_hide_a_kernels_name():
    attributes = "__block_size__((256, 1, 1), (1, 1, 1)) __launch_bounds__(256, 1)"
    assert signatures_in(f'extern "C" __global__ void {attributes} k(int n);') == {"k": "int n"}


@pytest.mark.parametrize(
    ("name", "mbarrier_waits", "roles"),
    [
        ("deepgemm_sm100_fp8_gemm_1d1d", 6, "loader, MMA issuer, helper, epilogue"),
        ("cudnn_sm100_dense_gemm_persistent_swiglu", None, "epilogue, MMA issuer, loader"),
        ("flash_attention4", None, "softmax, correction, MMA issuer, loader, epilogue, helper"),
    ],
)
def test_the_sites_and_roles_of_public_kernels(name, mbarrier_waits, roles):
    from tirx_kernels.registry import load_kernel

    module = load_kernel(name, strict=True)
    config = {key: value for key, value in module.CONFIGS[0].items() if key != "label"}
    (function,) = ir.functions(ir.as_module(module.get_kernel(**config))).values()
    (entry,) = ir.device_entries(name, function)
    waits = [it for it in sites_of(function, entry) if it.kind == "mbarrier"]
    assert mbarrier_waits in (None, len(set(name_sites(waits))))
    reach = Reach(entry.statement, ir.constant(entry.threads))
    found = Roles(reach, [it.statement for it in waits]).of_warp
    assert ", ".join(dict.fromkeys(it.partition(" (")[0] for it in found)) == roles


def test_the_survey_keeps_what_it_has_and_does_the_rest(tmp_path):
    (tmp_path / "rmsnorm.json").write_text(json.dumps({"unavailable": "from an earlier run"}))
    done = python("-m", "bench.survey", tmp_path, "--kernels", "rmsnorm", "stable_sort*")
    assert done.returncode == 0, done.stderr
    assert "rmsnorm: unavailable: from an earlier run" in done.stdout
    (function,) = json.loads((tmp_path / "stable_sort_topk_by_value.json").read_text())["functions"]
    assert (function["trace"]["sites"], function["summary"]["roles"]) == (9, ["worker"])
