"""Logging in with a ticket from a real KDC."""

import pytest

from tests.lab.command import Running, tunnelkit
from tests.lab.extras import with_extras
from tests.lab.kerberos import Realm
from tests.lab.ssh import both_get_in, write_config
from tests.lab.sshd import make_key
from tests.lab.target import exchange
from tests.lab.waiting import until

pytestmark = pytest.mark.timeout(600)  # The first of these compiles the extra.
TAKES_TICKETS = ("GSSAPIAuthentication yes", "GSSAPIStrictAcceptorCheck no")
ON = "GSSAPIAuthentication yes"


@pytest.fixture
def realm(stack, home):
    return Realm(stack, home / "realm")


@pytest.fixture
def server(make_sshd, realm):
    """It takes only tickets."""
    return make_sshd(*TAKES_TICKETS, "PubkeyAuthentication no", program=realm.sshd)


def test_a_ticket_gets_in_and_is_delegated_only_if_asked_for(server, realm, home):
    variables = realm.variables | with_extras()
    realm.log_in()
    config = write_config(home, server, ON)
    both_get_in(config, env=variables)
    for flags, is_delegated in [([], False), (["-K"], True), (["-k", "-oGSSAPIDelegateCredentials=yes"], False)]:
        done = tunnelkit("ssh", "-F", config, *flags, "box", "echo in $KRB5CCNAME", env=variables)
        assert (done.stdout.split()[0], "krb5cc" in done.stdout) == ("in", is_delegated)


def test_a_ticket_that_expires_in_an_outage_is_tried_again_when_it_is_renewed(server, realm, make_link, echo, home):
    variables, link = realm.variables | with_extras(), make_link(server)
    realm.log_in()
    words = ["open", "box", echo.address, "-F", write_config(home, server, ON, f"Port {link.port}"), "--json"]
    with Running(*words, env=variables) as running:
        port = running.ready()["forwards"][0]["port"]
        realm.log_in(seconds=1)
        until(lambda: not realm.has_ticket, "the ticket to expire")
        link.cut()
        running.wait_for_log("Run kinit")
        realm.log_in()
        assert exchange(port) == b"ping"
    assert server.count("Accepted gssapi-with-mic") == 2


@pytest.mark.parametrize(
    ("lines", "has_extra", "advice"),
    [
        ([ON], False, "tunnelkit[kerberos]"),
        (["GSSAPIAuthentication no"], True, "set GSSAPIAuthentication yes"),
        ([ON, "GSSAPIServerIdentity other"], True, "not found in Kerberos database"),
    ],
)
def test_a_login_that_fails_for_want_of_a_ticket_says_why(server, realm, home, lines, has_extra, advice):
    variables = realm.variables | (with_extras() if has_extra else {})
    realm.log_in()
    done = tunnelkit("open", "box", "db:5432", "-F", write_config(home, server, *lines), env=variables)
    assert done.returncode == 12 and advice in done.stderr


@pytest.mark.parametrize("has_extra", [False, True])
def test_a_user_with_no_ticket_hears_nothing_of_kerberos(make_sshd, realm, home, has_extra):
    server = make_sshd(*TAKES_TICKETS, program=realm.sshd)
    variables = {"KRB5_CONFIG": realm.variables["KRB5_CONFIG"]} | (with_extras() if has_extra else {})
    words = ["remote", "box", "-F", write_config(home, server, ON)]
    done = tunnelkit(*words, "--", "echo in", env=variables)
    assert (done.stdout, done.stderr, server.count("gssapi")) == ("in\n", "", 0)
    rejected = tunnelkit(*words, "-i", make_key(home / "wrong"), "--", "true", env=variables)
    assert "rejected the login" in rejected.stderr and "kerberos" not in rejected.stderr.lower()
