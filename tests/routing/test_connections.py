"""Where a routed command's connections go, and that nothing for a routed address leaves the laptop."""

import os
import socket
import subprocess
import sys

import pytest

from tests.lab.programs import need
from tests.lab.waiting import free_port, until
from tests.routing.networks import PROGRAMS, PUBLIC


def test_the_lab_shows_a_leak(networks):
    command = networks.on_laptop(need("curl"), "-sS", "http://10.0.0.5/", "http://web.internal/")
    assert subprocess.run(command, capture_output=True, text=True).stdout == f"laptop 10.0.0.5laptop {PUBLIC}"
    packets, names = networks.take_leaks()
    assert packets and "web.internal" in names


def test_routes_lead_to_the_site_and_all_else_stays_here(shell):
    expected = {
        "web.internal": "site 10.0.0.5",
        "A.B.Internal.": "site 10.0.0.5",
        "six.internal": "site fd00::5",
        "admin.internal": "site 127.0.0.1",
        "10.2.3.4": "site 10.2.3.4",
        "::ffff:10.2.3.4": "site 10.2.3.4",
        "fd00::5": "site fd00::5",
        "rds.example": "site 10.0.0.9",  # a public name with a private address
        "www.example": f"laptop {PUBLIC}",
        "internal": f"laptop {PUBLIC}",
        "127.0.0.1": "laptop 127.0.0.1",
        "::1": "laptop ::1",
        "198.18.0.1": "laptop 198.18.0.1",  # in the range of stand-ins, but not given out
        "missing.example": "no such name",
    }
    found = shell.python("for host in sys.argv[1:]: print(outcome(where, host))", *expected)
    assert dict(zip(expected, found.splitlines(), strict=True)) == expected
    until(lambda: "Routed: web.internal:80" in shell.log and f"Not routed: {PUBLIC}:80" in shell.log)


def test_unix_sockets_datagrams_and_listening_work_as_usual(shell):
    code = f"""
        server = socket.socket(socket.AF_UNIX); server.bind(""); server.listen()
        client = socket.socket(socket.AF_UNIX); client.connect(server.getsockname())
        socket.send_fds(client, [b"fd"], [0])
        print(len(socket.recv_fds(server.accept()[0], 10, 1)[1]))
        sock = udp()
        sock.sendto(b"", ("127.0.0.1", 7)); print(*sock.recvfrom(10))
        sock.sendmsg([b"x"], [], 0, ("{PUBLIC}", 7)); print(sock.recvmsg(10)[0])
        print(c_call("connect", sock.fileno(), ctypes.c_void_p(8), 16))
        print(c_call("connect", 99, sockaddr("10.0.0.5", 80), 16))
    """
    assert shell.python(code).splitlines() == ["1", "b'laptop' ('127.0.0.1', 7)", "b'laptop'", "EFAULT", "EBADF"]


def test_what_cannot_be_carried_is_refused(networks, shell):
    networks.laptop.run("sh", "-c", "echo 0 0 >/proc/sys/net/ipv4/ping_group_range")
    code = """
        for host in ("10.0.0.5", socket.gethostbyname("web.internal")):
            print(outcome(udp().connect, (host, 7)))
            print(outcome(udp().sendto, b"x", (host, 7)))
            print(outcome(udp().sendto, query("a.example"), (host, 53)))
            print(outcome(udp().sendmsg, [b"x"], [], 0, (host, 7)))
            print(outcome(udp(socket.AF_INET6).sendto, b"x", ("::ffff:" + host, 7)))
            ping = socket.socket(socket.AF_INET, socket.SOCK_DGRAM, socket.IPPROTO_ICMP)
            print(outcome(ping.sendto, b"\\x08" + bytes(7), (host, 0)))
            sock = udp()
            print(c_call("sendto", sock.fileno(), b"x", 1, 0, sockaddr(host, 7, socket.AF_UNSPEC), 16))
            for hosts in ([host, "127.0.0.1"], ["127.0.0.1", host]):
                messages = Messages(*[(sockaddr(each, 7), b"x") for each in hosts])
                print(c_call("sendmmsg", sock.fileno(), messages.array, 2, 0))
        print(outcome(udp(socket.AF_INET6).sendto, b"x", ("fd00::5", 7)))
    """
    assert shell.python(code).split() == ["ENETUNREACH"] * 19
    until(lambda: "cannot send a datagram to web.internal:7: only TCP is routed" in shell.log)


def test_fast_open_and_io_uring_make_way_for_a_plain_connect(shell):
    code = """
        sock = socket.socket()
        print(outcome(sock.sendto, b"x", socket.MSG_FASTOPEN, ("10.0.0.5", 80)))
        sock.setsockopt(socket.IPPROTO_TCP, 30, 1)  # TCP_FASTOPEN_CONNECT
        print(outcome(sock.sendto, b"x", ("10.0.0.5", 80)))
        sock.connect(("10.0.0.5", 80)); sock.sendto(b"", ("10.0.0.6", 80)); print(ask(sock))
        print(c_call("syscall", 425, 1, ctypes.create_string_buffer(120)))
    """
    assert shell.python(code).splitlines() == ["ENOTSUP", "EPIPE", "site 10.0.0.5", "ENOSYS"]


