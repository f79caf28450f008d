"""What a command is told of its tunnel: the env table, `tunnelkit env` and `run --proxy`; and which file is meant."""

import json
import os
import ssl
import subprocess
import sys

import pytest

from tests.lab.programs import need
from tests.lab.tls import certify
from tests.lab.waiting import until
from tests.lab.web import over_tls, read_request, reply
from tunnelkit import SettingsError
from tunnelkit.config.file import read_env, read_file
from tunnelkit.config.project import find_file
from tunnelkit.testing import Gateway

AWKWARD = "a 'b' \"c\" $(touch owned) `d` \\ \n é"

CLIENTS = """
import os, ssl, subprocess, sys, urllib.request, httpx2, requests
url, ca, wget, curl, git = sys.argv[1:]
context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
context.load_verify_locations(ca)
print(urllib.request.urlopen(url, context=context).read().decode())
print(requests.get(url, verify=ca).text)
print(httpx2.get(url, verify=context).text, flush=True)
for words in ([wget, "-qO-", "--ca-certificate", ca], [curl, "-sS", "--cacert", ca]):
    print(subprocess.check_output([*words, url], text=True))
print(subprocess.check_output([git, "ls-remote", url], text=True, env=os.environ | {"GIT_SSL_CAINFO": ca}).split()[-1])
"""


def append(home, text):
    with open(home / "tunnelkit.toml", "a") as file:
        file.write(text)


def test_run_and_env_give_the_env_table(echo, write_file, cli, home, monkeypatch):
    write_file(work={"targets": ["db=${DB}"]})
    append(home, '[tunnels.work.env]\nURL = "pg://{db.address}"\nODD = "${ODD}"\nN = 1\nGONE = "${GONE:-}"\n')
    append(home, "[defaults.env]\nN = 2\nON = true\n")
    monkeypatch.setenv("DB", echo.address)
    port = json.loads(cli("up", "--detach", "--json").stdout)["forwards"][0]["port"]  # It does not need ODD.
    monkeypatch.delenv("DB")
    assert "needs the variable ODD" in cli("run", "@work", "--", "true").stderr
    monkeypatch.setenv("ODD", AWKWARD)
    place = {"TUNNEL_DB_HOST": "127.0.0.1", "TUNNEL_DB_PORT": str(port), "TUNNEL_DB_ADDRESS": f"127.0.0.1:{port}"}
    table = {"URL": f"pg://127.0.0.1:{port}", "ODD": AWKWARD, "N": "1", "ON": "true"}
    assert json.loads(cli("env", "work", "--json").stdout) == place | table
    script = 'eval "$1"; printf %s "$ODD"'
    shell = subprocess.run(["sh", "-c", script, "sh", cli("env", "@work").stdout], capture_output=True, env={})
    assert (shell.stdout.decode(), (home / "owned").exists()) == (AWKWARD, False)

    show = ["-e", "N=3", "--", "sh", "-c", "echo $URL $N"]
    assert cli("run", "@work", *show).stdout == f"pg://127.0.0.1:{port} 3\n"
    monkeypatch.chdir("/")
    assert cli("run", "--name", "work", *show).stdout == f"pg://127.0.0.1:{port} 3\n"
    monkeypatch.chdir(home)
    cli("close", "work")
    assert cli("env", "work").returncode == 1
    monkeypatch.setenv("DB", echo.address)
    assert cli("run", "@work", *show).stdout.startswith("pg://127.0.0.1:")


def test_no_variable_of_a_forwards_name_is_left_from_another_tunnel(write_file, cli, home, monkeypatch):
    write_file(work={"targets": ["db=./db.sock:a:1", "gone=a:2"]})
    cli("up", "--detach")
    cli("remove", "work", "gone")
    for name in ("DB_HOST", "DB_PORT", "GONE_PORT", "OTHER_PORT"):
        monkeypatch.setenv(f"TUNNEL_{name}", "1")
    show = "env | grep ^TUNNEL_ | sort"
    wanted = f"TUNNEL_DB_ADDRESS={home}/db.sock\nTUNNEL_OTHER_PORT=1\n"
    assert cli("run", "@work", "--", "sh", "-c", show).stdout == wanted
    assert subprocess.check_output(["sh", "-c", cli("env", "work").stdout + show], text=True) == wanted


