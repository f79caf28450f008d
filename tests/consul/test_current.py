"""What Consul has gained since the version that can be installed, against the stand-in."""

import copy
import json
from pathlib import Path

import pytest

from tests.lab import consul_structs as structs
from tests.lab import manual
from tests.lab.consul_stand_in import StandIn
from tunnelkit import ConsulError, SettingsError
from tunnelkit.consul import Consul

IN_HCL = Path(__file__).with_name("entries")
IN_JSON = Path(__file__).with_name("entries.json")
ENTRIES = {entry["Kind"]: entry for entry in json.loads(IN_JSON.read_text())}
WEB = {"Kind": "service-defaults", "Name": "web"}


@pytest.fixture
def server(make_target):
    """It does not skip a needless write, so that it cannot make up for a fault in the adapter's comparison."""
    server = StandIn()
    server.skips = False
    server.address = make_target(server.serve).address
    return server


@pytest.fixture
async def consul(tunnel, server):
    async with Consul(tunnel, server.address) as consul:
        yield consul


@pytest.fixture
def run(sshd, server):
    def run(*words, **options):
        done = manual.in_process(
            "consul", "--via", sshd.address, *sshd.flags, "--addr", server.address, *words, **options
        )
        assert (done.returncode, done.stderr) == (0, ""), done
        return done.stdout

    return run


async def actions(consul, *documents):
    return [(await consul.config.apply(document)).action for document in documents]


@pytest.mark.parametrize("namespace", ["", "team"])
def test_every_kind_is_created_and_then_unchanged_from_hcl_and_from_json(run, server, monkeypatch, namespace):
    def apply(*paths, **options):
        return {
            each["kind"]: each["action"] for each in json.loads(run("config", "apply", *paths, "--json", **options))
        }

    monkeypatch.setenv("CONSUL_NAMESPACE", namespace)
    stored = []
    for path in (IN_HCL, IN_JSON):
        server.entries, server.index = {}, 1
        assert apply(path) == dict.fromkeys(structs.KINDS, "created")
        stored.append(copy.deepcopy(server.entries))
        assert apply(path) == dict.fromkeys(structs.KINDS, "unchanged")
    assert set(apply("-", input=run("config", "ls", "--json").encode()).values()) == {"unchanged"}
    assert stored[0] == stored[1] == server.entries
    assert ["mesh", "mesh"] in map(str.split, run("config", "ls").splitlines())


def leaves(value, type, path=()):
    """The path and the type of every field that a decoded value has or could have, one level further down."""
    if type.startswith("[]") and value:
        yield from leaves(value[0], type[2:], (*path, 0))
    elif type.removeprefix("*") in structs.STRUCTS:
        for name, inner, _ in structs.fields(type.removeprefix("*")):
            yield from leaves((value or {}).get(name), inner, (*path, name))
    else:
        yield path, type


def with_field(document, path, value):
    if not path:
        return value
    changed = copy.copy(document) or {}
    changed[path[0]] = with_field(changed[path[0]] if path[0] == 0 else changed.get(path[0]), path[1:], value)
    return changed


@pytest.mark.no_cover
@pytest.mark.parametrize("kind", structs.KINDS)
async def test_a_field_counts_as_changed_if_consul_stores_something_else(consul, server, kind):
    """Zero is a change for the fields that are pointers. Any other value is a change for all."""
    await consul.config.apply(ENTRIES[kind])
    base = await consul.config.get(kind, ENTRIES[kind].get("Name", "mesh"))
    (original,) = server.entries.items()
    own = {"Kind", "Name", "Hash", "CreateIndex", "ModifyIndex", "Namespace", "Partition", "Status"}
    for path, type in leaves(base, kind):
        if path[0] in own or path[-1] == "Precedence" or type.startswith(("[]", "{}")):
            continue
        other = {"str": "other", "bool": True}.get(type.removeprefix("*"), 3_000_000_000)
        for value in [other, 0] if type.startswith("*") else [other]:
            server.entries = dict([original])
            document = with_field(base, path, value)
            expected = "unchanged" if json.dumps(document) == json.dumps(base) else "updated"
            assert await actions(consul, document, document) == [expected, "unchanged"], (path, value)


