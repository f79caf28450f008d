"""Which hosts a set of routes covers, in Python and in the script for browsers."""

import ipaddress
import json
import random
import subprocess

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.lab.programs import need
from tunnelkit.forward.pac import pac_script
from tunnelkit.model.addresses import Endpoint
from tunnelkit.model.routes import Routes, parse_route
from tunnelkit.run.routing.stand_ins import MAX_HOSTS, StandIns

LABELS = st.lists(st.sampled_from(["a", "b", "ab", "a-b", "_c", "internal"]), min_size=1, max_size=4)


def routes(*texts):
    return Routes(map(parse_route, texts))


@pytest.mark.parametrize(
    ("typed", "normal"),
    [
        ("DB.Internal.", "db.internal"),
        ("*.internal", "*.internal"),
        ("*", "*"),
        ("db", "db"),
        ("*.bücher.example", "*.xn--bcher-kva.example"),
        ("10.0.0.5", "10.0.0.5/32"),
        ("10.1.2.3/8", "10.0.0.0/8"),
        ("10.0.0.0/255.255.0.0", "10.0.0.0/16"),
        ("[FD00::5]", "fd00::5/128"),
        ("::ffff:10.0.0.0/104", "10.0.0.0/8"),
        ("0.0.0.0/0", "0.0.0.0/0"),
        ("::/0", "::/0"),
    ],
)
def test_spellings(typed, normal):
    assert parse_route(typed) == normal == parse_route(normal)


@pytest.mark.parametrize(
    "typed",
    [
        *("", ".", ".internal", "*internal", "db.*", "a.*.internal", "**.internal", "*.", "a..b", "a b", "x" * 64),
        *("db:5432", "10.0.0.5:80", "https://db.internal", "db.internal/8", "10.0.0.0/33", "10.0.0.*", "10/8"),
        *("10.0.0", "10.0.0.256", "0x0a000005", "fe80::1%eth0", "10.0.0.1-10.0.0.9"),
    ],
)
def test_a_pattern_that_cannot_be_read_shows_the_right_forms(typed):
    with pytest.raises(ValueError, match=r"db.internal.*'\*.internal'.*10.0.0.5.*10.0.0.0/8"):
        parse_route(typed)


@pytest.mark.parametrize("typed", ["localhost", "*.localhost", "127.0.0.1", "127.0.0.0/8", "::1", "0.0.0.0"])
def test_loopback_cannot_be_routed(typed):
    with pytest.raises(ValueError, match="loopback is never routed"):
        parse_route(typed)
    assert not routes("*", "0.0.0.0/0", "::/0").covers(typed.replace("*", "a").partition("/")[0])


@given(st.text(max_size=20) | st.text("a1.*/:[]%", max_size=12))
def test_any_text_is_refused_or_has_a_stable_spelling(text):
    try:
        pattern = parse_route(text)
    except ValueError:
        return
    assert parse_route(pattern) == pattern and Routes([pattern])


@given(LABELS, LABELS, st.booleans())
def test_names_match_by_whole_labels(pattern, name, is_shouted):
    host = ".".join(name).upper() + "." if is_shouted else ".".join(name)
    assert routes(".".join(pattern)).covers(host) == (name == pattern)
    assert routes(".".join(["*", *pattern])).covers(host) == (name[1:][-len(pattern) :] == pattern)
    assert routes("*").covers(host) and not routes("0.0.0.0/0", "::/0").covers(host)


@given(st.ip_addresses(), st.integers(1, 32), st.integers(0, 127))
def test_addresses_match_by_their_first_bits(base, length, flipped):
    flipped %= base.max_prefixlen
    address = type(base)(int(base) ^ 1 << base.max_prefixlen - 1 - flipped)
    if any(each.is_loopback or each.is_unspecified or getattr(each, "ipv4_mapped", None) for each in (base, address)):
        return
    network = Routes([str(ipaddress.ip_network((base, length), strict=False))])
    spellings = [str(address), *[f"::ffff:{address}", str(int(address))] * (address.version == 4)]
    assert {network.covers(each) for each in spellings} == {flipped >= length}
    assert not routes("*").covers(str(address))


def test_the_script_for_browsers_agrees():
    names = ["db", "a.db", "adb", "x.internal", "a.b.Internal.", "internal", "xinternal", "localhost", "a.localhost"]
    addresses = ["10.1.2.3", "11.0.0.1", "127.0.0.2", "0.0.0.0", "::1", "::", "fd00::5", "fe00::", "::ffff:a00:5"]
    addresses += ["fd00:1:2:3:4:5:6:7", "172.31.255.255", "172.32.0.0"]
    patterns = ["db", "*.db", "*.internal", "*", "10.0.0.0/8", "172.16.0.0/12", "0.0.0.0/0", "fd00::/8", "::/0"]
    rng = random.Random(1)
    cases = [routes(*rng.sample(patterns, rng.randint(1, 3))) for _ in range(60)]
    program = """
        const [scripts, hosts] = JSON.parse(require("fs").readFileSync(0));
        console.log(JSON.stringify(scripts.map(script => {
            const asked = [], resolve = name => (asked.push(name), name == "rds.example" ? "10.0.0.9" : null);
            const find = new Function("dnsResolve", script + "return FindProxyForURL")(resolve);
            return [hosts.map(host => find("", host)), asked];
        })));
    """
    hosts = [*names, *addresses, "rds.example"]
    scripts = [pac_script(each, Endpoint("::1", 1080)) for each in cases]
    done = subprocess.run(
        [need("node"), "-e", program], input=json.dumps([scripts, hosts]), capture_output=True, text=True
    )
    for case, (verdicts, asked) in zip(cases, json.loads(done.stdout), strict=True):
        covered = [*map(case.covers, hosts[:-1]), case.covers("rds.example") or case.covers("10.0.0.9")]
        assert verdicts == ["PROXY [::1]:1080" if each else "DIRECT" for each in covered]
        assert not any(map(case.covers, asked))


def test_stand_ins_are_distinct_and_stable_up_to_their_limit():
    stand_ins = StandIns()
    given_out = {stand_ins.give(f"h{number}", 4): f"h{number}" for number in range(MAX_HOSTS)}
    assert len(given_out) == MAX_HOSTS and all(stand_ins.host_of(each) == host for each, host in given_out.items())
    assert stand_ins.host_of(stand_ins.give("h7", 6)) == "h7" == given_out[stand_ins.give("h7", 4)]
    assert stand_ins.host_of(ipaddress.ip_address("198.18.0.1")) is None
    with pytest.raises(OverflowError):
        stand_ins.give("one more", 4)
