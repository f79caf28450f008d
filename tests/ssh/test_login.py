"""Passwords and keyboard-interactive, and what becomes of them on a reconnect."""

import asyncio

import pytest

import tunnelkit
from tests.lab.manual import blocks
from tests.lab.sshd import make_key
from tests.lab.waiting import eventually
from tunnelkit import AuthError


async def test_a_given_password_serves_both_methods_and_every_reconnect(make_quiz):
    for quiz in (make_quiz("pässword"), make_quiz(rounds=[{}, {"Password:": "pässword"}])):
        async with tunnelkit.open(quiz.address, password="pässword", **quiz.settings) as tunnel:
            quiz.cut()
            await eventually(lambda: tunnel.status().reconnects)
        assert quiz.heard == ["pässword"] * 2


async def test_a_wrong_given_password_is_sent_once(make_quiz, connect):
    quiz, asked = make_quiz("right", [{"Password:": "right"}]), []
    with pytest.raises(AuthError, match="Offered: a password"):
        await connect(quiz, password="wrong", connect_retries=3, on_prompt=asked.append)
    assert (quiz.heard, asked) == (["wrong"], [])


async def test_a_password_rejected_on_a_reconnect_fails_the_tunnel(make_quiz):
    quiz = make_quiz("old")
    async with tunnelkit.open(quiz.address, password="old", **quiz.settings) as tunnel:
        quiz.password = "new"
        quiz.cut()
        with pytest.raises(AuthError):
            await tunnel.wait()
    assert quiz.heard == ["old", "old"]


async def test_a_typed_password_gets_three_tries_and_is_remembered(make_quiz, connect):
    quiz, answers = make_quiz("right"), ["right", "b", "a"]
    async with tunnelkit.open(quiz.address, on_prompt=lambda prompt: answers.pop(), **quiz.settings) as tunnel:
        quiz.cut()
        await eventually(lambda: tunnel.status().reconnects)
    with pytest.raises(AuthError):
        await connect(quiz, on_prompt=lambda prompt: "c")
    assert quiz.heard == ["a", "b", "right", "right", "c", "c", "c"]


async def test_with_nobody_to_ask_the_error_says_what_was_wanted(make_quiz, connect):
    with pytest.raises(AuthError, match=r"wants a password.*TUNNELKIT_PASSWORD"):
        await connect(make_quiz("right"))
    quiz = make_quiz(rounds=[{"One-time password:": "1"}])
    with pytest.raises(AuthError, match=r"'One-time password:'.*nobody could be asked"):
        await connect(quiz, password="not a code")
    assert quiz.heard == []


@pytest.mark.parametrize("first_factor", ["key", "password", "password in the same round"])
async def test_a_code_is_asked_for_afresh_and_never_replayed(make_quiz, home, first_factor):
    code, codes = {"Verification code:": "111"}, [None, "222", "111"]
    if first_factor == "key":
        quiz = make_quiz(rounds=[code], key=make_key(home / "id"))
    elif first_factor == "password":
        quiz = make_quiz(rounds=[{"Password:": "pw"}, code])
    else:
        quiz = make_quiz(rounds=[code := {"Password:": "pw"} | code])
    settings = quiz.settings | {"key": quiz.key, "password": "pw"}
    async with tunnelkit.open(quiz.address, on_prompt=lambda prompt: codes.pop(), **settings) as tunnel:
        code["Verification code:"] = "222"
        quiz.cut()
        await eventually(lambda: tunnel.status().reconnects)
        quiz.cut()
        with pytest.raises(AuthError, match="nobody could be asked"):
            await tunnel.wait()
    assert [secret for secret in quiz.heard if secret != "pw"] == ["111", "222"]


async def test_a_mistyped_code_is_asked_for_again_after_a_given_password(make_quiz, connect):
    quiz, codes = make_quiz(rounds=[{"Password:": "pw"}, {"Code:": "2"}]), ["2", "1"]
    assert await connect(quiz, password="pw", on_prompt=lambda prompt: codes.pop())
    assert quiz.heard == ["pw", "1", "pw", "2"]


async def test_a_password_that_a_challenge_could_not_use_is_still_tried(make_quiz, connect):
    assert await connect(make_quiz("pw", [{"Password:": "pw", "Code:": "1"}]), password="pw")


async def test_the_connect_timeout_stops_at_a_prompt(make_quiz, connect):
    async def slow(prompt):
        # An hour passes on the loop's clock.
        loop = asyncio.get_running_loop()
        loop.time = lambda now=loop.time: now() + 3600
        await asyncio.sleep(0.01)
        return "right"

    assert await connect(make_quiz("right"), on_prompt=slow)


async def test_a_question_cannot_drive_the_terminal(make_quiz, connect):
    prompts = []
    quiz = make_quiz(rounds=[{"\x1b[2JCode:": "1"}])
    assert await connect(quiz, on_prompt=lambda prompt: prompts.append(prompt) or "1")
    assert [(p.kind, p.text, p.echo) for p in prompts] == [("challenge", "(quiz@127.0.0.1) [2JCode: ", False)]


async def test_a_method_switched_off_in_ssh_config_is_not_tried(make_quiz, connect):
    quiz = make_quiz("right")
    with pytest.raises(AuthError):
        await connect(quiz, password="right", ssh_option="PreferredAuthentications=publickey")
    assert quiz.heard == []


async def test_sshd_may_ask_for_two_keys(make_sshd, connect, home):
    server, second = make_sshd("AuthenticationMethods publickey,publickey"), make_key(home / "second")
    server.authorized_keys.write_text(server.authorized_keys.read_text() + (home / "second.pub").read_text())
    assert await connect(server, key=[server.key, second])


def test_the_example_in_the_docs_runs(make_quiz, monkeypatch, capsys):
    quiz = make_quiz("right")
    monkeypatch.setattr("getpass.getpass", lambda text: "right")
    monkeypatch.setattr("builtins.input", lambda text: "yes")
    monkeypatch.setenv("TUNNELKIT_SSH_CONFIG", "none")
    (example,) = blocks("login.md", "python")
    exec(example.replace("jumpbox", quiz.address), {})
    assert capsys.readouterr().out.startswith("127.0.0.1:") and quiz.heard == ["right"]
