"""The examples of docs/commands.md, the getting-started page and the how-tos, run as they are written."""

import asyncio
import contextlib
import glob
import http.server
import json
import os
import re
import shlex
import shutil
import signal
import socket
import socketserver
import ssl
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import redis
import sqlalchemy
import typer

from tests.lab.command import TUNNELKIT, Running
from tests.lab.manual import blocks, run_python
from tests.lab.postgres import Postgres
from tests.lab.probe import get
from tests.lab.programs import ROOT, need
from tests.lab.target import exchange, is_listening, web
from tests.lab.tls import certify
from tests.lab.waiting import PATIENCE, free_port, until
from tunnelkit.testing import Gateway
from tunnelkit_cli.main import build


def examples(page, heading, language):
    return blocks(f"{page}.md", language, heading=heading)


@pytest.fixture
def jumpbox(stack, monkeypatch, home):
    """Make `jumpbox`, `bastion-a` and `bastion-b` names of a gateway with these routes."""

    def start(routes):
        gateway = stack.enter_context(Gateway(routes))
        (home / "ssh_config").write_text(f"Host jumpbox bastion-?\nHostName {gateway.host}\nPort {gateway.port}\n")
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
    *lines, close = examples("commands", "Named tunnels", "sh")[0].splitlines()
    assert re.search(r"helloNAME.*\nstaging +up", shell("\n".join(lines)))

    assert shell(*examples("commands", "Changing a running tunnel", "sh")).endswith("->  redis:6379\n")
    status = json.loads(cli("status", "staging", "--json").stdout)
    shown = json.loads(*examples("status", "JSON output", "json"))
    assert (list(status), list(status["forwards"][0])) == (list(shown), list(shown["forwards"][0]))
    record = json.loads((state_folder / "staging.json").read_text())
    assert list(record) == list(json.loads(*examples("status", "Where state lives", "json")))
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
    script = examples("routing", "With forwards alone", "sh")[0]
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
        assert shell(examples("routing", "With forwards alone", "sh")[1]) == "api.internal/health"
        exec(*examples("recipes", "HTTPS from Python", "python"), {})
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
    (home / "test_example.py").write_text(*examples("python", "pytest", "python"))
    assert "1 passed" in shell(f"PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 PYTEST_ADDOPTS= '{sys.executable}' -m pytest -q")


def test_moving_from_sshtunnel_and_autossh(jumpbox, echo, capsys):
    jumpbox({"db.internal:5432": echo.address})
    exec(*examples("migrating", "From sshtunnel", "python"), {})
    assert re.fullmatch(r"127\.0\.0\.1 \d+\n", capsys.readouterr().out)

    [script], local, reverse = examples("migrating", "From autossh", "sh"), free_port(), free_port()
    shell(script.replace("-L 5432:", f"-L {local}:").replace("8080:localhost:3000", f"{reverse}:{echo.address}"))
    assert exchange(local) == exchange(reverse) == b"ping"


def run_cell(stack, code):
    """Run an example that leaves its `tunnel` open, and return its variables."""
    variables = {}
    exec(code, variables)
    stack.callback(variables["tunnel"].close)
    return variables


@pytest.fixture
def real_jumpbox(sshd, link, home):
    """Make `jumpbox` an alias of OpenSSH's server, behind `link`. Its host key is not on record."""
    (home / ".ssh").mkdir()
    (home / ".ssh/config").write_text(
        f"Host jumpbox\nHostName 127.0.0.1\nPort {link.port}\nUser {sshd.user}\nIdentityFile {sshd.key}\n"
    )


@pytest.fixture
def trusted_jumpbox(real_jumpbox, sshd, home):
    shutil.copy(sshd.known_hosts, home / ".ssh/known_hosts")


