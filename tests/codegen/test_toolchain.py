"""Each faulty toolkit is a script in front of the real one."""

import os
import shutil

import pytest
import tvm
import tvm_ffi
from tvm.support import nvcc as tvms_nvcc

import tirx_prof as tp
from tests.support import subjects
from tirx_prof.cli import main
from tirx_prof.codegen.callback import back_up_tvm_callback
from tirx_prof.codegen.cubin import kernel_code
from tirx_prof.codegen.toolchain import find_toolchain

pytestmark = pytest.mark.compiler
COMPILE = "tvm_callback_cuda_compile"
SOURCE = 'extern "C" __global__ void fill(int* x) { *x = 1; }'
needs_host_compiler = pytest.mark.skipif(not shutil.which("g++"), reason="needs g++")


@pytest.fixture
def real(monkeypatch):
    found = find_toolchain()
    for name in ("TIRX_PROF_NVCC", "CUDA_HOME", "CUDA_PATH"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("PATH", str(found.nvcc.parent), prepend=os.pathsep)
    return found


def script(path, body):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)
    return path


FAULTS = {
    "it is CUDA 12.0.76, and 13.0 or newer": "echo V12.0.76",
    "nvcc fails: no libc": "echo no libc; exit 1",
    "No such file": (
        '[ "$1" = --dryrun ] || exec "{0}" -Xcompiler -nostdinc "$@"\n'
        '"{0}" "$@" 2>&1 | {sed} s,/include,/none,g'
    ),
    "its NVVM is newer": '[ "$1" = -ptx ] || exec "{}" "$@"; echo Unsupported .version; exit 1',
    "refuses the PTX of its NVVM": (
        '"{}" "$@" || exit; for last; do :; done\n'
        '[ ! -f "$last" ] || {sed} -i "s/^.version .*/.version 99.0/" "$last"'
    ),
}


@needs_host_compiler
@pytest.mark.parametrize("fault", FAULTS)
def test_a_faulty_nvcc_is_passed_over_unless_it_was_named(real, tmp_path, monkeypatch, fault):
    faulty = script(tmp_path / "nvcc", FAULTS[fault].format(real.nvcc, sed=shutil.which("sed")))
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    chosen = find_toolchain()
    assert chosen.nvcc == real.nvcc
    assert f"passed over {faulty}: " in str(chosen)
    assert fault in str(chosen)
    monkeypatch.setenv("TIRX_PROF_NVCC", str(faulty))
    with pytest.raises(tp.ToolchainError, match=f"TIRX_PROF_NVCC.*{fault}"):
        find_toolchain()


@needs_host_compiler
def test_a_wrapper_or_a_link_gets_the_ptxas_of_its_own_toolkit(real, tmp_path, monkeypatch):
    script(tmp_path / "wrapper/nvcc", f'exec "{real.nvcc}" "$@"')
    (tmp_path / "link").mkdir()
    (tmp_path / "link/nvcc").symlink_to(real.nvcc)
    for folder in (tmp_path / "wrapper", tmp_path / "link"):
        script(folder / "ptxas", "exit 1")
        monkeypatch.setenv("PATH", str(folder), prepend=os.pathsep)
        chosen = find_toolchain()
        assert (chosen.ptxas.resolve(), chosen.passed_over) == (real.ptxas.resolve(), ())


def test_without_a_host_compiler_ptxas_is_one_that_reads_nvrtcs_ptx(real, tmp_path, monkeypatch):
    script(tmp_path / "bin/nvcc", "echo V13.0.1")
    script(tmp_path / "bin/ptxas", 'echo V13.0.1 Unsupported .version; [ "$1" = --version ]')
    (tmp_path / "include").symlink_to(real.includes[0])
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    built = tp.profile(subjects.scale()).artifact
    assert built.compiler.startswith("nvrtc 1")
    assert "its ptxas 13.0.1 refuses the PTX of NVRTC" in built.compiler


@needs_host_compiler
def test_doctor_builds_a_kernel_with_probes_each_time(real, tmp_path, monkeypatch, capsys):
    def compiler_row():
        main(["doctor"])
        return next(it for it in capsys.readouterr().out.splitlines() if it.startswith("compiler"))

    monkeypatch.setattr("tirx_prof.cli.doctor._counters", str)  # slow on a GPU, and not the subject
    monkeypatch.setattr("tirx_prof.cli.doctor._sampling", str)
    assert compiler_row().split()[1] == "ok"
    refuses_probes = (
        'for it; do case $it in *kernel.cu) ! grep -q globaltimer "$it" || '
        f'{{ echo "error: no probes"; exit 1; }};; esac; done; exec "{real.nvcc}" "$@"'
    )
    monkeypatch.setenv("TIRX_PROF_NVCC", str(script(tmp_path / "nvcc", refuses_probes)))
    assert "error: no probes" in compiler_row()


@pytest.fixture
def compile_as_tvm_would():
    def call(source):
        with tvm.target.Target({"kind": "cuda", "arch": "sm_80"}):
            return bytes(tvm_ffi.get_global_func(COMPILE)(source))

    def restore():
        tvm_ffi.register_global_func(COMPILE, tvms_nvcc.tvm_callback_cuda_compile, override=True)

    restore()  # an earlier test may have run `check` in this process
    yield call
    restore()


def test_we_compile_where_tvm_finds_no_toolkit(compile_as_tvm_would, tmp_path, monkeypatch):
    said = []
    back_up_tvm_callback(said.append)
    monkeypatch.setenv("CUDA_PATH", str(tmp_path))
    for _ in range(2):
        assert list(kernel_code(compile_as_tvm_would(SOURCE))) == ["fill"]
    (message,) = said
    assert message.startswith("TVM cannot compile here (Cannot find CUDA headers")


@needs_host_compiler
def test_a_working_tvm_keeps_its_binary_and_its_error(real, compile_as_tvm_would, monkeypatch):
    monkeypatch.setenv("TVM_CUDA_COMPILE_MODE", "nvcc")
    back_up_tvm_callback(pytest.fail)
    assert not compile_as_tvm_would(SOURCE).startswith(b"\x7fELF")  # TVM's is a fatbin
    with pytest.raises(RuntimeError, match="Compilation error"):
        compile_as_tvm_would("nonsense")


def test_a_scripts_own_callback_is_left_alone(compile_as_tvm_would):
    own = tvm_ffi.register_global_func(COMPILE, lambda _: bytearray(b"mine"), override=True)
    back_up_tvm_callback(pytest.fail)
    assert tvm_ffi.get_global_func(COMPILE).same_as(own)
