import pytest

from tests.soak import Soak


@pytest.mark.parametrize(("loop", "seed"), [("uvloop", 1), ("asyncio", 2)])
def test_a_short_soak(loop, seed):
    soak = Soak(seed, connections=1000, faults=8).run(loop)
    assert soak.violations == []
    assert soak.outcomes["complete"] > 300 and soak.outcomes["told by a reset"] > 0
