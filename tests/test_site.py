"""The manual as a site, and the steps that CONTRIBUTING.md gives a newcomer."""

import importlib
import os
import re
import subprocess
import sys

from tests.lab.manual import blocks
from tests.lab.programs import ROOT, skip_if_quick


def run(*arguments, **variables):
    skip_if_quick()
    command = [sys.executable, "-m", *arguments]
    done = subprocess.run(command, cwd=ROOT, env=os.environ | variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_the_site_builds_strictly_and_its_reference_has_every_public_name(tmp_path):
    run("mkdocs", "build", "--strict", "--site-dir", tmp_path)
    anchors = set(re.findall(r'<h\d id="([\w.]+)"', (tmp_path / "api.html").read_text()))
    packages = re.findall(r"^::: (.+)", (ROOT / "docs/api.md").read_text(), re.MULTILINE)
    public = {f"{package}.{name}" for package in packages for name in importlib.import_module(package).__all__}
    assert "tunnelkit.open" in public and public - anchors == set()
    assert "tunnelkit.consul.Entry.key" in anchors and "tunnelkit.testing.DemoGateway" not in anchors
    assert 'href="getting-started.html"' in (tmp_path / "index.html").read_text()


def test_the_sample_test_passes(sshd, link, echo):
    names = {}
    exec(blocks("../CONTRIBUTING.md", "python")[0], names)
    names["test_the_port_outlives_the_link"](sshd, link, echo)


def test_quick_leaves_out_the_tests_that_start_a_server_even_in_ci():
    output = run("pytest", "--quick", "-q", "tests/test_docs.py", "-k", "tables or readmes", CI="true")
    assert "1 passed, 1 skipped" in output
