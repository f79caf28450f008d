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
from tests.lab.programs import TOOLS, missing, need
from tests.lab.target import exchange, web
from tests.lab.waiting import free_port, until
from tunnelkit_cli import terraform

FETCH = """
resource "terraform_data" "fetch" {
  provisioner "local-exec" {
    command = "curl -sS -o fetched http://${data.external.consul.result.address}/"
  }
}
"""


def background(home):
    return started_with(home, "tunnelkit.named.background")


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


@pytest.fixture
def real_terraform(home, monkeypatch):
    """Terraform on the PATH, which may take providers only from a folder."""
    mirror = TOOLS / "terraform-provider-external" / "plugins"
    (home / ".terraformrc").write_text(f'provider_installation {{\n filesystem_mirror {{ path = "{mirror}" }}\n}}\n')
    monkeypatch.setenv("PATH", f"{Path(need('terraform')).parent}:{os.environ['PATH']}")
    monkeypatch.setenv("CHECKPOINT_DISABLE", "1")
    monkeypatch.setenv("TF_CLI_ARGS", "-no-color")
    return mirror


@pytest.fixture
def external(real_terraform, home, make_target):
    """Writes and initialises the manual's data source, with a resource that uses its address while it is applied."""
    if not real_terraform.is_dir():
        missing("Terraform's external provider", "micromamba and run tests/run")
    need("curl")
    target = make_target(web)

    def configure(listen=""):
        source = manual.blocks("terraform.md", "hcl", {"consul:8500": listen + target.address})[1]
        (home / "main.tf").write_text(source.partition('provider "consul"')[0] + FETCH)
        shell("terraform init")
        return target

    return configure


def end_the_tunnel(home):
    (pid,) = background(home)
    os.kill(pid, signal.SIGTERM)
    until(lambda: not background(home))


def test_real_terraform_applies_a_saved_plan_and_then_finds_no_changes(real_terraform, home, tmp_path):
    (home / "main.tf").write_text(manual.blocks("terraform.md", "hcl")[0])
    with Agent(tmp_path) as agent:
        printed = shell(manual.blocks("terraform.md", "sh", {" consul:8500": f" consul={agent.address}"})[0])
        assert "terraform/demo" in agent.snapshot()
    assert "No changes." in printed.partition("Apply complete! Resources: 1 added")[2]


def test_under_the_external_provider_a_saved_plan_uses_the_tunnel_of_its_plan(external, home):
    external()
    shell("terraform plan -out=plan.tfplan")
    tunnels = list(background(home))
    shell("terraform apply plan.tfplan && terraform plan -detailed-exitcode")
    assert (home / "fetched").read_text() == "hello"
    assert list(background(home)) == tunnels and len(tunnels) == 1


def test_a_saved_plan_starts_no_tunnel_but_the_same_query_brings_its_port_back(external, home):
    target = external()
    shell("terraform plan -out=plan.tfplan")
    end_the_tunnel(home)
    assert "curl: (7)" in shell("! terraform apply -state-out=failed.tfstate plan.tfplan 2>&1")
    shell(manual.blocks("terraform.md", "sh", {"consul:8500": target.address})[1] + "terraform apply plan.tfplan")
    assert (home / "fetched").read_text() == "hello"


def test_a_saved_plan_with_a_fixed_port_is_applied_elsewhere_under_run(external, home):
    port = free_port()
    target = external(f"{port}:")
    shell("terraform plan -out=plan.tfplan")
    end_the_tunnel(home)
    shell(f"tunnelkit run jumpbox {port}:{target.address} -- terraform apply plan.tfplan")
    assert (home / "fetched").read_text() == "hello"


def test_terraform_shows_why_a_query_failed(external, home):
    external()
    (home / "main.tf").write_text((home / "main.tf").read_text().replace("gateway =", "port = 0\ngateway ="))
    assert "port in the query" in " ".join(shell("! terraform plan 2>&1").split())
    assert not background(home)


def test_a_query_starts_a_tunnel_then_reuses_it_and_later_gets_the_same_port(echo, home):
    script = manual.blocks("terraform.md", "sh", {"consul:8500": echo.address})[1]
    result = json.loads(shell(script))
    assert result == {"host": "127.0.0.1", "port": str(int(result["port"])), "address": f"127.0.0.1:{result['port']}"}
    (pid,) = background(home)
    assert (json.loads(shell(script)), list(background(home))) == (result, [pid])
    end_the_tunnel(home)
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
    assert terraform.request_for(dict(query)).plan().settings.idle_timeout == 3600
    monkeypatch.setenv("TUNNELKIT_IDLE_TIMEOUT", "5m")
    assert terraform.request_for(dict(query)).plan().settings.idle_timeout == 300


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