async def test_a_zero_or_a_false_that_turns_something_off_is_a_change(consul):
    def checked(**more):
        return WEB | {"UpstreamConfig": {"Defaults": {"PassiveHealthCheck": {"MaxFailures": 3, **more}}}}

    listener = {"Port": 80, "Services": [{"Name": "web"}]}
    ingress = {"Kind": "ingress-gateway", "Name": "edge", "TLS": {"Enabled": True}, "Listeners": [listener]}
    for plain, off in [
        (checked(), checked(EnforcingConsecutive5xx=0)),
        (ingress, ingress | {"Listeners": [listener | {"TLS": {"Enabled": False}}]}),
        (ENTRIES["api-gateway"], ENTRIES["api-gateway"] | {"ExtAuthz": {"Enabled": False}}),
    ]:
        assert await actions(consul, plain, off, off, plain) == ["created", "updated", "unchanged", "updated"]


async def test_the_mesh_entry_has_no_name(consul):
    mesh = {"Kind": "mesh", "TransparentProxy": {"MeshDestinationsOnly": True}}
    assert await actions(consul, mesh, mesh | {"Name": "mesh"}, {"Kind": "mesh"}) == ["created", "unchanged", "updated"]
    with pytest.raises(SettingsError, match="must be named 'mesh'"):
        await consul.config.apply(mesh | {"Name": "global"})
    assert await consul.config.delete("mesh", "mesh")


@pytest.mark.parametrize("skips", [False, True])
async def test_an_unknown_kind_with_an_unknown_default_applies(consul, server, monkeypatch, caplog, skips):
    monkeypatch.setitem(structs.STRUCTS, "quota", structs.STRUCTS["file-system-certificate"] + " Limit:int Burst:int")
    server.amend = lambda entry: entry.update(Burst=entry["Burst"] or 10)
    server.skips = skips
    quota = {"kind": "quota", "name": "web", "limit": 5, "private_key": "hunter2"}
    assert await actions(consul, quota) == ["created"]
    planned = await consul.config.apply(quota, dry_run=True)
    assert [planned.action, *await actions(consul, quota)] == ["unchanged" if skips else "updated"] * 2
    assert caplog.text.count("stores Burst differently, so it will be rewritten on every run") == (0 if skips else 2)
    assert "hunter2" not in caplog.text + planned.diff
    caplog.clear()
    assert await actions(consul, quota | {"burst": 10}, quota | {"burst": 9}) == ["unchanged", "updated"]
    assert not caplog.text


async def test_a_write_that_this_datacenter_has_not_copied_yet_is_no_error(consul, server, caplog):
    missing = (404, "Config entry not found")
    server.queued = [missing, (200, True), missing]
    assert await actions(consul, WEB) == ["created"]
    assert "does not show that yet" in caplog.text


async def test_an_entry_is_read_where_its_document_puts_it(tunnel, server, monkeypatch):
    monkeypatch.setenv("CONSUL_NAMESPACE", "mine")
    documents = [WEB, WEB | {"namespace": "team"}, WEB | {"NAMESPACE": "default", "Partition": "eu"}]
    documents.append({"Kind": "exported-services", "Name": "eu", "Namespace": "default"})
    async with Consul(tunnel, server.address) as consul:
        for action in ("created", "unchanged"):
            assert [(each.action, each.namespace) for each in await consul.config.apply_all(documents)] == [
                (action, namespace) for namespace in (None, "team", "default", "default")
            ]
        with pytest.raises(SettingsError, match=r"\(namespace mine\) is given twice"):
            await consul.config.apply_all([WEB, WEB | {"Namespace": "mine"}])
    assert [key[:2] for key in server.entries] == [("default", "mine"), ("default", "team"), *[("eu", "default")] * 2]


