"""The building blocks refuse mistakes at their author's line, and leave right kernels alone."""

import linecache
import re
import warnings

import pytest

import tirx_prof as tp
from tests.kernels import subjects
from tests.kernels.subjects import grouped_gemm
from tirx_prof.kernels import hopper
from tirx_prof.kernels.attention import backward_kernel, prefill_kernel

# A quirk or some options, the comment that ends the guilty line, and what the message says.
ERRORS = [
    ({"b_type": "float16"}, "load", "tensor is float16, but its shared tiles are bfloat16"),
    ({"a_box": (256, 64)}, "load", "make it 128 rows of 64 columns"),
    ({"a_box": (128, 32)}, "load", "make it 128 rows of 64 columns"),
    ({"stages": 9}, "commit", "needs 254096 bytes of shared memory, and may have 232448"),
    ({"registers": (56, 240)}, "second budget", r"56 \+ 240 \+ 240 .* a sum of 504"),
    ({"consumers": 3}, "pipeline", "consumers=3, but 2 .* would hang"),
    ({"consumers": 1}, "pipeline", "consumers=1, but 2 .* would overwrite"),
    ("flat box", "flat box", "each of the buffer's 3 axes"),
    ("late map", "late map", "before T.device_entry"),
    ("store type", "new store", "tensor is float16"),
    ("store box", "send", r"box is \(16, 64\), not \(64, 64\)"),
    ("few tiles", "load", "reaches 2, but there are 2 such tiles"),
    ("few buffers", "send", "warp reaches 7, but its staging is for 4"),
    ("warp", "send", "warp reaches 11"),
    ("row", "mma", "a_row reaches 128"),
    ("wide", "mma", "has 128 columns, but the product has 64"),
    ("early commit", "staging", r"move pool.commit\(\) below"),
    ("no commit", "pipeline", r"call pool.commit\(\)"),
    ("no publish", "pipeline", r"have all threads call publish\(\)"),
    ("one publishes", "pipeline", r"have all threads call publish\(\)"),
    ("many writers", "load", "32 threads fill this stage"),
    ("bytes", "expect", "expects 16384 bytes, but its loads bring 24576"),
    ("split warpgroup", "mma", "only part of a warpgroup"),
    ("never stored", "take", "never stored"),
    ("tile stays", "tiles", "never ends"),
]
WARNINGS = [
    ({"a_box": (64, 64)}, "load", "fills only part of a tile"),
    ("no bounds", "first budget", "without launch bounds"),
    ("no acquire", "load", r"call acquire\(\) first"),
    ("writer stays", "load", "stays on one stage"),
    ("no full wait", "release", "released without a wait"),
    ("never released", "wait", r"never released.* call release\(\)"),
    ("last kept", "wait", "release its last stage too"),
    ("early release", "early", "released while an MMA may still read it"),
    ("new reader", "new reader", "make it before the loop"),
    ("late wait", "mma", "before the wait for it"),
    ("b unfilled", "mma", "nothing fills"),
    ("no batch", "bare", "outside a batch"),
    ("no wait", "send", "while its MMAs may still run"),
    ("no pin", "send", r"call its pin\(\) first"),
    ("unset", "mma", "never set"),
    ("lost", "mma", "overwrites a result"),
    ("no store wait", "send", "before TMA has read its stores"),
]


def parse(mistake):
    return grouped_gemm(mistake) if isinstance(mistake, str) else grouped_gemm(**mistake)


def comment_at(message):
    file, line = re.match(r"(.+?):(\d+): ", str(message)).groups()
    assert file == subjects.__file__
    return linecache.getline(file, int(line)).partition("  # ")[2].strip()


@pytest.mark.parametrize(("mistake", "line", "message"), ERRORS, ids=lambda it: str(it)[:20])
def test_a_mistake_is_an_error_at_its_line(mistake, line, message):
    with pytest.raises(tp.CompileError, match=message) as raised:
        parse(mistake)
    assert comment_at(raised.value) == line


@pytest.mark.parametrize(("mistake", "line", "message"), WARNINGS, ids=lambda it: str(it)[:20])
def test_a_mistake_that_can_run_right_is_one_warning_at_its_line(mistake, line, message):
    with pytest.warns(tp.CompileWarning, match=message) as given:
        parse(mistake)
    assert [comment_at(it.message) for it in given] == [line]


def test_a_narrow_accumulator_is_warned_of_and_cannot_be_stored():
    with (
        pytest.warns(tp.CompileWarning, match="32 columns, but the product has 64"),
        pytest.raises(tp.CompileError, match="32 columns, but the store was made for 64"),
    ):
        parse("narrow")


@pytest.mark.parametrize(
    "make",
    [
        lambda: grouped_gemm("defers", "fill", "doubt", "opaque writer", b_type="uint16"),
        lambda: grouped_gemm("own sync", "own batch", "own release", "positions"),
        subjects.ping_pong,
        lambda: backward_kernel.make_kernel(backward_kernel.Config()),  # dS outlives its stage
    ],
)
def test_other_right_ways_to_write_a_kernel_pass_in_silence(make):
    with warnings.catch_warnings(record=True, action="always") as given:
        make()
    assert given == []


def test_weights_are_packed_in_the_type_of_the_values(monkeypatch):
    pack = hopper.Accumulator.pack
    monkeypatch.setattr(hopper.Accumulator, "pack", lambda own, to, _: pack(own, to, "float16"))
    with pytest.raises(tp.CompileError, match=r"prefill_kernel\.py:\d+: a was packed as float16"):
        prefill_kernel.make_kernel(prefill_kernel.Config(head_dim=64, tile_keys=16))
