"""Questions on a real terminal."""

import subprocess

from tests.lab.command import TUNNELKIT
from tests.lab.keyboard import Keyboard
from tests.lab.keys import fingerprint
from tests.lab.quiz import Quiz
from tests.lab.sshd import make_key, public


def test_host_key_passphrase_password_and_code_are_asked_for_and_secrets_are_hidden(home):
    key = make_key(home / "id", "ed25519", "-N", "secret-phrase", "-a", "1")
    with (
        Quiz(rounds=[{"Password:": "secret-word"}, {"Code:": "secret-code"}], key=key) as quiz,
        Keyboard(TUNNELKIT, "remote", quiz.address, "-F", "none", "-i", key, "--", "true") as terminal,
    ):
        terminal.answer("Passphrase for the key", "secret-phrase\n")
        terminal.answer(quiz.host_key.get_fingerprint(), "yes\n")
        terminal.answer("Password:", "secret-word\n")
        terminal.answer("Code:", "secret-code\n")
        assert terminal.wait() == 0
        assert "secret" not in terminal.screen and "in\r\n" in terminal.screen and terminal.echoes
    assert (home / ".ssh/known_hosts").exists()


def test_a_question_leaves_piped_stdin_to_the_command(sshd):
    arguments = ["remote", sshd.address, "-F", "none", "-i", sshd.key, "--", "tr a-z A-Z"]
    with Keyboard(TUNNELKIT, *arguments, stdin=subprocess.PIPE) as terminal:
        terminal.process.stdin.write(b"piped\n")
        terminal.process.stdin.close()
        terminal.answer("Trust it?", fingerprint(sshd.host_key) + "\n")
        assert terminal.wait() == 0 and "PIPED" in terminal.screen


def test_trust_records_on_yes_only(sshd, home):
    for answer, status in (("no\n", 11), ("yes\n", 0)):
        assert not (home / ".ssh/known_hosts").exists()
        with Keyboard(TUNNELKIT, "trust", sshd.address, "-F", "none") as terminal:
            terminal.answer("Trust it?", answer)
            assert terminal.wait() == status
    assert public(sshd.host_key) in (home / ".ssh/known_hosts").read_text()


def test_ctrl_c_at_a_hidden_prompt_gives_the_terminal_back():
    for command in ("doctor", "open"):
        with Quiz("right") as quiz, Keyboard(TUNNELKIT, command, quiz.address, "127.0.0.1:9", *quiz.flags) as terminal:
            terminal.answer("Password for", "\x03")
            assert terminal.wait() == 130
            assert terminal.echoes and "Traceback" not in terminal.screen


def test_a_question_that_was_given_up_does_not_steal_the_next_answer():
    with (
        Quiz("right") as quiz,
        Keyboard(TUNNELKIT, "remote", quiz.address, *quiz.flags, "--connect-retries", "1", "--", "true") as terminal,
    ):
        terminal.answer("Password for", "")
        quiz.cut()
        terminal.answer("Password for", "right\n")
        assert terminal.wait() == 0