@pytest.mark.skipif(os.uname().machine != "x86_64", reason="the program is in x86's assembly language")
def test_a_32_bit_program_runs_but_cannot_connect(networks, shared_shell):
    program = networks.folder / "abi32"
    subprocess.run([need("musl-gcc"), "-static", "-o", program, PROGRAMS / "abi32.c"], check=True)
    if not subprocess.run([program], capture_output=True).stdout.startswith(b"getpid 1"):
        pytest.skip("this kernel runs no 32-bit programs")
    assert shared_shell("plain").run(program) == "getpid 1 socketcall -13 connect -13 x32 -38"


def test_a_blocking_connect_gets_the_true_error_and_another_a_reset(shell):
    code = """
        sock = socket.socket()
        print(outcome(sock.connect, ("10.0.0.5", 1)), outcome(sock.connect, ("nowhere.internal", 80)))
        sock.connect(("10.0.0.6", 80)); print(ask(sock))
        sock = socket.socket(); sock.setblocking(False)
        print(outcome(sock.connect, ("10.0.0.5", 1)))
        select.select([sock], [], []); print(outcome(sock.recv, 1))
        sock = socket.socket(); sock.setblocking(False)
        print(*(outcome(sock.connect, ("10.0.0.5", port)) for port in (80, 80, 7)))
    """
    assert shell.python(code).splitlines() == [
        "ECONNREFUSED EHOSTUNREACH",
        "site 10.0.0.6",
        "EINPROGRESS",
        "ECONNRESET",
        "EINPROGRESS None EISCONN",
    ]


def test_a_socket_keeps_its_state(shell):
    code = """
        import threading
        sock = socket.socket(); copy = sock.dup(); sock.set_inheritable(True)
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, struct.pack("qq", 0, 20000))
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        thread = threading.Thread(target=sock.connect, args=[("10.0.0.5", 80)]); thread.start(); thread.join()
        assert sock.getsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE)
        print(outcome(sock.recv, 1), sock.get_inheritable(), copy.get_inheritable(), os.get_blocking(sock.fileno()))
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, bytes(16)); print(ask(copy))

        sock = socket.socket(); sock.bind(("192.0.2.1", 0)); sock.connect(("10.0.0.5", 80)); print(ask(sock))
        sock = socket.socket(socket.AF_INET6); sock.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 1)
        sock.bind(("::", 0)); sock.connect(("fd00::5", 80)); print(ask(sock))
    """
    assert shell.python(code).splitlines() == ["EAGAIN True False True", *["site 10.0.0.5"] * 2, "site fd00::5"]


def test_a_socket_that_is_already_in_an_epoll_set_stays_in_it(shell):
    code = """
        poll = select.epoll()
        for _ in range(30):  # Their numbers are among those that the supervisor uses itself.
            sock = socket.socket(); sock.setblocking(False)
            poll.register(sock, select.EPOLLOUT | select.EPOLLET); poll.poll(0)
            sock.connect_ex(("web.internal", 80))
            assert poll.poll() == [(sock.fileno(), select.EPOLLOUT)]
            poll.modify(sock, select.EPOLLIN); sock.send(b"GET / HTTP/1.0\\r\\n\\r\\n")
            assert poll.poll()[0][0] == sock.fileno() and b"site" in sock.recv(1000)
            poll.unregister(sock); sock.detach()
        print("done")
    """
    assert shell.python(code) == "done"


def test_an_epoll_set_that_the_supervisor_has_let_go_is_an_error_and_no_hang(shared_shell):
    code = """
        sets = [select.epoll() for _ in range(600)]
        sock = socket.socket(); sets[0].register(sock)
        print(outcome(sock.connect, ("10.0.0.5", 80)))
    """
    assert shared_shell("docker").python(code) == "ENOTSUP"


@pytest.mark.parametrize("confinement", ["plain", "old-kernel"])
def test_a_storm_of_signals_breaks_no_connection(shared_shell, confinement):
    """Before Linux 5.19 each signal restarts the call, which is then served again."""
    code = """
        signal.signal(signal.SIGALRM, lambda *_: None); signal.siginterrupt(signal.SIGALRM, False)
        signal.setitimer(signal.ITIMER_REAL, 0.001, 0.001)
        print(*{where("web.internal") for _ in range(20)}, outcome(where, "10.0.0.5", 1), sep=",")
        signal.setitimer(signal.ITIMER_REAL, 0)
    """
    assert shared_shell(confinement).python(code) == "site 10.0.0.5,ECONNREFUSED"


