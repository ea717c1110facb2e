import os

import pytest

from tirx_prof.cli import main
from tirx_prof.codegen import cache


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("TIRX_PROF_CACHE", str(tmp_path))
    (tmp_path / "notes.zip").write_bytes(bytes(1 << 20))
    return tmp_path


def store(number):
    key = cache.cache_key(number)
    cache.store(key, {"data": os.urandom(300_000)})
    os.utime(cache.cache_folder() / f"{key}.zip", (number, number))
    return key


def test_the_entry_that_was_used_longest_ago_goes_first(folder, monkeypatch):
    monkeypatch.setenv("TIRX_PROF_CACHE_MIB", "1")
    keys = [store(number) for number in range(3)]
    assert cache.load(keys[0], ["data"])
    keys.append(store(3))
    assert {it.stem for it in folder.iterdir()} == {"notes", keys[0], keys[2], keys[3]}


def test_the_command_shows_and_clears_only_what_is_ours(folder, capsys):
    def counts(*flags):
        assert not main(["cache", *flags])
        return [line.split()[-5:] for line in capsys.readouterr().out.splitlines()[2:]]

    size = str((folder / f"{store(1)}.zip").stat().st_size)
    (folder / "tuning").mkdir()
    (folder / "tuning" / f"gemm-{cache.cache_key()}.json").write_text("{}")
    tuning = ["results", "1", "2", "B", "-"]
    assert counts() == [["1", size, "B", "2.0", "GiB"], tuning]
    assert counts("--clear") == [["0", "0", "B", "2.0", "GiB"], tuning]
    assert counts("--clear", "all")[1] == ["results", "0", "0", "B", "-"]
    assert (folder / "notes.zip").exists()


@pytest.mark.parametrize("limit", ["2G", "-1", "nan"])
def test_a_bad_limit_is_named(folder, monkeypatch, capsys, limit):
    monkeypatch.setenv("TIRX_PROF_CACHE_MIB", limit)
    assert main(["cache"]) == 2
    assert "TIRX_PROF_CACHE_MIB is a number of MiB" in capsys.readouterr().err
