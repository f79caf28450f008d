"""The examples and tables of the README and of the library's pages."""

import re
import shlex
import subprocess
import sys

import pytest

from tests.lab.command import tunnelkit
from tests.lab.manual import blocks
from tests.lab.programs import ROOT, need
from tests.lab.target import web
from tunnelkit.config.settings import SETTINGS
from tunnelkit.model.addresses import named, parse_forward

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.fixture
def localised(sshd, make_target, home):
    """Make `jumpbox` an alias of the lab's server. Gives a function that points an example at the lab's targets."""
    (home / ".ssh").mkdir()
    (home / ".ssh" / "config").write_text(
        f"Host jumpbox\nHostName 127.0.0.1\nPort {sshd.port}\nUser {sshd.user}\n"
        f"IdentityFile {sshd.key}\nUserKnownHostsFile {sshd.known_hosts}\n"
    )
    target = make_target(web).address

    def localise(text):
        text = text.replace("jumpbox:22", "jumpbox").replace('"db:5432"', f'"{target}"')
        text = text.replace('connect("consul:8500")', f'connect("{target}")').replace("10.0.0.5:5432", target)
        return text.replace("consul:8500", f"consul={target}")

    return localise


@pytest.mark.parametrize(
    ("page", "number", "expected"),
    [
        ("../README.md", 0, "b'hello'"),
        ("library.md", 1, " up\n"),
        ("library.md", 2, "200 OK"),
        ("library.md", 3, "127.0.0.1:"),
    ],
)
def test_python_examples(localised, page, number, expected):
    code = localised(blocks(page, "python")[number])
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=60)
    assert (done.returncode, done.stderr) == (0, "") and expected in done.stdout


def test_the_readmes_commands(localised):
    need("curl")
    _, run, doctor, _ = (
        shlex.split(line, comments=True)[1:] for line in localised(blocks("../README.md", "sh")[2]).splitlines()
    )
    assert tunnelkit(*run).stdout == "hello"
    assert tunnelkit(*doctor).returncode == 0


def test_the_tables_of_targets_and_settings():
    targets, settings = (ROOT / "docs/settings.md").read_text().split("\n## Settings")
    rows = re.findall(r"^\| `(.+?)` \| `(\w+)` \|", targets, re.MULTILINE)
    assert len(rows) > 5 and all(named([parse_forward(typed)])[0].name == name for typed, name in rows)
    documented = dict(re.findall(r"^\| `(\w+)`(?:, `(-\w)`)? \|", settings, re.MULTILINE))
    assert documented == {name: setting.short for name, setting in SETTINGS.items()}
    decided = re.findall(r"^\| (?:the )?(destination|access|login) \| (.+?) \|", settings, re.MULTILINE)
    listed = {name: what for what, names in decided for name in re.findall(r"`(\w+)`", names)}
    assert len(decided) == 3 and listed == {name: SETTINGS[name].decides.name.lower() for name in listed}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
    assert page.name == "README.md" or f"(docs/{page.name})" in (ROOT / "README.md").read_text()
