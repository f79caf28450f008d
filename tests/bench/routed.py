"""The rows for `run --route`. Each is measured by a command of `tunnelkit run`, in the routing tests' two namespaces.

That command is `python -m tests.bench.routed ROW HOST PORT`, which prints the row's figure.
"""

import contextlib
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from types import SimpleNamespace

from tests.lab.command import TUNNELKIT
from tests.lab.programs import ROOT
from tests.routing.networks import ROUTES, Networks

HOST = "10.0.0.5"


@contextlib.contextmanager
def laboratory():
    with contextlib.ExitStack() as stack:
        networks = Networks(stack, Path(stack.enter_context(tempfile.TemporaryDirectory())))
        # BBR's pacing would hold a download well below what the tunnel can carry, and so hide any cost of routing.
        for machine in (networks.laptop, networks.site):
            machine.ip("route replace 192.0.2.0/24 dev cable congctl cubic")
        target = ["env", "-C", ROOT, sys.executable, "-m", "tests.bench.servers", "target", HOST]
        networks.port = int(networks.site.start(stack, *target, stdout=subprocess.PIPE).stdout.readline())
        yield networks


def measure_one(networks, row, name):
    if name == "forward":
        flags, address = [f"target={HOST}:{networks.port}"], ["{target.host}", "{target.port}"]
    else:
        flags, address = ROUTES, [HOST, networks.port]
    words = ["env", "-C", ROOT, sys.executable, "-m", "tests.bench.routed", row.key, *address]
    run = [TUNNELKIT, "run", *networks.gateway, *flags, "--", *(["true"] if row.measure is None else words)]
    started = time.perf_counter()
    output = subprocess.check_output(networks.on_laptop(*run, confinement="docker" if name == "swapped" else "plain"))
    return (time.perf_counter() - started) * 1000 if row.measure is None else json.loads(output)


def _milliseconds(*command, times):
    """The fastest of several runs, as these are short and the difference is small."""
    durations = []
    for _ in range(times):
        with tempfile.TemporaryDirectory() as folder:
            started = time.perf_counter()
            subprocess.run([*command, folder], check=True, stdout=subprocess.DEVNULL)
            durations.append(time.perf_counter() - started)
    return min(durations) * 1000


def local_clone(contender):
    return _milliseconds("git", "clone", "-q", f"file://{ROOT}", times=5)


def local_tests(contender):
    tests = ["tests/config/test_addresses.py", "tests/relay/test_window.py", "tests/resume/test_protocol.py"]
    return _milliseconds(sys.executable, "-m", "pytest", "-q", *tests, "--basetemp", times=2)


if __name__ == "__main__":
    from tests.bench.main import TABLES

    key, host, port = sys.argv[1:]
    (row,) = [row for table in TABLES for row in table.rows if row.key == key]
    print(row.measure(SimpleNamespace(address=(host, int(port)))))
