"""A tunnelkit.toml that somebody else may have written: whose it must be, and what it may cost to parse."""

import os
import resource
import tomllib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.lab.command import tunnelkit
from tunnelkit.config import document, file
from tunnelkit.errors import SettingsError

STRANGER = 54321
needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a file to another user")


@pytest.fixture
def project(home, monkeypatch):
    """A repository whose tunnelkit.toml leads, through two links and a linked folder, to a file with a ProxyCommand."""
    for folder in (".git", "below", "real"):
        (home / folder).mkdir()
    (home / "real/file").write_text(f"[tunnels.db]\ngateway = 'gw'\nssh_option = 'ProxyCommand=touch {home}/ran'\n")
    (home / "folder").symlink_to("real")
    (home / "middle").symlink_to("folder/file")
    (home / "tunnelkit.toml").symlink_to("middle")
    monkeypatch.chdir(home)
    return home


@needs_root
@pytest.mark.parametrize("part", ["tunnelkit.toml", "middle", "folder", "real/file"])
@pytest.mark.parametrize("folder", [".", "below"])
def test_no_stranger_has_a_say_in_a_file_that_was_found(project, monkeypatch, part, folder):
    monkeypatch.chdir(folder)
    assert list(file.read_file(None)) == ["db"]
    os.lchown(project / part, STRANGER, -1)
    with pytest.raises(SettingsError, match=r"not known to be your own file or root's.* -f "):
        file.read_file(None)
    assert document.entry_names() == []
    monkeypatch.setattr(os, "geteuid", lambda: STRANGER)  # To that user, every part is their own or root's.
    assert list(file.read_file(None)) == ["db"]


@needs_root
def test_the_command_runs_a_strangers_file_only_if_it_is_named(project):
    os.chown(project / "real/file", STRANGER, -1)
    for command in (["up"], ["run", "@db", "--", "true"], ["doctor"]):
        done = tunnelkit(*command)
        assert done.returncode == (125 if "run" in command else 2) and "-f" in done.stderr
    assert not (project / "ran").exists()
    assert tunnelkit("up", "-f", "tunnelkit.toml").returncode == 10
    assert (project / "ran").exists()


@needs_root
def test_a_file_that_appears_after_the_search_is_checked_too(project, monkeypatch):
    os.chown(project / "real/file", STRANGER, -1)
    monkeypatch.setattr(document, "find_file", lambda given: None)
    with pytest.raises(SettingsError, match="not known to be your own"):
        file.read_file(None)


@pytest.mark.parametrize("leads_to", ["nowhere", "tunnelkit.toml"])
def test_a_broken_link_is_an_error(project, leads_to):
    (project / "middle").unlink()
    (project / "middle").symlink_to(leads_to)
    with pytest.raises(SettingsError, match=r"Cannot read tunnelkit\.toml"):
        file.read_file(None)


COSTLY = {
    "key": "a" + ".a" * 50_000 + " = 1",
    "header": "[a" + ".a" * 50_000 + "]",
    "list of tables": "[[a" + " . a" * 50_000 + "]]",
    "quoted parts": "a" + """."=".'#'."\\",".''""" * 20_000 + " = 1",
    "inline table": 'x = {b = """\n"""", a' + ".a" * 50_000 + " = 1}",
    "many tables": "".join(f"[t{number}{'.a' * 14}]\n" for number in range(25_000)),
}


@pytest.mark.parametrize("kind", COSTLY)
def test_costly_toml_is_refused_before_it_is_parsed(home, monkeypatch, kind):
    (home / "f").write_text(COSTLY[kind])
    monkeypatch.delattr(tomllib, "loads")
    with pytest.raises(SettingsError, match=r"more than (16 dotted parts|100000 keys)"):
        file.read_file(str(home / "f"))


def test_the_command_refuses_costly_toml_in_little_memory(home):
    (home / "tunnelkit.toml").write_text("\n" + COSTLY["key"])
    done = tunnelkit("up", cwd=home, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_DATA, (2**29, 2**29)))
    assert done.returncode == 2 and "line 2 has a key" in done.stderr


pieces = st.lists(st.sampled_from(["'", '"', "\\", "\\\\", '\\"', "#", "\n", ".a" * 20]), max_size=5).map("".join)


@given(st.sampled_from(["'", '"', "'''", '"""']), pieces)
def test_only_dots_outside_strings_and_comments_count(quote, content):
    text = f"x = {quote}{content}{quote} # {'.' * 20} '\n"
    try:
        tomllib.loads(text)
    except tomllib.TOMLDecodeError:
        return
    document.check_cost(text, "f")
    with pytest.raises(SettingsError, match="dotted parts"):
        document.check_cost(text + "b." * 16 + "b = 1", "f")
