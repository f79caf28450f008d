"""`tunnelkit up`, configured by variables alone."""

import json
import signal
import socket

import pytest

from tests.lab.command import Running, tunnelkit
from tests.lab.keys import fingerprint
from tests.lab.probe import get
from tests.lab.sshd import make_key
from tests.lab.target import Target, dial, exchange, is_reset
from tests.lab.waiting import PATIENCE, free_port, until
from tests.sidecar.story import variables, whole_life


@pytest.fixture(autouse=True)
def _no_file_here(home, monkeypatch):
    monkeypatch.chdir(home)


def test_from_before_the_gateway_through_an_outage_to_a_drained_stop(stack, tmp_path):
    whole_life(stack, tmp_path, lambda environment: Running("up", env=environment))


def test_the_log_tells_of_loopback_and_of_misspelt_variables(sshd, echo, home):
    port = free_port()
    (home / "key").write_text(sshd.key.read_text())
    (home / "key").chmod(0o444)  # as secrets are mounted
    more = {"key": "", "key_file": home / "key", "keep_alive": "5", "port": "tcp://10.0.0.7:9090"}
    with Running("up", env=variables(sshd, f"db={port}:{echo.address}", **more) | {"HOME": "/nonexistent"}) as up:
        assert up.stdout.readline().split() == ["db", f"127.0.0.1:{port}", "->", echo.address]
        up.wait_for_log("on loopback only. For other containers, set TUNNELKIT_BIND=0.0.0.0")
        [warning] = [line for line in up.log.splitlines() if line.startswith("warning")]
        assert "TUNNELKIT_KEEP_ALIVE" in warning and "TUNNELKIT_KEEPALIVE?" in warning
        assert exchange(port) == b"ping"


@pytest.mark.parametrize("wrong, code", [("host_key", 11), ("key", 12)])
def test_trust_and_login_failures_are_not_retried(sshd, home, wrong, code):
    other = make_key(home / "other")
    more = {wrong: fingerprint(other) if wrong == "host_key" else other.read_text()}
    more |= {"connect_retries": 1000, "log_format": "json"}
    done = tunnelkit("up", env=variables(sshd, f"{free_port()}:127.0.0.1:1", **more))
    assert (done.returncode, done.stdout) == (code, "") and "Trying again" not in done.stderr
    assert [json.loads(line)["level"] for line in done.stderr.splitlines()].count("error") == 1


def test_retries_run_out(sshd, link):
    link.take_down()
    done = tunnelkit("up", env=variables(sshd, f"{free_port()}:127.0.0.1:1", gateway=link.address, connect_retries=1))
    assert done.returncode == 10 and "Trying again" in done.stderr


def test_a_bad_variable_is_reported_as_json(sshd):
    done = tunnelkit("up", "--log-format", "json", env=variables(sshd, "a:9090", health=":9090"))
    line = json.loads(done.stderr)
    assert done.returncode == 2 and set(line) == {"time", "level", "tunnel", "message"}
    assert "TUNNELKIT_HEALTH" in line["message"]


def test_a_file_that_overrides_the_variables_says_so(sshd, home):
    (home / "tunnelkit.toml").write_text("")
    done = tunnelkit("up", env=variables(sshd, "a:1"))
    assert done.returncode == 2 and "Using tunnelkit.toml" in done.stderr


def test_sigterm_while_the_gateway_is_silent(sshd, link):
    link.freeze()
    health, more = free_port(), {"gateway": link.address, "connect_timeout": 600}
    with Running("up", "--health", health, env=variables(sshd, f"{free_port()}:127.0.0.1:1", **more)) as up:
        until(lambda: link.accepted)
        assert get(health) == (503, "The tunnel is connecting.\n")
        up.terminate()
        assert up.wait(PATIENCE) == 0
        assert "error" not in up.log


def test_it_waits_unready_for_a_target_and_lets_in_only_whom_it_allows(sshd):
    health, port, late = free_port(), free_port(), free_port()
    more = {"health": health, "check": "true", "allow": "10.0.0.0/8, 127.0.0.2"}
    with Running("up", env=variables(sshd, f"{port}:127.0.0.1:{late}", **more)) as up:
        until(lambda: f"{late} refused" in get(health)[1])
        with Target(port=late):
            until(lambda: get(health)[0] == 200)  # `allow` is not for health
            assert is_reset(port)
            with socket.create_connection(("127.0.0.1", port), PATIENCE, ("127.0.0.2", 0)) as client:
                client.sendall(b"x")
                assert client.recv(1) == b"x"
        up.wait_for_log("127.0.0.1 was turned away")
        assert json.loads(get(health, "/status")[1])["errors"] == {"not_allowed": 1}


@pytest.mark.parametrize("drain, second", [("0.2", None), ("600", signal.SIGTERM)])
def test_a_drain_ends_at_its_deadline_or_a_second_signal(sshd, echo, drain, second):
    with Running("up", "--json", env=variables(sshd, f"0:{echo.address}", drain=drain)) as up:
        port = up.ready()["forwards"][0]["port"]
        with dial(port) as client:
            client.sendall(b"x")
            assert client.recv(1) == b"x"
            up.terminate()
            up.wait_for_log("Draining 1 open")
            if second:
                up.send_signal(second)
            assert up.wait(PATIENCE) == 0
            with pytest.raises(ConnectionResetError):
                client.recv(1)
