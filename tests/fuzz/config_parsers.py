"""Coverage-guided fuzzing of the address parsers and the tunnelkit.toml reader. It needs `pip install atheris`.

python -m tests.fuzz.config_parsers addresses|file [libFuzzer flags, such as -max_total_time=120]
"""

import contextlib
import json
import os
import re
import sys
import tempfile
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["tunnelkit", "tomllib", "ipaddress"]):
    from tunnelkit.config.file import read_file
    from tunnelkit.config.plan import Plan
    from tunnelkit.config.settings import SETTINGS
    from tunnelkit.config.sources import make_plan
    from tunnelkit.errors import SettingsError
    from tunnelkit.model import addresses

PIN = "SHA256:" + "a" * 43
ADDRESSES = ["ssh://me%40x@gw:22", "db=[::1]:0:[fe80::5%eth0]:85", "./a.sock:/run/b.sock", "*:1:10.0.0.1:2", "~/s:a:1"]
VALUES = [*ADDRESSES, PIN, f"h={PIN}", "ssh-ed25519 AAAAC3Nz", "1h30m", "64MiB", "10.0.0.0/8", "${A:-1}", "$${", "${A}"]
FILES = [
    f'version = 1\n[defaults]\ngateway = "gw"\n[tunnels.a]\n{key} = {value}\n'
    for key in (*SETTINGS, "gateway", "targets")
    for value in (*map(json.dumps, VALUES), json.dumps(VALUES[1:3]), "1", "true", "1.5e3", "1979-05-27", "{a=1}")
]


def fuzz_addresses(data, folder):
    text = data.decode(errors="surrogateescape")
    for kind in ("local", "reverse", "socks"):
        with contextlib.suppress(SettingsError):
            specs = addresses.named([addresses.parse_forward(text, kind, "/base")])
            assert re.fullmatch("[a-z][a-z0-9_]{0,63}", specs[0].name)
            for place in filter(None, (specs[0].listen, specs[0].target)):
                assert 0 <= place.port <= 65535 and str(place).isprintable() and place.path[:1] in ("", "/")
                place.host.encode("idna")  # as getaddrinfo does, which would not raise OSError
    with contextlib.suppress(SettingsError):
        gateway = addresses.parse_gateway(text)
        assert not re.search(r"^-|[\s$`;|&'\"]", gateway.host)
        assert gateway.user is None or (gateway.user.isprintable() and not gateway.user.startswith("-"))
    with contextlib.suppress(SettingsError):
        addresses.parse_listen(text, "address")


def fuzz_file(data, folder):
    path = folder / "tunnelkit.toml"
    path.write_bytes(data)
    try:
        for name in read_file(str(path)):
            request = make_plan(f"@{name}", file=str(path))
            assert Plan.from_json(json.loads(json.dumps(request.to_json()))) == request
    except SettingsError as error:
        assert str(error).isprintable()


def main():
    harness, seeds = {"addresses": (fuzz_addresses, ADDRESSES), "file": (fuzz_file, FILES)}[sys.argv[1]]
    os.environ.clear()
    with tempfile.TemporaryDirectory(prefix="tunnelkit-fuzz-") as name:
        folder = Path(name)
        os.environ["HOME"] = name
        (folder / "corpus").mkdir()
        for number, seed in enumerate(seeds):
            (folder / "corpus" / str(number)).write_text(seed)
        atheris.Setup([sys.argv[0], *sys.argv[2:], str(folder / "corpus")], lambda data: harness(data, folder))
        atheris.Fuzz()


if __name__ == "__main__":
    main()
