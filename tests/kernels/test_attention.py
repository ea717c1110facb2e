import math
import re
import sys

import pytest
import torch
import tvm
from tvm.script import tirx as T

import tirx_prof as tp
from bench.workloads.attention import Decode, Prefill
from bench.workloads.attention_forms import Backward, Paged, Ragged
from bench.workloads.attention_peers import exact_decode, exact_prefill
from tests.support.forked import python_without_gpu
from tirx_prof.cli import main
from tirx_prof.kernels.attention import PagedCache, api, decode, prefill
from tirx_prof.kernels.attention.decode_arguments import DecodeArguments
from tirx_prof.kernels.operands import ARCH
from tirx_prof.timing.check import CheckedCase, as_torch, verify


def zeros(*shape, dtype=torch.bfloat16):
    return torch.zeros(shape, dtype=dtype)


def table(*values):
    return torch.tensor(values, dtype=torch.int32)


def cache(**changes):
    parts = {
        "kv": zeros(3, 2, 4, 2, 64),
        "indptr": table(0, 2, 2),
        "indices": table(2, 0),
        "last_page_len": table(1, 0),
    }
    return PagedCache(**(parts | changes))


@pytest.mark.compiler
@pytest.mark.parametrize(
    ("dim", "dtype", "causal"), [(128, "bfloat16", True), (64, "float16", False)]
)
def test_prefill_overlaps_its_softmax_and_does_not_spill(dim, dtype, causal):
    built = api.build_kernel(Prefill(1, 4096, 2, 2, dim, dtype, 4096, causal).config)
    assert built.resources.warnings == []
    # Between the wait for the scores and the wait for the output lie all the exponentials.
    steps = built.sass.split("WARPGROUP.DEPBAR.LE gsb0, 0x1")[1:]
    assert len(steps) == 2
    assert all(step.split("WARPGROUP.DEPBAR")[0].count("MUFU.EX2") >= 48 for step in steps)


@pytest.mark.compiler
def test_both_kernels_take_probes():
    for problem, role in (
        (Prefill(1, 9, 2, 2, 128, "bfloat16", 9, False), "softmax"),
        (Decode(1, 9, 2, 2, 128, "bfloat16", 16), "attend"),
    ):
        profiled = tp.profile(api.make_kernel(problem.config), arch=ARCH)
        assert role in profiled.regions
        assert profiled.plain.resources.warnings == []
        assert [d.storage for d in profiled.disturbance.values()] == ["shared"]


@pytest.mark.compiler
@pytest.mark.parametrize("phase", ["prefill", "decode"])
def test_without_a_gpu_the_program_dumps(tmp_path, phase):
    flags = ["--phase", phase, "--mask", "causal", "--dump-ptx", "out.ptx", "--trace", "t"]
    done = python_without_gpu("-m", "bench.attention", *flags, cwd=tmp_path)
    assert done.stdout.endswith("timing and tracing were skipped\n"), done.stderr
    assert f".entry {phase}_kernel" in (tmp_path / "out.ptx").read_text()


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--shapes 4", "takes BATCHxLENGTH"),
        ("--shapes 1x0", "at least 1"),
        ("--heads 6 --kv-heads 4", "no multiple"),
        ("--window 64 --mask full", "for a causal mask"),
        ("--phase backward --head-dim 256", "up to 128"),
    ],
)
def test_bad_flags(capsys, flags, words):
    assert main(["bench", "attention", *flags.split()]) == 2
    assert words in capsys.readouterr().err


@pytest.mark.parametrize(("queries", "keys"), [(5, 5), (3, 7), (7, 3)])
def test_the_reference_and_the_count_of_work_follow_the_mask(queries, keys):
    torch.manual_seed(0)
    q, k, v = torch.randn(2, queries, 4, 8).double(), *torch.randn(2, 2, keys, 2, 8).double()
    mask = torch.ones(queries, keys, dtype=torch.bool).tril(keys - queries)
    attend = torch.nn.functional.scaled_dot_product_attention
    expected = attend(*(x.transpose(1, 2) for x in (q, k, v)), mask, scale=0.7, enable_gqa=True)
    out, lse = exact_prefill(q, k, v, causal=True, scale=0.7)
    torch.testing.assert_close(out, expected.transpose(1, 2).nan_to_num(0))
    assert (lse[0, :, 0] == -math.inf).tolist() == (~mask.any(1)).tolist()
    assert Prefill(1, keys, 1, 1, 64, "float16", queries, True).visible_pairs == mask.sum()


