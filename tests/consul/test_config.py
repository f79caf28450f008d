import contextlib

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tunnelkit import ConsulError, SettingsError
from tunnelkit.consul.comparison import Comparison
from tunnelkit.consul.documents import prepare
from tunnelkit.consul.kinds import KINDS

PROXY = {"kind": "proxy-defaults", "name": "global"}
WEB = {"kind": "service-defaults", "name": "web"}
RESOLVER = {"kind": "service-resolver", "name": "web"}
ROUTER = {"kind": "service-router", "name": "web"}
SPLITTER = {"kind": "service-splitter", "name": "web"}
HTTP = WEB | {"protocol": "http"}
SUBSETS = {"v1": {"filter": "Service.Meta.version == v1", "only_passing": True}, "v2": {}}
ROUTES = [
    {
        "match": {"http": {"path_prefix": "/a", "methods": ["get"]}},
        "destination": {"service": "web", "request_timeout": "1500ms", "num_retries": 0},
    },
    {"match": {"http": {"path_exact": "/b"}}, "destination": {"service_subset": "v1"}},
]
SPLITS = [{"weight": 33.333, "service_subset": "v1"}, {"weight": 66.667}]
EXPOSE = {"paths": [{"listener_port": 21500, "local_path_port": 8080, "path": "/metrics"}]}

STORIES = {
    "proxy-defaults": [
        (PROXY | {"mesh_gateway": {"mode": "local"}, "config": {"snake_key": "x", "n": 1.0}}, "created"),
        ({"Kind": "proxy-defaults", "NAME": "global", "MeshGateway": {"Mode": "local"}}, "updated"),
        (PROXY | {"config": {"snake_key": "x"}}, "updated"),
        (PROXY | {"config": {"snake_key": "x", "z": 0}}, "updated"),
        (PROXY | {"config": {"snake_key": "x", "z": False}}, "updated"),
        (PROXY | {"config": {"SnakeKey": "x", "z": False}}, "updated"),
        (PROXY | {"config": {"a": {"b_c": [1, "é", [2.5]], "d": {}}, "connect_timeout": "90s", "e": ""}}, "updated"),
        (PROXY | {"config": {"mesh_gateway": "x", "only_passing": True, "namespace": "default"}}, "updated"),
        (PROXY, "updated"),
        ({"kind": "proxy-defaults"}, "unchanged"),
        (PROXY | {"config": None}, "unchanged"),
        (PROXY | {"config": {}}, "unchanged"),
    ],
    "service-defaults": [
        (WEB, "created"),
        (WEB | {"MeshGateway": {}, "protocol": ""}, "unchanged"),
        (WEB | {"protocol": "HTTP", "expose": EXPOSE}, "updated"),
        (HTTP, "updated"),
        (HTTP | {"external_sni": "web.example", "expose": {"paths": [], "checks": None}}, "updated"),
        (HTTP | {"external_sni": 5}, "updated"),
        (HTTP | {"expose": [{"checks": "true", "paths": {"listener_port": "21500"}}]}, "updated"),
        (HTTP | {"expose": {"checks": 1, "paths": [{"listener_port": 21500}]}}, "unchanged"),
        (HTTP | {"expose": {"checks": 1, "paths": [{"listener_port": "21501"}]}}, "updated"),
        (HTTP | {"name": "a b?c%"}, "created"),
    ],
    "traffic": [
        (HTTP, "created"),
        (RESOLVER | {"connect_timeout": "90s", "subsets": SUBSETS}, "created"),
        (RESOLVER | {"connect_timeout": 90_000_000_000, "subsets": SUBSETS}, "unchanged"),
        (RESOLVER | {"connect_timeout": "90s", "subsets": {"v1": SUBSETS["v1"]}}, "updated"),
        (
            RESOLVER | {"connect_timeout": "0s", "subsets": SUBSETS, "failover": {"v1": {"service_subset": "v2"}}},
            "updated",
        ),
        (RESOLVER | {"subsets": SUBSETS}, "updated"),
        (ROUTER | {"routes": ROUTES}, "created"),
        (ROUTER | {"routes": ROUTES[::-1]}, "updated"),
        (ROUTER | {"routes": ROUTES[:1]}, "updated"),
        (SPLITTER | {"splits": SPLITS}, "created"),
    ],
}


@pytest.mark.parametrize("story", STORIES)
async def test_each_document_applied_twice_is_written_at_most_once(consul, agent, story):
    for document, action in STORIES[story]:
        before = agent.snapshot()
        planned = await consul.config.apply(document, dry_run=True)
        assert agent.snapshot() == before
        assert (await consul.config.apply(document), planned.action) == (planned, action), document
        after = agent.snapshot()
        assert (after == before) == (action == "unchanged")
        for again in (document, await consul.config.get(planned.kind, planned.name)):
            assert (await consul.config.apply(again)).action == "unchanged", again
        assert agent.snapshot() == after


async def test_config_keeps_its_keys_and_the_diff_shows_a_removed_field(consul, agent):
    config = {"envoy_stats_tags": ["a=b"], "camelCase": {"x_y": 0}}
    await consul.config.apply(PROXY | {"config": config, "mesh_gateway": {"mode": "local"}})
    assert agent.call("GET", "config/proxy-defaults/global")["Config"] == config
    changed = (await consul.config.apply(PROXY | {"config": config})).diff.split("\n")[3:]
    assert [line for line in changed if line.startswith(("+", "-"))] == [
        '-  "MeshGateway": {',
        '-    "Mode": "local"',
        "-  },",
    ]


