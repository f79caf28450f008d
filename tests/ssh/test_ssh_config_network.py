"""Names and interfaces, against `ssh -G`.

Both run in network and mount namespaces of their own, where /etc/hosts is the only name service, so no query can leave
the machine. To enter them once, this file runs itself as a script there and prints every answer.
"""

import errno
import json
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from tests.lab.programs import ROOT, missing, need, need_newest_openssh
from tunnelkit.errors import GatewayError
from tunnelkit.ssh.ssh_config.network import interface_addresses
from tunnelkit.ssh.ssh_config.resolver import resolve

# A name with a final dot must be listed so. The first name on a line acts as the target of a CNAME for the others.
HOSTS = """
192.0.2.1 web.a.test web.a.test.
192.0.2.2 web.b.test web.b.test.
192.0.2.3 db.b.test db.b.test.
192.0.2.4 x.y.a.test x.y.a.test.
192.0.2.5 x.y.z.a.test x.y.z.a.test.
192.0.2.6 real.c.test alias.a.test. bare
192.0.2.7 Mixed.C.test mixed.a.test.
192.0.2.8 odd;name.c.test odd.a.test.
2001:db8::1 six.a.test six.a.test.
"""
SET_UP = """
mount --bind hosts /etc/hosts
mount --bind nsswitch.conf /etc/nsswitch.conf
if [ -d /var/run/nscd ]; then mount -t tmpfs none /var/run/nscd; fi
ip link set lo up
ip link add up0 type veth peer name down0
ip address add 10.1.0.1/16 dev up0
ip address add fe80::1/64 dev up0 nodad
ip address add fd00:1::1/64 dev up0 nodad
ip address add 10.2.0.1/16 dev down0
ip link set up0 up
ip address add 10.3.0.1/16 dev lo
exec "$@"
"""

YES = "CanonicalizeHostname yes\nCanonicalDomains a.test B.test.\n"
ALWAYS = YES.replace("yes", "always")
STRICT = "CanonicalizeFallbackLocal no\n"
CNAMES = "CanonicalizePermittedCNAMEs "
# Each case is a host, a config, and the resulting `hostname:port`, or None for a name that is not found.
NAMES = [
    ("web", YES, "web.a.test:22"),
    ("DB", YES, "db.b.test:22"),
    ("h", YES + "HostName db", "db.b.test:22"),
    ("web", "CanonicalDomains a.test\n" + STRICT, "web:22"),
    ("gone", YES, "gone:22"),
    ("gone", YES + STRICT, None),
    ("web", "CanonicalizeHostname yes\n" + STRICT, None),
    ("web", "CanonicalDomains none\n" + YES, "web:22"),
    ("x.y", YES, "x.y.a.test:22"),
    ("x.y.z", YES + STRICT, "x.y.z:22"),
    ("x.y.z", YES + "CanonicalizeMaxDots 2", "x.y.z.a.test:22"),
    ("x.y", YES + "CanonicalizeMaxDots 0", "x.y:22"),
    ("web.b.test.", YES, "web.b.test:22"),
    ("web.", YES, "web.:22"),
    ("web.", YES + STRICT, None),
    ("127.1", YES + STRICT, "127.0.0.1:22"),
    ("1.999999999", YES + STRICT, "1.999999999:22"),
    ("six", YES, "six.a.test:22"),
    ("six", YES + "AddressFamily inet", "six:22"),
    ("web", YES + STRICT + "ProxyJump j", "web:22"),
    ("web", YES + "ProxyCommand x\nMatch canonical\nPort 1", "web:1"),
    ("web", YES + "ProxyCommand none", "web.a.test:22"),
    ("web", ALWAYS + "ProxyJump j", "web.a.test:22"),
    ("gone", ALWAYS + STRICT + "ProxyCommand x", None),
    ("web", YES + "Host *.a.test\nPort 1\nHostName late", "web.a.test:1"),
    ("web", YES + "Match canonical host web\nPort 1\nMatch final originalhost web\nPort 2", "web.a.test:2"),
    ("web", YES + "Match !canonical\nPort 1\nHost *.test\nPort 2", "web.a.test:1"),
    ("alias", YES, "alias.a.test:22"),
    ("alias", YES + CNAMES + "*.A.test:*.b.test,*.c.test\nHost real.*\nPort 1", "real.c.test:1"),
    ("alias", YES + CNAMES + "*.b.test:* *:*.b.test *:*,!real.*", "alias.a.test:22"),
    ("mixed", YES + CNAMES + "*:*.c.test", "mixed.a.test:22"),
    ("odd", YES + CNAMES + "*", "odd.a.test:22"),
    ("bare", YES + CNAMES + "*", "real.c.test:22"),
    ("bare", CNAMES + "*", "bare:22"),
    ("bare", YES + CNAMES + "*\nProxyJump j", "bare:22"),
    ("gone", YES + CNAMES + "*", None),
    ("gone", ALWAYS + CNAMES + "*\nProxyCommand x", "gone:22"),
]
# ssh 9.2 takes `ProxyJump none` for a proxy here, and keeps the case of a CNAME's target.
NEWER_NAMES = [
    ("web", YES + "ProxyJump none", "web.a.test:22"),
    ("mixed", YES + CNAMES + "*\nHost mixed.c.test\nPort 1\nHost Mixed.C.test\nPort 2", "mixed.c.test:1"),
]
NETWORKS = [
    ("h", f"Match {condition}\nPort 1", "h:1" if applies else "h:22")
    for condition, applies in {
        "localnetwork 10.1.0.0/16": True,
        "localnetwork 192.0.2.0/24,10.1.0.1": True,
        "localnetwork 10.1.0.2": False,
        "localnetwork 10.2.0.0/16": False,
        "!localnetwork 10.2.0.0/16": True,
        "localnetwork=127.0.0.0/8 host h": True,
        "localnetwork 127.0.0.0/8 host other": False,
        "localnetwork FD00:1::/32": True,
        "localnetwork fe80::/10": False,
    }.items()
]


