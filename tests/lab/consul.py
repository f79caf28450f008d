"""A real Consul agent in development mode, on loopback."""

import contextlib
import http.client
import json
import os
import subprocess
import urllib.parse
from pathlib import Path

from tests.lab.programs import need
from tests.lab.tls import Authority
from tests.lab.waiting import PATIENCE, free_port, until

ROOT_TOKEN = "lab-root-token"


class Agent:
    """A `secure` one also has ACLs that deny by default, and a TLS port for `localhost` with client certificates."""

    def __init__(self, folder, secure=False):
        self.folder, self.secure, self.program = Path(folder), secure, need("consul")
        self.port, self.tls_port = free_port(), free_port()
        self.address = f"127.0.0.1:{self.port}"
        self.authority = Authority(self.folder / "tls") if secure else None

    def start(self):
        ports = {"http": self.port, "server": free_port(), "serf_lan": free_port()}
        config = {
            "node_name": "lab",
            "bind_addr": "127.0.0.1",
            "disable_update_check": True,
            "log_level": "warn",
            "ports": ports | {"serf_wan": -1, "dns": -1, "grpc": -1},
        }
        if self.secure:
            config["ports"]["https"] = self.tls_port
            config["cert_file"], config["key_file"] = self.authority.issue("localhost")
            config |= {"ca_file": self.authority.file, "verify_incoming_https": True, "primary_datacenter": "dc1"}
            config["acl"] = {"enabled": True, "default_policy": "deny", "tokens": {"master": ROOT_TOKEN}}
        (self.folder / "agent.json").write_text(json.dumps(config))
        with open(self.folder / "log", "w") as log:
            self.process = subprocess.Popen(
                [self.program, "agent", "-dev", "-config-file", self.folder / "agent.json"],
                env={"HOME": str(self.folder), "PATH": os.environ["PATH"], "CHECKPOINT_DISABLE": "1"},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )
        try:
            until(self._is_ready, "Consul")
        except BaseException:
            self.stop()
            raise
        return self

    def stop(self):
        self.process.kill()
        self.process.wait()

    def call(self, method, path, body=None):
        """Straight to the agent, with none of tunnelkit. A 404 is None."""
        data = body if isinstance(body, bytes | None) else json.dumps(body).encode()
        headers = {"X-Consul-Token": ROOT_TOKEN} if self.secure else {}
        with contextlib.closing(http.client.HTTPConnection(self.address, timeout=PATIENCE)) as connection:
            connection.request(method, f"/v1/{path}", data, headers)
            with connection.getresponse() as reply:
                status, answer = reply.status, reply.read()
        if status not in (200, 404):
            raise OSError(f"Consul answered {status}: {answer}")
        return json.loads(answer) if status == 200 and answer else None

    def snapshot(self):
        """Every key and config entry with its ModifyIndex: equal if nothing has changed."""
        entries = {f"{entry['Kind']}:{entry['Name']}": entry["ModifyIndex"] for entry in self.entries()}
        return entries | {item["Key"]: item["ModifyIndex"] for item in self.call("GET", "kv/?recurse") or ()}

    def clear(self):
        self.call("DELETE", "kv/?recurse")
        for entry in self.entries():
            self.call("DELETE", f"config/{entry['Kind']}/{urllib.parse.quote(entry['Name'])}")

    def command(self, *words):
        """The real `consul` command, against this agent."""
        variables = {"HOME": str(self.folder), "CONSUL_HTTP_ADDR": self.address, "CHECKPOINT_DISABLE": "1"}
        return subprocess.run([self.program, *words], env=variables, capture_output=True, text=True, timeout=PATIENCE)

    def token(self, rules):
        policy = self.call("PUT", "acl/policy", {"Name": os.urandom(8).hex(), "Rules": rules})
        return self.call("PUT", "acl/token", {"Policies": [{"ID": policy["ID"]}]})["SecretID"]

    def entries(self):
        kinds = ("service-router", "service-splitter", "service-resolver", "service-defaults", "proxy-defaults")
        return [entry for kind in kinds for entry in self.call("GET", f"config/{kind}")]

    def _is_ready(self):
        assert self.process.poll() is None, (self.folder / "log").read_text()
        try:
            return self.call("GET", "catalog/nodes") and (not self.secure or self.call("GET", "acl/token/self"))
        except OSError:
            return False

    def __enter__(self):
        return self.start()

    def __exit__(self, *error):
        self.stop()
