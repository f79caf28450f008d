"""A far end that is stopped, short of descriptors, without its folder or on another machine hangs no client."""

import contextlib
import json
import os
import shutil
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.lab.command import Running, tunnelkit
from tests.lab.named import own_folder  # noqa: F401
from tests.lab.programs import need
from tests.lab.target import dial, exchange
from tests.lab.waiting import until
from tests.resume.test_resume import echoes, folder_of


@pytest.fixture
def start(stack, echo):
    """Run `tunnelkit open --resume` to the echo target, under the name `t`. Returns the process and its port."""

    def start(server, gateway, *flags):
        arguments = (gateway, echo.address, "--resume", "--json", "--name", "t", *server.flags, *flags)
        process = stack.enter_context(Running("open", *arguments))
        return process, process.ready()["forwards"][0]["port"]

    return start


def status():
    return json.loads(tunnelkit("status", "t", "--json").stdout)


def test_clients_beyond_its_descriptors_are_served_or_reset_and_the_log_names_the_limit(make_sshd, start, stack):
    server = make_sshd('ForceCommand ulimit -n 128; eval "$SSH_ORIGINAL_COMMAND"')
    process, port = start(server, server.address, "--target-timeout", 1)
    clients = [stack.enter_context(dial(port)) for _ in range(200)]

    def is_served(sock):
        with contextlib.suppress(ConnectionError):
            return echoes(sock)

    with ThreadPoolExecutor(20) as threads:
        served = list(threads.map(is_served, clients))
    assert 90 < served.count(True) < 128 and served.count(True) + served.count(None) == 200
    process.wait_for_log("ulimit -Hn")


def test_when_it_is_stopped_new_clients_get_another_and_old_ones_wait(make_sshd, start, stack, echo):
    server = make_sshd()
    process, port = start(server, server.address)
    (far_end,) = server.far_ends
    with dial(port) as old:
        assert echoes(old)
        os.kill(far_end, signal.SIGSTOP)
        try:
            assert exchange(port) == b"ping" and "has stopped answering" in process.log
        finally:
            os.kill(far_end, signal.SIGCONT)
        assert echoes(old)
    until(lambda: far_end not in server.far_ends)
    assert exchange(port) == b"ping"


def test_it_restores_a_folder_that_was_removed(make_sshd, make_link, start):
    server = make_sshd()
    link = make_link(server)
    _, port = start(server, link.address)
    with dial(port) as sock:
        assert echoes(sock)
        shutil.rmtree(folder_of(*server.far_ends))
        link.cut()
        assert echoes(sock)


def test_links_that_a_balancer_gives_to_another_machine_are_not_used(make_sshd, make_link, start, home):
    """Each of the two servers has a TMPDIR that the other cannot see, as another machine's would be."""
    if os.geteuid() or subprocess.run([need("unshare"), "--mount", "true"]).returncode:
        pytest.skip("needs a mount namespace")
    (home / "tmp").mkdir()
    program = home / "sshd"
    inside = f'mount -t tmpfs none {home}/tmp && exec {need("sshd")} "$@"'
    program.write_text(f"#!/bin/sh\nexec {need('unshare')} --mount sh -c '{inside}' sshd \"$@\"\n")
    program.chmod(0o755)
    first, second = make_sshd(program=program), make_sshd(program=program)
    second.host_key, second.authorized_keys = first.host_key, first.authorized_keys
    for server in (first, second):
        server.environment["TMPDIR"] = home / "tmp"
        server.restart()
    balancer = make_link(first)
    balancer.other_ports = [second.port]
    _, port = start(first, balancer.address, "--links", 2)
    until(lambda: len(status()["links"]) == 2)
    assert first.count("Accepted publickey") == second.count("Accepted publickey") == 1
    assert [exchange(port) for _ in range(10)] == [b"ping"] * 10 and status()["ready"]
    balancer.cut_oldest()  # The far end's link goes, and the other one leads elsewhere.
    assert exchange(port) == b"ping"
