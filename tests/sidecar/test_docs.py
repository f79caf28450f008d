"""The examples of docs/sidecar.md and docs/ci.md, with the lab's addresses in place of theirs."""

import base64
import os
import re
import shlex
import subprocess

import pytest

from tests.lab.command import TUNNELKIT, Running
from tests.lab.keys import fingerprint
from tests.lab.probe import get
from tests.lab.programs import ROOT, need
from tests.lab.target import web
from tests.lab.waiting import PATIENCE, free_port, until
from tests.sidecar.compose import config, image, read_yaml
from tunnelkit.health import metrics

SIDECAR, CI = ((ROOT / "docs" / name).read_text() for name in ("sidecar.md", "ci.md"))


def example(page, heading, language="yaml"):
    return re.search(f"```{language}\n(.*?)```", page.partition(f"# {heading}\n")[2], re.DOTALL)[1]


@pytest.fixture
def in_lab(sshd, make_target, home, monkeypatch):
    monkeypatch.chdir(home)
    monkeypatch.setenv("TUNNELKIT_SSH_CONFIG", "none")
    folders = [os.path.dirname(program) for program in (TUNNELKIT, need("curl"))]
    monkeypatch.setenv("PATH", os.pathsep.join([*folders, os.environ["PATH"]]))
    port = free_port()
    swaps = {
        "ci@jump.example.com": sshd.address,
        "consul.internal:8500": f"{port}:{make_target(web).address}",
        "SHA256:FINGERPRINT": fingerprint(sshd.host_key),
        "/secrets/key": str(sshd.key),
        "ci_key": str(sshd.key),
        "//tunnelkit:": "//127.0.0.1:",
        "0.0.0.0": "127.0.0.1",
        "8500": str(port),
        "9090": str(free_port()),
    }
    return lambda text: re.sub("|".join(map(re.escape, swaps)), lambda found: swaps[found[0]], str(text))


@pytest.fixture
def start(in_lab, stack):
    """Start the sidecar as the image would with these variables, and return its health port."""

    def start(variables, key=None):
        given = {name: in_lab(value) for name, value in (image()["environment"] | variables).items()}
        stack.enter_context(Running(*image()["command"][1:], env=given | ({"TUNNELKIT_KEY": key} if key else {})))
        return int(given["TUNNELKIT_HEALTH"].rpartition(":")[2])

    return start


def shell(script):
    done = subprocess.run(["sh", "-ec", script], capture_output=True, text=True, timeout=3 * PATIENCE)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_the_first_example(in_lab):
    assert "hello" in shell("trap 'kill $!; wait' EXIT\n" + in_lab(example(SIDECAR, "The sidecar", "sh")))


def test_every_metric_and_cause_is_listed():
    names = re.findall(r"# TYPE tunnelkit_(\w+)", metrics.render([]).decode())
    assert names and [name for name in (*names, *metrics.CAUSES) if f"`{name}`" not in SIDECAR] == []


def test_github_actions(in_lab, start, sshd):
    text = example(CI, "GitHub Actions")
    linted = subprocess.run([need("actionlint"), "-"], input=text, capture_output=True, text=True)
    assert linted.returncode == 0, linted.stdout
    _, starting, waiting, using, _ = read_yaml(text)["jobs"]["deploy"]["steps"]
    assert set(re.findall(r"-e (\w+)", starting["run"])) == set(starting["env"])
    start(starting["env"], sshd.key.read_text())
    assert shell(in_lab(f"{waiting['run']}\n{using['run']}")) == "ready\nhello"


def test_gitlab_ci(in_lab, start, sshd):
    job = read_yaml(example(CI, "GitLab CI"))["deploy"]
    start(job["variables"], base64.b64encode(sshd.key.read_bytes()).decode())
    assert shell(in_lab("\n".join(job["script"]))) == "ready\nhello"


def test_compose(in_lab, start, sshd):
    services = config(example(CI, "Compose"), env=os.environ | {"JUMP_KEY": "stand-in"})["services"]
    health = start(services["tunnelkit"]["environment"], sshd.key.read_text())
    until(lambda: get(health)[0] == 200)
    assert shell(in_lab(shlex.join(services["app"]["command"]))) == "hello"


def test_kubernetes(in_lab, start):
    pod = read_yaml(example(CI, "Kubernetes"))["spec"]["template"]["spec"]
    [sidecar], [job] = pod["initContainers"], pod["containers"]
    start({each["name"]: each["value"] for each in sidecar["env"]})
    for probe in (sidecar[name]["httpGet"] for name in ("startupProbe", "livenessProbe")):
        until(lambda probe=probe: get(int(in_lab(probe["port"])), probe["path"])[0] == 200)
    assert shell(in_lab(shlex.join(job["command"]))) == "hello"
