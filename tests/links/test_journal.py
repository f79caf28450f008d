"""The file through which processes tell each other of their dials. test_pace.py has what they make of it."""

import fcntl
import json
import os
import stat
import time

import pytest
from hypothesis import given
from hypothesis import strategies as st

import tunnelkit
from tests.lab.named import state_folder  # noqa: F401
from tests.lab.waiting import free_port
from tunnelkit.ssh import contact
from tunnelkit.ssh.journal import Event, Journal


@pytest.fixture
def path(state_folder):  # noqa: F811
    state_folder.mkdir(parents=True)
    return state_folder / "dials.v1"


def exchange(journal, *events):
    with journal.exchange(time.time, False) as news:
        journal.unsent.extend(events)
    return news


def event(dial="a", age=0):
    return Event("began", time.time() - age, dial, "host", "login", "manner")


def test_each_event_reaches_the_other_processes_once(path):
    one, other, told = Journal(), Journal(), event()
    assert [exchange(one, told), exchange(one), exchange(other), exchange(other)] == [[], [], [told], []]
    assert stat.S_IMODE(path.stat().st_mode) == 0o600


def test_it_is_bounded_and_drops_what_is_old_or_from_the_future(path):
    exchange(Journal(), event(age=200), event(age=-200))
    assert exchange(Journal(), event()) == []
    assert len(path.read_text().splitlines()) == 1
    for batch in range(3):
        exchange(Journal(), *(event(f"{batch}.{number}") for number in range(300)))
    assert len(path.read_text().splitlines()) == 400


@given(st.integers(0, 7), st.none() | st.lists(st.integers(), max_size=1), st.binary())
def test_a_damaged_line_costs_only_itself(path, place, value, noise):
    good, bad = event(), list(event())
    bad[place] = value
    path.write_bytes(b"\n".join([noise, json.dumps(bad).encode(), json.dumps(good).encode(), b"[" * 9999]))
    assert exchange(Journal()) == [good]


@pytest.mark.parametrize("obstacle", ["lock", "folder", "pipe", "link"])
def test_a_tunnel_does_without_a_file_that_it_cannot_use(path, sshd, home, obstacle, stack):
    if obstacle == "lock":
        fcntl.flock(stack.enter_context(path.open("w")), fcntl.LOCK_EX)
    else:
        {"folder": os.mkdir, "pipe": os.mkfifo, "link": lambda at: at.symlink_to(home / "other")}[obstacle](path)
    with tunnelkit.open(sshd.address, **sshd.settings) as tunnel:
        assert tunnel.status().ready
    assert not (home / "other").exists()


def test_only_trouble_makes_the_state_folder(sshd, state_folder):  # noqa: F811
    tunnelkit.start(sshd.address, **sshd.settings).close()
    assert not state_folder.exists()
    with pytest.raises(tunnelkit.GatewayError):
        tunnelkit.start(f"me@127.0.0.1:{free_port()}", **sshd.settings)
    assert "UNANSWERED" in (state_folder / "dials.v1").read_text()


@pytest.mark.parametrize(("password", "logins"), [(None, 1), ("hunter2", 2)])
def test_a_guess_at_a_password_cannot_be_checked_against_it(path, sshd, monkeypatch, password, logins):
    for salt in (b"one process", b"another"):
        monkeypatch.setattr(contact, "_SALT", salt)
        tunnelkit.start(sshd.address, password=password, **sshd.settings).close()
    assert len({each.login for each in exchange(Journal())}) == logins
