import pytest

from tests import soak_endings
from tests.soak import Soak

pytestmark = pytest.mark.no_cover


@pytest.mark.parametrize(("loop", "seed"), [("uvloop", 1), ("asyncio", 2)])
def test_a_short_soak(loop, seed):
    soak = Soak(seed, connections=1000, faults=8).run(loop)
    assert soak.violations == []
    assert soak.outcomes["complete"] > 300 and soak.outcomes["told by a reset"] > 0


def test_a_short_soak_in_which_gateways_are_lost():
    soak = Soak(2, connections=1500, faults=12, pair=True).run()
    assert soak.violations == [] and soak.injected["gateway loss"] and soak.outcomes["complete"] > 300


@pytest.mark.parametrize("links", [1, 4])
def test_with_resume_no_link_fault_breaks_a_connection(links):
    soak = Soak(links, 1500, 8, resume=True, links=links, uneven=links > 1).run()
    assert soak.violations == [] and soak.outcomes["complete"] > 1000


@pytest.mark.parametrize("resume", [False, True])
def test_no_ending_loses_an_upload_without_a_word(resume):
    outcomes = soak_endings.soak(seed=1, rounds=3, resume=resume)
    assert [outcome for outcome in outcomes if "VIOLATION" in outcome] == [] and outcomes["delivered"]
