"""Fingerprints and certificates, from ssh-keygen."""

import subprocess
from pathlib import Path

from tests.lab.programs import need


def keygen(*arguments):
    return subprocess.run([need("ssh-keygen"), *map(str, arguments)], check=True, capture_output=True, text=True).stdout


def fingerprint(key):
    return keygen("-l", "-f", f"{key}.pub").split()[1]


def certify(key, authority, *options):
    """Write KEY-cert.pub."""
    keygen("-s", authority, "-I", "lab", *options, f"{key}.pub")
    return Path(f"{key}-cert.pub")
