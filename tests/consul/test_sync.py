import asyncio
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.lab.waiting import eventually
from tests.lab.web import read_request
from tunnelkit import ConsulError, GatewayError, SettingsError
from tunnelkit.consul import Consul, sync


async def content(consul, prefix):
    return {entry.key.removeprefix(prefix): entry.value for entry in await consul.kv.list(prefix)}


@pytest.fixture
def meddling(agent, make_target):
    """The address of a proxy to the agent that calls `before(n)` ahead of the nth transaction."""

    def make(before):
        count = 0

        async def serve(reader, writer):
            nonlocal count
            method, target, _, body = await read_request(reader)
            if target == "/v1/txn":
                count += 1
                await asyncio.to_thread(before, count)
            answer, request = await asyncio.open_connection("127.0.0.1", agent.port)
            request.write(f"{method} {target} HTTP/1.0\r\nContent-Length: {len(body)}\r\n\r\n".encode() + body)
            try:
                writer.write(await answer.read())
            finally:
                request.close()

        return make_target(serve).address

    return make


async def test_a_second_sync_of_1000_keys_changes_no_index(consul, agent):
    mapping = {f"confs/{n}": bytes([n % 256]) * (n % 7) for n in range(1000)}
    assert len((await consul.kv.sync("nginx/0/", mapping)).created) == 1000
    assert await content(consul, "nginx/0/") == mapping
    before = agent.snapshot()
    assert not await consul.kv.sync("nginx/0/", mapping)
    assert agent.snapshot() == before


async def test_a_small_change_is_one_transaction_and_spares_siblings_and_flags(consul, agent):
    for key in ("nginx/0", "nginx/01/a", "nginx/0/same", "nginx/0/old", "nginx/0/gone"):
        await consul.kv.put(key, "1\n", flags=7)
    before = agent.snapshot()
    mapping = {"same": "1\n", "old": "2\x1b", "new": "", "bin": b"\xff"}

    planned = await consul.kv.sync("nginx/0", mapping, dry_run=True)
    assert agent.snapshot() == before
    assert planned.diff == (
        "--- /dev/null\n+++ nginx/0/bin\n@@ -0,0 +1 @@\n+(binary, 1 bytes)\n"
        "--- nginx/0/gone\n+++ /dev/null\n@@ -1 +0,0 @@\n-1\n"
        "--- /dev/null\n+++ nginx/0/new\n"
        "--- nginx/0/old\n+++ nginx/0/old\n@@ -1 +1 @@\n-1\n+2\\x1b\n\\ No newline at end of file\n"
    )

    changes = await consul.kv.sync("nginx/0", mapping)
    after = agent.snapshot()
    assert changes == planned
    assert (changes.created, changes.updated) == (["nginx/0/bin", "nginx/0/new"], ["nginx/0/old"])
    assert changes.deleted == ["nginx/0/gone"] == list(before.keys() - after.keys())
    assert all(after[key] == before[key] for key in ("nginx/0", "nginx/01/a", "nginx/0/same"))
    assert len({after[key] for key in changes.created + changes.updated}) == 1
    assert (await consul.kv.get("nginx/0/old")).flags == 7


async def test_values_too_large_for_a_transaction(consul, agent):
    mapping = {"a": b"a" * 300_000, "b": b"b" * 300_000, "most": b"m" * 512 * 1024, "small": b""}
    await consul.kv.sync("p", mapping)
    assert await content(consul, "p/") == mapping
    before = agent.snapshot()
    with pytest.raises(ConsulError, match=r"(?s)p/z with 413.*Nothing was changed"):
        await consul.kv.sync("p", {"a": b"x" * 400_000, "new": b"", "z": bytes(512 * 1024 + 1)})
    assert agent.snapshot() == before


async def test_emptying_takes_allow_empty_and_the_root_is_refused(consul, agent):
    await consul.kv.sync("p", {"a": "1"})
    agent.call("PUT", "txn", [{"KV": {"Verb": "set", "Key": key}} for key in ("p/", "p//unreachable")])
    before = agent.snapshot()
    for prefix, mapping, message in [
        ("p", {}, "allow_empty=True"),
        ("", {"a": "2"}, "root"),
        ("/", {"a": "2"}, "root"),
        ("p/..", {"a": "2"}, "Bad Consul prefix"),
        ("p", {"a": "2", "../x": "2"}, r"Bad Consul key '\.\./x'"),
        ("p", {"a": "2", "b": None}, "bytes or text"),
    ]:
        with pytest.raises(SettingsError, match=message):
            await consul.kv.sync(prefix, mapping)
    assert agent.snapshot() == before
    assert len((await consul.kv.sync("p", {}, allow_empty=True)).deleted) == 3
    assert agent.snapshot() == {}


async def test_excluded_keys_are_left_alone_and_progress_counts_the_others(consul, caplog):
    await consul.kv.sync("p", {"local/a": "theirs", "gone": ""})
    reports = []
    mapping = {"local/a": "ours", "local/\n": None, "space ": ""} | {str(n): "" for n in range(68)}
    await consul.kv.sync("p", mapping, exclude="/local", progress=lambda *counts: reports.append(counts))
    assert reports == [(64, 70), (70, 70)]
    assert "'p/space '. Newer versions of Consul refuse" in caplog.text
    await consul.kv.sync("p", {}, exclude=["/local"], allow_empty=True)
    assert await content(consul, "p/") == {"local/a": b"theirs"}


async def test_a_sync_cut_by_a_link_failure_says_how_far_it_got_and_converges(consul, agent, tunnel, link, meddling):
    old, new = ({f"{age}/{n:03}": b"1" for n in range(200)} for age in ("a-old", "new"))
    await consul.kv.sync("p", old)
    async with Consul(tunnel, meddling(lambda n: n == 2 and link.cut())) as unlucky:
        with pytest.raises(GatewayError, match="outcome is unknown") as caught:
            await unlucky.kv.sync("p", new)
    assert "64 of 200 writes and 0 of 200 deletions, up to 'p/new/063'; perhaps also the next 64" in str(caught.value)
    await eventually(lambda: len(agent.snapshot()) == 200 + 128, "the transaction that was under way")
    assert old.keys() < (await content(consul, "p/")).keys()
    await consul.kv.sync("p", new)
    assert await content(consul, "p/") == new


async def test_another_writer_is_not_overwritten(consul, tunnel, agent, meddling):
    await consul.kv.sync("p", {"a": "1", "b": "1"})
    async with Consul(tunnel, meddling(lambda n: agent.call("PUT", "kv/p/b", b"theirs"))) as racing:
        with pytest.raises(ConsulError, match=r"(?s)p/b.*Something else is writing.*Nothing was changed") as caught:
            await racing.kv.sync("p", {"a": "2"})
    assert caught.value.status == 409
    assert await content(consul, "p/") == {"a": b"1", "b": b"theirs"}


@given(st.lists(st.sampled_from([0, 1, 100_000, 393_100, 393_160, 393_216]), max_size=4), st.integers(0, 130))
@settings(max_examples=30)
def test_every_step_is_in_one_batch_that_consul_takes(sizes, small):
    steps = sync.plan({}, {f"k{n}": bytes(size) for n, size in enumerate([*sizes, *[1] * small])})
    batches = list(sync.batches(steps, {"ns": "team"}))
    assert sorted(step.key for batch, _ in batches for step in batch) == [step.key for step in steps]
    for batch, body in batches:
        assert len(batch) == 1 if body is None else len(body) <= 524288 and len(json.loads(body)) == len(batch) <= 64
