"""A real Postgres behind a far end: a dump and an open transaction through faults, and sessions that end well."""

import hashlib
import os
import shutil
import subprocess

import pytest

import tunnelkit
from tests.lab.postgres import Postgres
from tests.lab.tls import Authority
from tests.lab.waiting import until

FAULTS = 20


@pytest.mark.no_cover
def test_pg_dump_and_a_transaction_come_through_unharmed(sshd, link, stack):
    database = stack.enter_context(Postgres())
    fill = "create table t (n int); create table big as select repeat(md5(n::text),30) from generate_series(1, 60000) n"
    subprocess.run(database.command("psql", database.port, "-qc", fill), check=True)

    def digest_of(lines):
        return hashlib.sha256(b"".join(line for line in lines if b"restrict " not in line)).digest()  # It is random.

    dump = ["-t", "big", "--data-only"]
    whole = subprocess.check_output(database.command("pg_dump", database.port, *dump)).splitlines(keepends=True)
    settings = sshd.settings | {"resume": True, "keepalive": 1000}
    tunnel = stack.enter_context(tunnelkit.open(link.address, f"127.0.0.1:{database.port}", **settings))
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    dumping = stack.enter_context(subprocess.Popen(database.command("pg_dump", tunnel.port, *dump), **pipes))
    psql = stack.enter_context(subprocess.Popen(database.command("psql", tunnel.port, "-qAt"), bufsize=0, **pipes))
    stack.callback(dumping.kill), stack.callback(psql.kill)

    def ask(statement):
        psql.stdin.write(statement.encode() + b";\n")
        return psql.stdout.readline().decode().strip()

    backend, lines = ask("begin; select pg_backend_pid()"), []
    for number in range(FAULTS):
        lines += [dumping.stdout.readline() for _ in range(len(whole) // (2 * FAULTS))]
        if number % 10 == 5:
            link.freeze(only_open=True)
        elif number % 2:
            link.freeze()
            psql.stdin.write(b"set statement_timeout = 0;\n")
            link.restore()
        else:
            (link.cut if number % 4 else link.abandon)()
        assert ask(f"insert into t values ({number}) returning n") == str(number)
    assert ask("commit; select pg_backend_pid() || ' ' || count(*) from t") == f"{backend} {FAULTS}"
    assert digest_of(lines + dumping.stdout.readlines()) == digest_of(whole) and dumping.wait() == 0
    assert tunnel.status().errors == {} and until(lambda: tunnel.status().resumed >= FAULTS)


def test_sessions_over_tls_that_end_normally_are_no_errors(sshd, stack):
    database = Postgres("-c", "ssl=on")
    certificate, key = Authority(database.folder / "tls").issue("db")
    os.chmod(key, 0o600)
    if database.account:
        shutil.chown(key, **database.account)
    database.options += ["-c", f"ssl_cert_file={certificate}", "-c", f"ssl_key_file={key}"]
    stack.enter_context(database)
    with tunnelkit.open(sshd.address, f"127.0.0.1:{database.port}", resume=True, **sshd.settings) as tunnel:
        ask = database.command("psql", tunnel.port, "-qAtc", "select ssl from pg_stat_ssl where pid = pg_backend_pid()")
        assert [subprocess.check_output(ask) for _ in range(20)] == [b"t\n"] * 20
        until(lambda: not tunnel.status().connections)
        assert tunnel.status().errors == {}
