"""Logins that wait for a person: what is shown, which clock runs, and that nobody gets push after push."""

import asyncio
import logging
import threading

import pytest
from hypothesis import given
from hypothesis import strategies as st

import tunnelkit
from tests.lab import command
from tests.lab.named import own_folder  # noqa: F401
from tests.lab.ssh import both_get_in, script, ssh, write_config
from tests.lab.target import Target, deaf
from tests.lab.waiting import eventually
from tunnelkit import AuthError, GatewayError
from tunnelkit.ssh import pace
from tunnelkit.ssh.login import approval, keyring
from tunnelkit.ssh.login.login import Login
from tunnelkit.ssh.notices import MAX_LINES, safe_lines

LINK = "To authenticate, visit: https://login.example.com/a/1f2e"


@pytest.fixture
def impatient(monkeypatch):
    """A wait of a fifth of a second counts as a long one."""
    monkeypatch.setattr(approval, "LONG_WAIT", 0.2)


def after(seconds, text=None):
    async def approve(say):
        if text:
            say(text)
        await asyncio.sleep(seconds)
        return True

    return approve


@pytest.mark.parametrize("flags", [[], ["--detach"]], ids=["foreground", "detached"])
def test_a_sign_in_link_is_shown_before_the_login_is_approved(make_quiz, home, flags):
    clicked = threading.Event()

    async def approve(say):
        say(LINK)
        await eventually(clicked.is_set)
        return True

    config = write_config(home, make_quiz(approve=approve).trusted_in(home))
    with command.Running("open", "box", "db:1", "-F", config, "--json", *flags) as running:
        running.wait_for_log(f"box says: {LINK}")
        running.wait_for_log("Waiting up to 120 s for gateway")
        clicked.set()
        assert running.ready()["state"] == "up"
    assert LINK in ssh("-F", config, "box", "true").stderr


def test_a_push_may_take_longer_than_the_connect_timeout(make_quiz, home):
    quiz = make_quiz(push="Pushed a login request to your device", approve=after(2.5)).trusted_in(home)
    said = both_get_in(write_config(home, quiz, "ConnectTimeout 2"))
    assert said.count("Pushed a login request") == 1 and "may want an approval" in said


async def test_a_verdict_that_never_comes_ends_at_the_login_timeout(make_quiz, connect):
    with pytest.raises(GatewayError, match=r"(?s)after 0.5 s, waiting for .* accept the login.*raise login_timeout"):
        await connect(make_quiz(approve=after(60)), login_timeout=0.5)


async def test_a_silent_address_does_not_get_the_login_timeout(sshd, connect, make_target):
    with pytest.raises(GatewayError, match=r"stayed silent: timed out after 0\.3 s"):
        await connect(sshd, make_target(deaf).address, connect_timeout=0.3)


async def test_a_notice_is_an_event_and_is_repeated_only_if_it_has_changed(make_quiz):
    events, texts = [], ["Second link", "First link", "First link"]
    quiz = make_quiz(approve=lambda say: after(0, texts.pop())(say))
    async with tunnelkit.open(quiz.address, on_event=events.append, **quiz.settings) as tunnel:
        for count in (1, 2):
            quiz.cut()
            await eventually(lambda: tunnel.status().reconnects == count)  # noqa: B023
    assert [event.message for event in events if event.kind == "notice"] == ["First link", "Second link"]


async def test_sshds_banner_is_a_notice(make_sshd, connect, home):
    (home / "banner").write_text("Authorised use only.\n  Be nice.\n")
    events = []
    assert await connect(make_sshd(f"Banner {home}/banner"), on_event=events.append)
    assert [event.message for event in events if event.kind == "notice"] == ["Authorised use only.\n  Be nice."]


async def test_a_server_can_neither_move_the_cursor_nor_forge_a_log_line(make_quiz, connect, caplog):
    caplog.set_level(logging.INFO, "tunnelkit")
    text = "\x1b[2J\x1b]0;title\x07a\rerror: forged\nerror: forged\x85b\u2028c\x9b1A\x08\u202e" + "\nmore" * 1000
    assert await connect(make_quiz(approve=after(0, text)))
    lines = [record.getMessage() for record in caplog.records if record.name == "tunnelkit.notice"]
    assert len(lines) == MAX_LINES and lines[:2] == ["127.0.0.1 says: a", "127.0.0.1 says: error: forged"]
    assert all(line.startswith("127.0.0.1 says: ") and line.isprintable() for line in lines)


@pytest.mark.no_cover
@given(st.text())
def test_any_text_gives_printable_lines(text):
    assert all(line.isprintable() and line.strip() for line in safe_lines(text))


