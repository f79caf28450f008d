"""Reading Compose files and the Dockerfile."""

import json
import re
import subprocess
import textwrap

from tests.lab.programs import ROOT, need


def config(text, *flags, **options):
    """What `docker-compose config` makes of a file."""
    command = [need("docker-compose"), "--project-directory", ROOT, "-p", "lab", "-f", "-", "config", "--format=json"]
    done = subprocess.run([*command, *flags], input=text, capture_output=True, text=True, **options)
    assert (done.returncode, done.stderr) == (0, "")
    return json.loads(done.stdout.replace("$$", "$"))


def read_yaml(text):
    """Any YAML document: Compose passes extensions through."""
    return config("services: {}\nx-document:\n" + textwrap.indent(text, "  "), "--no-interpolate")["x-document"]


def image():
    """What the Dockerfile's last stage gives to a container, under Compose's names."""
    stage = (ROOT / "Dockerfile").read_text().replace("\\\n", " ").rpartition("\nFROM ")[2]
    lines = dict(re.findall(r"(?m)^([A-Z]+) (.*)", stage))
    return {
        "environment": dict(re.findall(r"\b(?!PATH)(\w+)=(\S+)", lines["ENV"])),
        "user": lines["USER"],
        "command": json.loads(lines["ENTRYPOINT"]) + json.loads(lines["CMD"]),
        "healthcheck": {"test": ["CMD", *json.loads(lines["HEALTHCHECK"].partition(" CMD ")[2])]},
    }
