"""How a download's allowance follows the pings that time it."""

import pytest

from tunnelkit.runtime.gauge import ReceivingGauge
from tunnelkit.runtime.horizon import Horizon


@pytest.mark.parametrize("delay", [2, 16, 40])
def test_pings_that_wait_behind_an_upload_do_not_choke_a_download(delay):
    gauge = ReceivingGauge(Horizon())
    gauge.horizon.round_trip, gauge.allowance = 0.05, 400_000
    for ping in range(1, 20):
        gauge.note_ping(min(gauge.allowance, 1 << 20), delay, ping * (delay + 0.25))
    assert gauge.allowance > 100_000
