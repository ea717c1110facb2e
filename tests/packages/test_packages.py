"""Which TVM a process loads. Each test has a process of its own, as two packages abort one."""

import importlib.util
import re

import pytest

from tests.support.commands import ROOT, python

pytestmark = [
    pytest.mark.compiler,
    pytest.mark.skipif(not importlib.util.find_spec("tvm_tirx"), reason="needs the extra `tirx`"),
]
ALL_BUT_THE_KERNELS = """
import importlib, sys, tirx_prof as tp
from tirx_prof.bench import setup
for name in tp.__all__:
    getattr(tp, name)
import tirx_prof.cli.check_script, tirx_prof.cli.script, tirx_prof.tvm_bench
setup(["--dump-ptx", "early.ptx"])
assert not {"tvm", "tvm_tirx"} & sys.modules.keys()

from tests.packages import subjects
subjects.plain_compile(subjects.bound_axes())
assert importlib.util.find_spec("tvm")
for module in ("tvm", "tirx_prof.kernels.gemm"):
    try:
        importlib.import_module(module)
    except tp.Error as error:
        print(isinstance(error, ImportError), error)
"""
LATER_RELEASE = """
import tvm_tirx, tirx_prof.cli
del tvm_tirx.ir.TensorLoad
tirx_prof.cli.main(["doctor"])
"""


@pytest.mark.parametrize(
    "which", ["not gpu", pytest.param("gpu", marks=[pytest.mark.gpu, pytest.mark.alone])]
)
def test_the_adapters_tests_pass_with_tvm_tirx(which):
    options = ("-n0", "-q", "-m", which, "-p", "no:benchmark", "tests/packages/test_adapter.py")
    done = python("-m", "pytest", *options, cwd=ROOT, TIRX_PACKAGE="tvm_tirx")
    assert done.returncode == 0, done.stdout
    assert "skipped" not in done.stdout


def test_only_the_program_chooses_the_package_and_a_second_is_refused(tmp_path):
    done = python("-c", ALL_BUT_THE_KERNELS, cwd=tmp_path, TIRX_PACKAGE="tvm_tirx")
    assert done.returncode == 0, done.stderr
    assert ".entry bound_kernel" in (tmp_path / "early.ptx").read_text()
    refusal = r"True tvm cannot be imported, as .* imported tvm_tirx.* written for tvm"
    assert len(re.findall(refusal, done.stdout)) == 2


def test_tvm_tirx_is_refused_beside_tvm():
    import tvm  # noqa: F401

    import tirx_prof as tp

    with pytest.raises(tp.Error, match="tvm_tirx cannot be imported"):
        import tvm_tirx  # noqa: F401


def test_doctor_explains_a_release_that_does_not_fit():
    done = python("-c", LATER_RELEASE)
    row = next(line for line in done.stdout.splitlines() if line.startswith("TVM"))
    assert re.search(r"missing .* lacks .*TensorLoad.*pip install apache-tvm-tirx==0\.1\.0a4", row)
