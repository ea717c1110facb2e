"""Kernels that are written from the building blocks, against torch."""

import itertools

import pytest
import torch

import tirx_prof as tp
from examples import rmsnorm, swiglu
from tests.kernels.subjects import grouped_gemm

pytestmark = pytest.mark.gpu
UNTOUCHED = 777.0


def run_grouped(built, sizes, n, k=200, spare_rows=40):
    """The result in a frame of guard rows, and what it should be."""
    ends = list(itertools.accumulate(sizes))
    a = torch.randn(ends[-1] + spare_rows, k, device="cuda", dtype=torch.bfloat16)
    b = torch.randn(len(sizes), n, k, device="cuda", dtype=torch.bfloat16)
    framed = torch.full((len(a) + 32, n), UNTOUCHED, device="cuda", dtype=torch.bfloat16)
    expected = framed.double()
    for group, (start, end) in enumerate(itertools.pairwise([0, *ends])):
        expected[16 + start : 16 + end] = a[start:end].double() @ b[group].double().T
    built(a, b, framed[16:-16], torch.tensor(ends, device="cuda", dtype=torch.int32), 5)
    return framed.double(), expected


@pytest.mark.smoke(quirks=(), width=192)
@pytest.mark.parametrize(
    ("quirks", "width"), [((), 192), (("defers",), 192), (("defers", "fill"), 72), ((), 32)]
)
def test_a_store_stops_at_its_groups_end(quirks, width):
    built = tp.build(grouped_gemm(*quirks, width=width))
    for sizes in ([500, 1036, 250, 2310], [0, 1, 7, 0, 8, 9, 16, 17, 128, 129, 0], [0]):
        for n in (8, 200, 384):
            torch.testing.assert_close(*run_grouped(built, sizes, n), rtol=0.01, atol=0.01)


def test_a_registers_position_is_where_it_is_stored():
    found, _ = run_grouped(tp.build(grouped_gemm("positions")), [64], 64)
    y, x = torch.arange(64, device="cuda")[:, None], torch.arange(64, device="cuda")
    assert torch.equal(found[16:80], (y * 64 + x).bfloat16().double())


def test_a_part_of_b_gives_those_columns():
    found, expected = run_grouped(tp.build(grouped_gemm("second half", width=128)), [100], 128)
    torch.testing.assert_close(found[16:116, :64], expected[16:116, 64:], rtol=0.01, atol=0.01)


@pytest.mark.parametrize("shape", [(1, 8, 8), (300, 520, 1000)])
def test_the_swiglu_example_is_right(shape):
    case, _ = swiglu.inputs(*shape)
    tp.build(swiglu.swiglu)(*case, 3)
    expected = swiglu.unfused(*(it.double() for it in case[:3]))
    torch.testing.assert_close(case[3].double(), expected, rtol=0.01, atol=0.01)


@pytest.mark.parametrize("columns", [8, 4096, 5000])
def test_the_rmsnorm_example_is_right(columns):
    (x, w, y), _ = rmsnorm.inputs(37, columns)
    tp.build(rmsnorm.rmsnorm(columns))(x, w, y)
    expected = torch.nn.functional.rms_norm(x.double(), (columns,), w.double(), rmsnorm.EPSILON)
    torch.testing.assert_close(y.double(), expected, rtol=0.005, atol=1e-6)
