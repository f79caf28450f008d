"""Real clients, unchanged, that reach the site by its real names and addresses."""

import hashlib
import json
import shlex
import ssl
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.lab.link import FaultyLink
from tests.lab.manual import blocks
from tests.lab.postgres import Postgres
from tests.lab.programs import need
from tests.lab.tls import Authority
from tests.lab.waiting import PATIENCE, free_port, until
from tests.routing.networks import GATEWAY, PROGRAMS, PUBLIC, ROUTES, Shell

HOSTS = ["web.internal", "10.0.0.6", "www.example"]
PLACES = ["site 10.0.0.5", "site 10.0.0.6", f"laptop {PUBLIC}"]


def test_curl_verifies_a_certificate_for_the_real_name(networks, shell, tmp_path):
    authority = Authority(tmp_path)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(*authority.issue("web.internal"))

    def serve(sock):
        with context.wrap_socket(sock, server_side=True) as secure:
            networks.site.web(secure)

    networks.site.serve(port := free_port(), serve)
    curl = [need("curl"), "-sS", "--cacert", authority.file, f"https://web.internal:{port}/"]
    assert shell.run("sh", "-c", '"$@" & wait $!', "sh", *curl, "--tcp-fastopen") == "site 10.0.0.5"


def test_node_with_the_c_library_and_with_c_ares(shell):
    code = """(async () => {
        const [found] = await require("dns").promises.resolve4("web.internal");
        for (const host of [...process.argv.slice(1), found]) console.log(await (await fetch(`http://${host}/`)).text());
    })()"""
    assert shell.run(need("node"), "-e", code, *HOSTS).splitlines() == [*PLACES, PLACES[0]]


def test_java(shell):
    quickly = ["-XX:TieredStopAtLevel=1", "-XX:+UseSerialGC"]
    assert shell.run(need("java"), *quickly, PROGRAMS / "Fetch.java", *HOSTS).splitlines() == [*PLACES, "true"]


def test_a_static_musl_program(shell, tmp_path):
    subprocess.run([need("musl-gcc"), "-static", "-o", tmp_path / "fetch", PROGRAMS / "fetch.c"], check=True)
    assert [shell.run(tmp_path / "fetch", host).splitlines()[-1] for host in HOSTS] == PLACES


def test_uvloop_and_dnspython(shell):
    code = """if True:
        import asyncio, sys, dns.resolver, uvloop
        async def get(host):
            reader, writer = await asyncio.open_connection(host, 80)
            writer.write(b"GET / HTTP/1.0\\r\\n\\r\\n")
            return (await reader.read()).decode().splitlines()[-1]
        async def main(hosts): print(*await asyncio.gather(*map(get, hosts)), sep="\\n")
        uvloop.run(main([*sys.argv[1:] * 20, dns.resolver.resolve("web.internal", lifetime=30)[0].address]))
    """
    assert shell.run(sys.executable, "-c", code, *HOSTS).splitlines() == [*PLACES * 20, PLACES[0]]


def test_psql_verifies_the_servers_name(networks, shared_shell, stack):
    server = Postgres()
    authority = Authority(server.folder)
    certificate, key = authority.issue("admin.internal")  # At the site, this name is the gateway's own loopback.
    subprocess.run(f"chown nobody {key} && chmod 600 {key}", shell=True, check=True)
    server.options += ["-l", "-c", f"ssl_cert_file={certificate}", "-c", f"ssl_key_file={key}"]
    with networks.site.entered():
        stack.enter_context(server)
    login = f"host=admin.internal port={server.port} user=app dbname=postgres"
    query = "select ssl from pg_stat_ssl where pid = pg_backend_pid()"
    psql = [need("psql"), f"{login} sslmode=verify-full sslrootcert={authority.file}", "-Atc", query]
    assert shared_shell("plain").run(*psql) == "t"


def test_redis_cli_follows_a_cluster_to_each_member(networks, shell, stack, tmp_path):
    server = need("redis-server")
    cli = server.replace("bin/redis-server", "bin/redis-cli")
    port, bus = free_port(), free_port()
    members = {"10.0.0.11": (0, 5460), "10.0.0.12": (5461, 10922), "10.0.0.13": (10923, 16383)}

    def at_site(host, *words):
        return networks.site.run(cli, "-h", host, "-p", port, *words).stdout

    for host, slots in members.items():
        options = {"bind": host, "port": port, "cluster-port": bus, "cluster-announce-ip": host, "protected-mode": "no"}
        options |= {"cluster-enabled": "yes", "cluster-config-file": f"{host}.conf", "dir": tmp_path, "save": ""}
        networks.site.start(stack, server, *(word for name, value in options.items() for word in (f"--{name}", value)))
        networks.site.wait_for_port(host, port)
        at_site(host, "cluster", "addslotsrange", *slots)
        at_site(host, "cluster", "meet", "10.0.0.11", port, bus)
    until(lambda: all("cluster_state:ok" in at_site(host, "cluster", "info") for host in members), "the cluster")
    script = f"printf 'set a 1\\nset b 2\\nset c 3\\nget a\\n' | {cli} -c -h 10.0.0.11 -p {port}"
    assert [line for line in shell.run("sh", "-c", script).splitlines() if "->" not in line] == ["OK", "OK", "OK", "1"]
    assert [at_site(host, "dbsize").strip() for host in members] == ["1"] * 3