def test_the_reference_reads_the_page_table():
    kv = torch.arange(3 * 4.0).reshape(3, 1, 4, 1, 1).expand(3, 2, 4, 2, 64).bfloat16().contiguous()
    out, lse = exact_decode(zeros(2, 2, 64), cache(kv=kv))
    assert out[:, 0, 0].tolist() == pytest.approx([(8 + 9 + 10 + 11 + 0) / 5, 0])
    assert lse[:, 0].tolist() == pytest.approx([math.log(5), -math.inf])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (dict.fromkeys("qkv", zeros(1, 4, 2, 100)), "multiple of 8 up to 256, not 100"),
        (dict.fromkeys("qkv", zeros(1, 4, 2, 264)), "up to 256, not 264"),
        ({"q": zeros(1, 4, 3, 64)}, "3 query heads are no multiple of the 2"),
        ({"q": zeros(2, 4, 2, 64)}, r"q is \[batch"),
        ({"v": zeros(1, 5, 2, 64)}, r"q is \[batch"),
        ({"k": zeros(1, 4, 64, 2).transpose(2, 3)}, r"pass k.contiguous\(\)"),
        ({"v": zeros(1, 4, 1, 64).expand(1, 4, 2, 64)}, "v has strides"),
        ({"out": zeros(1, 4, 2, 68)[..., :64]}, "out has strides"),
        ({"layout": "BHSD"}, "layout is"),
        ({"layout": "HND", "k": zeros(64)}, r"k is \[batch, heads, tokens"),
        ({"q": zeros(1, 4, 2, 64, dtype=torch.float32)}, "q is torch.float32"),
        ({"scale": -1.0}, "scale must be a positive"),
        ({"scale": math.nan}, "scale must be a positive"),
        ({"out": zeros(1, 4, 1, 64)}, "out must be"),
        ({}, "q is on cpu"),
    ],
)
def test_prefill_refuses(changes, message):
    with pytest.raises(tp.Error, match=message):
        prefill(**({name: zeros(1, 4, 2, 64) for name in "qkv"} | changes))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"kv": zeros(3, 4, 2, 64)}, "one 5-D tensor"),
        ({"kv": (zeros(3, 4, 2, 64), zeros(2, 4, 2, 64))}, "same shape"),
        ({"kv": zeros(3, 2, 4, 2, 128)[..., ::2]}, "must be contiguous"),
        ({"layout": "DHN"}, "layout is"),
        ({"indices": torch.tensor([2, 0])}, "indices must be a contiguous 1-D tensor of int32"),
        ({"indices": table(2, 3)}, "names page 3, but there are 3"),
        ({"indptr": table(0, 2)}, "2 requests need one more"),
        ({"indptr": table(0, 2, 1)}, "indptr must rise"),
        ({"last_page_len": table(5, 0)}, r"last_page_len\[0\] is 5"),
        ({"kv": zeros(3, 2, 4, 2, 128)}, r"q is \[2, heads, 128\]"),
        ({"kv": zeros(3, 2, 4, 2, 64, dtype=torch.float16)}, "cache is torch.float16"),
    ],
)
def test_decode_refuses(changes, message):
    with pytest.raises(tp.Error, match=message):
        decode(zeros(2, 4, 64), cache(**changes))


def test_decode_refuses_a_q_beyond_32_bit_indices_and_an_out_within_the_cache():
    with pytest.raises(tp.Error, match="q has at most 2147483647 elements"):
        decode(zeros(1, 1, 64).expand(2, 1 << 24, 64), cache())
    paged = cache()
    with pytest.raises(tp.Error, match="out overlaps values"):
        decode(zeros(2, 4, 64), paged, out=paged.values[-1].view(2, 4, 64))


def test_host_code_refuses_what_a_repeated_call_does_not_check():
    @T.prim_func
    def checks() -> None:
        call = DecodeArguments("bfloat16", 64)
        call.indices[0] = call.byte_strides[1]

    function, tensors = tvm.compile(checks, "llvm", tir_pipeline="tirx"), cache().tensors
    tensors = {"q": zeros(2, 4, 64), **tensors, "out": zeros(2, 4, 64)}
    function(*tensors.values(), 0, 0, 1.0, 1, 1, 2)
    assert tensors["indices"][0] == 2 * 64 * 2
    for name in ("q", "keys", "values", "out"):
        like = tensors[name]
        shifted = zeros(4096).as_strided(like.shape, like.stride(), 1)
        with pytest.raises(ValueError, match="not aligned"):
            function(*(tensors | {name: shifted}).values(), 0, 0, 1.0, 1, 1, 2)


@pytest.mark.compiler
def test_the_merge_reads_partial_results_coherently_and_after_its_wait():
    ptx = api.build_kernel(Decode(1, 9, 2, 2, 128, "bfloat16", 16).config).ptx
    merge = ptx.split(".entry merge_kernel")[1].split(".entry")[0]
    before, after = (
        re.findall(r"ld\.global\S*f32", it) for it in merge.split("griddepcontrol.wait")
    )
    assert (before, set(after)) == ([], {"ld.global.cg.f32"})


def test_a_missing_flashinfer_names_its_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "flashinfer", None)
    references = Prefill(1, 64, 2, 2, 64, "bfloat16", 64, False).workload().references
    with pytest.raises(tp.Error, match="pip install flashinfer-python"):
        references["flashinfer-fa3"]()
    assert callable(references["cudnn"]())


def test_a_signature_tells_layouts_apart():
    assert cache().signature == cache().signature != cache(layout="HND").signature


@pytest.mark.compiler
@pytest.mark.parametrize("kind", [Ragged, Paged, Backward])
def test_a_benchmarks_case_passes_its_check(device, kind):
    torch.manual_seed(0)
    problem = kind(3, 150, 4, 2, 128, "bfloat16", 150, True, device=device)
    workload = problem.workload()
    checked = CheckedCase(workload.check, workload.input_factory()[0])
    for call in (
        workload.funcs["tirx"],
        *([workload.references["cudnn"]()] if kind is Backward else []),
    ):
        found = as_torch(call(checked.case))
        assert verify("", found, checked.expected, workload.check.tolerance) > 0
    assert problem.prepare().config == problem.config
