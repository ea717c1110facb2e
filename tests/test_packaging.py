"""The wheel, built from the sdist as a release would be."""

import shutil
import subprocess
import sys
import tarfile
import zipfile

import pytest

from tests.support.commands import ROOT, python


def build(kind, source, target):
    code = f"from setuptools import build_meta; build_meta.build_{kind}({str(target)!r})"
    subprocess.run([sys.executable, "-c", code], cwd=source, check=True, capture_output=True)


@pytest.mark.compiler
def test_the_wheel_runs_beside_other_owners_of_kernels_and_bench(tmp_path):
    shutil.copytree(
        ROOT,
        tmp_path / "source",
        symlinks=True,
        ignore=shutil.ignore_patterns(".*", "*.egg-info", "build"),
    )
    build("sdist", tmp_path / "source", tmp_path)
    with tarfile.open(next(tmp_path.glob("*.tar.gz"))) as sdist:
        sdist.extractall(tmp_path / "unpacked", filter="data")
    build("wheel", next((tmp_path / "unpacked").iterdir()), tmp_path)
    site, home = tmp_path / "site", tmp_path / "home"
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(site)
    assert sorted(path.name for path in site.iterdir() if path.suffix != ".dist-info") == [
        "bench",
        "tirx_prof",
    ]

    (site / "kernels").mkdir()
    (site / "kernels" / "__init__.py").write_text("raise ImportError('not ours')")
    home.mkdir()
    installed = {"cwd": home, "PYTHONPATH": str(site), "CUDA_VISIBLE_DEVICES": ""}
    assert python("-m", "bench.gemm", "--dump-ptx", "a.ptx", **installed).returncode == 0
    (home / "bench.py").write_text("raise ImportError('not ours')")
    done = python("-m", "tirx_prof.cli", "bench", "gemm", "--dump-ptx", "b.ptx", **installed)
    assert done.returncode == 0, done.stderr
    assert (home / "a.ptx").read_text() == (home / "b.ptx").read_text()
    assert {"trace.cuh", "summary.cuh", "explicit.cuh", "sample.tirxprof"} < {
        path.name for path in site.rglob("*")
    }