def test_getting_started_from_an_empty_folder(real_jumpbox, link, make_target, home, monkeypatch, cli):
    need("curl")
    (home / "project").mkdir()
    monkeypatch.chdir(home / "project")
    target, port = make_target(web).address, free_port()
    # They are put in one after another, and `port` may begin with 22.
    places = {"127.0.0.1:22": f"127.0.0.1:{link.port}", "8080": str(port), "web.internal:80": target}
    _, doctor, run, run_entry, env, finish = blocks("getting-started.md", "sh", places)
    opening, up, reload = (block.splitlines() for block in blocks("getting-started.md", "console", places))
    entry, new_targets = blocks("getting-started.md", "toml", places)

    def without_ports(lines):
        return [re.sub(r":\d+", "", line) for line in lines]

    def check_transcript(command, *shown):
        assert without_ports(cli(*command.split()[2:]).stdout.splitlines()) == without_ports(shown)

    advice = re.search(r"tunnelkit (trust .*)", cli(*doctor.split()[1:]).stdout)[1]
    assert cli(*advice.split()).returncode == 0
    assert cli(*doctor.split()[1:]).stdout.endswith("All is well.\n")
    with Running(*opening[0].split()[2:]) as foreground:
        assert foreground.stdout.readline() == opening[1] + "\n"
        assert get(port, "/") == (200, "hello")
    assert cli(*shlex.split(run)[1:]).stdout == "hello"
    Path("tunnelkit.toml").write_text(entry)
    assert cli(*shlex.split(run_entry)[1:]).stdout == "hello"

    check_transcript(*up)
    links = link.accepted
    assert shell(run_entry + env) == "hellohello"
    Path("tunnelkit.toml").write_text(re.sub(r"targets = .*\n", new_targets, entry))
    check_transcript(*reload)
    assert [cli(*line.split()[1:]).returncode for line in finish.splitlines()] == [0, 0, 0]
    assert link.accepted == links


def test_sqlalchemy_through_a_lost_link(trusted_jumpbox, link, stack):
    database = stack.enter_context(Postgres())
    [example] = blocks("python.md", "python", {"db.internal:5432": f"127.0.0.1:{database.port}"}, "SQLAlchemy")
    backend = "select pg_backend_pid()"

    def before_and_after_a_cut(code):
        with contextlib.ExitStack() as opened:
            app = run_cell(opened, code)
            opened.callback(app["engine"].dispose)
            before = app["ask"](backend)
            link.cut()
            until(lambda: app["tunnel"].status().reconnects)
            return before, app["ask"](backend)

    assert len(set(before_and_after_a_cut(example))) == 2
    with pytest.raises(sqlalchemy.exc.OperationalError):
        before_and_after_a_cut(example.replace(", pool_pre_ping=True", ""))
    resuming = example.replace(f'{database.port}")', f'{database.port}", resume=True)')
    assert len(set(before_and_after_a_cut(resuming))) == 1


WSGI_APP = """
import os, urllib.request, tunnelkit
address = os.environ.get("TUNNEL_DB_ADDRESS") or tunnelkit.start("jumpbox", "{target}").address
def app(environ, start_response):
    start_response("200 OK", [])
    return [urllib.request.urlopen("http://" + address).read()]
"""


@pytest.mark.parametrize("number", [0, 1], ids=["under run", "with preload"])
def test_prefork_workers_share_one_login(trusted_jumpbox, link, make_target, home, stack, number):
    target, port = f"db={make_target(web).address}", free_port()
    (home / "app.py").write_text(WSGI_APP.format(target=target))
    command = blocks("python.md", "sh", {"db.internal:5432": target}, "Prefork servers")[number]
    variables = {
        "PATH": str(Path(TUNNELKIT).parent) + ":" + os.environ["PATH"],
        "GUNICORN_CMD_ARGS": f"-b 127.0.0.1:{port}",
    }
    server = stack.enter_context(subprocess.Popen(command.split(), env=os.environ | variables))
    stack.callback(server.terminate)
    until(lambda: get(port, "/") == (200, "hello"))
    assert link.accepted == 1


def test_the_notebook_cells_run_inside_an_event_loop(trusted_jumpbox, link, echo, home, stack, cli):
    start, attach = blocks("python.md", "python", {"db.internal:5432": echo.address}, "Notebooks")

    def ping_after(cell):
        async def kernel():
            return run_cell(stack, cell)["address"]

        return exchange(int(asyncio.run(kernel()).rpartition(":")[2]))

    assert ping_after(start) == b"ping"
    (home / "tunnelkit.toml").write_text(f'[tunnels.staging]\ngateway = "jumpbox"\ntargets = "db={echo.address}"')
    assert cli("up", "--detach").returncode == 0
    assert (ping_after(attach), link.accepted) == (b"ping", 2)


