import contextlib
import random
import types

import pytest
import torch

import tirx_prof as tp
from tirx_prof.kernels.gemm import (
    ARCH,
    Config,
    Form,
    Problem,
    build_kernel,
    choose_config,
    gemm,
    make_kernel,
    matmul,
)
from tirx_prof.kernels.hopper.activations import NORMAL_GATE


def matrix(rows, columns, dtype=torch.bfloat16):
    return torch.zeros(rows, columns, dtype=dtype)


@pytest.mark.compiler
@pytest.mark.parametrize("config", [Config(), Config("float16", tile_n=64, stages=8, cluster=2)])
def test_it_is_a_hopper_kernel_without_spills(config):
    built = build_kernel(config)
    kind = {"bfloat16": "bf16", "float16": "f16"}[config.dtype]
    assert f"wgmma.mma_async.sync.aligned.m64n{config.tile_n}k16.f32.{kind}.{kind}" in built.ptx
    assert all(word in built.ptx for word in ("cp.async.bulk.tensor.2d.global", "setmaxnreg.inc"))
    assert ("multicast::cluster" in built.ptx) == (config.cluster > 1)
    assert built.resources.warnings == []


@pytest.mark.compiler
def test_markers_cost_nothing_when_off_and_no_spills_when_on():
    from tvm.script import tirx as T

    @T.meta_class
    class Unmarked(types.SimpleNamespace):
        def role(self, _):
            pass

        def region(self, *_, **__):
            return contextlib.nullcontext()

    assert tp.build(make_kernel(Config(), Unmarked), ARCH).cubin == build_kernel(Config()).cubin
    for mode, storage in (("trace", "shared"), ("summary", "registers")):
        profiled = tp.profile(make_kernel(Config()), mode, arch=ARCH)
        assert profiled.artifact.resources.warnings == []
        assert profiled.disturbance["gemm_kernel"].storage == storage


def test_the_config_follows_the_problem_and_the_card():
    large, small = Problem(4096, 4096, 4096), Problem(1024, 1024, 1024)
    config = choose_config(large)
    assert (config.tile_n, config.clusters(large, 132) * config.blocks_per_cluster) == (256, 128)
    assert choose_config(small).tiles(small) > 100
    assert choose_config(small, sm_count=16).tiles(small) <= 32
    assert not choose_config(Problem(16, 256, 16384)).is_persistent
    assert choose_config(Problem(640, 640, 16384)).passes == 2
    assert choose_config(Problem(256, 256, 256)).passes == 1
    narrow = choose_config(Problem(520, 4096, 4096))
    assert (narrow.swap, narrow.tile_n, narrow.stages, narrow.band) == (True, 136, 6, 1)
    assert [Config(split=it).resident_clusters(132) for it in (3, 4, 8)] == [37, 30, 15]
    assert choose_config(Problem(4096, 4096, 4104)).blocks_per_cluster == 2
    viewed = Problem(1024, 4096, 1024, pitches_bytes=(2064, 2064))
    assert choose_config(viewed).cluster > choose_config(Problem(1024, 4096, 1024)).cluster


def test_parts_fill_the_card_and_each_has_work():
    draw, config = random.Random(0), Config(tile_n=128, passes=2)
    assert config.clusters(Problem(640, 640, 16384), 132) == 5 * 25
    for _ in range(500):
        problem, sm_count = Problem(*(draw.randint(1, 3000) for _ in "mnk")), draw.randint(1, 150)
        parts, part = config.parts(problem, sm_count), 64 * config.steps(problem, sm_count)
        assert (parts - 1) * part < problem.k <= parts * part
        assert parts == 1 or config.clusters(problem, sm_count) <= sm_count


@pytest.mark.compiler
def test_the_second_pass_is_a_kernel_of_the_same_function():
    form = Form(bias="columns", activation="gelu")
    built = build_kernel(Config(tile_n=128, passes=2, form=form))
    assert (built.functions, len(built.resources)) == (("gemm",), 2)
    assert built.resources.warnings == []
    assert built.resources.registers == built.resources["gemm_kernel"].registers
    # TVM cannot pass one, but says so only at the launch.
    assert not any("uint64_t " in line for line in built.cuda.splitlines() if "__global__" in line)
    assert "passes is 1, or 2 without a split" in Config(tile_n=64, split=2, passes=2).flaw()


def test_any_problem_gets_a_config_that_can_be_built():
    draw = random.Random(0)
    for _ in range(200):
        dtype = draw.choice(["bfloat16", "float16", "float8_e4m3fn"])
        flipped = (len(dtype) < 9 and draw.random() < 0.5 for _ in "ab")
        shape = (int(2 ** draw.uniform(0, 30)) for _ in "mnk")
        problem = Problem(*shape, dtype, Form(*flipped, fast_accum=draw.random() < 0.5))
        config = choose_config(problem, draw.choice([1, 16, 114, 132]))
        assert (config.flaw(), config.dtype, config.form) == (None, dtype, problem.form)


