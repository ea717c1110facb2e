"""Whole builds come from the cache, are never stale, and leave as libraries."""

import dataclasses
import os
import pickle
import shutil
import time

import pytest
import tvm

import tirx_prof as tp
from tests.support.commands import ROOT, python
from tests.support.forked import python_without_gpu
from tirx_prof.codegen import whole_builds
from tirx_prof.codegen.cubin import kernel_code
from tirx_prof.codegen.library import Library
from tirx_prof.codegen.toolchain import find_toolchain
from tirx_prof.kernels import gemm, hopper
from tirx_prof.kernels.gemm import tiled_gemm
from tirx_prof.session.builds import Builds

pytestmark = pytest.mark.compiler
CONFIG = gemm.Config(tile_m=64, tile_n=64, passes=2)
build = tiled_gemm.build_kernel.__wrapped__  # without the process's own cache

# Prints a key; with an argument, after an edit that keeps the file's size and time.
KEYS = """
import os, sys
from tirx_prof.codegen import whole_builds
if sys.argv[1:]:
    file = os.path.join(os.path.dirname(whole_builds.__file__), "../kernels/hopper/tma.py")
    text, old = open(file).read(), os.stat(file)
    open(file, "w").write(text.replace("0, 0, 0, 2", "0, 0, 0, 3"))
    os.utime(file, ns=(old.st_atime_ns, old.st_mtime_ns))
print(whole_builds.key_for("x"))
"""
STANDALONE = """
import ctypes, sys
sys.modules["torch"] = sys.modules["tirx_prof"] = None  # so that neither can be imported
import numpy as np
from cuda.pathfinder import load_nvidia_dynamic_lib
load_nvidia_dynamic_lib("cudart")
import tvm
ctypes.CDLL(f"{tvm.__path__[0]}/lib/libtvm_runtime_cuda.so")
library = tvm.runtime.load_module(sys.argv[1])
a, b = (np.random.randn(n, 4096).astype("float16") for n in (72, 136))
tensors = [tvm.runtime.tensor(it, tvm.cuda()) for it in (a, b, np.zeros((72, 136), "float16"))]
for _ in range(2):
    library["gemm"](*tensors, 24)
np.testing.assert_allclose(tensors[2].numpy(), a.astype("f") @ b.astype("f").T, atol=0.2, rtol=0.01)
assert "libtvm_compiler" not in open("/proc/self/maps").read()
"""


@pytest.fixture(scope="module")
def hit():
    build(CONFIG)
    return build(CONFIG)


def test_a_hit_equals_a_new_build_and_a_profiler_still_finds_its_source(hit):
    assert isinstance(hit.executable, Library)
    code = kernel_code(hit.cubin)["gemm_kernel"]
    assert Builds().find("gemm_kernel", code, "sm_90a").entry("gemm_kernel") is not None
    new = tp.build(gemm.make_kernel(CONFIG), "sm_90a")
    for name in ("cuda", "ptx", "cubin", "arch", "flags", "ptxas_flags", "functions", "settings"):
        assert getattr(hit, name) == getattr(new, name), name
    assert dict(hit.resources) == dict(new.resources)
    assert {it.frames[-1].file for it in hit.origins.values()} > {
        "tirx_prof/kernels/gemm/tiled_gemm.py"
    }


def test_an_edit_changes_the_key_and_one_after_the_import_leaves_none(tmp_path):
    shutil.copytree(ROOT / "tirx_prof", tmp_path / "tirx_prof")
    keys = []
    for arguments in ((), ("edit",), ()):
        time.sleep(0.05)
        code = f"import sys; sys.path.insert(0, {str(tmp_path)!r})\n{KEYS}"
        keys.append(python_without_gpu("-c", code, *arguments).stdout.strip())
    assert [len(it) for it in keys] == [32, len("None"), 32]
    assert keys[0] != keys[2]


def test_each_setting_and_compiler_has_its_own_key(monkeypatch, tmp_path):
    other = tmp_path / "nvcc"
    other.write_text("#!/bin/sh\necho V13.9.0\n")
    other.chmod(0o755)
    keys = [whole_builds.key_for("x"), whole_builds.key_for("y")]
    for name, value in (
        ("TVM_CUDA_PTXAS_REG_LEVEL", "3"),
        ("NVCC_APPEND_FLAGS", "-DX"),
        ("PATH", f"{tmp_path}:{os.environ['PATH']}"),
        ("TIRX_PROF_NVCC", str(other)),
        ("CPATH", str(tmp_path)),
    ):
        monkeypatch.setenv(name, value)
        keys.append(whole_builds.key_for("x"))
    assert len(set(keys)) == len(keys)
    assert keys[-1] is None  # no key covers a user's headers


def test_an_entry_holds_only_while_its_toolkit_is_unchanged(hit, monkeypatch, tmp_path):
    (tmp_path / "bin").mkdir()
    ptxas = tmp_path / "bin" / "ptxas"
    ptxas.write_text("one")
    tools = dataclasses.replace(find_toolchain(), ptxas=ptxas)
    monkeypatch.setattr(whole_builds, "find_toolchain", lambda: tools)
    monkeypatch.setenv("TIRX_PROF_CACHE", str(tmp_path))
    whole_builds.store("0" * 32, hit)
    assert whole_builds.load("0" * 32, None).cubin == hit.cubin
    ptxas.write_text("another")
    assert whole_builds.load("0" * 32, None) is None


def test_what_watches_or_changes_tvms_builds_gets_a_real_one(hit, monkeypatch):
    class ParsedError(Exception):
        pass

    def parse(*_):
        raise ParsedError

    monkeypatch.setattr(gemm.Config, "check", parse)
    assert build(CONFIG).cubin == hit.cubin
    passes = tvm.transform.PassContext(disabled_pass=["tirx.UnrollLoop"])
    for context in (tp.NvccCallback(), Builds().recording(), passes):
        with context, pytest.raises(ParsedError):
            build(CONFIG)
    monkeypatch.setitem(hopper.ACTIVATIONS, "own", parse)
    monkeypatch.setattr(whole_builds, "key_for", None)  # it must not be asked
    with pytest.raises(ParsedError):
        build(dataclasses.replace(CONFIG, form=gemm.Form(activation="own")))


def test_a_library_holds_machine_code_and_no_source(hit, tmp_path):
    pickle.loads(pickle.dumps(hit)).export(tmp_path / "gemm.so")
    content = (tmp_path / "gemm.so").read_bytes()
    assert (hit.cubin in content, b"__global__" in content) == (True, False)
    for name, message in (("gemm.dll", r"ends in \.so"), ("no/gemm.so", "there is no folder")):
        with pytest.raises(tp.Error, match=message):
            hit.export(tmp_path / name)


def test_a_build_with_probes_is_not_exported(tmp_path):
    from examples.unmodified import row_sums

    with pytest.raises(tp.Error, match="build with probes"):
        tp.profile(row_sums, auto=True, arch="sm_90a").artifact.export(tmp_path / "probed.so")


@pytest.mark.gpu
@pytest.mark.smoke(passes=2)
@pytest.mark.parametrize("passes", [1, 2])
def test_a_library_runs_with_the_runtime_alone(tmp_path, passes):
    config = dataclasses.replace(CONFIG, dtype="float16", passes=passes)
    tp.build(gemm.make_kernel(config)).export(tmp_path / "gemm.so")
    done = python("-c", STANDALONE, tmp_path / "gemm.so", TVM_USE_RUNTIME_LIB="1", PATH="")
    assert done.returncode == 0, done.stderr
