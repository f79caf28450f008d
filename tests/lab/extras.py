"""The packages of the `kerberos` and `pkcs11` extras.

They are kept out of the tests' environment, because asyncssh would load them at every start of the command. That also
lets a test see what a user without them gets.
"""

import fcntl
import os
import subprocess
import sys
import tomllib

from tests.lab.programs import ROOT, TOOLS, need

_INSTALLERS_ENVIRONMENT = dict(os.environ)  # pip needs the real HOME's configuration and cache.


def with_extras():
    """The variables with which the command finds those packages. The first call installs them."""
    need("krb5-config"), need("cc")
    folder = TOOLS / f"extras-{sys.implementation.cache_tag}"
    folder.mkdir(parents=True, exist_ok=True)
    with open(folder / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (folder / "gssapi").exists():
            extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
            pip = [sys.executable, "-m", "pip", "install", "-q", "--target", folder]
            quickly = _INSTALLERS_ENVIRONMENT | {"CFLAGS": "-O0 -g0"}
            subprocess.run([*pip, *extras["kerberos"], *extras["pkcs11"]], env=quickly, check=True)
    return {"PYTHONPATH": str(folder)}
