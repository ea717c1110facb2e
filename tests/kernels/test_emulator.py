"""The emulator finds planted faults, and agrees with the kernels that have run on a GPU."""

import pytest

from tests.emulator import emulating, launching
from tests.kernels.attention_cases import assert_attends, cache_of
from tests.kernels.test_attention_forms import draw
from tirx_prof.kernels.attention import api, decode, prefill

pytestmark = pytest.mark.compiler


def test_dense_prefill_and_decode(device):
    (q,), (k,), (v,) = draw(device, [200], [330], 128)
    out, lse = prefill(q[None], k[None], v[None], causal=True, return_lse=True)
    assert_attends(out[0], lse[0], q, k, v, causal=True)
    assert_attends(*decode(q[:1], cache_of([k], [v], 16), return_lse=True), q[:1], k, v)


@pytest.mark.parametrize(
    ("left_out", "fault"),
    [
        ("fence.proxy.async", "no fence.proxy.async"),
        ("bar.arrive", "deadlock"),
        ("cp.async.bulk.wait_group", "shared memory changed"),
    ],
)
def test_an_instruction_that_is_left_out_is_missed(monkeypatch, left_out, fault):
    (q,), (k,), (v,) = draw("cpu", [300], [300], 128)
    with emulating():
        call = api.prepare_prefill(q[None], k[None], v[None], causal=True)
        built = api.build_kernel(call.config)
        ((name, kernel),) = built.executable._kernels.items()
        kept = "\n".join(
            "fence.acq_rel.cta;" if left_out in it else it for it in built.ptx.split("\n")
        )
        monkeypatch.setattr(kernel, "__dict__", vars(launching.Kernel(kept, name, kernel._tags)))
        with pytest.raises(Exception, match=fault):
            call.run(return_lse=False)
