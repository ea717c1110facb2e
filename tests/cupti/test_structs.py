import ctypes

import pytest

from tests.support.headers import assert_in_headers
from tirx_prof.cupti import CounterSession, SamplingSession, hardware, launches, metrics, sampling
from tirx_prof.cupti.pc_sampler import CONTINUOUS, REASON_BYTES, Attribute
from tirx_prof.cupti.pm_sampler import TIME_TRIGGER
from tirx_prof.cupti.range_profiler import RANGE_MODES, REPLAY_MODES
from tirx_prof.cupti.structs import STRUCTS, PcData, SamplingAttribute, StallCount

pytestmark = pytest.mark.compiler
HEADERS = [
    f"cupti{part}.h"
    for part in (
        "",
        "_target",
        "_profiler_target",
        "_profiler_host",
        "_range_profiler",
        "_pcsampling",
        "_pmsampling",
    )
]


def test_each_size_and_offset_is_that_of_nvidias_headers(tmp_path):
    conditions = []
    for c_name, kind in STRUCTS.items():
        # A release may append fields, but not where we lay out an array.
        relation = "==" if kind in (PcData, SamplingAttribute, StallCount) else ">="
        conditions.append(f"sizeof({c_name}) {relation} {ctypes.sizeof(kind)}")
        for name, _ in kind._fields_:
            field = getattr(kind, name)
            conditions.append(f"offsetof({c_name}, {name}) == {field.offset}")
            conditions.append(f"sizeof({c_name}::{name}) == {field.size}")
    assert len(STRUCTS) > 40
    assert_in_headers(tmp_path, HEADERS, conditions)


def test_each_constant_is_that_of_nvidias_headers(tmp_path):
    constants = {
        "CUPTI_AutoRange": RANGE_MODES["kernel"],
        "CUPTI_UserRange": RANGE_MODES["user"],
        "CUPTI_KernelReplay": REPLAY_MODES["kernel"],
        "CUPTI_UserReplay": REPLAY_MODES["user"],
        "CUPTI_CB_DOMAIN_DRIVER_API": hardware.DRIVER_DOMAIN,
        "CUPTI_CB_DOMAIN_RESOURCE": hardware.RESOURCE_DOMAIN,
        "CUPTI_API_ENTER": 0,
        "CUPTI_PROFILER_TYPE_RANGE_PROFILER": 0,
        "CUPTI_PROFILER_TYPE_PM_SAMPLING": 1,
        "CUPTI_PM_SAMPLING_TRIGGER_MODE_GPU_TIME_INTERVAL": TIME_TRIGGER,
        "CUPTI_PROFILER_CONFIGURATION_UNSUPPORTED": hardware.UNSUPPORTED,
        "CUPTI_PROFILER_CONFIGURATION_DISABLED": hardware.DISABLED,
        "CUPTI_PROFILER_RANGE_PROFILING": CounterSession._API,
        "CUPTI_PROFILER_PC_SAMPLING": SamplingSession._API,
        "CUPTI_CBID_RESOURCE_MODULE_LOADED": sampling.MODULE_LOADED,
        "CUPTI_CBID_RESOURCE_MODULE_PROFILED": sampling.MODULE_PROFILED,
        "CUPTI_PC_SAMPLING_COLLECTION_MODE_CONTINUOUS": CONTINUOUS,
        "CUPTI_STALL_REASON_STRING_SIZE": REASON_BYTES,
        "offsetof(cuLaunchKernelEx_params, config)": 0,
        "offsetof(CUlaunchConfig, hStream)": launches.STREAM_IN_CONFIG,
        **{f"CUPTI_METRIC_TYPE_{kind.upper()}": n for n, kind in enumerate(metrics.KINDS)},
        **{f"CUPTI_PC_SAMPLING_CONFIGURATION_ATTR_TYPE_{it.name}": it.value for it in Attribute},
        **{f"CUPTI_DRIVER_TRACE_CBID_{name}": n for n, name in launches.LAUNCH_CALLS.items()},
        **{
            f"offsetof({name}_params, hStream)": launches.STREAM_IN_PARAMETERS
            for name in launches.LAUNCH_CALLS.values()
            if "Graph" not in name and "Ex" not in name
        },
    }
    assert_in_headers(tmp_path, HEADERS, [f"{name} == {n}" for name, n in constants.items()])
