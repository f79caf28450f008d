"""Names, signatures, spellings and bad arguments."""

import inspect
import logging
import pickle
import subprocess
import sys

import pytest
import sshtunnel as real

import tunnelkit.sshtunnel as ours
from tests.sshtunnel.steps import ours_only, works


def test_the_real_package_is_the_release_that_we_follow():
    assert real.__version__ == ours.__version__
    assert "site-packages" in real.__file__


def test_the_public_names_are_the_real_ones():
    defined = {name for name, value in vars(real).items() if getattr(value, "__module__", "") == "sshtunnel"}
    settings = {name for name in vars(real) if name.isupper()}
    assert set(ours.__all__) == {name for name in defined | settings if not name.startswith("_")}
    for name in settings & set(ours.__all__):
        assert getattr(ours, name) == getattr(real, name)


def test_the_members_and_their_parameters_are_the_real_ones(arguments):
    def members(package):
        return {name for name in dir(package.SSHTunnelForwarder(**arguments)) if not name.startswith("_")}

    def parameters(function):
        found = inspect.signature(function).parameters.values()
        return [(each.name, each.default) for each in found if each.kind is not each.VAR_POSITIONAL]

    assert members(ours) == members(real)
    for name, function in inspect.getmembers(real.SSHTunnelForwarder, inspect.isfunction):
        if name == "__init__" or not name.startswith("_"):
            assert parameters(getattr(ours.SSHTunnelForwarder, name)) == parameters(function)


def test_attributes_before_the_start(package, make, sshd):
    forwarder = make(ssh_password="s3cret", set_keepalive=7, compression=True)
    assert (forwarder.ssh_host, forwarder.ssh_port, forwarder.ssh_username) == ("127.0.0.1", sshd.port, sshd.user)
    assert (forwarder.ssh_password, forwarder.set_keepalive, forwarder.compression) == ("s3cret", 7, True)
    assert (forwarder.is_active, forwarder.is_alive) == (False, False)
    assert forwarder.tunnel_is_up == forwarder.tunnel_bindings == {}
    assert [key.get_name() for key in forwarder.ssh_pkeys] == ["ssh-ed25519"]
    with pytest.raises(package.BaseSSHTunnelForwarderError):
        _ = forwarder.local_bind_port

    bare = make(ssh_address_or_host="127.0.0.1", ssh_username=None)
    assert (bare.ssh_port, bare.ssh_username) == (22, sshd.user)


def test_attributes_can_be_set_before_the_start(make, sshd):
    forwarder = make(ssh_address_or_host="127.0.0.1", ssh_username="nobody-at-all")
    forwarder.ssh_port = sshd.port
    forwarder.ssh_username = sshd.user
    assert works(forwarder)


@pytest.mark.parametrize(
    ("changes", "error"),
    [
        ({"ssh_address_or_host": None}, AssertionError),
        ({"ssh_address_or_host": ("127.0.0.1", "22")}, AssertionError),
        ({"ssh_port": 22}, ValueError),
        ({"no_such_argument": 1}, ValueError),
        ({"ssh_pkey": None}, ValueError),
        ({"ssh_pkey": "/no/such/key"}, ValueError),
        ({"remote_bind_address": None}, ValueError),
        ({"remote_bind_address": ("db", "5432")}, AssertionError),
        ({"remote_bind_address": ("db", -1)}, AssertionError),
        ({"remote_bind_address": ["db", 5432]}, AssertionError),
        ({"remote_bind_address": "/tmp/db.sock"}, AssertionError),
        ({"remote_bind_addresses": [("db", 5432)]}, ValueError),
        ({"local_bind_address": 5432}, AssertionError),
        ({"local_bind_address": (None, 5432)}, AssertionError),
        ({"local_bind_address": "/no/such/folder/db.sock"}, ValueError),
        ({"local_bind_addresses": [("127.0.0.1", 0)]}, ValueError),
        ({"local_bind_address": None, "local_bind_addresses": [("127.0.0.1", 0)] * 2}, ValueError),
    ],
    ids=str,
)
def test_bad_arguments(make, changes, error):
    with pytest.raises(error):
        make(**changes)


