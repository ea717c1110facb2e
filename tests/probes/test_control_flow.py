import pytest
import torch

import tirx_prof as tp
from tests.probes.test_automatic import auto, lanes_of
from tests.support import control_flow
from tests.support.foreign import DELAY_CYCLES

pytestmark = [pytest.mark.compiler, pytest.mark.filterwarnings("ignore:.*cost occupancy")]


@pytest.mark.parametrize("how", control_flow.DIVISIONS)
def test_a_thread_that_waits_is_found(how):
    profiled = auto(control_flow.only_the_last_warp_waits(how))
    assert 96 in [lane.thread for _, lane in lanes_of(profiled)]


@pytest.mark.gpu
@pytest.mark.parametrize("mode", ["trace", "summary"])
@pytest.mark.parametrize("how", control_flow.DIVISIONS)
def test_its_wait_is_recorded(how, mode):
    profiled = auto(control_flow.only_the_last_warp_waits(how), mode)
    capture = profiled(torch.zeros(128, dtype=torch.int32, device="cuda"))
    (wait,) = (it for it in capture.summary().rows if it.region == profiled.places[-1].region)
    assert wait.total_cycles == pytest.approx(DELAY_CYCLES, rel=0.2)


@pytest.mark.parametrize("how", ["histogram", "queue", "list"])
def test_a_loop_that_works_is_neither_a_wait_nor_watched(how):
    profiled = auto(control_flow.looping(how), hang_timeout=1)
    assert profiled.regions == ["looping_kernel"]
    assert "Watchdog" not in profiled.artifact.cuda


@pytest.mark.parametrize(("how", "kind"), [("plain", "poll"), ("counted", "mbarrier")])
def test_a_loop_that_spins_is_both(how, kind):
    profiled = auto(control_flow.looping(how), hang_timeout=1)
    assert [place.kind for place in profiled.places] == [kind]
    assert "Watchdog::check" in profiled.artifact.cuda


def test_inline_work_with_a_barrier_in_it_is_no_wait():
    with pytest.warns(tp.CompileWarning, match="its inline CUDA does more than wait"):
        assert auto(control_flow.looping("inline")).regions == ["looping_kernel"]


def test_a_marker_reads_nothing_that_its_thread_would_not():
    kernel = auto(control_flow.barrier_from_a_table()).artifact.cuda.split("__global__")[-1]
    assert kernel.index("if (((int)threadIdx.x) == 0)") < kernel.index("table_ptr[")


def test_a_kernel_may_call_a_function():
    assert [it.kind for it in auto(control_flow.with_a_device_function()).places] == ["barrier"]
