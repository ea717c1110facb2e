"""The two packages that hold TIRx. A process can load only one: the second would abort it."""

import functools
import sys
from dataclasses import dataclass

from tirx_prof.support import imports
from tirx_prof.support.errors import Error


@dataclass(frozen=True)
class Package:
    """A distribution with TIRx: its import name, and the releases that tirx-prof works with.

    A version fits if it starts with `series`. The tests have run with those in `tested`.
    """

    module: str
    distribution: str
    series: str
    tested: tuple[str, ...]

    @property
    def remedy(self) -> str:
        """The command that installs a release that was tested."""
        return f"pip install {self.distribution}=={self.tested[-1]}"


TVM = Package("tvm", "apache-tvm", "0.27.", ("0.27.0.post1",))
TVM_TIRX = Package("tvm_tirx", "apache-tvm-tirx", "0.1.", ("0.1.0a4",))
PACKAGES = (TVM, TVM_TIRX)


class SecondPackageError(Error, ImportError):
    """The program imports one package with TIRx after the other."""


def loaded() -> Package | None:
    """The package that this process has imported, if any."""
    return next((it for it in PACKAGES if sys.modules.get(it.module)), None)


def when_loaded(action: imports.Action) -> None:
    """Call `action` as soon as the program has imported either package: now, if it has."""
    for package in PACKAGES:
        imports.after_import(package.module, action)


def refuse_a_second() -> None:
    """From now on, importing one package beside the other raises a `SecondPackageError`."""
    for wanted, other in (PACKAGES, PACKAGES[::-1]):
        imports.before_import(wanted.module, functools.partial(_refuse, wanted, other))


def _refuse(wanted: Package, other: Package) -> None:
    if sys.modules.get(other.module):
        raise SecondPackageError(
            f"{wanted.module} cannot be imported, as this process has imported {other.module}, and "
            "the two together abort it. Use each in a process of its own. The kernels and building "
            "blocks in tirx_prof.kernels are written for tvm, and do not run on tvm_tirx."
        )
