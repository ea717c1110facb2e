import pytest

import tirx_prof as tp
from tests.analysis.test_diagnosis import PLANTED, assert_is_healthy, assert_names_the_fault
from tests.support.faults import SLOW

pytestmark = [pytest.mark.gpu, pytest.mark.alone]


def diagnosis_of(fault):
    profiled, arguments = tp.profile(SLOW[fault].kernel(), auto=True), SLOW[fault].arguments()
    profiled(*arguments)
    return profiled(*arguments).diagnose()


@pytest.mark.parametrize(("fault", "kind", "title", "line"), PLANTED)
def test_the_first_finding_names_the_planted_fault(fault, kind, title, line):
    assert_names_the_fault(diagnosis_of(fault), kind, title, line)


def test_the_tuned_gemm_is_healthy():
    assert_is_healthy(diagnosis_of("tuned"))
