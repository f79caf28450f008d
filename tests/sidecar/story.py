"""A sidecar's whole life, for the command and for the image."""

import asyncio
import json
import threading

from tests.lab.keys import fingerprint
from tests.lab.probe import get
from tests.lab.sshd import Sshd
from tests.lab.target import Target, dial, exchange, read_all
from tests.lab.waiting import free_port, until

HALF = bytes(range(256)) * 8192


def variables(sshd, targets, **more):
    """With the key as CI systems store it: quoted, and its line breaks spelt out."""
    given = {
        "gateway": sshd.address,
        "targets": targets,
        "key": '"' + sshd.key.read_text().replace("\n", "\\r\\n") + '"',
        "host_key": fingerprint(sshd.host_key),
        "ssh_config": "none",
    }
    return {f"TUNNELKIT_{name.upper()}": str(value) for name, value in (given | more).items()}


def whole_life(stack, folder, start):
    """`start(environment)` gives a Running; `terminate` must reach the sidecar as SIGTERM."""
    finish = threading.Event()

    async def download(reader, writer):
        writer.write(HALF)
        while not finish.is_set():
            await asyncio.sleep(0.01)
        writer.write(HALF)

    sshd, health = Sshd(folder), free_port()
    stack.callback(sshd.stop)
    echo, files = stack.enter_context(Target(port=free_port())), stack.enter_context(Target(download, port=free_port()))
    # The targets hold their ports on 127.0.0.1, so the sidecar takes the same ones on 127.0.0.2.
    more = {"bind": "127.0.0.2", "health": health, "connect_retries": 100, "drain": 60, "log_format": "json"}
    sidecar = stack.enter_context(start(variables(sshd, f"{echo.address}, {files.address}", **more)))

    until(lambda: "refused" in get(health)[1] and get(health)[0] == 503, "the reason for waiting")
    assert get(health, "/healthz")[0] == 200
    sshd.start()
    until(lambda: get(health)[0] == 200, "readiness")
    assert [forward["port"] for forward in sidecar.ready()["forwards"]] == [echo.port, files.port]
    assert exchange(f"127.0.0.2:{echo.port}") == b"ping"

    sshd.stop()
    until(lambda: get(health)[0] == 503, "the outage")
    assert "reconnecting" in get(health)[1]
    assert get(health, "/healthz")[0] == 200
    told = "".join(get(health, path)[1] for path in ("/readyz", "/status", "/metrics"))
    sshd.start()
    until(lambda: get(health)[0] == 200, "the end of the outage")
    assert exchange(f"127.0.0.2:{echo.port}") == b"ping"

    with dial(f"127.0.0.2:{files.port}") as client:
        first = client.recv(1)
        sidecar.terminate()
        until(lambda: get(health) == (503, "The tunnel is shutting down.\n"), "the drain")
        finish.set()
        assert first + read_all(client) == HALF * 2
    assert sidecar.wait(30) == 0

    assert {json.loads(line)["level"] for line in sidecar.log.splitlines()} == {"info", "warning"}
    assert not any(line in told + sidecar.log for line in sshd.key.read_text().splitlines())