def test_consul_its_dns_and_terraforms_backend(networks, stack, tmp_path):
    """Both programs are in Go. They run as in a container, where the supervisor has to swap their sockets."""
    consul, terraform = need("consul"), need("terraform")
    agent = ["agent", "-dev", "-client", "0.0.0.0", "-bind", "10.0.0.5", "-hcl", "disable_update_check = true"]
    networks.site.run("ip", "address", "replace", "10.0.0.5/32", "dev", "lo")
    networks.site.start(stack, consul, *agent, "-node", "lab", "-advertise", "10.0.0.5")
    until(lambda: "consul" in networks.site.run(consul, "catalog", "services", check=False).stdout, "Consul")
    backend = {"consul": {"address": "consul.service.consul:8500", "path": "state"}}
    (tmp_path / "main.tf.json").write_text(
        json.dumps({"terraform": {"backend": backend}, "output": {"x": {"value": 7}}})
    )

    flags = ["--route", "*.consul", "--route", "10.0.0.0/8", "--dns", "127.0.0.1:8600"]
    with Shell(networks, *networks.gateway, *flags, confinement="docker") as shell:
        assert "8300 lab.node.dc1.consul." in shell.run(need("dig"), "+short", "consul.service.consul", "SRV")
        shell.run(terraform, f"-chdir={tmp_path}", "init")
        shell.run(terraform, f"-chdir={tmp_path}", "apply", "-auto-approve")
        state = shell.run(consul, "kv", "get", "-http-addr", "lab.node.consul:8500", "state")
    assert json.loads(state)["outputs"]["x"]["value"] == 7


@pytest.fixture
def faulty(networks, stack):
    """A FaultyLink on the laptop's loopback that leads to the site's sshd, and the arguments to log in through it."""
    sshd = networks.sshd
    with networks.laptop.entered():
        link = stack.enter_context(FaultyLink(sshd.port, host=GATEWAY))
    return link, [f"{sshd.user}@127.0.0.1:{link.port}", *sshd.flags, "-o", f"HostKeyAlias={GATEWAY}"]


@pytest.mark.parametrize("resumes", [True, False])
def test_with_resume_a_download_outlives_link_cuts_and_without_it_is_reset(networks, faulty, tmp_path, resumes):
    link, gateway = faulty
    piece = hashlib.shake_128().digest(1 << 20)
    turns = threading.Semaphore(0)

    def serve(sock):
        sock.recv(1000)
        sock.sendall(b"HTTP/1.0 200 OK\r\n\r\n")  # With no length, only a reset can tell curl of a cut.
        for _ in range(3):
            sock.sendall(piece)
            turns.acquire(timeout=PATIENCE)

    networks.site.serve(port := free_port(), serve)
    file = tmp_path / "download"
    with Shell(networks, *gateway, *ROUTES, *["--resume"] * resumes) as shell, ThreadPoolExecutor() as pool:
        curl = pool.submit(shell.run, "sh", "-c", f"curl -sN -o {file} http://web.internal:{port}/; echo $?")
        for count in (1, 2, 3) if resumes else (1,):
            until(lambda: file.exists() and file.stat().st_size == count * len(piece), "a piece")  # noqa: B023
            link.cut()
            turns.release(1 if resumes else 3)
        assert curl.result() == ("0" if resumes else "56")
    assert file.read_bytes() == piece * (3 if resumes else 1)


def test_the_manuals_examples(networks, home):
    need("curl")
    (home / "ssh_config").write_text(f"Host jumpbox\nHostName {GATEWAY}\nPort {networks.sshd.port}\n")
    (home / "tunnelkit.toml").write_text(blocks("routing.md", "toml")[0])
    variables = {f"TUNNELKIT_{name.upper()}": str(value) for name, value in networks.sshd.settings.items()}
    variables["TUNNELKIT_SSH_CONFIG"] = str(home / "ssh_config")
    first, _, doctor, proxy, *_ = (shlex.split(block)[1:] for block in blocks("routing.md", "sh"))
    by_entry = ["run", "@staging", "-f", home / "tunnelkit.toml", *first[first.index("--") :]]
    for words in (first, proxy, by_entry):
        assert networks.tunnelkit(*words, env=variables).stdout == "site 10.0.0.5"
    assert networks.tunnelkit(*doctor, env=variables).stdout.endswith("All is well.\n")
