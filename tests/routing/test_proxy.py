"""Routes where a command cannot be supervised: `run --proxy --route`, and /proxy.pac on a `-D` port."""

import json
import subprocess

import tunnelkit
from tests.lab.command import TUNNELKIT
from tests.lab.programs import need
from tests.lab.target import exchange
from tests.lab.waiting import until
from tests.routing.networks import PUBLIC, RESOLVER, ROUTES, Shell
from tunnelkit.forward.pac import pac_script
from tunnelkit.model.addresses import Endpoint
from tunnelkit.model.routes import Routes


def places(shell, hosts, flags=""):
    """Where curl finds each host, or the status with which the proxy refuses it."""
    script = f'for host; do curl -sf {flags} "http://$host/" || printf refused; echo; done'
    return dict(zip(hosts, shell.run("sh", "-c", script, "sh", *hosts).splitlines(), strict=True))


def test_the_proxy_sends_routes_through_the_gateway_and_the_rest_directly(networks):
    need("curl")
    expected = {
        "web.internal": "site 10.0.0.5",
        "admin.internal": "site 127.0.0.1",
        "10.2.3.4": "site 10.2.3.4",
        "[fd00::5]": "site fd00::5",
        "[::ffff:10.2.3.4]": "site 10.2.3.4",
        "rds.example": "site 10.0.0.9",
        "www.example": f"laptop {PUBLIC}",
        "127.0.0.2": "laptop 127.0.0.2",
        "nowhere.internal": "refused",
        "10.0.0.5:1": "refused",
        "missing.example": "refused",
    }
    flags = ["--proxy", "-v", *networks.gateway, *ROUTES, "-e", "SOCKS={socks.url}"]
    with Shell(networks, *flags, confinement="no-seccomp", env={"NO_PROXY": ".internal,10.0.0.0/8"}) as shell:
        for way in ("", "--proxytunnel", "-x $SOCKS"):
            assert places(shell, expected, way) == expected
        until(lambda: "Routed: web.internal:80" in shell.log and "Not routed: www.example:80" in shell.log)


def test_the_proxy_asks_the_sites_dns_server(networks):
    need("curl")
    expected = {
        "only.internal": "site 10.0.0.6",
        "six.internal": "site fd00::5",
        "alias.internal": f"site {PUBLIC}",
        "db.internal": "refused",  # Only the gateway's hosts file has it.
    }
    with Shell(networks, "--proxy", *networks.gateway, "--route", "*.internal", "--dns", RESOLVER) as shell:
        assert places(shell, expected) == expected


def test_a_port_serves_the_script_for_its_routes_without_its_password(sshd):
    def ask(tunnel, host):
        request = f"GET /proxy.pac HTTP/1.1\r\nHost: {host}:{tunnel.port}\r\n\r\n"
        return exchange(tunnel.port, request.encode()).decode()

    with tunnelkit.open(sshd.address, socks=0, route="*.internal", proxy_password="pw", **sshd.settings) as tunnel:
        head, script = ask(tunnel, "localhost").split("\r\n\r\n")
        assert "200 OK" in head and "application/x-ns-proxy-autoconfig" in head
        assert script == pac_script(Routes(["*.internal"]), Endpoint("localhost", tunnel.port))
        assert ask(tunnel, "rebound.example").startswith("HTTP/1.1 403")
    with tunnelkit.open(sshd.address, socks=0, **sshd.settings) as tunnel:
        assert ask(tunnel, "127.0.0.1").startswith("HTTP/1.1 404")


def test_a_reload_changes_the_script(sshd, home, stack):
    file = home / "tunnelkit.toml"
    entry = {"gateway": sshd.address, **sshd.settings, "socks": 0}
    start = "version = 1\n[tunnels.work]\n" + "".join(f"{k} = {json.dumps(v)}\n" for k, v in entry.items())
    stack.callback(subprocess.run, [TUNNELKIT, "close", "--all"], capture_output=True)
    for name, command in {"a.internal": ["up", "--detach"], "b.internal": ["reload"]}.items():
        file.write_text(f'{start}route = "{name}"')
        status = json.loads(subprocess.check_output([TUNNELKIT, *command, "-f", file, "--json"]))
        script = exchange(status["forwards"][0]["port"], b"GET /proxy.pac HTTP/1.1\r\nHost: localhost\r\n\r\n")
        assert f'var names = ["{name}"]' in script.decode()
