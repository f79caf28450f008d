import contextlib
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tunnelkit.errors import SettingsError
from tunnelkit.model.addresses import (
    Endpoint,
    GatewayAddress,
    local_path,
    named,
    parse_forward,
    parse_gateway,
    parse_listen,
    parse_target,
)
from tunnelkit.model.secrets import masked_address


@pytest.mark.parametrize(
    ("text", "host", "user", "port"),
    [
        ("jumpbox", "jumpbox", None, None),
        (" me@jumpbox:2222\n", "jumpbox", "me", 2222),
        ("me@corp.example@10.0.0.1", "10.0.0.1", "me@corp.example", None),
        ("CORP\\me@[fe80::1%eth0]:22", "fe80::1%eth0", "CORP\\me", 22),
        ("ssh://me%40corp@jumpbox:22/", "jumpbox", "me@corp", 22),
        ("22", "22", None, None),
        ("fd00::5", "fd00::5", None, None),
        ("ann:db7@[a,b:c]:2", "a,b:c", "ann:db7", 2),
        ("me@i-0abc::eu-west-1", "i-0abc::eu-west-1", "me", None),
        ("prod:db", "prod:db", None, None),
        ("prod+eu/1", "prod+eu/1", None, None),
    ],
)
def test_gateways(text, host, user, port):
    assert parse_gateway(text) == GatewayAddress(host, user, port)


