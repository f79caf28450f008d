"""How a routed command's DNS queries are answered, and that no routed name reaches the laptop's resolver."""

import ipaddress
import socket

import pytest

from tests.lab.programs import need
from tests.lab.waiting import until
from tests.routing.networks import PUBLIC, RESOLVER, ROUTES, Shell

STAND_INS = ipaddress.ip_network("198.19.0.0/16")


def dig(shell, *words):
    return shell.run(need("dig"), "+short", "+tries=1", "+time=20", *words)


def is_stand_in(text):
    return ipaddress.ip_address(text) in STAND_INS


@pytest.mark.parametrize("transport", ["+notcp", "+tcp"])
def test_dig_gets_stand_ins_for_routed_names_and_true_answers_for_others(shell, transport):
    questions = ["web.internal", "www.example", "WEB.internal", "web.internal", "AAAA", "web.internal", "TXT"]
    stand_in, public, again, six = dig(shell, transport, *questions).split()
    assert is_stand_in(stand_in) and again == stand_in and public == PUBLIC and six.startswith("fd")
    assert dig(shell, transport, "-x", stand_in, "-x", six, "-x", "10.0.0.5").split() == ["web.internal."] * 2


def test_every_way_to_send_a_query_and_receive_its_reply(shell):
    """Each reply must seem to come from the server that was asked."""
    code = f"""
        server = ("{RESOLVER}", 53)
        def show(reply, source): print(socket.inet_ntoa(reply[-4:]), source == server)
        for name in ("web.internal", "www.example"):
            sock = udp(); sock.sendto(query(name), server); show(*sock.recvfrom(512))
            sock = udp(); sock.sendmsg([query(name)[:5], query(name)[5:]], [], 0, server); show(*sock.recvmsg(512)[::3])
            sock = udp(); sock.connect(server); sock.setblocking(False); outcome(sock.recvfrom, 512)
            sock.send(query(name)); sock.settimeout(30); sock.recvfrom(1, socket.MSG_PEEK); show(*sock.recvfrom(512))
            sock = udp(); out = Messages((sockaddr(*server), query(name))); back = Messages((bytes(16), bytes(512)))
            assert c_call("sendmmsg", sock.fileno(), out.array, 1, 0) == 1 and out.size(0) == len(query(name))
            assert c_call("recvmmsg", sock.fileno(), back.array, 1, 0, None) == 1
            source, reply = back.buffers[0]
            show(reply.raw[: back.size(0)], source.raw == sockaddr(*server) and server)
    """
    lines = shell.python(code).splitlines()
    assert lines == [lines[0]] * 4 + [f"{PUBLIC} True"] * 4
    assert is_stand_in(lines[0].removesuffix(" True"))


def test_a_query_that_might_hide_a_routed_name_is_dropped(shared_shell):
    code = f"""
        sock = udp(); sock.connect(("{RESOLVER}", 53))
        two = query("www.example").replace(b"\\0\\1", b"\\0\\2", 1) + query("web.internal")[12:]
        for data in (b"", b"junk", query("web.internal")[:-2], two, b"OK" + query("www.example")[2:]): sock.send(data)
        print(sock.recv(512)[:2])
    """
    assert shared_shell("plain").python(code) == "b'OK'"


def test_the_responder_answers_nobody_else(networks, shared_shell):
    shell = shared_shell("plain")
    code = f'sock = udp(); sock.connect(("{RESOLVER}", 53)); print(sock.getsockname()[1], sock.getpeername()[1])'
    closed_port, responder = map(int, shell.python(code).split())
    with networks.laptop.entered(), socket.socket(type=socket.SOCK_DGRAM) as sock:
        sock.bind(("127.0.0.1", closed_port))
        sock.sendto(b"id\1\0\0\1\0\0\0\0\0\0\3web\10internal\0\0\1\0\1", ("127.0.0.1", responder))
        assert is_stand_in(dig(shell, "web.internal"))  # Queries are served in order.
        with pytest.raises(BlockingIOError):
            sock.recv(512, socket.MSG_DONTWAIT)


def test_srv_records_need_the_dns_setting(shared_shell):
    shell = shared_shell("plain")
    assert dig(shell, "_db._tcp.internal", "SRV") == ""
    until(lambda: "name a DNS server with --dns" in shell.log)


def test_with_dns_every_record_type_comes_from_the_site(dns_shell):
    answers = dig(dns_shell, "only.internal", "web.internal", "TXT", "_db._tcp.internal", "SRV", "-x", "10.0.0.5")
    assert answers.splitlines() == ["10.0.0.6", '"from the site"', "0 0 80 loop.internal.", "web.internal."]
    code = """
        print(*(outcome(where, name) for name in ("only.internal", "six.internal", "db.internal")), sep=",")
        print(len(socket.gethostbyname_ex("many.internal")[2]))  # This is too long for UDP.
    """
    assert dns_shell.python(code).splitlines() == ["site 10.0.0.6,site fd00::5,no such name", "199"]


