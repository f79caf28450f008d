"""docker-compose.test.yml, with namespaces for its containers and this machine's programs for its images."""

import graphlib
import os

import pytest

from tests.lab.command import TUNNELKIT
from tests.lab.programs import ROOT, need
from tests.lab.waiting import until
from tests.sidecar.compose import config, image
from tests.sidecar.namespaces import Host, Pid1, need_namespaces


@pytest.fixture(scope="module")
def compose():
    return config((ROOT / "docker-compose.test.yml").read_text())


class Topology:
    def __init__(self, compose, stack, folder):
        self.stack, self.services = stack, {name: _with_image(each) for name, each in compose["services"].items()}
        self.hosts = {name: stack.enter_context(Host()) for name in self.services}
        self.addresses, self.running = {}, {}
        switch = stack.enter_context(Host())
        for subnet, network in enumerate(compose["networks"], 18):
            if switch.run(need("ip"), "link", "add", "name", network, "up", "type", "bridge", check=False).returncode:
                pytest.skip("this kernel has no bridges")
            for number, (name, host) in enumerate(self.hosts.items(), 2):
                if network in self.services[name]["networks"]:
                    address = self.addresses[name, network] = f"172.{subnet}.0.{number}"
                    pair = f"type veth peer name {network} netns {host.pid}"
                    switch.ip(f"link add name v{subnet}-{number} up master {network} {pair}")
                    host.ip(f"address add {address}/16 dev {network}", f"link set dev {network} up")
        for name, host in self.hosts.items():
            service = self.services[name]
            known = [f"{ip} {peer}\n" for (peer, net), ip in self.addresses.items() if net in service["networks"]]
            (folder / f"{name}.hosts").write_text("127.0.0.1 localhost\n" + "".join(known))
            host.mount(folder / f"{name}.hosts", "/etc/hosts")
            for volume in service.get("volumes", ()):
                (folder / volume["source"]).mkdir(exist_ok=True)
                host.mount(folder / volume["source"], volume["target"], volume.get("read_only", False))
            if service.get("read_only"):
                host.run("mount", "-o", "remount,bind,ro", "/")

    def start(self, name):
        for needed in self.services[name].get("depends_on", ()):
            until(lambda needed=needed: self.is_healthy(needed), f"{needed} to be healthy", 60)
        command, environment = self._inside(name, self.services[name]["command"])
        self.running[name] = self.stack.enter_context(Pid1(command, self.hosts[name].enter, env=environment))
        return self.running[name]

    def is_healthy(self, name):
        assert self.running[name].poll() is None, self.running[name].log
        kind, *words = self.services[name]["healthcheck"]["test"]
        command, environment = self._inside(name, words if kind == "CMD" else ["sh", "-c", *words])
        return self.hosts[name].run(*command, env=environment, check=False).returncode == 0

    def _inside(self, name, command):
        service = self.services[name]
        programs = [TUNNELKIT, need("consul"), need("curl"), need("ssh-keygen")]
        path = os.pathsep.join([*map(os.path.dirname, programs), "/usr/bin", "/bin"])
        if "user" in service:  # it may read anything, since this Python can be in root's home
            uid, gid = service["user"].split(":")
            reading = ["--inh-caps=+dac_read_search", "--ambient-caps=+dac_read_search"]
            becoming = [f"--reuid={uid}", f"--regid={gid}", "--clear-groups", "--pdeathsig=keep"]
            command = [need("setpriv"), *becoming, *reading, *command]
        return command, {"PATH": path, "HOME": "/run", **service.get("environment", {})}


def _with_image(service):
    merged = image() if service.get("build", {}).get("context") == str(ROOT) else {}
    for key, value in service.items():
        if value is not None:
            merged[key] = merged.get(key, {}) | value if isinstance(value, dict) else value
    return merged


def test_compose_accepts_the_file_and_only_the_jump_host_is_inside(compose):
    assert compose["networks"]["inside"]["internal"]
    assert {name for name, each in compose["services"].items() if "inside" in each["networks"]} == {"jump", "consul"}
    assert not any("ports" in service for service in compose["services"].values())
    for service in compose["services"].values():
        assert "image" in service or os.path.exists("{context}/{dockerfile}".format(**service["build"]))


def test_consul_is_reached_through_the_sidecar_and_no_other_way(compose, stack, tmp_path):
    need_namespaces()
    need("sshd")
    topology = Topology(compose, stack, tmp_path)
    needs = {name: service.get("depends_on", ()) for name, service in compose["services"].items()}
    started = {name: topology.start(name) for name in graphlib.TopologicalSorter(needs).static_order()}
    assert started["test"].wait(90) == 0, "".join(process.log for process in started.values())
    assert started["test"].log.count("Wrote and read back") == 2

    key = f"http://{topology.addresses['consul', 'inside']}:8500/v1/kv/sidecar?raw"
    assert topology.hosts["jump"].run("curl", "-fsS", key).stdout == "second"
    for name in ("test", "tunnelkit"):
        assert topology.hosts[name].run("curl", "-fsS", key, check=False).returncode == 7
    assert (tmp_path / "keys/key").stat().st_uid == int(topology.services["tunnelkit"]["user"].split(":")[0])

    started["consul"].kill()
    until(lambda: topology.hosts["jump"].run("curl", "-s", key, check=False).returncode == 7, "Consul to end")
    assert topology.hosts["test"].run(*topology.services["test"]["command"], check=False).returncode != 0
