"""The built image. build_image.sh builds it and runs these; pytest does not collect them by itself."""

import json
import os
import signal
import subprocess
from pathlib import Path

import pytest

from tests.lab.probe import get
from tests.lab.sshd import descendants
from tests.lab.waiting import PATIENCE, free_port, until
from tests.sidecar.namespaces import Pid1
from tests.sidecar.story import variables, whole_life

UID = "31337:0"  # as OpenShift would choose: no name, no home


def buildah(*arguments):
    return subprocess.run(["buildah", *arguments], stdout=subprocess.PIPE, text=True, check=True).stdout.strip()


@pytest.fixture(scope="module")
def image():
    return json.loads(buildah("inspect", "--type", "image", "localhost/tunnelkit"))["Docker"]["config"]


@pytest.fixture(scope="module")
def container():
    name = buildah("from", "--pull-never", "localhost/tunnelkit")
    yield name
    buildah("rm", name)


class Container(Pid1):
    """`buildah run` has no PID namespace and no read-only root, so the image's own programs make both."""

    def __init__(self, container, command, environment):
        passed = [f"--env={name}={value}" for name, value in environment.items()]
        uid, gid = UID.split(":")
        script = (
            "mount -o remount,bind,ro / && ! touch /tmp/probe 2>/dev/null && exec unshare --pid --kill-child "
            f'setpriv --reuid={uid} --regid={gid} --clear-groups --pdeathsig=keep env HOME=/ "$@"'
        )
        run = [
            "buildah",
            "run",
            "--user=0",
            "--cap-add=CAP_SYS_ADMIN",
            *passed,
            container,
            "--",
            "sh",
            "-c",
            script,
            "sh",
        ]
        super().__init__([*run, *command], stdout=subprocess.PIPE, text=True)

    def ready(self):
        return json.loads(self.stdout.readline())

    def terminate(self):
        statuses = {pid: Path(f"/proc/{pid}/status").read_text() for pid in descendants(self.pid)}
        [first] = [pid for pid, text in statuses.items() if "\t1\nNSpgid" in text and "Uid:\t31337" in text]
        os.kill(first, signal.SIGTERM)


def test_its_whole_life_as_pid_1_with_any_uid_and_a_read_only_root(image, container, stack, tmp_path):
    whole_life(stack, tmp_path, lambda given: Container(container, image["Entrypoint"] + image["Cmd"], given))


def test_the_health_check_follows_the_link(image, container, sshd, link, echo):
    health = free_port()
    given = variables(sshd, f"{free_port()}:{echo.address}", gateway=link.address, health=f"127.0.0.1:{health}")

    def check():
        with Container(container, image["Healthcheck"]["Test"][1:], given) as process:
            return process.wait(PATIENCE)

    with Container(container, image["Entrypoint"] + image["Cmd"], given) as sidecar:
        until(lambda: "on loopback only" in sidecar.log)
        assert check() == 0
        link.take_down()
        until(lambda: get(health)[0] == 503)
        assert check() == 1


def test_it_is_not_root_and_turns_on_health_alone(image, container):
    assert buildah("run", container, "id", "-u") == "65532"
    assert [line for line in image["Env"] if line.startswith("TUNNELKIT_")] == ["TUNNELKIT_HEALTH=0.0.0.0:9090"]


def test_all_that_it_loads_is_compiled(container):
    script = (
        "import os, sys, tunnelkit.named.foreground, tunnelkit.health.server, tunnelkit_cli.up, http.client;"
        "specs = [getattr(module, '__spec__', None) for module in list(sys.modules.values())];"
        "print([spec.name for spec in specs if spec and spec.cached and not os.path.exists(spec.cached)])"
    )
    assert buildah("run", container, "python3", "-B", "-c", script) == "[]"


def test_nothing_of_the_build_is_left(container):
    root = Path(buildah("mount", container))
    assert not [path for path in ("src", "opt/tunnelkit/bin/pip", "root/.cache") if (root / path).exists()]
    assert not any(path.stat().st_size for path in (root / "etc/pip.conf", root / "run/pip/ca.crt") if path.exists())


def test_the_tools_image_has_what_the_compose_file_runs():
    name = buildah("from", "--pull-never", "localhost/tools")
    try:
        found = buildah("run", name, "which", "curl", "ssh-keygen", "ssh-keyscan", "/usr/sbin/sshd")
        assert len(found.split()) == 4
        assert buildah("run", name, "getent", "shadow", "nobody").startswith("nobody:*:")  # sshd refuses a `!`
    finally:
        buildah("rm", name)