def test_with_dns_an_address_outside_the_routes_becomes_a_stand_in(dns_shell):
    code = """
        for name in ("loop.internal", "alias.internal"): print(where(socket.gethostbyname(name)))
        print(where(socket.getaddrinfo("loop.internal", 80, socket.AF_INET6)[0][4][0]))
    """
    assert dns_shell.python(code).splitlines() == ["site 127.0.0.1", f"site {PUBLIC}", "site ::1"]
    additional = dns_shell.run(need("dig"), "+noall", "+additional", "_db._tcp.internal", "SRV")
    assert is_stand_in(additional.split()[-1])
    assert dig(dns_shell, "hint.internal", "HTTPS") == '1 . alpn="h2"'


def test_a_search_domain_takes_no_routed_name_to_the_local_resolver(networks):
    networks.laptop.write("resolv.conf", f"nameserver {RESOLVER}\nsearch home.example\noptions ndots:5\n")
    with Shell(networks, *networks.gateway, *ROUTES) as shell:
        assert shell.python('print(where("web.internal"), where("nas"))') == f"site 10.0.0.5 laptop {PUBLIC}"


def test_a_routed_search_domain_that_is_tried_first_needs_dns(networks):
    networks.laptop.write("resolv.conf", f"nameserver {RESOLVER}\nsearch ec2.internal\noptions ndots:5\n")
    done = networks.tunnelkit("run", *networks.gateway, *ROUTES, "--", "echo", "started")
    assert (done.returncode, done.stdout) == (125, "")
    assert "search domain ec2.internal" in done.stderr and "--dns" in done.stderr
    with Shell(networks, *networks.gateway, *ROUTES, "--dns", f"{RESOLVER}:53") as shell:
        assert shell.python('print(where("www.example"), where("web.internal"))') == f"laptop {PUBLIC} site 10.0.0.5"


def test_a_routed_name_in_the_hosts_file_is_an_error_unless_its_address_is_routed(networks):
    networks.laptop.write("hosts", "127.0.0.2 Web.Internal  # for a forward\n")
    done = networks.tunnelkit("run", *networks.gateway, *ROUTES, "--", "echo", "started")
    assert (done.returncode, done.stdout) == (125, "") and "gives it the address 127.0.0.2" in done.stderr

    usual = f"127.0.0.1 localhost\n127.0.1.1 {socket.gethostname()}\n::1 ip6-localhost\nff02::1 ip6-allnodes\n"
    networks.laptop.write("hosts", usual + "10.0.0.8 web.internal\n")
    with Shell(networks, *networks.gateway, "--route", "*", "--route", "10.0.0.0/8") as shell:
        found = shell.python('print(*map(where, ["web.internal", "db.internal", "localhost"]), sep=",")')
    assert found == "site 10.0.0.8,site 10.0.0.5,laptop 127.0.0.1"


def test_name_services_on_unix_sockets_are_refused_so_that_glibc_uses_dns(networks, shared_shell, stack):
    paths = ["/run/nscd/socket", "/run/systemd/resolve/io.systemd.Resolve", "/run/other"]
    networks.laptop.run("mkdir", "-p", "/run/nscd", "/run/systemd/resolve")
    stack.callback(networks.laptop.run, "rm", *paths)
    listeners = [stack.enter_context(socket.socket(socket.AF_UNIX)) for _ in paths]
    for listener, path in zip(listeners, paths, strict=True):
        listener.bind(f"/proc/{networks.laptop.pid}/root{path}")
        listener.listen()
        listener.setblocking(False)
    code = """
        print(where("web.internal"), *(outcome(socket.socket(socket.AF_UNIX).connect, path) for path in sys.argv[1:]))
    """
    assert shared_shell("plain").python(code, *paths) == "site 10.0.0.5 ENOENT ENOENT None"
    with pytest.raises(BlockingIOError):  # glibc tries nscd first, by itself.
        listeners[0].accept()


def test_a_machine_that_asks_only_systemd_resolved_is_an_error(networks):
    networks.laptop.write("nsswitch.conf", "passwd: files\nhosts: files resolve\n")
    done = networks.tunnelkit("run", *networks.gateway, *ROUTES, "--", "echo", "started")
    assert (done.returncode, done.stdout) == (125, "") and "nsswitch.conf" in done.stderr and "--proxy" in done.stderr


def test_with_only_networks_routed_the_local_resolver_is_still_reached(networks):
    with Shell(networks, *networks.gateway, "--route", "0.0.0.0/0") as shell:
        assert shell.python('print(where("rds.example"), where("127.0.0.1"))') == "site 10.0.0.9 laptop 127.0.0.1"