@pytest.mark.compiler
@pytest.mark.parametrize(
    "problem",
    [
        Problem(16, 256, 16384, form=Form(bias="rows", activation="silu")),
        Problem(8192, 1280, 8192, "float16", Form(True, True, "columns", "gelu")),
        Problem(4096, 4096, 4096, "float8_e4m3fn", Form(bias="columns", column_scales=True)),
        Problem(16384, 4096, 4096, form=Form(groups="ragged"), groups=8),  # with deferred stores
    ],
    ids=str,
)
def test_each_form_builds_without_spills_or_serial_products(problem):
    built = build_kernel(choose_config(problem))
    assert built.resources.warnings == []
    assert "BRA.DIV" not in built.sass  # which costs the main loop its uniform registers
    assert (".e4m3.e4m3" in built.ptx) == (problem.element_bytes == 1)
    assert ("tanh.approx" in built.ptx) == bool(problem.form.activation)


@pytest.mark.parametrize(
    ("a", "b", "out", "message"),
    [
        (matrix(4, 12), matrix(8, 12), None, "N and K must be multiples of 8.*4x8x12"),
        (matrix(4, 8), matrix(9, 8), None, "multiples of 8"),
        (matrix(4, 8), matrix(8, 16), None, r"got \(4, 8\) and \(8, 16\)"),
        (matrix(4, 8), matrix(8, 8, torch.float16), None, "b is torch.float16"),
        (matrix(4, 8, torch.float32), matrix(8, 8, torch.float32), None, "a is torch.float32"),
        (matrix(4, 8), matrix(8, 16)[:, ::2], None, r"pass b.contiguous\(\)"),
        (matrix(1, 8).expand(4, 8), matrix(8, 8), None, r"a has strides \(0, 1\)"),
        (matrix(4, 8), matrix(9, 8), matrix(4, 16)[:, :9], "TMA stores 16 bytes"),
        (matrix(1, 8), matrix(9, 8), None, "TMA stores 16 bytes"),
        (matrix(4, 12)[:, :8], matrix(8, 8), None, "multiple of 8 below"),
        ((wide := matrix(8, 24))[:, :16], matrix(8, 16), wide[:, 8:16], "out overlaps a"),
        (wide[:, :16], matrix(8, 16), wide[:, 16:], "a is on cpu"),
        (matrix(1, 33)[0, 1:].view(4, 8), matrix(8, 8), None, "a is not aligned"),
        (matrix(4, 8), matrix(8, 8), matrix(8, 4), "out must be"),
        (same := matrix(8, 8), matrix(8, 8), same, "out overlaps a"),
        (matrix(4, 8), matrix(8, 8), None, "a is on cpu"),
        ([[1.0]], matrix(8, 8), None, "must be a torch tensor"),
    ],
)
def test_other_input_gets_a_clear_error(a, b, out, message):
    with pytest.raises(tp.Error, match=message):
        gemm(a, b, out=out)


FP8, ONE = matrix(16, 16, torch.float8_e4m3fn), torch.ones(())
SCALED = {"a": FP8, "b": FP8, "scale_a": ONE, "scale_b": ONE}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"bias": matrix(1, 16)}, r"bias must be \(16,\)"),
        ({"bias": torch.zeros(16).half()}, "bias must be torch.bfloat16 or torch.float32"),
        ({"bias": matrix(16, 2)[:, 0]}, r"pass bias.contiguous\(\)"),
        ({"bias": 1.0}, "bias must be a torch tensor"),
        ({"activation": "tanh"}, "activation is one of"),
        ({"activation": ["relu"]}, "activation is one of"),
        ({"scale_a": ONE}, "are for float8_e4m3fn"),
        ({"out_dtype": torch.float16}, "the result must be torch.bfloat16 or torch.float32"),
        ({"config": {"tile_n": 64}}, "config must be a Config"),
        ({"a": FP8}, "but b is torch.bfloat16"),
        (SCALED | {"scale_b": None}, "scale_b is one float32.*got None"),
        (SCALED | {"scale_a": torch.ones(1, 16)}, "one for each of the 16 rows of a"),
        (SCALED | {"b": FP8.T}, "contiguous along K, and b is not"),
        (SCALED | {"a": FP8[:, :8].clone(), "b": FP8[:, :8]}, "K must be a multiple of 16"),
        (SCALED | {"out_dtype": torch.float64}, "or torch.float32, not torch.float64"),
        (SCALED | {"bias": torch.zeros(16).half()}, "bias must be torch.bfloat16"),
    ],
)
def test_bad_options_get_a_clear_error(changes, message):
    with pytest.raises(tp.Error, match=message):
        gemm(**{"a": matrix(16, 16), "b": matrix(16, 16)} | changes)


def test_matmul_names_its_own_shapes():
    with pytest.raises(tp.Error, match=r"b as K x N; got \(4, 8\) and \(16, 8\)"):
        matmul(matrix(4, 8), matrix(16, 8))


def test_the_fitted_gelu_is_within_its_bound():
    x = torch.linspace(-40, 40, 400_001, dtype=torch.float64)
    gate = sum(c * x ** (2 * i + 1) for i, c in enumerate(NORMAL_GATE)).tanh()
    assert (x * (1 + gate) / 2 - torch.nn.functional.gelu(x)).abs().max() < 3.2e-6
