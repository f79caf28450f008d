"""tunnelkit as a newcomer gets it: installed outside the checkout. This needs a package index."""

import json
import os
import shutil
import subprocess
import sys

import pytest

from tests.lab.programs import ROOT, need
from tests.lab.target import exchange

INSTALLERS_ENVIRONMENT = dict(os.environ)  # pip needs the real HOME's configuration and cache


def run(*command, cwd, env=INSTALLERS_ENVIRONMENT):
    done = subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done


@pytest.mark.timeout(600)
def test_from_a_wheel_and_from_a_git_url(sshd, echo, tmp_path):
    source, venv, git = tmp_path / "source", tmp_path / "venv", need("git")
    for folder in ("tunnelkit", "cli"):
        shutil.copytree(ROOT / folder, source / folder, ignore=shutil.ignore_patterns("__pycache__"))
    for file in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / file, source)
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for arguments in (["init", "-q"], ["add", "."], [*identity, "commit", "-qm", "Test"]):
        run(git, *arguments, cwd=source, env=os.environ)
    run(sys.executable, "-m", "venv", "--without-pip", venv, cwd=tmp_path)
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", source, cwd=tmp_path)
    pip = [sys.executable, "-m", "pip", "--python", venv / "bin/python", "install", "--no-compile"]

    for what in ([*tmp_path.glob("*.whl")], ["--force-reinstall", "--no-deps", f"git+{source.as_uri()}"]):
        run(*pip, *what, cwd=tmp_path)
        assert not list(venv.glob("lib/*/site-packages/cli"))
        demo = run(venv / "bin/tunnelkit", "demo", cwd=tmp_path, env=os.environ)
        assert "The same port answered again" in demo.stdout and demo.stderr == ""
        command = [venv / "bin/tunnelkit", "open", sshd.address, echo.address, "--json", *sshd.flags]
        with subprocess.Popen(command, cwd=tmp_path, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE) as process:
            try:
                assert exchange(json.loads(process.stdout.readline())["forwards"][0]["port"]) == b"ping"
            finally:
                process.terminate()
        assert process.returncode == 0
