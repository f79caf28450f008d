"""A private Kerberos realm on loopback, with MIT's own KDC."""

import getpass
import os
import subprocess

from tests.lab.programs import need
from tests.lab.ssh import script
from tests.lab.waiting import free_port, until

_CONFIG = """
[libdefaults]
default_realm = LAB
dns_lookup_kdc = false
dns_lookup_realm = false
dns_canonicalize_hostname = false
qualify_shortname = ""
rdns = false
forwardable = true
clockskew = 1
[realms]
LAB = {{
  kdc = 127.0.0.1:{port}
  database_name = {folder}/principals
  key_stash_file = {folder}/stash
  kdc_listen = 127.0.0.1:{port}
  kdc_tcp_listen = 127.0.0.1:{port}
}}
"""


class Realm:
    """It has the user and `host/127.0.0.1`. `stack` ends it, and `variables` lead a client to it."""

    def __init__(self, stack, folder):
        folder.mkdir()
        config, self._keytab = folder / "krb5.conf", folder / "keytab"
        config.write_text(_CONFIG.format(port=free_port(), folder=folder))
        self.variables = {"KRB5_CONFIG": str(config), "KRB5CCNAME": f"FILE:{folder}/cache"}
        self._environment = os.environ | self.variables | {"KRB5_KDC_PROFILE": str(config)}
        self._run("kdb5_util", "create", "-s", "-P", "master")
        for name in (getpass.getuser(), "host/127.0.0.1"):
            self._run("kadmin.local", "addprinc", "-randkey", name)
            self._run("kadmin.local", "ktadd", "-k", self._keytab, name)
        kdc = stack.enter_context(subprocess.Popen([need("krb5kdc"), "-n"], env=self._environment))
        stack.callback(kdc.kill)
        server = f"KRB5_CONFIG={config} KRB5_KTNAME={self._keytab} KRB5RCACHETYPE=none"
        self.sshd = script(folder / "sshd", f'{server} exec {need("sshd")} "$@"')
        """An sshd that is in the realm."""

    def log_in(self, seconds=600):
        """Get a ticket, as a user does with kinit."""
        words = ["-k", "-t", self._keytab, "-l", f"{seconds}s", getpass.getuser()]
        until(lambda: self._run("kinit", *words, check=False).returncode == 0, "the KDC")

    @property
    def has_ticket(self):
        return self._run("klist", "-s", check=False).returncode == 0

    def _run(self, program, *words, check=True):
        return subprocess.run([need(program), *words], env=self._environment, capture_output=True, check=check)