@pytest.mark.parametrize(
    ("text", "hint"),
    [
        ("", "empty"),
        ("me@", "host is missing"),
        ("@gw", "user name"),
        ("-oProxyCommand=x", "neither"),
        ("ssh://-o@gw", "user name"),
        ("ssh://a%0Ab@gw", "user name"),
        ("gw;id", "neither"),
        ("[::1%$(id)]", "neither"),
        ("gw:0", "1 to 65535"),
        ("gw:٢٢", "1 to 65535"),
        ("gw:22:22", "brackets"),
        ("fd00:::a", "brackets"),
        ("https://gw", "ssh://"),
        ("g" * 2000, "longer"),
        (22, "string"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_gateway_is_explained(text, hint):
    with pytest.raises(SettingsError, match=hint):
        parse_gateway(text)


@pytest.mark.parametrize("text", ["me:hunter2@gw", "ssh://me:hunter2@gw:22", "me:x@hunter2@gw", "me:hunter2:x@gw"])
def test_what_may_be_a_password_is_part_of_the_user_name_and_is_masked(text):
    assert "hunter2" in parse_gateway(text).user and "hunter2" not in masked_address(text)
    with pytest.raises(SettingsError) as raised:
        parse_gateway(text + ":22:22")
    assert "hunter2" not in str(raised.value)


@pytest.mark.parametrize(
    ("kind", "text", "name", "listen", "target"),
    [
        ("local", "consul.service:8500", "consul", ":0", "consul.service:8500"),
        ("local", "8500:consul:8500", "consul", ":8500", "consul:8500"),
        ("local", "*:1:My-DB:2", "my_db", "0.0.0.0:1", "My-DB:2"),
        ("local", "[::1]:0:[fd00::5]:8500", "port8500", "[::1]:0", "[fd00::5]:8500"),
        ("local", "/var/run/fleet.sock", "fleet", ":0", "/var/run/fleet.sock"),
        ("local", "9000:/run/a=b.sock", "a_b", ":9000", "/run/a=b.sock"),
        ("local", "./f.sock:/run/1.sock", "socket_1", "/base/f.sock", "/run/1.sock"),
        ("local", "../c.sock:3scale:80", "host_3scale", "/c.sock", "3scale:80"),
        ("local", "db=10.0.0.5:5432", "db", ":0", "10.0.0.5:5432"),
        ("reverse", "8080:localhost:3000", "localhost", ":8080", "localhost:3000"),
        ("reverse", "/run/r.sock:./app.sock", "app", "/run/r.sock", "/base/app.sock"),
        ("socks", "1080", "socks", ":1080", "None"),
        ("socks", "proxy=[::1]:0", "proxy", "[::1]:0", "None"),
    ],
)
def test_forwards(kind, text, name, listen, target):
    [spec] = named([parse_forward(text, kind, "/base")])
    assert (spec.kind, spec.name, str(spec.listen), str(spec.target)) == (kind, name, listen, target)


@pytest.mark.parametrize(
    ("text", "hint"),
    [
        ("8500", "localhost:8500"),
        ("9000:8500", "9000:localhost:8500"),
        ("consul", "port is missing"),
        ("run/docker.sock", "starting with /"),
        ("a..b:80", "neither"),
        ("a" * 64 + ":0:db:80", "neither"),
        ("consul:http", "a port is a number"),
        ("consul:65536", "a port is a number"),
        ("http://consul:8500", "without a scheme"),
        ("::1:8500", "brackets"),
        (":8500:consul:8500", "listen address is empty"),
        ("f.sock:consul:8500", "where to listen"),
        ("~/docker.sock", "absolute"),
        ("DB=db:5432", "a name starts"),
    ],
)
def test_a_bad_target_is_explained(text, hint):
    with pytest.raises(SettingsError, match=hint):
        parse_forward(text)


def test_a_stream_takes_no_listener():
    assert parse_target("db:1") == Endpoint("db", 1)
    for text in ("0:db:1", "name=db:1"):
        with pytest.raises(SettingsError, match="nothing listens"):
            parse_target(text)


def test_paths_are_relative_to_home_or_to_a_folder_that_still_exists(home, monkeypatch):
    assert parse_forward("~/a.sock:db:1").listen.path == str(home / "a.sock")
    (home / "gone").mkdir()
    monkeypatch.chdir(home / "gone")
    (home / "gone").rmdir()
    with pytest.raises(SettingsError, match="no longer exists"):
        local_path("a")


def test_clashing_names_get_the_port_and_then_a_count():
    specs = [parse_forward(text) for text in ("db:1", "db.eu:2", "db.us:2", "/a/x.sock", "/b/x.sock")]
    assert [spec.name for spec in named(specs)] == ["db", "db_2", "db_2_2", "x", "x_2"]
    assert [spec.name for spec in named([specs[0], parse_forward("db=other:9")])] == ["db_1", "db"]
    with pytest.raises(SettingsError, match="Two forwards"):
        named([parse_forward("db=a:1")], taken=["db"])


ports = st.integers(1, 65535)
hosts = st.sampled_from(["db", "db.eu", "DB_1", "_x", "9a", "a-" * 30]) | st.ip_addresses().map(str)
tcp = st.builds(Endpoint, hosts, ports)
endpoints = tcp | st.text("ab.=- é", min_size=1).map(lambda stem: Endpoint(path=f"/run/{stem}x"))
pieces = st.sampled_from([*":[]@=/.~*%0", "::", "22", "db", "ssh://", "²", "\0", "\udc80", " "])


@given(endpoints, endpoints, st.sampled_from(["local", "reverse"]))
def test_a_forward_reads_back_as_it_is_printed(listen, target, kind):
    spec = parse_forward(f"n={listen}:{target}", kind)
    assert (spec.name, spec.listen, spec.target) == ("n", listen, target)


@given(tcp, st.sampled_from(["", "ssh://"]))
def test_a_gateway_reads_back_as_it_is_printed(place, scheme):
    assert parse_gateway(f"{scheme}me@{place}") == GatewayAddress(place.host, "me", place.port)


@given(st.lists(endpoints, max_size=8))
def test_names_are_valid_and_distinct_and_adding_a_forward_renames_none(targets):
    specs = [parse_forward(str(target)) for target in targets]
    names = [spec.name for spec in named(specs)]
    assert all(re.fullmatch("[a-z][a-z0-9_]{0,63}", name) for name in names)
    assert len(set(names)) == len(names)
    assert [spec.name for spec in named(specs[:-1])] == names[:-1]


@given(st.lists(pieces, max_size=10).map("".join) | st.text())
def test_any_text_gives_a_sound_address_or_a_settings_error(text):
    for kind in ("local", "reverse", "socks"):
        with contextlib.suppress(SettingsError):
            target = parse_forward(text, kind).target
            assert target is None or parse_target(str(target)) == target
    with contextlib.suppress(SettingsError):
        assert not re.search(r"^-|[\s$`;'\"]", parse_gateway(text).host)
    with contextlib.suppress(SettingsError):
        assert 0 <= parse_listen(text, "address").port <= 65535
