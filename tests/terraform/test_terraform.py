import contextlib
import json
import os
import signal
import subprocess
from pathlib import Path

import pytest

from tests.lab import manual
from tests.lab.command import TUNNELKIT, tunnelkit
from tests.lab.consul import Agent
from tests.lab.processes import started_with
from tests.lab.programs import need
from tests.lab.target import exchange
from tests.lab.waiting import until
from tunnelkit_cli import terraform


def background(home):
    return started_with(home, "tunnelkit.service.background")


@pytest.fixture(autouse=True)
def _jumpbox_and_no_tunnel_left(sshd, home, monkeypatch):
    manual.name_jumpbox(sshd, home, monkeypatch)
    monkeypatch.setenv("PATH", f"{Path(TUNNELKIT).parent}:{os.environ['PATH']}")
    yield
    for pid in background(home):
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)


def shell(script, **variables):
    """Like the `external` provider, it waits until stdout and stderr close, and not only for the exit."""
    done = subprocess.run(
        ["bash", "-ec", script], env=os.environ | variables, capture_output=True, text=True, timeout=110
    )
    assert done.returncode == 0, done
    return done.stdout


def test_real_terraform_applies_a_saved_plan_and_then_finds_no_changes(home, tmp_path):
    path = f"{Path(need('terraform')).parent}:{os.environ['PATH']}"
    (home / "main.tf").write_text(manual.blocks("terraform.md", "hcl")[0])
    (home / ".terraformrc").touch()
    with Agent(tmp_path) as agent:
        script = manual.blocks("terraform.md", "sh", {" consul:8500": f" consul={agent.address}"})[0]
        printed = shell(script, PATH=path, CHECKPOINT_DISABLE="1", TF_CLI_ARGS="-no-color")
        assert "terraform/demo" in agent.snapshot()
    assert "No changes." in printed.partition("Apply complete! Resources: 1 added")[2]


def test_a_query_starts_a_tunnel_then_reuses_it_and_later_gets_the_same_port(echo, home):
    script = manual.blocks("terraform.md", "sh", {"consul:8500": echo.address})[1]
    result = json.loads(shell(script))
    assert result == {"host": "127.0.0.1", "port": str(int(result["port"])), "address": f"127.0.0.1:{result['port']}"}
    (pid,) = background(home)
    assert (json.loads(shell(script)), list(background(home))) == (result, [pid])
    os.kill(pid, signal.SIGTERM)
    until(lambda: not background(home))
    assert json.loads(shell(script)) == result
    assert exchange(result["address"]) == b"ping"


def test_a_named_tunnel_takes_settings_as_strings_and_ends_itself(echo, home):
    query = {
        "gateway": "jumpbox",
        "target": echo.address,
        "name": "tf",
        "idle_timeout": "1s",
        "check": "true",
        "user": "",
    }
    assert tunnelkit("terraform", input=json.dumps(query)).returncode == 0
    until(lambda: not background(home))
    assert echo.total == 1
    assert "nothing has used the tunnel" in manual.in_process("logs", "tf").stdout


def test_the_idle_hour_is_only_a_default(monkeypatch):
    query = {"gateway": "jumpbox", "target": "consul:8500"}
    assert terraform.plan_for(dict(query)).settings.idle_timeout == 3600
    monkeypatch.setenv("TUNNELKIT_IDLE_TIMEOUT", "5m")
    assert terraform.plan_for(dict(query)).settings.idle_timeout == 300


def test_bad_queries_are_refused_and_secrets_are_not_repeated(sshd, echo, home):
    good, key = {"gateway": "jumpbox", "target": echo.address}, sshd.key.read_text()
    for query, message in [
        (good | {"password": "hunter2"}, "set TUNNELKIT_PASSWORD or"),
        (good | {"key-passphrase": "hunter2"}, "set TUNNELKIT_KEY_PASSPHRASE or"),
        (good | {"key": key}, "set TUNNELKIT_KEY or"),
        (good | {"known_hosts": key}, "set TUNNELKIT_KEY or"),
        (good | {"pasword": "hunter2"}, "Did you mean password?"),
        (good | {"key": ["a"]}, "must be a string"),
        (good | {"hold": "long"}, "hold in the query"),
        (good | {"name": "../x"}, "Bad tunnel name"),
        ({"gateway": "jumpbox"}, "no target"),
        ({}, "no gateway"),
        ([], "JSON object"),
        ('{"password": "hunter2"', "not valid JSON"),
    ]:
        done = manual.in_process("terraform", input=(query if isinstance(query, str) else json.dumps(query)).encode())
        assert (done.returncode, done.stdout, message in done.stderr) == (2, "", True), done
        assert "hunter2" not in done.stderr and key.split("\n")[2] not in done.stderr
    assert not background(home)
