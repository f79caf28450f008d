import asyncio
import contextlib

import pytest

from tests.lab.consul import Agent
from tests.lab.waiting import eventually
from tests.lab.web import read_request, reply
from tunnelkit import ConsulError, GatewayError, SettingsError, TargetError
from tunnelkit.consul import Consul


async def test_keys_and_values_come_back_exactly(consul, agent):
    values = {"a/b": b"1", "empty": b"", "bin": bytes(range(256)), "a b?c#d%2F+é&x=y": b"odd", "dir/": b"", "..a": b"."}
    for key, value in values.items():
        assert await consul.kv.put(key, value)
    assert agent.snapshot().keys() == values.keys()
    assert {key: (await consul.kv.get(key)).value for key in values} == values
    assert {entry.key: entry.value for entry in await consul.kv.list()} == values
    assert await consul.kv.get("a") is None


async def test_compare_and_set(consul):
    assert await consul.kv.put("k", "é", cas=0, flags=2**64 - 1)
    entry = await consul.kv.get("k")
    assert (entry.value, entry.flags) == ("é".encode(), 2**64 - 1)
    assert not await consul.kv.put("k", "2", cas=0)
    assert not await consul.kv.delete("k", cas=entry.modify_index + 1)
    assert await consul.kv.get("k") == entry
    assert await consul.kv.delete("k", cas=entry.modify_index)
    assert await consul.kv.get("k") is None


async def test_a_prefix_is_a_folder(consul, agent):
    for key in ("a", "a/1", "a/b/2", "ab/1"):
        await consul.kv.put(key, "")
    assert [entry.key for entry in await consul.kv.list("a")] == ["a/1", "a/b/2"]
    await consul.kv.delete("a", recurse=True)
    assert sorted(agent.snapshot()) == ["a", "ab/1"]


async def test_refusals_name_their_cause_and_change_nothing(consul, agent):
    await consul.kv.put("a/b", "1")
    before = agent.snapshot()
    for key in ("", "/a/b", "a//b", "a/./b", "x/../a/b", "a/..", "a\nb", "a\xa0b", "\udcff", 5):
        for call in (consul.kv.get, consul.kv.delete, lambda key: consul.kv.put(key, "2")):
            with pytest.raises(SettingsError, match="Consul key"):
                await call(key)
    for call, message in [
        (consul.kv.delete("", recurse=True), "root"),
        (consul.kv.delete("/", recurse=True), "root"),
        (consul.kv.delete("a", recurse=True, cas=1), "cas is for one key"),
        (consul.kv.put("a/b", 5), "bytes or text"),
        (consul.kv.put("a/b", "2", cas=-1), "whole number"),
    ]:
        with pytest.raises(SettingsError, match=message):
            await call
    with pytest.raises(ConsulError, match=r"413.*smaller"):
        await consul.kv.put("a/b", bytes(512 * 1024 + 1))
    assert agent.snapshot() == before


@pytest.mark.parametrize("answer", [reply(b"", 404), reply(b"<html>"), reply(b"[1]", 200, b"X-Consul-Index: 1\r\n")])
async def test_another_server_is_not_taken_for_an_empty_consul(tunnel, make_target, answer):
    async def serve(reader, writer):
        while await read_request(reader):
            writer.write(answer)

    async with Consul(tunnel, make_target(serve).address) as consul:
        for call in (consul.kv.list(), consul.config.get("service-defaults", "a"), consul.kv.put("a", "")):
            with pytest.raises(ConsulError, match=r"Check the address|with 404"):
                await call


async def test_a_watch_reports_only_changes_and_outlasts_an_outage(consul, agent, tunnel, link):
    async with contextlib.aclosing(consul.kv.watch("w")) as watch:
        assert await anext(watch) is None
        following = asyncio.ensure_future(anext(watch))
        agent.call("PUT", "kv/unrelated", b"x")
        agent.call("PUT", "kv/w", b"1")
        assert (await following).value == b"1"

        following = asyncio.ensure_future(anext(watch))
        link.take_down()
        await eventually(lambda: tunnel.status().state == "reconnecting")
        agent.call("PUT", "kv/w", b"2")
        link.restore()
        assert (await following).value == b"2"
        agent.call("DELETE", "kv/w")
        assert await anext(watch) is None


async def test_a_watch_of_a_prefix_outlasts_a_restart_of_the_agent(tunnel, tmp_path, caplog):
    with Agent(tmp_path) as agent:
        for n in range(50):  # so that the new agent's index is behind
            agent.call("PUT", "kv/p/old", b"%d" % n)
        async with Consul(tunnel, agent.address) as consul:
            watch = consul.kv.watch("p", recurse=True)
            assert [entry.key for entry in await anext(watch)] == ["p/old"]
            following = asyncio.ensure_future(anext(watch))
            agent.stop()
            await eventually(lambda: "Still watching" in caplog.text)
            await asyncio.to_thread(agent.start)
            assert await following == []
            agent.call("PUT", "kv/p/new", b"")
            assert [entry.key for entry in await anext(watch)] == ["p/new"]
            agent.stop()
            with pytest.raises(
                TargetError, match="refused"
            ):  # a new one has had no answer, so the address may be wrong
                await anext(consul.kv.watch("p"))
            await watch.aclose()


async def test_more_watches_than_the_agent_takes_connections_starve_neither_calls_nor_each_other(consul, agent, tunnel):
    watches = [consul.kv.watch(f"w/{n % 2}") for n in range(220)]
    assert await asyncio.gather(*map(anext, watches)) == [None] * 220
    following = asyncio.gather(*map(anext, watches))
    await eventually(lambda: tunnel.status().connections >= 50)
    assert await consul.kv.get("other") is None
    await consul.kv.sync("w", {"0": "new", "1": "new"})
    assert {entry.value for entry in await following} == {b"new"}
    assert tunnel.status().connections <= 70


async def test_a_crash_in_a_watch_reaches_its_caller(consul, monkeypatch):
    watch = consul.kv.watch("w")
    await anext(watch)
    monkeypatch.setattr("tunnelkit.discovery.watch._next_index", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        await anext(watch)


@pytest.mark.parametrize("closed", ["tunnel", "client"])
async def test_a_watch_ends_with_its_tunnel_or_client(consul, tunnel, closed):
    watch = consul.kv.watch("w")
    await anext(watch)
    sent = tunnel.status().bytes_sent
    following = asyncio.ensure_future(anext(watch))
    await eventually(lambda: tunnel.status().bytes_sent > sent)
    await (tunnel if closed == "tunnel" else consul).aclose()
    with pytest.raises((GatewayError, SettingsError), match="closed"):
        await following
