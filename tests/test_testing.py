import pytest

import tunnelkit
from tests.lab.target import dial, exchange
from tests.lab.waiting import until
from tunnelkit.testing import Gateway


def test_it_routes_and_drops_links(echo):
    with Gateway({"db:5432": echo.address}) as gateway:
        with tunnelkit.open(gateway.address, "db:5432", reverse=f"back={echo.address}", **gateway.settings) as tunnel:
            with dial(tunnel["db"].port) as sock:
                sock.sendall(b"a")
                assert sock.recv(1) == b"a"
                gateway.drop_links()
                with pytest.raises(ConnectionResetError):
                    sock.recv(1)
            assert exchange(tunnel["db"].port) == b"ping"
            until(lambda: tunnel.status().ready)
            assert exchange(tunnel["back"].port) == b"ping"
    with pytest.raises(ConnectionRefusedError):
        dial(gateway.port)


async def test_its_environment_is_enough_and_it_leads_nowhere_else(echo, monkeypatch):
    async with Gateway() as gateway:
        for name, value in gateway.environ.items():
            monkeypatch.setenv(name, value)
        async with tunnelkit.open(gateway.address) as tunnel:
            await (await tunnel.connect(echo.address)).aclose()
            with pytest.raises(tunnelkit.TargetError, match="not among this test gateway's routes"):
                await tunnel.connect("db.invalid:5432")
    with pytest.raises(tunnelkit.SettingsError, match="only to loopback"):
        Gateway({"db:1": "db.invalid:1"})


def test_each_has_its_own_keys():
    with Gateway() as one, Gateway() as other:
        with pytest.raises(tunnelkit.HostKeyError):
            tunnelkit.start(one.address, **other.settings)
        with pytest.raises(tunnelkit.AuthError):
            tunnelkit.start(one.address, **one.settings | {"key": other.settings["key"]})
