import shutil
import zipfile

import pytest

import tirx_prof as tp
from tests.support.commands import DATA
from tests.support.packed import pack, unpack


@pytest.mark.filterwarnings("ignore::tirx_prof.DataWarning")
def test_packing_the_recorded_captures_loses_nothing(tmp_path):
    def columns_and_samples(file):
        capture = tp.load(file)
        capture.save(tmp_path / "saved")
        with zipfile.ZipFile(tmp_path / "saved") as saved:
            columns = {name: saved.read(name) for name in saved.namelist() if "/" in name}
        return columns, [it.samples for it in capture.recording.traces]

    (tmp_path / "in").mkdir()
    names = [f"capture-v{it}.tirxprof" for it in (2, 3, 4)]
    for name in names:
        shutil.copy(DATA / name, tmp_path / "in")
    pack(tmp_path / "in", tmp_path / "packed")
    unpack(tmp_path / "packed", tmp_path / "out")
    for name in names:
        assert columns_and_samples(tmp_path / "out" / name) == columns_and_samples(DATA / name)
