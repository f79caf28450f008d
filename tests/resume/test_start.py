"""Starting the far end: where it cannot be done, and on gateways that are not like ours."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

import tunnelkit
from tests.lab import command
from tests.lab.processes import started_with, visible
from tests.lab.programs import TOOLS, missing, need, need_newest_openssh
from tests.lab.ssh import script
from tests.lab.sshd import Sshd
from tests.lab.target import dial, exchange
from tests.lab.waiting import until
from tunnelkit.resume import resumer


def reconfigured(server, **variables):
    server.environment |= variables
    server.restart()
    return server


@pytest.mark.parametrize("newest", [False, True], ids=["system", "newest"])
@pytest.mark.parametrize(
    "limit",
    [
        "PermitOpen localhost:1",
        "DisableForwarding yes",
        "AllowTcpForwarding no",
        "AllowStreamLocalForwarding no",
        'permitopen="localhost:1"',
        "no-port-forwarding",
    ],
)
def test_it_never_gets_round_a_limit_on_forwarding_and_leaves_nothing(make_sshd, home, limit, newest):
    server = make_sshd(*[limit] * (" " in limit), program=need_newest_openssh("sshd") if newest else None)
    if " " not in limit:
        server.authorized_keys.write_text(f"{limit} {server.authorized_keys.read_text()}")
    reconfigured(server, TMPDIR=home)
    with pytest.raises(tunnelkit.TargetError, match=r"Cannot use `resume`.*does not say why.*PermitOpen") as caught:
        tunnelkit.start(server.address, "localhost:1", resume=True, **server.settings)
    assert caught.value.exit_code == 14 and os.listdir(home) == []
    until(lambda: not started_with(server.folder))


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("MaxSessions 0", "refuses to open a session"),
        ("ForceCommand echo Only forwarding here; exit 1", r"status 1.*It said: Only forwarding here.*forced command"),
        ("ForceCommand cat > $HOME/heard", r"had not started after 1 s.*forced command"),
        ('ForceCommand echo "$SSH_ORIGINAL_COMMAND"', "python3 never ran"),
        ("SetEnv PATH=/nowhere", "no python3"),
    ],
)
def test_where_python_cannot_be_run_the_start_fails_with_the_cause(make_sshd, line, cause):
    server = make_sshd(line)
    with pytest.raises(tunnelkit.TargetError, match=cause):
        tunnelkit.start(server.address, resume=True, target_timeout=1 if "cat" in line else 10, **server.settings)
    until(lambda: not started_with(server.folder))
    assert "cat" not in line or (server.folder / "heard").read_text() == ""


def test_an_old_python_is_named(make_sshd, home):
    script(home / "python3", "echo :tunnelkit python:3:6; /bin/cat")
    server = reconfigured(make_sshd(), PATH=home)
    with pytest.raises(tunnelkit.TargetError, match=r"Its python3 is 3\.6"):
        tunnelkit.start(server.address, resume=True, **server.settings)


@pytest.mark.parametrize("name", ["python", "python3.12"])
def test_a_python_by_another_name_is_found(make_sshd, home, echo, name):
    script(home / name, f'exec {sys.executable} "$@"')
    server = reconfigured(make_sshd(), PATH=home)
    with command.Running("open", server.address, echo.address, "--resume", "--json", *server.flags) as process:
        assert exchange(process.ready()["forwards"][0]["port"]) == b"ping" and server.far_ends


def test_a_start_that_fails_for_another_cause_leaves_no_far_end(make_sshd, echo):
    server = make_sshd()
    with pytest.raises(tunnelkit.ListenError):
        tunnelkit.start(server.address, resume=True, reverse=f"/nowhere/x:{echo.address}", **server.settings)
    until(lambda: not started_with(server.folder))


@pytest.mark.parametrize("shell", ["sh", "tcsh", "fish"])
def test_chatter_another_shell_and_a_useless_tmpdir_do_no_harm(make_sshd, echo, shell):
    chatter = "yes welcome | head -c 300000; echo warning >&2; printf 'no newline'"
    server = make_sshd(f'ForceCommand {chatter}; exec {need(shell)} -c "$SSH_ORIGINAL_COMMAND"')
    reconfigured(server, TMPDIR="/nowhere", PYTHONPATH="/nowhere", PYTHONHOME="/nowhere")
    with tunnelkit.open(server.address, echo.address, resume=True, **server.settings) as tunnel:
        assert exchange(tunnel.port) == b"ping"


def test_the_token_is_in_no_process_list_and_no_log(make_sshd, caplog, monkeypatch):
    caplog.set_level(1)
    token, server = b"MARKER".ljust(32, b"."), make_sshd("LogLevel DEBUG3")
    monkeypatch.setattr(resumer.secrets, "token_bytes", lambda size: token)
    with tunnelkit.open(server.address, resume=True, **server.settings):
        seen = visible(*server.far_ends) + caplog.text + server.log.read_text()
    assert "MARKER" not in seen and token.hex() not in seen


def test_doctor_checks_it(sshd, make_sshd, echo):
    for server, is_well in ((sshd, True), (make_sshd("PermitOpen localhost:1"), False)):
        done = command.tunnelkit("doctor", server.address, echo.address, "--resume", "--json", *server.flags)
        steps = {step["step"]: step["ok"] for step in json.loads(done.stdout)["steps"]}
        assert (steps["login"], steps["resume"], done.returncode) == (True, is_well, 0 if is_well else 14)


@pytest.mark.parametrize("version", ["python-3.8", "python"])
def test_the_oldest_and_the_newest_python_as_an_ordinary_user_through_a_jump_host(
    sshd, make_link, echo, stack, home, version
):
    python = TOOLS / version / "bin" / "python3"
    if not python.exists():
        missing(version, "micromamba and run tests/run")
    folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
    folder.chmod(0o777)
    # Root's sshd runs commands as nobody, and still opens the socket. An ordinary user's has only that user.
    demote = f"{need('setpriv')} --reuid nobody --regid nogroup --clear-groups " if os.geteuid() == 0 else ""
    if subprocess.run(f"{demote}{python} -c 'import json'", shell=True).returncode:  # The checkout is closed to others.
        python = shutil.copytree(TOOLS / version, folder / "python", symlinks=True) / "bin" / "python3"
    script(folder / "python3", f'exec {demote}{python} "$@"')
    gateway = reconfigured(stack.enter_context(Sshd(folder / "sshd")), PATH=f"{folder}:/usr/bin:/bin", TMPDIR=folder)
    jump = make_link(sshd)
    settings = {"key": [sshd.key, gateway.key], "known_hosts": [sshd.known_hosts, gateway.known_hosts]}
    settings |= {"ssh_config": "none", "jump": jump.address, "resume": True}
    with tunnelkit.open(gateway.address, f"localhost:{echo.port}", **settings) as tunnel, dial(tunnel.port) as sock:
        (socket_folder,) = folder.glob("tunnelkit-*")
        assert socket_folder.stat().st_uid != 0
        for _ in range(2):
            sock.sendall(data := os.urandom(100_000))
            jump.cut()
            assert sock.makefile("rb").read(len(data)) == data
        assert exchange(tunnel.port, bytes(1 << 20)) == bytes(1 << 20)
        until(lambda: tunnel.status().ready)
    until(lambda: not socket_folder.exists())


def test_a_python_that_hangs_up_at_once_is_no_bug_of_ours(make_sshd, home):
    script(home / "python3", "echo :tunnelkit python:3:12")
    server = reconfigured(make_sshd(), PATH=home)
    with pytest.raises(tunnelkit.TargetError, match="did not start"):
        tunnelkit.start(server.address, resume=True, **server.settings)
