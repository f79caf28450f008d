"""The examples of docs/commands.md and docs/recipes.md, run as they are written."""

import contextlib
import glob
import http.server
import json
import os
import re
import shutil
import signal
import socketserver
import ssl
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import typer

from tests.lab.command import TUNNELKIT
from tests.lab.manual import blocks
from tests.lab.programs import ROOT, need
from tests.lab.target import exchange, web
from tests.lab.tls import certify
from tests.lab.waiting import PATIENCE, free_port, until
from tunnelkit.testing import Gateway
from tunnelkit_cli.main import build


def examples(page, heading, language):
    return blocks(f"{page}.md", language, heading=heading)


@pytest.fixture
def jumpbox(stack, monkeypatch, home):
    """Make `jumpbox` a gateway with these routes."""

    def start(routes):
        gateway = stack.enter_context(Gateway(routes))
        (home / "ssh_config").write_text(f"Host jumpbox\nHostName {gateway.host}\nPort {gateway.port}\n")
        for name, value in (gateway.environ | {"TUNNELKIT_SSH_CONFIG": str(home / "ssh_config")}).items():
            monkeypatch.setenv(name, value)

    return start


def shell(script):
    path = f"{Path(TUNNELKIT).parent}:{os.environ['PATH']}"
    done = subprocess.run(
        ["sh", "-ec", script],
        env=os.environ | {"PATH": path},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=2 * PATIENCE,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


class Answer(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.do_HEAD()
        self.wfile.write(self.server.answer(self).encode())

    def do_HEAD(self):
        self.send_response(200)
        self.send_header("Content-Length", str(len(self.server.answer(self))))
        self.end_headers()

    def log_message(self, *arguments):
        pass


@contextlib.contextmanager
def serving(server, answer):
    server.answer = answer
    threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
    with server:
        try:
            yield
        finally:
            server.shutdown()


def test_every_command_is_in_the_table():
    listed = re.findall(r"^\| `(\w+)", (ROOT / "docs/commands.md").read_text().split("\n## ")[0], re.MULTILINE)
    assert set(listed) == set(typer.main.get_command(build()).commands)


def test_the_commands_and_their_json(jumpbox, make_target, cli, state_folder):
    need("curl")
    jumpbox({"consul:8500": make_target(web).address})
    assert shell(*examples("commands", "run", "sh")) == "hello"
    *lines, close = examples("commands", "In the background", "sh")[0].splitlines()
    assert re.search(r"helloNAME.*\nstaging +up", shell("\n".join(lines)))

    assert shell(*examples("commands", "Changing a running tunnel", "sh")).endswith("->  redis:6379\n")
    status = json.loads(cli("status", "staging", "--json").stdout)
    shown = json.loads(*examples("commands", "JSON output", "json"))
    assert (list(status), list(status["forwards"][0])) == (list(shown), list(shown["forwards"][0]))
    record = json.loads((state_folder / "staging.json").read_text())
    assert list(record) == list(json.loads(*examples("commands", "Where state lives", "json")))
    assert cli(*close.split()[1:]).returncode == 0


def test_postgres_with_verify_full(jumpbox, home, stack):
    folders = os.pathsep.join([*glob.glob("/usr/lib/postgresql/*/bin"), os.environ["PATH"]])
    initdb = shutil.which("initdb", path=folders)
    if not initdb or not shutil.which("psql"):
        pytest.skip("Postgres is not installed")
    certify("db.internal")
    account = {"user": 65534, "group": 65534, "extra_groups": []} if os.geteuid() == 0 else {}  # it refuses root
    if account:
        for path in (home, home / "tls.key"):
            os.chown(path, 65534, 65534)
    subprocess.run([initdb, "-N", "-U", "app", "-A", "trust", "--no-locale", "data"], check=True, **account)
    programs, port = Path(initdb).parent, str(free_port())
    tls = [f"--ssl_cert_file={home}/ca.pem", f"--ssl_key_file={home}/tls.key", "-l"]
    command = [programs / "postgres", "-D", "data", "-h", "127.0.0.1", "-p", port, "-k", "", "-F", *tls]
    server = stack.enter_context(subprocess.Popen(command, **account))
    stack.callback(server.send_signal, signal.SIGINT)
    until(lambda: subprocess.run([programs / "pg_isready", "-q", "-h", "127.0.0.1", "-p", port]).returncode == 0)

    jumpbox({"db.internal:5432": f"127.0.0.1:{port}"})
    [script] = examples("recipes", "Postgres", "sh")
    assert shell(f"export PGDATABASE=postgres\n{script}").split()[2] == "t"


def test_https_keeps_its_server_name(jumpbox, capsys):
    need("curl")
    certify("api.internal")
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain("ca.pem", "tls.key")
    server = socketserver.TCPServer(("127.0.0.1", 0), Answer)
    server.socket = context.wrap_socket(server.socket, server_side=True)
    jumpbox({"api.internal:443": f"127.0.0.1:{server.server_address[1]}"})
    with serving(server, lambda request: request.headers["Host"] + request.path):
        assert list(map(shell, examples("recipes", "An HTTPS service", "sh"))) == ["api.internal/health"] * 2
        exec(*examples("recipes", "An HTTPS service", "python"), {})
    assert capsys.readouterr().out == "api.internal/health\n"


def test_the_docker_socket(jumpbox, home, monkeypatch):
    if not shutil.which("docker"):
        pytest.skip("the docker client is not installed")
    for name in [name for name in os.environ if name.startswith("DOCKER_")]:
        monkeypatch.delenv(name)
    jumpbox({"/var/run/docker.sock": str(home / "stub.sock")})
    containers = json.dumps([{"Id": "0" * 64, "Names": ["/from_the_stub"]}])
    with serving(socketserver.UnixStreamServer(str(home / "stub.sock"), Answer), lambda request: containers):
        assert "from_the_stub" in shell(*examples("recipes", "The Docker socket", "sh"))
    assert not (home / "docker.sock").exists()


def test_the_pytest_example(home):
    (home / "test_example.py").write_text(*examples("recipes", "pytest", "python"))
    assert "1 passed" in shell(f"PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 PYTEST_ADDOPTS= '{sys.executable}' -m pytest -q")


def test_moving_from_sshtunnel_and_autossh(jumpbox, echo, capsys):
    jumpbox({"db.internal:5432": echo.address})
    exec(*examples("recipes", "From sshtunnel", "python"), {})
    assert re.fullmatch(r"127\.0\.0\.1 \d+\n", capsys.readouterr().out)

    [script], local, reverse = examples("recipes", "From autossh", "sh"), free_port(), free_port()
    shell(script.replace("-L 5432:", f"-L {local}:").replace("8080:localhost:3000", f"{reverse}:{echo.address}"))
    assert exchange(local) == exchange(reverse) == b"ping"