def ask_ssh(program, host):
    done = subprocess.run([program, "-G", "-F", "config", host], capture_output=True, text=True)
    if done.returncode:
        return None if "Could not resolve host" in done.stderr else done.stderr
    said = dict(line.split(" ", 1) for line in done.stdout.splitlines())
    return f"{said['hostname'].lower()}:{said['port']}"


def ask_resolver(host):
    try:
        config = resolve(host, file="config")
    except GatewayError:
        return None
    return f"{config.hostname}:{config.port}"


def print_answers(system, newest):
    cases = {}
    for host, text, _ in NAMES + NEWER_NAMES + NETWORKS:
        Path("config").write_text(text + "\n")
        answers = {"ours": ask_resolver(host), "system": ask_ssh(system, host), "newest": ask_ssh(newest, host)}
        cases[f"{host} {text}"] = answers
    interfaces = {name: interface_addresses(name) for name in ("lo", "up0", "down0", "gone0")}
    print(json.dumps({"cases": cases, "interfaces": interfaces}))


@pytest.fixture(scope="module")
def answers(tmp_path_factory):
    folder = tmp_path_factory.mktemp("namespace")
    (folder / "hosts").write_text(HOSTS)
    (folder / "nsswitch.conf").write_text("passwd: files\nhosts: files\n")
    enter = [need("unshare"), "--map-root-user", "--net", "--mount"]
    if subprocess.run([*enter, "true"], capture_output=True).returncode:
        missing("a user namespace", "a kernel that allows them")
    script = [sys.executable, __file__, need("ssh"), need_newest_openssh("ssh")]
    environment = {"PATH": f"{Path(need('ip')).parent}:/usr/bin:/bin", "PYTHONPATH": str(ROOT), "HOME": str(folder)}
    command = [*enter, "sh", "-ec", SET_UP, "sh", *script]
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


@pytest.mark.parametrize(("host", "text", "expected"), NAMES)
def test_canonical_names(answers, host, text, expected):
    assert answers["cases"][f"{host} {text}"] == dict.fromkeys(["ours", "system", "newest"], expected)


@pytest.mark.parametrize(("host", "text", "expected"), NEWER_NAMES + NETWORKS)
def test_what_only_the_newest_ssh_does(answers, host, text, expected):
    said = answers["cases"][f"{host} {text}"]
    assert said["ours"] == said["newest"] == expected


def test_interface_addresses(answers):
    assert answers["interfaces"] == {
        "lo": ["10.3.0.1", "127.0.0.1", "::1"],
        "up0": ["10.1.0.1", "fd00:1::1", "fe80::1%up0"],
        "down0": [],
        "gone0": [],
    }


@pytest.mark.parametrize(
    ("error", "message"),
    [
        (socket.gaierror(socket.EAI_NONAME, "unknown"), "tried web.a.test, web.b.test, and CanonicalizeFallbackLocal"),
        (OSError(errno.EMFILE, "Too many open files"), "Cannot look up web.a.test. just now"),
    ],
)
def test_a_failed_lookup_says_why(monkeypatch, error, message):
    def fail(*arguments):
        raise error

    monkeypatch.setattr(socket, "getaddrinfo", fail)
    with pytest.raises(GatewayError, match=message):
        resolve("web", file="none", options=(YES + STRICT).splitlines())


if __name__ == "__main__":
    print_answers(*sys.argv[1:])