def test_a_cluster_through_a_proxy(jumpbox, make_target, home):
    """The stand-in for a driver takes its proxy and its first member from the URI."""
    jumpbox({"mongo-1.internal:27017": make_target(web).address})
    (home / "app").write_text(f"""#!{sys.executable}
import os, urllib.parse
uri = urllib.parse.urlsplit(os.environ["MONGODB_URI"])
proxy = "socks5h://{{proxyHost}}:{{proxyPort}}".format_map(dict(urllib.parse.parse_qsl(uri.query)))
os.execl({need("curl")!r}, "curl", "-sS", "-x", proxy, uri.hostname + ":27017")
""")
    (home / "app").chmod(0o755)
    assert shell(examples("routing", "Through a proxy", "sh")[1]) == "hello"


def test_redis_cluster_with_translated_addresses(jumpbox, stack):
    """The one real member advertises an address where nothing listens, so only the tunnel leads to it."""
    port, advertised = free_port(), free_port()
    options = f"--bind 127.0.0.1 --port {port} --cluster-enabled yes --cluster-port {free_port()}"
    options += f" --cluster-announce-ip 127.0.0.12 --cluster-announce-port {advertised}"
    server = stack.enter_context(subprocess.Popen([need("redis-server"), *options.split()]))
    stack.callback(server.kill)
    member = stack.enter_context(redis.Redis("127.0.0.1", port))
    until(lambda: is_listening(port))
    member.execute_command("CLUSTER", "ADDSLOTSRANGE", 0, 16383)
    until(lambda: b"cluster_state:ok" in member.execute_command("CLUSTER", "INFO"))

    jumpbox({f"127.0.0.{number}:{advertised}": f"127.0.0.1:{port}" for number in (11, 12, 13)})
    [example] = blocks("routing.md", "python", {"10.0.0.": "127.0.0.", "6379": str(advertised)})
    assert run_python(example) == ["b'hello'"]


def test_members_on_loopback_addresses_of_their_own(jumpbox, make_target, home, cli):
    port, members = free_port(), {"kafka-1.internal": make_target(), "kafka-2.internal": make_target()}
    jumpbox({f"{name}:{port}": member.address for name, member in members.items()})
    (home / "tunnelkit.toml").write_text(*blocks("routing.md", "toml", {"9092": str(port)}, "With forwards alone"))
    assert cli("up", "--detach").returncode == 0
    for address, name in map(str.split, blocks("routing.md", "text")[0].splitlines()):
        with socket.create_connection((address, port), PATIENCE) as client:
            client.sendall(b"ping")
            assert (client.recv(4), members[name].total) == (b"ping", 1)


def test_sharing_a_login_and_a_pair_of_gateways(jumpbox, echo, home, cli):
    jumpbox({"db.internal:5432": echo.address})
    (home / "migrate.sh").write_text('#!/bin/sh\necho "migrating $TUNNEL_DB_HOST"')
    (home / "migrate.sh").chmod(0o755)
    for heading, expected in {"A second factor": "migrating 127.0.0.1", "A pair of gateways": "All is well."}.items():
        lines = examples("gateways", heading, "sh")[0].splitlines()
        results = [cli(*shlex.split(line, comments=True)[1:]) for line in lines]
        assert [done.returncode for done in results] == [0, 0]
        assert any(expected in done.stdout for done in results)


def test_the_systemd_unit(jumpbox, echo, home, stack):
    if not shutil.which("systemd-analyze"):
        pytest.skip("systemd-analyze is not installed")
    port = free_port()
    [unit] = blocks("gateways.md", "ini", {"/usr/local/bin/tunnelkit": TUNNELKIT, " 5432:": f" {port}:"})
    (home / "office.service").write_text(unit)
    assert shell(f"XDG_RUNTIME_DIR={home} systemd-analyze --user verify ./office.service 2>&1") == ""

    jumpbox({"db.internal:5432": echo.address})
    systemd = stack.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM))
    systemd.bind(str(home / "notify"))
    systemd.settimeout(PATIENCE)
    arguments = shlex.split(re.search(r"ExecStart=(.*)", unit)[1])[1:]
    stack.enter_context(Running(*arguments, env={"NOTIFY_SOCKET": str(home / "notify")}))
    assert b"READY=1" in systemd.recv(1024)
    assert exchange(port) == b"ping"
