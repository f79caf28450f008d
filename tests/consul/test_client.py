import shutil

import pytest

from tests.lab.consul import ROOT_TOKEN, Agent
from tests.lab.web import read_request, reply
from tunnelkit import ConsulError, SettingsError
from tunnelkit.consul import Consul, Instance


@pytest.fixture(scope="session")
def secure(tmp_path_factory):
    with Agent(tmp_path_factory.mktemp("consul"), secure=True) as agent:
        yield agent


async def test_instances_are_the_healthy_ones_with_an_address_to_dial(consul):
    for id, address, status in [("a", "192.0.2.7", "passing"), ("b", "", "passing"), ("c", "", "warning")]:
        service = {"ID": id, "Service": "web", "Address": address, "Port": 80, "Tags": [id]}
        check = {"Name": id, "ServiceID": id, "Status": status}
        node = {"Node": "n1", "Address": "192.0.2.1", "Service": service, "Check": check}
        await consul.request("PUT", "/v1/catalog/register", json=node)
    assert [(each.address, each.port) for each in await consul.instances("web")] == [
        ("192.0.2.7", 80),
        ("192.0.2.1", 80),
    ]
    assert await consul.instances("web", tags=["b"]) == [Instance("b", "web", "n1", "192.0.2.1", 80, ["b"], {})]
    assert await consul.instances("unknown") == []
    await consul.request("PUT", "/v1/catalog/deregister", json={"Node": "n1"})


async def test_request_reaches_the_rest_of_the_api_and_follows_no_redirect(consul):
    assert (await consul.request("GET", "/v1/catalog/datacenters")).json() == ["dc1"]
    await consul.request("PUT", "kv/a?flags=3", content=b"1")
    assert (await consul.request("GET", "/v1/kv/a?flags=3", params={"raw": ""})).content == b"1"
    assert (await consul.kv.get("a")).flags == 3
    with pytest.raises(ConsulError, match="redirect") as caught:
        await consul.request("PUT", "/v1/kv//a", content=b"2")
    assert caught.value.status == 301


async def test_arguments_beat_variables_and_empty_variables_are_unset(tunnel, agent, monkeypatch):
    monkeypatch.setenv("CONSUL_HTTP_ADDR", f"http://{agent.address}/")
    monkeypatch.setenv("CONSUL_DATACENTER", "elsewhere")
    for name in ("HTTP_TOKEN_FILE", "HTTP_SSL", "CACERT", "NAMESPACE"):
        monkeypatch.setenv(f"CONSUL_{name}", "")
    async with Consul(tunnel) as lost, Consul(tunnel, datacenter="dc1") as consul:
        assert await consul.kv.list() == []
        with pytest.raises(ConsulError, match="No path to datacenter"):
            await lost.kv.list()


async def test_a_socket_address_and_basic_authentication(tunnel, make_target, home, monkeypatch):
    async def serve(reader, writer):
        writer.write(reply((await read_request(reader))[2]["authorization"].encode()))

    monkeypatch.setenv("CONSUL_HTTP_AUTH", "me:pw")
    async with Consul(tunnel, f"unix://{make_target(serve, home / 's').address}") as consul:
        assert (await consul.request("GET", "/v1/status/leader")).text == "Basic bWU6cHc="


async def test_tokens_come_from_arguments_or_variables_and_are_never_shown(tunnel, secure, monkeypatch, home, caplog):
    async def put(**options):
        async with Consul(tunnel, secure.address, **options) as consul:
            assert "token" not in repr(consul)
            return await consul.kv.put("a", "1")

    caplog.set_level("DEBUG")
    with pytest.raises(ConsulError, match=r"Permission denied.*CONSUL_HTTP_TOKEN"):
        await put()
    monkeypatch.setenv("CONSUL_HTTP_TOKEN", "wrong-token")
    with pytest.raises(ConsulError, match="ACL not found"):
        await put()
    assert await put(token=ROOT_TOKEN)
    (home / "token").write_text(f"\ufeff{ROOT_TOKEN}\r\n")
    monkeypatch.setenv("CONSUL_HTTP_TOKEN_FILE", str(home / "token"))
    assert await put()
    for options in ({"token": f"{ROOT_TOKEN}\nX: y"}, {"token_file": ROOT_TOKEN}):
        with pytest.raises(SettingsError) as caught:
            await put(**options)
        assert ROOT_TOKEN not in str(caught.value) + caplog.text


async def test_a_token_that_may_not_write_changes_nothing_and_is_told(tunnel, secure):
    entry = {"kind": "service-defaults", "name": "web", "protocol": ""}
    async with Consul(tunnel, secure.address, token=ROOT_TOKEN) as root:
        await root.kv.sync("hidden", {"a": "1"})
        await root.config.apply(entry)
    token = secure.token('key_prefix "mine/" { policy = "write" }\nservice_prefix "" { policy = "read" }')
    async with Consul(tunnel, secure.address, token=token) as consul:
        assert await consul.kv.sync("mine", {"a": "1"})
        before = secure.snapshot()
        for mapping in ({"a": "2"}, {}):  # to this token, the prefix looks empty already
            with pytest.raises(ConsulError, match=r"Permission denied.*token"):
                await consul.kv.sync("hidden", mapping, allow_empty=True)
        assert (await consul.config.apply(entry)).action == "unchanged"
        with pytest.raises(ConsulError, match="Bogus"):
            await consul.config.apply(entry | {"bogus": False})
        with pytest.raises(ConsulError, match="Permission denied"):
            await consul.config.apply(entry | {"protocol": "http"})
    assert secure.snapshot() == before


async def test_tls_from_arguments_or_variables(tunnel, secure, monkeypatch, home):
    async def leader(address=None, **options):
        async with Consul(tunnel, address, **options) as consul:
            return (await consul.request("GET", "/v1/status/leader")).json()

    cert_file, key_file = secure.authority.issue("client")
    files = {"ca_file": secure.authority.file, "cert_file": cert_file, "key_file": key_file}
    by_name = f"localhost:{secure.tls_port}"
    by_address = f"127.0.0.1:{secure.tls_port}"
    assert await leader(by_name, **files)
    for address, options, message in [
        (by_address, files, r"mismatch.*server's name"),
        (f"https://{by_name}", {}, "TLS failed"),
        (by_name, {"ca_file": files["ca_file"]}, r"(?i)TLS failed.*certificate"),
        (by_name, {}, r"HTTPS|https://"),
        (f"https://{secure.address}", files, "speaks TLS"),
    ]:
        with pytest.raises(ConsulError, match=message):
            await leader(address, **options)
    with pytest.raises(SettingsError, match="without TLS"):
        await leader(f"http://{by_name}", **files)

    (home / "authorities").mkdir()
    shutil.copy(files["ca_file"], home / "authorities")
    variables = {"HTTP_ADDR": by_address, "HTTP_SSL": "true", "HTTP_SSL_VERIFY": "", "CAPATH": home / "authorities"}
    for name, value in (variables | {"CLIENT_CERT": cert_file, "CLIENT_KEY": key_file}).items():
        monkeypatch.setenv(f"CONSUL_{name}", str(value))
    with pytest.raises(ConsulError, match="mismatch"):
        await leader()
    assert await leader(verify=False)
    monkeypatch.setenv("CONSUL_TLS_SERVER_NAME", "localhost")
    assert await leader()
