"""What a program was written against keeps working: exit codes, JSON keys and metrics."""

import json

from prometheus_client.parser import text_string_to_metric_families

from tests.lab.command import Running
from tests.lab.probe import get
from tests.lab.waiting import free_port

COUNTERS = {"connections", "connections_total", "bytes_sent", "bytes_received", "errors"}
STATUS = {"name", "gateway", "pid", "state", "forwards", "ready", "reason", "reconnects", *COUNTERS}
FORWARD = {"name", "target", "host", "port", "address", "kind", *COUNTERS}
METRICS = {
    "tunnelkit_link_up": {"tunnel"},
    "tunnelkit_link_state": {"tunnel", "state"},
    "tunnelkit_ready": {"tunnel"},
    "tunnelkit_reconnects_total": {"tunnel"},
    "tunnelkit_open_connections": {"tunnel", "forward"},
    "tunnelkit_connections_total": {"tunnel", "forward"},
    "tunnelkit_bytes_total": {"tunnel", "forward", "direction"},
    "tunnelkit_errors_total": {"tunnel", "forward", "cause"},
}
LABEL_VALUES = {
    *("default", "connecting", "up", "reconnecting", "failed", "closed", "sent", "received"),
    *("target_refused", "target_timeout", "target_unreachable", "target_prohibited"),
    *("link_lost", "no_link", "not_allowed", "bad_request", "limit", "descriptors"),
}


def test_the_keys_of_a_status_the_routes_and_the_metrics(sshd, echo):
    port = free_port()
    with Running("open", sshd.address, echo.address, "--json", "--health", port, *sshd.flags) as process:
        printed, served = process.ready(), json.loads(get(port, "/status")[1])
        assert (get(port, "/healthz"), get(port, "/readyz")) == ((200, "ok\n"), (200, "ready\n"))
        samples = [s for family in text_string_to_metric_families(get(port, "/metrics")[1]) for s in family.samples]
    for status in (printed, served, served["tunnels"][0]):
        assert set(status) >= STATUS and set(status["forwards"][0]) >= FORWARD
    assert {sample.name: set(sample.labels) for sample in samples if sample.name in METRICS} == METRICS
    assert {value for sample in samples for value in sample.labels.values()} >= LABEL_VALUES


def test_the_keys_of_trust_and_doctor(sshd, echo, cli):
    trusted = json.loads(cli("trust", sshd.address, *sshd.flags, "--json").stdout)
    assert set(trusted) >= {"host", "type", "fingerprint", "file", "recorded"}
    report = json.loads(cli("doctor", sshd.address, echo.address, *sshd.flags, "--json").stdout)
    assert report["ok"] is True
    steps = ["config", "dns", "tcp", "host key", "login", "listen", "forwarding", "target"]
    assert [step["step"] for step in report["steps"]] == steps
    assert all(set(step) >= {"step", "hop", "ok", "seconds", "detail", "settings"} for step in report["steps"])
    assert set(report["steps"][0]["settings"][0]) >= {"name", "value", "origin"}


def test_the_exit_codes(sshd, echo, cli):
    nowhere, gateway = f"127.0.0.1:{free_port()}", [sshd.address, *sshd.flags]
    commands = {
        1: ["wait", "--timeout", "0"],
        2: ["open", *gateway, "--hold", "soon"],
        10: ["open", nowhere, *sshd.flags],
        11: ["open", *gateway, "--host-key", "SHA256:" + "a" * 43],
        12: ["open", *gateway, "-l", "nobody-at-all"],
        13: ["open", *gateway, f"{echo.port}:{echo.address}"],
        14: ["open", *gateway, nowhere, "--check"],
        15: ["consul", "--via", *gateway, "--addr", echo.address, "kv", "get", "a"],
        125: ["run", nowhere, *sshd.flags, "--", "true"],
        126: ["run", *gateway, "--", "/dev/null"],
        127: ["run", *gateway, "--", "no-such-program"],
    }
    assert [cli(*arguments).returncode for arguments in commands.values()] == list(commands)
