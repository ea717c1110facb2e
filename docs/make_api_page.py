"""Writes reference/api.md from the docstrings: `./dev python docs/make_api_page.py`."""

import enum
import importlib
import inspect
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

PAGE = Path(__file__).parent / "reference" / "api.md"
# Each public module, with its public names where those are not its `__all__`.
PUBLIC: dict[str, tuple[str, ...]] = {
    "tirx_prof": (),
    "tirx_prof.bench": (),
    "tirx_prof.tvm_bench": (),
    "tirx_prof.cupti": (),
    "tirx_prof.tuning": (),
    "tirx_prof.kernels.gemm": (),
    "tirx_prof.kernels.attention": (),
    "tirx_prof.kernels.attention.api": (
        "make_kernel",
        "prepare_backward",
        "prepare_decode",
        "prepare_prefill",
    ),
    "tirx_prof.kernels.attention.prefill_kernel": ("Config",),
    "tirx_prof.kernels.hopper": (),
}
_INTRODUCTION = """\
# Python API

The public API is the names on this page, and the flags of the [commands](commands.md). They keep
working from release to release, even if their code moves. Any other name is internal, and may
change. Every error derives from `tirx_prof.Error`.

This page is generated from the docstrings by `./dev python docs/make_api_page.py`."""


def public_names(module: str) -> dict[str, Any]:
    """The public names of one of the `PUBLIC` modules, with what each stands for."""
    loaded = importlib.import_module(module)
    return {name: getattr(loaded, name) for name in PUBLIC[module] or loaded.__all__}


def public_members(kind: type) -> dict[str, Any]:
    """The methods and properties that a class has from tirx-prof, as they were defined."""
    return {
        name: member
        for base in reversed(kind.__mro__)
        if base.__module__.startswith("tirx_prof")
        for name, member in vars(base).items()
        if not name.startswith("_") or name in ("__call__", "__getitem__")
    }


def parameters_of(thing: Any) -> list[inspect.Parameter] | None:
    """The public parameters of a function or of a class's constructor; None for anything else."""
    if inspect.isclass(thing):
        thing = thing.__init__
    function = _unwrapped(getattr(thing, "__func__", thing))
    if not inspect.isfunction(function) or function.__module__ == "enum":
        return None
    parameters = inspect.signature(function).parameters.values()
    return [it for it in parameters if it.name not in ("self", "cls") and it.name[0] != "_"]


def render() -> str:
    """The page's text."""
    parts, seen = [_INTRODUCTION], set[int]()
    for module in PUBLIC:
        names = public_names(module)
        groups = {
            "Constants": [name for name, thing in names.items() if not callable(thing)],
            "Described above": [name for name, thing in names.items() if id(thing) in seen],
        }
        brief = [f"- {what}: `{'`, `'.join(own)}`." for what, own in groups.items() if own]
        sections = []
        for name, thing in names.items():
            if callable(thing) and id(thing) not in seen:
                seen.add(id(thing))
                text = [*_paragraphs(thing), *filter(None, ["\n".join(_members(thing))])]
                if len(text) == 1:
                    brief.append(f"- `{_call(name, thing)}`: {text[0]}")
                else:
                    sections += [f"### `{name}`", f"`{_call(name, thing)}`: {text[0]}", *text[1:]]
        summary = _paragraphs(importlib.import_module(module))[0]
        parts += [f"## `{module}`", summary, "\n".join(brief), *sections]
    return "\n\n".join(filter(None, parts)) + "\n"


def _members(kind: Any) -> Iterator[str]:
    for name, defined in public_members(kind).items() if inspect.isclass(kind) else ():
        member = _unwrapped(getattr(kind, name))
        if issubclass(kind, enum.Enum):
            yield f"- `.{name}`"
        elif hasattr(defined, "__get__") and member.__doc__:
            text = "\n".join(_paragraphs(member)).replace("\n", "\n  ")
            yield f"- `.{_call(name, member)}`: {text}"


def _unwrapped(function: Any) -> Any:
    """The function as it was written: TVM's `inline` and `meta_class` hide it in a closure."""
    if inspect.isfunction(function) and function.__module__.startswith("tvm."):
        (inner,) = inspect.getclosurevars(function).nonlocals.values()
        return _unwrapped(getattr(inner, "func", inner))
    return inspect.unwrap(function) if callable(function) else function


def _call(name: str, thing: Any) -> str:
    """A name with its parameters, if it has a signature; only simple defaults are spelled out."""
    if (parameters := parameters_of(thing)) is None:
        return name
    signature = inspect.Signature([it.replace(annotation=it.empty) for it in parameters])
    return name + re.sub(r"=(<.*?>(?=[,)])|\w+\([^)]*\))", "=...", str(signature))


def _paragraphs(thing: Any) -> list[str]:
    """A docstring as Markdown: its sections of arguments, results and errors become lists."""
    found = []
    for paragraph in (inspect.getdoc(thing) or "").split("\n\n"):
        heading, _, body = paragraph.partition(":\n    ")
        entries = [" ".join(entry.split()) for entry in re.split(r"\n    (?! )", body)]
        if heading == "Returns":
            found.append(f"Returns: {' '.join(entries)}")
        elif heading in ("Args", "Attributes", "Raises"):
            lead = "Raises " if heading == "Raises" else ""
            found.append("\n".join(f"- {lead}`{it.replace(':', '`:', 1)}" for it in entries))
        else:
            found.append(" ".join(paragraph.split()))
    return found


if __name__ == "__main__":
    PAGE.write_text(render(), encoding="utf-8")