@pytest.mark.parametrize("how", ["push", "link", "nothing said"])
@pytest.mark.parametrize("answer", ["refused", "ignored"])
async def test_an_approval_that_does_not_come_is_not_asked_for_again(make_quiz, impatient, how, answer):
    requests = []

    async def approve(say):
        requests.append(how)
        if how == "link":
            say(f"{LINK}{len(requests)}")
        await asyncio.sleep(60 if answer == "ignored" and len(requests) > 1 else 1)
        return len(requests) == 1

    quiz = make_quiz(approve=approve, push="Pushed" if how == "push" else None)
    async with tunnelkit.open(quiz.address, login_timeout=2.5, **quiz.settings) as tunnel:
        quiz.cut()
        with pytest.raises(AuthError if answer == "refused" else GatewayError, match="not tried again"):
            await tunnel.wait()
    assert len(requests) == 2


async def test_retries_at_the_start_do_not_repeat_a_push(make_quiz, connect):
    quiz = make_quiz(push="Pushed", approve=after(60))
    with pytest.raises(GatewayError, match="not tried again"):
        await connect(quiz, login_timeout=0.5, connect_retries=5)
    assert len(quiz.users) == 1


async def test_an_unknown_server_that_hangs_with_no_sign_of_a_person_is_tried_once_more(make_quiz, connect):
    quiz = make_quiz(approve=after(60))
    with pytest.raises(GatewayError, match="raise login_timeout"):
        await connect(quiz, login_timeout=0.5, connect_retries=5)
    assert len(quiz.users) == 2


async def test_a_server_that_has_let_a_key_straight_in_is_tried_until_it_answers(make_quiz, monkeypatch):
    monkeypatch.setattr(pace, "WAITS", (0.1,))
    delays = [0, 60, 60, 0]
    quiz = make_quiz(approve=lambda say: after(delays.pop())(say))
    async with tunnelkit.open(quiz.address, login_timeout=1, **quiz.settings) as tunnel:
        quiz.cut()
        await eventually(lambda: tunnel.status().reconnects)
    assert not delays


async def test_a_link_that_freezes_in_mid_login_is_given_up_like_a_dead_address(sshd, link, monkeypatch, caplog):
    monkeypatch.setattr(pace, "WAITS", (0.1,))
    next_key, logins = Login.next_key, []

    async def freeze_twice(login):
        logins.append(login)
        if len(logins) <= 2:
            link.freeze(only_open=True)
        return await next_key(login)

    async with tunnelkit.open(link.address, connect_timeout=1, **sshd.settings) as tunnel:
        monkeypatch.setattr(Login, "next_key", freeze_twice)
        link.cut()
        await eventually(lambda: tunnel.status().reconnects)
    assert len(logins) == 3 and "stopped answering during the login" in caplog.text


def slow_agent(agent, path, seconds):
    """Passes each request on after a while, as an agent does that asks its owner."""

    async def serve(reader, writer):
        from_agent, to_agent = await asyncio.open_unix_connection(agent.path)
        try:
            while size := await reader.readexactly(4):
                request = await reader.readexactly(int.from_bytes(size))
                await asyncio.sleep(seconds if request == b"\x0b" else 0)
                to_agent.write(size + request)
                size = await from_agent.readexactly(4)
                writer.write(size + await from_agent.readexactly(int.from_bytes(size)))
        finally:
            to_agent.close()

    return Target(serve, path=path)


def test_an_agent_may_ask_its_owner_before_it_lists_keys(sshd, make_agent, home, stack):
    slow = stack.enter_context(slow_agent(make_agent(sshd.key), home / "slow", keyring.AGENT_TIMEOUT + 1))
    said = both_get_in(write_config(home, sshd, f"IdentityAgent {slow.path}", "ConnectTimeout 2"))
    assert "for the ssh-agent or a token to answer" in said


async def test_a_signature_that_was_declined_is_not_asked_for_again(sshd, link, make_agent, home, monkeypatch):
    asked = home / "asked"
    monkeypatch.setenv("SSH_ASKPASS", str(script(home / "confirm", f"echo >> {asked}; test $(wc -l < {asked}) = 1")))
    monkeypatch.setenv("SSH_ASKPASS_REQUIRE", "force")
    make_agent().add("-c", sshd.key)
    monkeypatch.delenv("SSH_ASKPASS")
    async with tunnelkit.open(link.address, **sshd.settings | {"key": None}) as tunnel:
        link.cut()
        with pytest.raises(AuthError, match="refused to sign"):
            await tunnel.wait()
    assert asked.read_text() == "\n\n"
