"""Acting when the program imports a module, without importing it ourselves."""

import sys
import threading
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

Action = Callable[[], None]
_before: dict[str, list[Action]] = {}
_after: dict[str, list[Action]] = {}


def before_import(name: str, action: Action) -> None:
    """Call `action` whenever a module is about to run; what it raises, the import raises."""
    _before.setdefault(name, []).append(action)


def after_import(name: str, action: Action) -> None:
    """Call `action` once, as soon as a module has been imported: now, if it already has."""
    if sys.modules.get(name):
        action()
    else:
        _after.setdefault(name, []).append(action)


class _Finder(threading.local):
    """An import hook that finds what the other finders find, and runs the actions around it."""

    _is_asking = False

    def find_spec(self, name: str, *arguments: Any) -> ModuleSpec | None:
        if self._is_asking or not (name in _before or name in _after):
            return None
        self._is_asking = True  # another hook may ask all finders too
        try:
            found = (it.find_spec(name, *arguments) for it in sys.meta_path)
            spec = next(filter(None, found), None)
        finally:
            self._is_asking = False
        if spec and spec.loader and str(spec.origin).endswith(".py"):  # the loader is its own
            execute = spec.loader.exec_module

            def execute_with_actions(module: ModuleType) -> None:
                for action in _before.get(name, ()):
                    action()
                execute(module)
                for action in _after.pop(name, ()):
                    action()

            spec.loader.exec_module = execute_with_actions  # type: ignore[method-assign]
        return spec


sys.meta_path.insert(0, _Finder())
