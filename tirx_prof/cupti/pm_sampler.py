"""CUPTI's PM sampling: a GPU's counters at a fixed interval, whatever runs on it."""

import contextlib
import ctypes
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from tirx_prof.cupti.library import CuptiError
from tirx_prof.cupti.metrics import Catalog
from tirx_prof.cupti.structs import c_strings, invoke

TIME_TRIGGER = 1  # CUpti_PmSampling_TriggerMode
_HARDWARE_BUFFER_BYTES = 64 << 20


class Sample(NamedTuple):
    """The metrics over one interval."""

    start_ns: int
    end_ns: int
    values: dict[str, float | None]


def counter_availability(device: int) -> Any:
    """The image that tells a `Catalog` for PM sampling which counters a GPU offers."""
    size = invoke("PmSamplingGetCounterAvailability", deviceIndex=device)
    image = ctypes.create_string_buffer(size.counterAvailabilityImageSize)
    fields = {"counterAvailabilityImageSize": len(image), "pCounterAvailabilityImage": image}
    invoke("PmSamplingGetCounterAvailability", deviceIndex=device, **fields)
    return image


class PmSampler:
    """Samples metrics that fit one pass, at most `capacity` times."""

    def __init__(
        self, device: int, catalog: Catalog, names: Sequence[str], interval_ns: int, capacity: int
    ) -> None:
        self._catalog, self._names = catalog, names
        config, passes = catalog.schedule(names)
        if passes != 1:
            raise CuptiError(f"this GPU needs {passes} passes for {', '.join(names)}")
        self._object = invoke("PmSamplingEnable", deviceIndex=device).pPmSamplingObject
        with contextlib.ExitStack() as cleanup:
            cleanup.callback(self.close)
            self._call(
                "SetConfig",
                configSize=len(config),
                pConfig=config,
                hardwareBufferSize=_HARDWARE_BUFFER_BYTES,
                samplingInterval=interval_ns,
                triggerMode=TIME_TRIGGER,
            )
            metrics = {"pMetricNames": c_strings(names), "numMetrics": len(names)}
            size = self._call("GetCounterDataSize", maxSamples=capacity, **metrics).counterDataSize
            self._image = ctypes.create_string_buffer(size)
            self._call("CounterDataImageInitialize", counterDataSize=size, pCounterData=self._image)
            cleanup.pop_all()

    def close(self) -> None:
        """Give the counters back."""
        self._call("Disable")

    def start(self) -> None:
        """Begin to sample."""
        self._call("Start")

    def stop(self) -> Iterator[Sample]:
        """End, and return the samples, which are read as they are asked for."""
        self._call("Stop")
        image = {"pCounterDataImage": self._image, "counterDataImageSize": len(self._image)}
        self._call("DecodeData", **image)
        count = invoke("PmSamplingGetCounterDataInfo", **image).numCompletedSamples

        def read(index: int) -> Sample:
            times = self._call("CounterDataGetSampleInfo", sampleIndex=index, **image)
            values = self._catalog.evaluate(self._image, index, self._names)
            return Sample(times.startTimestamp, times.endTimestamp, values)

        return map(read, range(count))

    def _call(self, function: str, **fields: Any) -> Any:
        return invoke(f"PmSampling{function}", pPmSamplingObject=self._object, **fields)
