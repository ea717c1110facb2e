"""A GPU that torch can use too."""

from tirx_prof.codegen.arch import Gpu, require_gpu
from tirx_prof.codegen.errors import DeviceError


def require_torch_gpu(index: int | None = None) -> Gpu:
    """The GPU with this index, by default the current one."""
    import torch

    gpu = require_gpu(index)
    if not torch.cuda.is_available():
        raise DeviceError("this torch was built without CUDA, or for a newer driver")
    return gpu