@pytest.mark.parametrize(
    ("own", "source", "same", "other"),
    [("team", {}, "team", "default"), ("team", {"Peer": "eu"}, "default", "team"), ("*", {}, "default", "*")],
)
async def test_a_sources_namespace_counts_unless_consul_would_fill_it_in(consul, own, source, same, other):
    def intention(namespace):
        sources = [source | {"Name": "*", "Action": "allow", "Namespace": namespace}]
        return {"Kind": "service-intentions", "Name": "*", "Namespace": own, "Sources": sources}

    documents = map(intention, ["", same, other, ""])
    assert await actions(consul, *documents) == ["created", "unchanged", "updated", "updated"]


def test_a_private_key_is_in_no_diff_but_its_change_is(run):
    certificate = ENTRIES["inline-certificate"] | {"Namespace": "default"}
    printed = run("config", "apply", "-", "--json", input=json.dumps(certificate).encode())
    printed += run("config", "delete", "inline-certificate", "shop", "--dry-run")
    changed = run(
        "config", "apply", "-", "--dry-run", input=json.dumps(certificate | {"PrivateKey": "hunter2"}).encode()
    )
    assert "private key" not in printed + changed and "hunter2" not in changed
    assert changed.count('"PrivateKey": "(a secret') == 2
    assert changed.endswith("inline-certificate/shop would be updated (namespace default)\n")


@pytest.mark.parametrize("place", [("", "team"), ("eu", ""), ("eu", "team")])
async def test_a_sync_writes_where_it_reads(tunnel, consul, server, monkeypatch, place):
    await consul.kv.sync("p", {"a": "default"})
    before = dict(server.keys)
    monkeypatch.setenv("CONSUL_PARTITION", place[0])
    monkeypatch.setenv("CONSUL_NAMESPACE", place[1])
    async with Consul(tunnel, server.address) as placed:
        await placed.kv.sync("p", {"a": "1", "b": "1"})
        assert (await placed.kv.sync("p", {"b": "2"})).deleted == ["p/a"]
        assert not await placed.kv.sync("p", {"b": "2"})
    assert server.keys.keys() - before.keys() == {(*(name or "default" for name in place), "p/b")}
    assert before.items() <= server.keys.items()


async def test_a_sync_of_every_namespace_is_refused(tunnel, server, monkeypatch):
    monkeypatch.setenv("CONSUL_NAMESPACE", "*")
    async with Consul(tunnel, server.address) as consul:
        with pytest.raises(SettingsError, match="one namespace"):
            await consul.kv.sync("p", {"a": "1"})


async def test_a_request_that_a_rate_limit_turns_away_is_sent_again_within_the_timeout(tunnel, consul, server):
    elsewhere = (429, "rate limit exceeded, try again later")
    later = (503, "rate limit exceeded for operation that can only be performed by the leader, try again later")
    server.queued = [elsewhere, (404, ""), later]
    assert (await consul.kv.sync("p", {"a": "1"})).created == ["p/a"]
    assert (server.requests, len(server.keys)) == (4, 1)

    server.queued = [(503, "No cluster leader"), *[elsewhere] * 20]
    with pytest.raises(ConsulError, match="No cluster leader"):
        await consul.kv.put("a", "1")
    async with Consul(tunnel, server.address, timeout=1) as hasty:
        with pytest.raises(ConsulError, match=r"429.*Try again later"):
            await hasty.kv.get("a")
    assert len(server.queued) == 16


async def test_an_instance_with_several_ports_has_its_default_one(consul, server):
    ports = [{"Name": "metrics", "Port": 9090, "Default": False}, {"Name": "http", "Port": 8080, "Default": True}]
    service = {"ID": "a", "Service": "web", "Port": 0, "Ports": ports}
    server.queued = [(200, [{"Node": {"Node": "n1", "Address": "192.0.2.1"}, "Service": service}])]
    assert [each.port for each in await consul.instances("web")] == [8080]
