"""The structures of CUPTI's profiling calls, under the names of NVIDIA's headers.

A test holds every field against those headers. Later releases append fields to a call's
parameters, and tell by the size in their first field that we have none of them.
"""

import ctypes
from collections.abc import Sequence
from typing import Any

from tirx_prof.cupti.library import call

_TYPES: dict[str, Any] = {
    "u8": ctypes.c_uint8,
    "u16": ctypes.c_uint16,
    "u32": ctypes.c_uint32,
    "u64": ctypes.c_uint64,
    "ptr": ctypes.c_void_p,
    "str": ctypes.c_char_p,
    "union": ctypes.c_uint64 * 3,
}
STRUCTS: dict[str, Any] = {}


def _struct(c_name: str, fields: str) -> Any:
    """A ctypes structure from "name:type ..."; a field without a type is a size_t."""
    pairs = [field.partition(":") for field in fields.split()]
    members = [(name, _TYPES[kind] if kind else ctypes.c_size_t) for name, _, kind in pairs]
    STRUCTS[c_name] = type(c_name, (ctypes.Structure,), {"_fields_": members})
    return STRUCTS[c_name]


CallbackData = _struct(
    "CUpti_CallbackData",
    "callbackSite:u32 functionName:str functionParams:ptr functionReturnValue:ptr symbolName:str "
    "context:ptr contextUid:u32 correlationData:ptr correlationId:u32",
)
ResourceData = _struct(
    "CUpti_ResourceData", "context:ptr resourceHandle:ptr resourceDescriptor:ptr"
)
ModuleData = _struct("CUpti_ModuleResourceData", "moduleId:u32 cubinSize pCubin:ptr")
StallCount = _struct("CUpti_PCSamplingStallReason", "pcSamplingStallReasonIndex:u32 samples:u32")
PcData = _struct(
    "CUpti_PCSamplingPCData",
    "size cubinCrc:u64 pcOffset:u64 functionIndex:u32 pad:u32 functionName:str stallReasonCount "
    "stallReason:ptr correlationId:u32",
)
SamplingData = _struct(
    "CUpti_PCSamplingData",
    "size collectNumPcs totalSamples:u64 droppedSamples:u64 totalNumPcs remainingNumPcs "
    "rangeId:u64 pPcData:ptr nonUsrKernelsTotalSamples:u64 hardwareBufferFull:u8",
)
SamplingAttribute = _struct(
    "CUpti_PCSamplingConfigurationInfo", "attributeType:u32 attributeStatus:u32 attributeData:union"
)

