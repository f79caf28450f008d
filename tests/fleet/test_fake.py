"""The fake fleet against a recording of a real one."""

import json
import os
from pathlib import Path

import pytest

from tests.lab.fleet import FakeFleet

RECORDING = Path(os.environ.get("FLEET_EXCHANGES") or "fleet-exchanges.json")
SLEEP = "[Service]\nExecStart=/bin/sleep 1000\n"


def between(fake, name):
    """What happened, unrecorded, before an exchange."""
    if name in ("get_loaded", "get_launched", "state_later_after_replace", "get_global"):
        fake.settle()
    if name in ("create_unnormalised", "create_newline_in_value", "create_template", "create_template_launched"):
        fake.units.clear()
    if name == "set_bad_state_accepted":
        fake.units.clear()
        fake.add("e.service", SLEEP)
    count = {"list_exactly_100_page1": 100, "list_102_page1": 102}.get(name)
    if count:
        for n in range(count):
            fake.add(f"p{n:03}.service", SLEEP)
    fake.available = name != "err_unavailable"


@pytest.mark.skipif(not RECORDING.is_file(), reason="FLEET_EXCHANGES does not name a recording of a real fleet")
def test_the_fake_answers_as_the_real_fleet_did():
    fake = FakeFleet(prompt=False)
    exchanges = json.loads(RECORDING.read_text())["exchanges"]
    assert len(exchanges) > 100
    for exchange in exchanges:
        name = exchange["name"]
        asked = exchange["request"]
        real = exchange["response"]
        between(fake, name)
        headers = {key.lower(): value for key, value in asked["headers"].items()}
        body = json.dumps(asked["json"]) if "json" in asked else asked.get("text", "")
        status, answer = fake.answer(asked["method"], asked["path"], headers, body)

        assert status == real.get("status"), name
        if "units" in (answer or ()) and "trimmed" in real:
            answer["units"] = [*answer["units"][:2], answer["units"][-1]]
        if status == 400 and answer["error"]["message"].startswith(("unable to decode body", "json: cannot")):
            assert real["json"]["error"]["message"].startswith(answer["error"]["message"]), name  # the rest is Go's
        else:
            assert answer == real.get("json"), name