def test_a_connect_that_waits_can_be_interrupted_timed_out_or_killed(networks, shell):
    silent = free_port()
    rules = f"table inet t{silent} {{ chain c {{ type filter hook input priority 0; tcp dport {silent} drop; }}; }}"
    networks.site.run(need("nft"), rules)
    code = f"""
        def give_up(*_): raise TimeoutError
        signal.signal(signal.SIGALRM, give_up); signal.setitimer(signal.ITIMER_REAL, 0.1)
        print(outcome(socket.socket().connect, ("10.0.0.5", {silent})))
        sock = socket.socket(); sock.setsockopt(socket.SOL_SOCKET, socket.SO_SNDTIMEO, struct.pack("qq", 0, 50000))
        print(outcome(sock.connect, ("10.0.0.5", {silent})))
        for delay in range(10):  # These die at different points while the supervisor is serving them.
            if not (child := os.fork()):
                socket.socket().connect(("10.0.0.5", {silent})); os._exit(1)
            time.sleep(delay / 2000); os.kill(child, signal.SIGKILL); os.waitpid(child, 0)
        print(where("10.0.0.5"))
    """
    assert shell.python(code).splitlines() == ["timeout", "EINPROGRESS", "site 10.0.0.5"]
    assert "Traceback" not in shell.log


def test_the_supervisors_port_serves_nobody_else(networks, shared_shell):
    port = int(shared_shell("plain").python('print(socket.create_connection(("10.0.0.5", 80)).getpeername()[1])'))
    with networks.laptop.entered(), socket.socket() as sock, pytest.raises(ConnectionError):
        sock.connect(("127.0.0.1", port))
        sock.sendall(b"GET / HTTP/1.0\r\n\r\n")
        sock.recv(1)


def test_a_process_that_hides_keeps_its_ordinary_network(shared_shell):
    shell = shared_shell("plain")
    code = """
        libc.prctl(4, 0, 0, 0, 0)  # PR_SET_DUMPABLE
        print(where("www.example"), outcome(where, "10.0.0.5"), outcome(where, "web.internal"), sep=",", flush=True)
        if not os.fork():  # Nothing can open this one's memory.
            print(*(outcome(where, host) for host in ("127.0.0.1", "10.0.0.5", "10.0.0.6")), os.getpid(), flush=True)
            os._exit(0)
        os.wait()
    """
    parent, child = shell.python(code).splitlines()
    assert parent == f"laptop {PUBLIC},EACCES,EACCES"
    *outcomes, pid = child.split()
    assert outcomes == ["EACCES"] * 3
    until(lambda: f"(process {pid}) is refused every call with an address" in shell.log)
    assert shell.log.count(f"(process {pid})") == 1


def test_a_process_that_changes_its_user_keeps_its_ordinary_network(shared_shell):
    code = """
        "a".encode("idna"); os.setgid(65534); os.setuid(65534)
        print(where("127.0.0.1"), where("www.example"), outcome(where, "10.0.0.5"), sep=",")
    """
    assert shared_shell("docker-root").python(code) == f"laptop 127.0.0.1,laptop {PUBLIC},EACCES"


def test_in_a_container_root_can_route_a_program_that_it_starts_as_another_user(shared_shell):
    as_nobody = ["setpriv", "--reuid=65534", "--regid=65534", "--clear-groups", "env", "-C", "/", "HOME=/"]
    script = "curl -s web.internal; echo; curl -s www.example; echo; dig +short www.example"
    shell = shared_shell("docker-root")
    assert shell.run(*as_nobody, "sh", "-c", script).splitlines() == ["site 10.0.0.5", f"laptop {PUBLIC}", PUBLIC]
    assert shell.python('print(where("web.internal"))') == "site 10.0.0.5"


def test_memory_is_not_trusted_once_its_thread_has_stopped_waiting(networks):
    """The thread's id might be another's by then. Here an answer ends the wait, so that the memory is still there."""
    code = """if True:
        import os, socket
        from concurrent.futures import ThreadPoolExecutor
        from tunnelkit.run.routing import call_filter, kernel, memory
        abi, filtered = call_filter.ABIS[os.uname().machine], ThreadPoolExecutor(1)
        program = call_filter.build_filter(abi, answers_names=False, swaps_sockets=False)
        listener = filtered.submit(kernel.install_filter, abi, program).result()
        connecting = filtered.submit(socket.socket(socket.AF_UNIX).connect_ex, "nowhere")
        call = kernel.TrappedCall.receive(listener)
        with memory.Memories().open(call) as opened:
            print(opened.read(call.arguments[1] + 2, 7))
            call.fail(1); connecting.result()
            try: opened.read(call.arguments[1] + 2, 7)
            except FileNotFoundError: print("refused")
    """
    done = subprocess.run(networks.on_laptop(sys.executable, "-c", code), capture_output=True, text=True)
    assert done.stdout == "b'nowhere'\nrefused\n", done.stderr