_IMAGE = "pCounterDataImage:ptr counterDataImageSize"
_METRICS = "ppMetricNames:ptr numMetrics"
_TARGET = {
    "ProfilerInitialize": ("CUpti_Profiler_Initialize_Params", ""),
    "ProfilerDeInitialize": ("CUpti_Profiler_DeInitialize_Params", ""),
    "DeviceGetChipName": ("CUpti_Device_GetChipName_Params", "deviceIndex pChipName:str"),
    "ProfilerDeviceSupported": (
        "CUpti_Profiler_DeviceSupported_Params",
        "cuDevice:u32 isSupported:u32 architecture:u32 sli:u32 vGpu:u32 confidentialCompute:u32 "
        "cmp:u32 wsl:u32 api:u32",
    ),
    "RangeProfilerEnable": (
        "CUpti_RangeProfiler_Enable_Params",
        "ctx:ptr pRangeProfilerObject:ptr",
    ),
    "RangeProfilerCounterDataImageInitialize": (
        "CUpti_RangeProfiler_CounterDataImage_Initialize_Params",
        "pRangeProfilerObject:ptr counterDataSize pCounterData:ptr",
    ),
    "RangeProfilerGetCounterDataInfo": (
        "CUpti_RangeProfiler_GetCounterDataInfo_Params",
        f"{_IMAGE} numTotalRanges",
    ),
    "RangeProfilerCounterDataGetRangeInfo": (
        "CUpti_RangeProfiler_CounterData_GetRangeInfo_Params",
        f"{_IMAGE} rangeIndex rangeDelimiter:str rangeName:str",
    ),
    "PmSamplingEnable": ("CUpti_PmSampling_Enable_Params", "deviceIndex pPmSamplingObject:ptr"),
    "PmSamplingGetCounterAvailability": (
        "CUpti_PmSampling_GetCounterAvailability_Params",
        "deviceIndex counterAvailabilityImageSize pCounterAvailabilityImage:ptr",
    ),
    "PmSamplingGetCounterDataInfo": (
        "CUpti_PmSampling_GetCounterDataInfo_Params",
        f"{_IMAGE} numTotalSamples numPopulatedSamples numCompletedSamples",
    ),
    "PmSamplingCounterDataImageInitialize": (
        "CUpti_PmSampling_CounterDataImage_Initialize_Params",
        "pPmSamplingObject:ptr counterDataSize pCounterData:ptr",
    ),
    "PmSamplingCounterDataGetSampleInfo": (
        "CUpti_PmSampling_CounterData_GetSampleInfo_Params",
        f"pPmSamplingObject:ptr {_IMAGE} sampleIndex startTimestamp:u64 endTimestamp:u64",
    ),
    "ProfilerHostInitialize": (
        "CUpti_Profiler_Host_Initialize_Params",
        "profilerType:u32 pChipName:str pCounterAvailabilityImage:ptr pHostObject:ptr",
    ),
    "ProfilerHostGetSupportedChips": (
        "CUpti_Profiler_Host_GetSupportedChips_Params",
        "numChips ppChipNames:ptr",
    ),
    "ProfilerHostGetNumOfPasses": (
        "CUpti_Profiler_Host_GetNumOfPasses_Params",
        "configImageSize pConfigImage:ptr numOfPasses",
    ),
}
# After the profiler's object.
_RANGE_PROFILER = {
    "Disable": "",
    "Start": "",
    "Stop": "passIndex targetNestingLevel isAllPassSubmitted:u8",
    "PushRange": "pRangeName:str",
    "PopRange": "",
    "DecodeData": "numOfRangeDropped",
    "GetCounterDataSize": (
        "pMetricNames:ptr numMetrics maxNumOfRanges maxNumRangeTreeNodes:u32 counterDataSize"
    ),
    "SetConfig": (
        "configSize pConfig:ptr counterDataImageSize pCounterDataImage:ptr range:u32 "
        "replayMode:u32 maxRangesPerPass numNestingLevels:u16 minNestingLevel:u16 passIndex "
        "targetNestingLevel:u16"
    ),
}
# After the sampler's object.
_PM_SAMPLING = {
    "Disable": "",
    "Start": "",
    "Stop": "",
    "DecodeData": f"{_IMAGE} decodeStopReason:u32 overflow:u8",
    "GetCounterDataSize": "pMetricNames:ptr numMetrics maxSamples:u32 counterDataSize",
    "SetConfig": (
        "configSize pConfig:ptr hardwareBufferSize samplingInterval:u64 triggerMode:u32 "
        "hwBufferAppendMode:u32"
    ),
}
# After the host's object.
_HOST = {
    "Deinitialize": "",
    "GetBaseMetrics": f"metricType:u32 {_METRICS}",
    "GetSubMetrics": "metricType:u32 pMetricName:str numOfSubmetrics ppSubMetrics:ptr",
    "GetMetricProperties": (
        "pMetricName:str pDescription:str pHwUnit:str pDimUnit:str metricType:u32"
    ),
    "ConfigAddMetrics": _METRICS,
    "GetConfigImageSize": "configImageSize",
    "GetConfigImage": "configImageSize pConfigImage:ptr",
    "EvaluateToGpuValues": f"{_IMAGE} rangeIndex {_METRICS} pMetricValues:ptr",
}
# After the context.
_SAMPLING = {
    "Enable": "",
    "Disable": "",
    "Start": "",
    "Stop": "",
    "GetData": "pcSamplingData:ptr",
    "GetNumStallReasons": "numStallReasons:ptr",
    "GetStallReasons": "numStallReasons stallReasonIndex:ptr stallReasons:ptr",
}
_HEAD = "structSize pPriv:ptr"
# The prefix of a family's functions and of its structures, their first fields, and its calls.
_FAMILIES = (
    ("RangeProfiler", "RangeProfiler_{}_", f"{_HEAD} pRangeProfilerObject:ptr", _RANGE_PROFILER),
    ("PmSampling", "PmSampling_{}_", f"{_HEAD} pPmSamplingObject:ptr", _PM_SAMPLING),
    ("ProfilerHost", "Profiler_Host_{}_", f"{_HEAD} pHostObject:ptr", _HOST),
    ("PCSampling", "PCSampling{}", "size pPriv:ptr ctx:ptr", _SAMPLING),
)
_PARAMETERS = {
    **{name: _struct(c_name, f"{_HEAD} {fields}") for name, (c_name, fields) in _TARGET.items()},
    **{
        prefix + name: _struct(f"CUpti_{c_name.format(name)}Params", f"{head} {fields}")
        for prefix, c_name, head, calls in _FAMILIES
        for name, fields in calls.items()
    },
    "PCSamplingSetConfigurationAttribute": _struct(
        "CUpti_PCSamplingConfigurationInfoParams",
        "size pPriv:ptr ctx:ptr numAttributes pPCSamplingConfigurationInfo:ptr",
    ),
    "GetCubinCrc": _struct("CUpti_GetCubinCrcParams", "size cubinSize cubin:ptr cubinCrc:u64"),
}


def invoke(function: str, /, **fields: Any) -> Any:
    """Call `cupti<function>` with its one structure, and return that. Arrays pass by address."""
    kind = _PARAMETERS[function]
    by_address = (ctypes.Array, ctypes.Structure)
    addresses = {n: ctypes.addressof(it) for n, it in fields.items() if isinstance(it, by_address)}
    parameters = kind(**fields | addresses)
    # CUPTI takes the end of the last field, without padding, as the structure's version.
    last = getattr(kind, kind._fields_[-1][0])
    setattr(parameters, kind._fields_[0][0], last.offset + last.size)
    call(f"cupti{function}", ctypes.byref(parameters))
    return parameters


def c_strings(texts: Sequence[str]) -> Any:
    """The texts as a `const char*[]`."""
    return (ctypes.c_char_p * len(texts))(*(text.encode() for text in texts))


def read_strings(address: int | None, count: int) -> list[str]:
    """The texts of a `const char*[]`."""
    if not address:
        return []
    return [(text or b"").decode() for text in (ctypes.c_char_p * count).from_address(address)]
