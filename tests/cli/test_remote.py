import signal
import subprocess

from tests.lab.agent import Agent
from tests.lab.command import TUNNELKIT, Running, tunnelkit


def remote(sshd, *words, **options):
    return tunnelkit("remote", sshd.address, *sshd.flags, *words, **options)


def in_shell(sshd, command, redirection):
    words = [TUNNELKIT, "remote", sshd.address, *sshd.flags, "--", command]
    script = f'"$@" {redirection}; exit $PIPESTATUS'
    return subprocess.run(["bash", "-c", script, "bash", *words], input="", capture_output=True, text=True, timeout=60)


def test_stdin_status_and_one_huge_line_are_passed_on(sshd):
    data = b"\xff\0x" * 1_000_000
    done = remote(sshd, "--", "cat; echo err >&2; exit 2", input=data)
    assert (done.returncode, done.stdout == data, done.stderr) == (2, True, b"err\n")


def test_several_words_are_quoted_and_the_agent_is_forwarded(sshd):
    with Agent(sshd.key) as agent:
        words = ["sh", "-c", 'ssh-add -l; echo "$@"', "sh", "a  b", "$HOME", "--", "-v"]
        done = remote(sshd, "-A", "--", *words, env={"SSH_AUTH_SOCK": agent.path})
        assert done.stdout == agent.add("-l") + "a  b $HOME -- -v\n"


def test_its_own_failures_are_125(sshd, home):
    done = remote(sshd, "uptime")
    assert done.returncode == 125 and "after --" in done.stderr
    done = tunnelkit("remote", sshd.address, "-F", "none", "--", "true")
    assert done.returncode == 125 and "tunnelkit trust" in done.stderr


def test_output_is_streamed_and_a_lost_link_is_125(sshd, link):
    with Running("remote", link.address, *sshd.flags, "--", "while printf .; do sleep 0.05; done") as command:
        assert command.stdout.read(1) == "."
        link.cut()
        assert command.wait(30) == 125
        assert "was lost" in command.log


def test_a_signal_ends_it_as_in_a_shell(sshd):
    with Running("remote", sshd.address, *sshd.flags, "--", "while printf .; do sleep 0.05; done") as command:
        assert command.stdout.read(1) == "."
        command.send_signal(signal.SIGINT)
        assert (command.wait(30), command.log) == (130, "")


def test_closed_and_full_streams(sshd):
    done = in_shell(sshd, "cat; yes", "<&- | head -1")
    assert (done.returncode, done.stdout, done.stderr) == (141, "y\n", "")
    done = in_shell(sshd, "echo x", ">/dev/full")
    assert done.returncode == 125 and "No space left" in done.stderr
