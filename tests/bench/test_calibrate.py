import dataclasses
import statistics

import pytest

from bench import calibrate
from tests.support.commands import DATA
from tirx_prof.cli import main
from tirx_prof.kernels.gemm import Problem, estimate_us
from tirx_prof.kernels.gemm.model import FITTED


def test_a_fit_follows_a_card_that_differs():
    card = dataclasses.replace(FITTED, second_pass_us=5.0, shared_write_cycles=3.2)
    problems = [Problem(m, n, k) for m in (16, 300) for n in (256, 1024) for k in (4096, 16384)]
    times = {
        p: {c: estimate_us(c, p, 132, card) for c in calibrate.likely_configs(p, 132, 4)}
        for p in problems
    }
    fitted = calibrate.fit(times, 132)
    before, after = (calibrate.shares_of_best(times, 132, c) for c in (FITTED, fitted))
    assert statistics.geometric_mean(before) < 0.97 < statistics.geometric_mean(after)
    assert fitted.second_pass_us > 1.5 * FITTED.second_pass_us


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["fit", str(DATA / "benchmark-v2.json")], "was not timed by bench.calibrate"),
        (["fit", "missing.json"], "cannot read missing.json"),
        (["time", "no/folder/t.json"], "there is no folder"),
        (["time", "t.json", "--configs", "0"], "--configs must be"),
    ],
)
def test_bad_input_is_named(capsys, words, message):
    assert main(["bench", "calibrate", *words]) == 2
    assert message in capsys.readouterr().err
