"""The adapter for the TVM package that the program has imported, chosen on first use."""

import importlib
import sys
from typing import Any

from tirx_prof.support import tvm_packages
from tirx_prof.support.errors import Error

# Each defines the same names.
_ADAPTERS = {tvm_packages.TVM: "apache", tvm_packages.TVM_TIRX: "apache_tirx"}


class _Adapter:
    """Stands for the adapter's module. Its first attribute loads that, or raises an `Error`."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):  # what `inspect` and the like look for
            raise AttributeError(name)
        package = tvm_packages.loaded()
        if package is None:
            raise Error("this needs TIRx: first import tvm, or tvm_tirx")
        try:
            module = importlib.import_module(f"{__package__}.{_ADAPTERS[package]}")
        except (ImportError, AttributeError) as error:
            version = getattr(sys.modules[package.module], "__version__", "")
            raise Error(
                f"{package.distribution} {version} lacks what tirx-prof uses ({error}); "
                f"{package.remedy}"
            ) from None
        found = vars(self)[name] = getattr(module, name)
        return found


adapter: Any = _Adapter()