@ours_only
@pytest.mark.parametrize("name", ["ssh_proxy", "ssh_host_key", "ssh_pkey"])
def test_a_value_that_cannot_be_honoured_is_named(make, name):
    with pytest.raises(ValueError, match=f"{name}.*not int"):
        make(**{name: 7})


@pytest.mark.parametrize("maker", ["SSHTunnelForwarder", "open_tunnel"])
@pytest.mark.parametrize(
    ("old", "new"),
    [("ssh_address", "ssh_address_or_host"), ("ssh_host", "ssh_address_or_host"), ("ssh_private_key", "ssh_pkey")],
)
def test_deprecated_names(package, arguments, sshd, maker, old, new):
    arguments[old] = arguments[new]
    with pytest.warns(DeprecationWarning, match=old), pytest.raises(ValueError, match=new):
        getattr(package, maker)(**arguments)
    del arguments[new]
    with pytest.warns(DeprecationWarning, match=old):
        forwarder = getattr(package, maker)(**arguments)
    assert (forwarder.ssh_port, len(forwarder.ssh_pkeys)) == (sshd.port, 1)


def test_the_ways_to_give_a_gateway(package, arguments, sshd):
    address = arguments.pop("ssh_address_or_host")
    forwarders = [
        package.SSHTunnelForwarder("127.0.0.1", ssh_port=str(sshd.port), **arguments),
        package.SSHTunnelForwarder(address, None, **arguments),
        package.open_tunnel(ssh_address_or_host="127.0.0.1", ssh_port=sshd.port, **arguments),
        package.open_tunnel(address, ssh_port=22, **arguments),
    ]
    assert [(each.ssh_host, each.ssh_port) for each in forwarders] == [address] * 4
    assert not forwarders[-1].is_alive
    assert works(forwarders[-1])


@ours_only
def test_open_tunnel_keeps_the_port_of_a_positional_host(package, arguments):
    del arguments["ssh_address_or_host"]
    assert package.open_tunnel("127.0.0.1", ssh_port=2222, **arguments).ssh_port == 2222
    assert real.open_tunnel("127.0.0.1", ssh_port=2222, **arguments).ssh_port == 22


def test_the_extra_arguments_of_open_tunnel(package, arguments):
    with pytest.warns(DeprecationWarning, match="block_on_close"):
        forwarder = package.open_tunnel(
            debug_level="DEBUG", skip_tunnel_checkup=False, block_on_close=True, **arguments
        )
    assert (forwarder.logger.level, forwarder.skip_tunnel_checkup) == (logging.DEBUG, False)


def test_exceptions_and_helpers(package):
    error = package.HandlerSSHTunnelForwarderError("why")
    assert isinstance(error, package.BaseSSHTunnelForwarderError)
    assert error.value == str(error) == str(pickle.loads(pickle.dumps(error))) == "why"
    assert package.BaseSSHTunnelForwarderError(value="why").value == "why"
    assert package.address_to_str(("db", 5432)) == "db:5432"
    assert len(package.generate_random_string(5)) == 5


def test_loggers(package, make, monkeypatch):
    monkeypatch.setattr(package, "DEFAULT_LOGLEVEL", logging.INFO)
    logger = make().logger
    assert (logger.name, logger.level) == ("sshtunnel.SSHTunnelForwarder", logging.INFO)
    assert package.create_logger(loglevel=package.TRACE_LEVEL) is logger
    assert package.create_logger(loglevel="INFO").level > package.create_logger(loglevel="TRACE").level == 1
    assert [logger.level] == [handler.level for handler in logger.handlers] == [1]

    own = logging.Logger("own")
    assert make(logger=own).logger is own
    assert own.handlers == []
    package.create_logger(own, capture_warnings=True)
    assert own.handlers[0] in logging.getLogger("py.warnings").handlers


def test_ours_needs_no_paramiko_and_leaves_the_process_alone(arguments):
    program = f"""
import logging, sys, warnings
sys.modules["paramiko"] = None
before = warnings.showwarning
from tunnelkit.sshtunnel import open_tunnel
open_tunnel(**{arguments!r}).start()
assert warnings.showwarning is before and logging.getLevelName(1) == "Level 1" and not logging.root.handlers
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=60)
    assert (done.returncode, done.stdout, done.stderr) == (0, "", "")
