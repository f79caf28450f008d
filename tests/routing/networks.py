"""A laptop and a private site, each a network namespace with no way out, joined by one cable for SSH.

Both have all of 10.0.0.0/8 and fd00::/8 on their loopback devices, and servers on the same ports. A server says which
side it is on, so a connection that leaks still works, and shows. The laptop's firewall counts such packets as well.
"""

import contextlib
import ctypes
import json
import os
import shlex
import socket
import socketserver
import subprocess
import sys
import textwrap
import threading
from pathlib import Path

import dns.message
import dns.rcode
import dns.rdatatype
import dns.rrset

from tests.lab.command import TUNNELKIT
from tests.lab.programs import need
from tests.lab.sshd import Sshd
from tests.lab.waiting import PATIENCE, until
from tests.sidecar.namespaces import Host

PROGRAMS = Path(__file__).with_name("programs")
LAPTOP, GATEWAY = "192.0.2.1", "192.0.2.2"
RESOLVER = "10.0.0.53"
"""The laptop's DNS server, which lies inside the routed network."""
PUBLIC = "203.0.113.7"
"""An address that is not routed, and what the laptop's DNS server gives for most names."""
ROUTES = ["--route", "*.internal", "--route", "10.0.0.0/8", "--route", "fd00::/8"]

SITE_HOSTS = """
127.0.0.1 localhost admin.internal
10.0.0.5 web.internal db.internal a.b.internal consul.internal
fd00::5 six.internal
"""
SITE_RECORDS = {
    "web.internal": ["web.internal. A 10.0.0.5", 'web.internal. TXT "from the site"'],
    "only.internal": ["only.internal. A 10.0.0.6"],
    "six.internal": ["six.internal. AAAA fd00::5"],
    "loop.internal": ["loop.internal. A 127.0.0.1", "loop.internal. AAAA ::1"],
    "alias.internal": ["alias.internal. CNAME elsewhere.example.", f"elsewhere.example. A {PUBLIC}"],
    "_db._tcp.internal": ["_db._tcp.internal. SRV 0 0 80 loop.internal.", "+loop.internal. A 127.0.0.1"],
    "hint.internal": [f"hint.internal. HTTPS 1 . alpn=h2 ipv4hint={PUBLIC}"],
    "many.internal": [f"many.internal. A 10.1.0.{number}" for number in range(1, 200)],
    "5.0.0.10.in-addr.arpa": ["5.0.0.10.in-addr.arpa. PTR web.internal."],
}
"""What the site's DNS server answers, by the name that is asked for. A `+` puts a record in the additional section."""

_COUNT_LEAKS = f"""
table inet lab {{
  counter leaks {{}}
  chain output {{
    type filter hook output priority 0
    ip daddr {RESOLVER} accept
    ip daddr {{ 10.0.0.0/8, 198.19.0.0/16 }} counter name leaks
    ip6 daddr fd00::/8 counter name leaks
  }}
}}
"""