@pytest.mark.parametrize("exists", [True, False])
async def test_an_unknown_field_is_an_error_even_if_empty(consul, agent, exists):
    if exists:
        await consul.config.apply(WEB)
    before = agent.snapshot()
    for extra in ({"protocl": "http"}, {"bogus": False}, {"mesh_gateway": {"bogus": ""}}, {"bogus": None}):
        for dry_run in (True, False):
            with pytest.raises(ConsulError, match=r"service-defaults/web.*(Protocl|Bogus)") as caught:
                await consul.config.apply(WEB | extra, dry_run=dry_run)
            assert caught.value.status == 400
    assert agent.snapshot() == before


async def test_dangerous_documents_are_never_sent(consul, tunnel):
    for document, message in [
        (PROXY | {"name": "foo"}, "must be named 'global'"),
        (PROXY | {"mesh_gateway": {}, "MeshGateway": {}}, "also given as mesh_gateway"),
        (PROXY | {"config": {"a": {"b": None}}}, r"Config\.a\.b is null"),
        (PROXY | {"CONFIG": {"a": [[]]}}, r"Config\.a\[0\] is null or an empty list"),
        (PROXY | {"config": {"a": [{"b": 1}]}}, "list of objects"),
        (PROXY | {"config": [{"a": None}]}, "must be an object"),
        (PROXY | {"config": {"a": 2**53 + 1}}, "too large"),
        (PROXY | {"config": {"a": float("nan")}}, "not a JSON value"),
        ({"kind": "service-defaults"}, "needs a Name"),
        (WEB | {"namespace": 5}, "Namespace must be a string"),
        ({"name": "web"}, "needs a Kind"),
        (WEB | {"kind": "service_defaults"}, "Bad kind"),
        (WEB | {"name": "../proxy-defaults/global"}, "Bad Consul config entry name"),
        ("{}", "is an object"),
    ]:
        with pytest.raises(SettingsError, match=message):
            await consul.config.apply(document)
    with pytest.raises(SettingsError, match="global"):
        await consul.config.delete("proxy-defaults", "foo")
    assert tunnel.status().connections_total == 0


async def test_a_document_that_consul_alters_is_written_with_a_warning(consul, caplog):
    """This version respells a subset's name if it is that of a field."""
    assert (await consul.config.apply(RESOLVER | {"subsets": {"only_passing": {}}})).action == "created"
    assert "stores Subsets.only_passing, Subsets.onlypassing differently, so it will be rewritten" in caplog.text


async def test_several_entries_are_added_and_removed_in_the_order_that_works(consul, agent):
    entries = [ROUTER | {"routes": ROUTES}, SPLITTER | {"splits": SPLITS}, RESOLVER | {"subsets": SUBSETS}, HTTP]
    assert {each.action for each in await consul.config.apply_all(entries, dry_run=True)} == {"created"}
    with pytest.raises(ConsulError, match="Bogus"):
        await consul.config.apply_all([*entries[1:], ROUTER | {"bogus": 1}])
    with pytest.raises(SettingsError, match="twice"):
        await consul.config.apply_all([*entries, WEB | {"name": "WEB"}])
    assert agent.snapshot() == {}
    assert [each.kind for each in await consul.config.apply_all(entries)] == [each["kind"] for each in entries[::-1]]

    without_subsets = [RESOLVER, SPLITTER | {"splits": [{"weight": 100}]}, ROUTER | {"routes": ROUTES[:1]}]
    assert [each.kind for each in await consul.config.apply_all(without_subsets)][-1] == "service-resolver"
    with pytest.raises(ConsulError, match=r"(?s)service-defaults/web.*tcp.*written: service-defaults/api\."):
        await consul.config.apply_all([WEB, WEB | {"name": "api"}])


async def test_get_list_and_delete(consul):
    await consul.config.apply_all([HTTP, PROXY])
    assert [entry["Name"] for entry in await consul.config.list()] == ["global", "web"]
    assert await consul.config.list("service-defaults") == [await consul.config.get("service-defaults", "web")]
    assert [await consul.config.delete("service-defaults", "web") for _ in range(2)] == [True, False]
    assert await consul.config.get("service-defaults", "web") is None
    with pytest.raises(ConsulError, match="invalid config entry kind"):
        await consul.config.list("service-default")


names = ["config", "subsets", "splits", "weight", "methods", "a_timeout", "protocol", "sources", "meta", "namespace"]
fields = st.sampled_from([*names, "private_key", "limits"]) | st.text("aA_\ud800", max_size=2)
leaves = st.none() | st.booleans() | st.integers() | st.floats() | st.text("-019.mshinf\ud800", max_size=5)
trees = st.recursive(leaves, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(fields, inner), max_leaves=6)
documents = st.dictionaries(fields, trees, max_size=3)


@given(st.sampled_from(list(KINDS)), documents, documents)
@settings(max_examples=100)
def test_any_document_is_refused_or_compares_equal_to_what_is_sent(kind, extra, other):
    with contextlib.suppress(SettingsError):
        sent = prepare({"kind": kind, "name": KINDS[kind].only_name or "a"} | extra).body
        assert Comparison(kind, prepare(sent).body, sent, {}).same
        unrelated = Comparison(kind, other, sent, {})
        assert unrelated.same != bool(unrelated.differing_fields())
