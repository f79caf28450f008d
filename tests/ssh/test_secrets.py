"""Marker secrets are in no output, log, repr or exception, however things go wrong."""

import base64
import logging
import traceback

import pytest

import tunnelkit
from tests.lab import command
from tests.lab.engine import started
from tests.lab.sshd import make_key

PASSWORD, PASSPHRASE, CODE = "MARKER-password", "MARKER-passphrase", "MARKER-code"


@pytest.fixture
def key(home):
    return make_key(home / "id", "ed25519", "-N", PASSPHRASE, "-a", "1").read_text()


def assert_clean(text, *keys):
    assert "MARKER" not in text
    for key in keys:
        for form in ("".join(key.splitlines()[1:-1]), base64.b64encode(key.encode()).decode()):
            assert not any(form[start : start + 20] in text for start in range(len(form) - 20))


def everything_in(error):
    """With the causes that a traceback would leave out."""
    linked = [other for other in (error.__cause__, error.__context__) if other]
    return "".join([*traceback.format_exception(error), repr(error), repr(vars(error)), *map(everything_in, linked)])


async def test_the_library_shows_none(sshd, make_quiz, connect, key, caplog):
    caplog.set_level(1)
    caplog.set_level(logging.DEBUG, "asyncssh")
    quiz, body, seen = make_quiz("right", [{"Code:": "right"}]), "".join(key.splitlines()[1:-1]), []
    keys = [key, key[:200], key[40:], key[:107] + key[178:], body, body[50:], base64.b64encode(key.encode())[:-9]]
    cases = [(sshd, {"key": text, "key_passphrase": PASSPHRASE}) for text in keys] + [
        (sshd, {"key": key}),
        (sshd, {"key": key, "key_passphrase": "MARKER-wrong\udcff"}),
        (sshd, {"key": key, "on_prompt": lambda prompt: "MARKER-typed"}),
        *((sshd, {name: key}) for name in ("known_hosts", "host_key", "ssh_config", "ssh_option", "user", "jump")),
        (sshd, {"forward_agent": True, "forward_agent_keys": key}),
        (sshd, {"gateway": f"me:{PASSWORD}@127.0.0.1:{sshd.port}"}),
        (quiz, {"password": PASSWORD, "on_prompt": lambda prompt: CODE}),
        (quiz, {"password": PASSWORD + "\udcff"}),
        (quiz, {"password": PASSWORD + "\0"}),
    ]
    for server, settings in cases:
        with pytest.raises(tunnelkit.TunnelError) as caught:
            await connect(server, **settings)
        seen.append(everything_in(caught.value))

    quiz.password = PASSWORD
    settings = quiz.settings | {"key": key, "key_passphrase": PASSPHRASE, "password": PASSWORD}
    async with (opening := tunnelkit.open(quiz.address, on_event=seen.append, **settings)) as tunnel:
        seen += [tunnel.status(), vars(opening), vars(tunnel)]
    async with started(quiz.address, **settings) as engine:
        seen += [vars(part) for part in (engine, engine.plan, engine.plan.settings, *engine.pool.links)]
    assert_clean(repr(seen) + caplog.text, key)


@pytest.mark.parametrize("arguments", [["open", "127.0.0.1:9"], ["doctor"], ["doctor", "--json"]], ids=" ".join)
def test_the_command_shows_none_with_tracebacks_on(make_quiz, key, arguments):
    quiz = make_quiz("right")
    env = {"TUNNELKIT_KEY": key, "TUNNELKIT_KEY_PASSPHRASE": PASSPHRASE, "TUNNELKIT_PASSWORD": PASSWORD}
    done = command.tunnelkit(arguments[0], quiz.address, *arguments[1:], *quiz.flags, "-vv", env=env)
    assert (done.returncode, quiz.heard) == (12, [PASSWORD])
    assert arguments[0] == "doctor" or "Traceback" in done.stderr
    assert_clean(done.stdout + done.stderr, key)