class Machine(Host):
    """A namespace whose files for looking up names are the test's to write."""

    def __init__(self, folder, side):
        super().__init__()
        self.folder, self.side = folder, side
        self.queries = []
        """The names that its DNS server was asked for."""
        self._servers = contextlib.ExitStack()
        folder.mkdir()
        for name in ("hosts", "resolv.conf", "nsswitch.conf"):
            (folder / name).touch()
            self.run("mount", "--bind", folder / name, f"/etc/{name}")
        self.reset_files()
        self.ip(
            *(f"route add local {net} dev lo" for net in ("10.0.0.0/8", "198.18.0.0/15", "203.0.113.0/24")),
            "route add local fd00::/8 dev lo",
            "address add fd00::5/128 dev lo nodad",
        )
        self.serve(80, self.web)
        self.serve(7, _echo)
        self.serve_datagrams(7, lambda data: self.side.encode())
        self.serve_datagrams(53, lambda data: self._answer(data, 512), RESOLVER)
        self.serve(53, self._answer_stream)

    def reset_files(self):
        self.write("hosts", SITE_HOSTS if self.side == "site" else "127.0.0.1 localhost\n::1 localhost ip6-localhost\n")
        self.write("resolv.conf", f"nameserver {RESOLVER}\nsearch .\n")
        self.write("nsswitch.conf", "passwd: files\ngroup: files\nhosts: files" + " dns" * (self.side != "site") + "\n")

    def write(self, name, text):
        (self.folder / name).write_text(text)

    @contextlib.contextmanager
    def entered(self):
        """Sockets, threads and processes that this thread makes meanwhile are in the machine's network."""
        setns = ctypes.CDLL(None).setns
        with open("/proc/thread-self/ns/net") as outside, open(f"/proc/{self.pid}/ns/net") as inside:
            assert setns(inside.fileno(), 0) == 0
            try:
                yield
            finally:
                assert setns(outside.fileno(), 0) == 0

    def serve(self, port, handler):
        """Call `handler(sock)` in a thread for each client of a TCP port, on every address."""

        def handle(sock, *_):
            with contextlib.suppress(OSError):
                handler(sock)

        with self.entered():
            server = _DualStackServer(("::", port), handle)
        self._run(server)

    def serve_datagrams(self, port, answer, host="0.0.0.0"):
        with self.entered():
            self._run(socketserver.UDPServer((host, port), lambda got, peer, _: got[1].sendto(answer(got[0]), peer)))

    def start(self, stack, *command, **options):
        """Run a server here until `stack` closes."""
        quiet = {"stdin": subprocess.DEVNULL, "stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        process = stack.enter_context(subprocess.Popen([*self.enter, *map(str, command)], **quiet | options))
        stack.callback(process.kill)
        return process

    def wait_for_port(self, host, port):
        def answers():
            with self.entered(), socket.socket() as sock:
                return sock.connect_ex((host, port)) == 0

        until(answers, f"port {port}")

    def __exit__(self, *error):
        self._servers.close()
        super().__exit__(*error)

    def _run(self, server):
        self._servers.enter_context(server)
        self._servers.callback(server.shutdown)
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()

    def web(self, sock):
        if sock.recv(65536):
            body = f"{self.side} {sock.getsockname()[0].removeprefix('::ffff:')}".encode()
            sock.sendall(b"HTTP/1.1 200 OK\r\nConnection: close\r\nContent-Length: %d\r\n\r\n%b" % (len(body), body))

    def _answer_stream(self, sock):
        with sock.makefile("rb") as stream:
            while size := int.from_bytes(stream.read(2)):
                reply = self._answer(stream.read(size), 65535)
                sock.sendall(len(reply).to_bytes(2) + reply)

    def _answer(self, wire, limit):
        query = dns.message.from_wire(wire)
        question = query.question[0]
        name = question.name.to_text(omit_final_dot=True).lower()
        self.queries.append(name)
        # Like some home routers, the laptop's server has an answer for nearly every name.
        local = [] if name.startswith("missing.") else [f"{name}. A {'10.0.0.9' if name == 'rds.example' else PUBLIC}"]
        lines = SITE_RECORDS.get(name, []) if self.side == "site" else local
        reply = dns.message.make_response(query, recursion_available=True)
        reply.set_rcode(dns.rcode.NOERROR if lines else dns.rcode.NXDOMAIN)
        for line in lines:
            owner, kind, value = line.lstrip("+").split(" ", 2)
            if line[0] == "+" or kind in ("CNAME", dns.rdatatype.to_text(question.rdtype)):
                section = reply.additional if line[0] == "+" else reply.answer
                section.append(dns.rrset.from_text(owner, 30, "IN", kind, value))
        return reply.to_wire(max_size=limit, prefer_truncation=True)


class _DualStackServer(socketserver.ThreadingTCPServer):
    address_family = socket.AF_INET6
    allow_reuse_address = daemon_threads = True
    request_queue_size = 512


def _echo(sock):
    while data := sock.recv(1 << 16):
        sock.sendall(data)


class Networks:
    """The two machines, and an sshd at the site. `stack` ends them."""

    def __init__(self, stack, folder):
        self.folder = folder
        self.laptop = stack.enter_context(Machine(folder / "laptop", "laptop"))
        self.site = stack.enter_context(Machine(folder / "site", "site"))
        self.laptop.ip(f"link add cable type veth peer name cable netns {self.site.pid}")
        for machine, address in ((self.laptop, LAPTOP), (self.site, GATEWAY)):
            machine.ip(f"address add {address}/24 dev cable", "link set cable up")
        self.laptop.run(need("nft"), "-f", "-", input=_COUNT_LEAKS)
        self.site.run("mkdir", "/run/sshd")
        at_site = folder / "sshd-at-site"
        at_site.write_text(f'#!/bin/sh\nexec {shlex.join([*self.site.enter, need("sshd")])} "$@"\n')
        at_site.chmod(0o755)
        self.sshd = stack.enter_context(Sshd(folder / "sshd", "LogLevel INFO", program=at_site, host=GATEWAY))
        self.gateway = [self.sshd.address, *self.sshd.flags]

    def take_leaks(self):
        """How many packets the laptop has sent to a private address, and the private names that its resolver saw."""
        listing = json.loads(self.laptop.run(need("nft"), "-j", "reset", "counters").stdout)["nftables"]
        names = [name for name in self.laptop.queries if ".internal" in name]
        self.laptop.queries.clear()
        return listing[-1]["counter"]["packets"], names

    def on_laptop(self, *command, confinement="plain"):
        """The words that run a command on the laptop, in the scratch folder, as programs/confine.py describes."""
        confine = [sys.executable, "-IS", PROGRAMS / "confine.py", confinement]
        return [str(word) for word in (*self.laptop.enter, "env", "-C", self.folder, *confine, *command)]

    def tunnelkit(self, *arguments, confinement="plain", env=None, **options):
        """Run the command on the laptop to its end."""
        command = self.on_laptop(TUNNELKIT, *arguments, confinement=confinement)
        options = {"capture_output": True, "text": True, "input": "", "start_new_session": True} | options
        return subprocess.run(command, env=os.environ | (env or {}), timeout=2 * PATIENCE, **options)


def python(code):
    """The words that run Python code, which can use the names in programs/probes.py."""
    prelude = f"import sys; sys.path.append({str(PROGRAMS)!r}); from probes import *\n"
    return [sys.executable, "-IS", "-c", prelude + textwrap.dedent(code)]


class Shell(subprocess.Popen):
    """One `tunnelkit run` whose command runs others, so that many tests share one login."""

    def __init__(self, networks, *arguments, confinement="plain", env=None):
        self._log = networks.folder / f"log-{id(self)}"
        words = [TUNNELKIT, "run", *arguments, "--", sys.executable, "-IS", PROGRAMS / "shell.py"]
        with self._log.open("w") as log:
            super().__init__(
                networks.on_laptop(*words, confinement=confinement),
                env={"PATH": os.environ["PATH"], "HOME": str(networks.folder), "CHECKPOINT_DISABLE": "1"} | (env or {}),
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                text=True,
                start_new_session=True,
            )
        self.command_pid, self.supervisor_pid = self._reply()

    @property
    def log(self):
        return self._log.read_text()

    def run(self, *command):
        """The output of a command that must succeed."""
        self.stdin.write(json.dumps([*map(str, command)]) + "\n")
        self.stdin.flush()
        status, output, errors = self._reply()
        assert status == 0, f"{output}\n{errors}\n{self.log}"
        return output.strip()

    def python(self, code, *arguments):
        return self.run(*python(code), *arguments)

    def _reply(self):
        line = self.stdout.readline()
        assert line, self.log
        return json.loads(line)