def test_a_field_of_a_removed_forward_starts_no_command(write_file, cli, home):
    write_file(work={"targets": ["db=a:1"]})
    cli("up", "--detach")
    cli("remove", "work", "db")
    runs = [cli("run", "@work", *words) for words in (["--", "echo", "{db.port}"], ["-e", "A={db.port}", "--", "pwd"])]
    append(home, '[tunnels.work.env]\nPGPORT = "{db.port}"\n')
    runs.append(cli("run", "@work", "--", "pwd"))
    assert [(done.returncode, done.stdout, "was removed" in done.stderr) for done in runs] == [(125, "", True)] * 3
    cli("add", "work", "db=a:2")
    assert cli("run", "@work", "--", "printenv", "PGPORT").stdout.strip().isdigit()


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('env = ["A=b"]', "must be a table"),
        ('env = {"A;b" = "c"}', "Bad variable name"),
        ("env = {A = 1.10}", "text in quotes"),
        ('env = {A = "\\u0000"}', "NUL"),
        ('[tunnels.a.env]\ntargets = "db:1"', "Move it above"),
    ],
)
def test_a_bad_env_table_is_a_bad_file(home, text, cause):
    append(home, f'[tunnels.a]\ngateway = "b"\n{text}\n')
    for read in (lambda: read_file(None), lambda: read_env("tunnelkit.toml", "a")):
        with pytest.raises(SettingsError, match=cause):
            read()


def test_the_file_is_found_up_to_the_repositorys_root(echo, write_file, cli, home, monkeypatch):
    write_file(work={"targets": [f"s=./s:{echo.address}"]})
    (home / "a/b").mkdir(parents=True)
    monkeypatch.chdir(home / "a/b")
    assert find_file() is None  # There is no repository.
    (home / ".git").mkdir()
    assert cli("run", "@work", "--", "echo", "{s.address}").stdout == f"{home}/s\n"

    with monkeypatch.context() as patch:
        patch.setenv("TUNNELKIT_GATEWAY", "jumpbox")
        assert "TUNNELKIT_TARGETS is not set" in cli("up").stderr  # The environment beats a file that is not here.
        if os.geteuid() == 0:  # Root's own files are trusted by everybody.
            os.chown(home / "tunnelkit.toml", 1234, -1)
        patch.setattr(os, "geteuid", lambda me=os.geteuid(): me + 1)  # noqa: B008
        with pytest.raises(SettingsError, match="not known to be your own"):
            read_file(None)
        assert list(read_file("../../tunnelkit.toml")) == ["work"]
    (home / "a/.git").write_text("gitdir: elsewhere")
    assert find_file() is None


def test_every_client_reaches_https_by_name_under_run_proxy(make_target, write_file, cli, home, stack):
    async def serve(reader, writer):
        _, path, _, _ = await read_request(reader)
        writer.write(reply({"/": b"hello", "/HEAD": b"ref: refs/heads/x\n"}.get(path, b"1" * 40 + b"\thello\n")))

    certify("api.internal")
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain("ca.pem", "tls.key")
    server = make_target(over_tls(serve, context))
    gateway = stack.enter_context(Gateway({"api.internal:443": server.address}))  # Only it knows that name.
    write_file(work={"gateway": gateway.address, **gateway.settings})
    cli("up", "--detach")
    arguments = ["https://api.internal/", home / "ca.pem", *map(need, ("wget", "curl", "git"))]
    done = cli("run", "--proxy", "@work", "--", sys.executable, "-c", CLIENTS, *arguments)
    assert done.stdout.split() == ["hello"] * 6, done.stderr

    def status():
        return json.loads(cli("status", "work", "--json").stdout)

    until(lambda: not status()["forwards"])
    # All went through the running tunnel. git connects once more, as it gives a password only when it is asked.
    assert status()["connections_total"] >= server.total and not status()["errors"]
