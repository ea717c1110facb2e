"""The docs' code runs, and their commands are those of the tool."""

import contextlib
import io
import re
import runpy
import shlex
import subprocess
import sys

import pytest

from tests.docs.pages import PAGES, Page, pages_with, shows
from tests.support.commands import ROOT, python
from tirx_prof.cli import main

COMMANDS = Page(ROOT / "docs/reference/commands.md")
RUN = Page(ROOT / "docs/guides/programs.md")


def help_of(*words):
    with contextlib.redirect_stdout(io.StringIO()) as printed, pytest.raises(SystemExit) as done:
        main([*words, "--help"])
    assert done.value.code == 0
    return printed.getvalue()


def flags_in(text):
    return set(re.findall(r"(?<![\w-])--[a-z][\w-]*", text)) - {"--help"}


def command_names():
    return re.findall(r"^    (\w+) ", help_of(), re.MULTILINE)


def program_names():
    return re.search(r"\{(.*?)\}", help_of("bench"))[1].split(",")


@pytest.mark.compiler
@pytest.mark.filterwarnings("ignore:.*not of the whole grid")  # stored captures have few blocks
@pytest.mark.parametrize("page", pages_with("python", ""), ids=str)
def test_a_pages_python_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    runpy.run_path(str(page.write_script(tmp_path, "")), run_name="__main__")


@pytest.mark.gpu
@pytest.mark.alone
@pytest.mark.parametrize("page", pages_with("python", "gpu"), ids=str)
def test_a_pages_python_runs_on_a_gpu(page, tmp_path):
    done = python(page.write_script(tmp_path, "|gpu"), cwd=tmp_path)
    assert done.returncode == 0, done.stderr


def test_python_that_needs_a_gpu_uses_only_names_that_exist(tmp_path):
    import tirx_prof as tp

    for page in pages_with("python", "gpu"):
        source = page.write_script(tmp_path / str(page), "|gpu").read_text()
        exec("\n".join(re.findall(r"^(?:from|import) .*", source, re.MULTILINE)), {})
        assert set(re.findall(r"\btp\.(\w+)", source)) <= set(tp.__all__), page
    undefined = [sys.executable, "-m", "ruff", "check", "--isolated", "--select=F821", tmp_path]
    done = subprocess.run(undefined, capture_output=True, text=True, check=False, cwd=tmp_path)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.parametrize("page", pages_with("python", "from=.*"), ids=str)
def test_excerpts_are_in_their_files(page):
    for block in page.blocks("python", "from=.*"):
        source = (ROOT / block.tag.removeprefix("from=")).read_text()
        assert shows(f"... {block.text} ...", source), f"line {block.line}"


@pytest.mark.parametrize("page", pages_with("console"), ids=str)
def test_a_command_prints_what_the_page_shows(page, capsys, monkeypatch):
    monkeypatch.chdir(ROOT)
    for block in page.blocks("console"):
        command, _, shown = block.text.partition("\n")
        prompt, program, *words = shlex.split(command)
        assert (prompt, program) == ("$", "tirx-prof")
        assert main(words) != 2
        printed = capsys.readouterr().out
        assert shows(shown, printed), f"line {block.line}; the command prints:\n{printed}"


def test_no_block_escapes_by_a_misspelt_tag():
    for page in PAGES:
        assert page.blocks("python") == page.blocks("python", "|gpu|from=.+"), page


def test_the_commands_in_the_pages_have_only_flags_that_exist():
    pattern = r"(?:tirx-prof |python -m (bench)\.)(\w+)((?: [^\s#`]+)*)"
    known = set(command_names())
    for page in PAGES:
        for bench, name, words in re.findall(pattern, page.text):
            own = re.split(r"\S+\.py\b| -m ", words)[0]  # what follows a script is the script's
            if flags_in(own) and name != "calibrate" and (bench or name in known):
                assert flags_in(own) <= flags_in(help_of(*filter(None, [bench, name]))), page


def test_each_command_is_listed_with_each_of_its_options():
    rows = [
        row for row in COMMANDS.text.split("\n") if row.startswith("| `--") or "-o OUT`," in row
    ]
    for name in command_names():
        assert f"| `{name}" in COMMANDS.text
        listed = RUN.text if name == "run" else "".join(row for row in rows if f"`{name}`" in row)
        assert flags_in(help_of(name)) <= flags_in(listed), name


def test_the_list_of_commands_has_all_flags_of_the_programs_and_no_others():
    flags = flags_in(help_of() + "".join(map(help_of, command_names())))
    for name in program_names():
        assert f"| `bench.{name}` |" in COMMANDS.text
        own = flags_in(help_of("bench", name))
        assert own <= flags_in(COMMANDS.text), name
        flags |= own
    assert flags_in(COMMANDS.text) <= flags
