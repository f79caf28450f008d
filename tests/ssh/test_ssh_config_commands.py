"""The commands that the resolver builds: what a real shell makes of them, and what real ssh passes to its own."""

import itertools
import string
import subprocess

import pytest

from tests.lab.programs import need, need_newest_openssh
from tunnelkit.errors import SettingsError
from tunnelkit.ssh.ssh_config.resolver import resolve


@pytest.fixture(autouse=True)
def posix_shell(monkeypatch):
    monkeypatch.setenv("SHELL", "/bin/sh")


def proxy_command(template, user):
    return resolve("h", file="none", user=user, options=[f"ProxyCommand {template}"]).proxy_command


@pytest.mark.parametrize("template", ["%r", "'%r'", '"%r"', "sh -c 'nc %r'"])
@pytest.mark.parametrize("user", ["CORP\\ann", "ann:db7", "a@b.c", "ann#EXT#@tenant", "BUILD01$", "a~1", "अनु", "100%"])
def test_names_that_any_quoting_takes(template, user):
    assert proxy_command(template, user) == template.replace("%r", user)


@pytest.mark.parametrize(
    ("template", "user"), [("x '%r'", "Ann Lee"), ('x "%r@h" y', "o'brien"), ("x --user='%r'", "ann[1]")]
)
def test_names_that_need_quotes(template, user):
    assert proxy_command(template, user) == template.replace("%r", user)


@pytest.mark.parametrize(
    ("template", "user"),
    [
        ("U=%r x", "a b"),
        ("sh -c 'U=%r x'", "a b"),
        ("x 'a'%r'b'", "a b"),
        ("x \\'%r\\'", "a b"),
        ('x "$(y "a"%r"b")"', "a b"),
        ("x '%r'", "a -b"),
        ("x '%r'", "a;b"),
        ("x '%r'", "o'brien"),
        ("x '%r'", "a\\"),
        ("x %r", "\\-a"),
        ("x %r", "#a"),
        ("x %r%h", "a$"),
        ("x $'%r'", "a\\x3bb"),
    ],
)
def test_names_that_are_refused(template, user):
    with pytest.raises(SettingsError, match="to a shell as %r"):
        proxy_command(template, user)


def test_fish_takes_a_backslash_only_in_quotes(monkeypatch):
    monkeypatch.setenv("SHELL", "/usr/bin/fish")
    assert proxy_command("x '%r'", "CORP\\ann")
    with pytest.raises(SettingsError, match="to a shell"):
        proxy_command("x %r", "CORP\\ann")


def test_a_refusal_hides_what_may_be_a_password():
    with pytest.raises(SettingsError, match=r"'ann:\*\*\*'"):
        proxy_command("x %r", "ann:pass;word")


def test_an_alias_cannot_reach_a_script_as_the_known_hosts_name():
    with pytest.raises(SettingsError, match="to a shell as %H"):
        resolve("h", file="none", options=["HostKeyAlias a;b", 'KnownHostsCommand /bin/sh -c "keys %H"'])


@pytest.mark.parametrize("shell", ["sh", "bash"])
def test_every_accepted_name_stays_one_argument(shell, tmp_path):
    """Each character is tried at the start, middle and end of a name, and after a backslash."""
    (tmp_path / "axb").touch()  # A wildcard would match this.
    templates = ["show %r end", "show '%r' end", 'show "%r" end', "eval 'show %r end'", "eval \"show '%r' end\""]
    forms = ["{}b", "a{}b", "a{}", "a\\{}b"]
    commands = []
    expected = []
    for template, form, character in itertools.product(templates, forms, string.punctuation + " "):
        name = form.format(character)
        try:
            commands.append(proxy_command(template, name))
        except SettingsError:
            continue
        expected.append(f"2 {name} end".replace("\\", ""))
    script = "\n".join(["show() { printf '%s\\n' \"$# $*\"; }", *commands])
    done = subprocess.run([need(shell), "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert (done.stdout.replace("\\", "").splitlines(), done.stderr) == (expected, "")


@pytest.mark.parametrize("find", [need, need_newest_openssh], ids=["system", "newest"])
def test_known_hosts_command_gets_the_arguments_that_ssh_gives(find, tmp_path, monkeypatch):
    """`ssh -G` does not expand this keyword. ssh runs it once it has a banner, so a proxy that prints one is enough."""
    monkeypatch.setenv("OTHER", "one %h")
    program = tmp_path / "keys %h"
    program.write_text(f'#!/bin/sh\nprintf "%s\\n" "$0" "$@" > {tmp_path}/seen\nexit 1\n')
    program.chmod(0o700)
    config = tmp_path / "config"
    config.write_text(
        "HostName Real\nUser CORP\\ann\nProxyCommand sh -c 'echo SSH-2.0-stub; cat > /dev/null'\n"
        f'KnownHostsCommand "{program}" %I %H %t %K %f "%h %p" %n,%r,%k,%u %%H ${{OTHER}} a\\ b \'\' $OTHER ~ # c\n'
    )
    subprocess.run([find("ssh"), "-N", "-F", config, "h"], stdin=subprocess.DEVNULL, capture_output=True, timeout=30)
    command = resolve("h", file=str(config)).known_hosts_command
    ours = command.arguments(reason="ORDER", host="real", key_type="", key_base64="", fingerprint="")
    assert ours == (tmp_path / "seen").read_text().splitlines()
    assert command.arguments(reason="I", host="H", key_type="t", key_base64="K", fingerprint="f")[1:6] == list("IHtKf")
