import pytest
import torch

import tirx_prof as tp
from tests.tuning.subjects import CHECK, double, inputs
from tirx_prof.tuning import load_tuning

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("ignore::tirx_prof.DataWarning")]


@pytest.fixture(autouse=True)
def _empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TIRX_PROF_CACHE", str(tmp_path))


@pytest.mark.smoke
def test_a_search_takes_the_config_that_is_right():
    tuned = tp.autotune(double, {"fault": ["wrong", ""]}, inputs, check=CHECK)
    assert [trial.status for trial in tuned.results.trials.values()] == ["wrong", "timed"]
    assert tuned.config == {"fault": ""}


@pytest.mark.alone
def test_it_outlives_every_fault_and_finds_the_fastest_that_is_right():
    faults = {
        "crashes": "crashed",
        "hangs": "hung",
        "wrong": "wrong",
        "writes nothing": "wrong",
        "spills": "spills",
        "shared": "does not fit",
        "raises": "failed",
    }
    right = [{"cycles": cycles} for cycles in (200_000, 100_000, 102_000)]
    space = [*({"fault": fault} for fault in faults), *right]
    tuned = tp.autotune(double, space, inputs, check=CHECK, timeout_s=6, jobs=10)
    statuses = [trial.status for trial in tuned.results.trials.values()]
    assert statuses == [*faults.values(), "timed", "timed", "timed"]
    assert tuned.config == right[1]
    assert list(tuned.results.final_us) == [repr(right[1]), repr(right[2])]
    assert load_tuning(tuned.path).trials == tuned.results.trials
    (a, b), _ = inputs()
    tuned.kernel(a, b)
    assert torch.equal(b, 2 * a)
    print(tuned, tuned.path.read_text())


@pytest.mark.alone
def test_results_are_kept_until_the_code_changes(capsys):
    def search(space, extra=0):
        unseen = [extra]
        tuned = tp.autotune(lambda n: double(cycles=n + unseen[0]), space, inputs, check=CHECK)
        lines = capsys.readouterr().err.splitlines()
        return tuned.config, sum(line.startswith("[") for line in lines)

    assert search([90_000, 60_000]) == (60_000, 2)
    assert search([90_000, 60_000]) == (60_000, 0)
    assert search([90_000]) == (90_000, 0)
    assert search([90_000, 60_000], extra=1) == (60_000, 2)
