"""HCL, held to the real `consul config write`."""

import contextlib
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tunnelkit import ConsulError, SettingsError
from tunnelkit.consul import hcl

PROXY = 'Kind = "proxy-defaults"\nName = "global"\n'
WEB = 'Kind = "service-defaults"\nName = "web"\n'
RESOLVER = 'kind = "service-resolver", name = "web",\n'
ROUTER = 'Kind = "service-router"\nName = "web"\n'

STRINGS = r"""
Config {
  escapes = "a\tb\n\"c\" \u00e9 \U0001F600 \xc3\xa9 \101 é"
  ends_in_a_backslash = "C:\\"
  regex = "\\d+\\\\n"
  not_comments = "# a // b /* c */"
  code = "${lookup("a\n", {})}\n $ $$ {"
  "quoted key\t" = ""
}"""
HEREDOCS = r"""
Config {
  plain = <<EOF
{"a": "b\n", "c": "${d"}

  # NOT_EOF
EOF
  empty = <<EOF
EOF
  closed_further_in = <<EOF
  a
  EOF
  indented = <<-EOF
    a
      b
    EOF
  uneven = <<-EOF
    a

  b
    EOF
}
"""
NUMBERS_AND_WORDS = """Config = {
  octal = 010, hex = 0x1F, negative = -3, zero = 0, half = 0.5, thousand = 1e3, small = -1.5E-2, bare = .5,
  true_name = true  false-name = false  e1 = 1  dotted.name = 2
  mixed = [1, "a", true, /* none */ 2.5,]
  nested { deeper "label" { mesh_gateway = 1 } }
}"""
REPEATED_BLOCKS = """
Routes { Match { HTTP { PathPrefix = "/a", Header { Name = "a", Present = true } } } }
Routes { Destination { NumRetries = 1 } }
Routes {
  Match { HTTP {
    Header { Name = "a", Exact = "1" }
    Header { Name = "b", Exact = "2" }
    Header { Name = "c", Exact = "3" }
    Methods = "get"
  } }
}
"""
FILES = {
    "strings": PROXY + STRINGS,
    "heredocs": PROXY + HEREDOCS,
    "numbers and words": PROXY + NUMBERS_AND_WORDS,
    "comments and CRLF": f"# a\n// b\n/* c\n*/{PROXY}Config {{ # d\na = <<E\nb\nE\n}}\n".replace("\n", "\r\n"),
    "lists in lists, and spare commas": PROXY + 'Config { a = [[1, 2], ["b", [true, 3]]], c = [, 1,, 2,] }',
    "heredocs in a list": PROXY + "Config { a = [<<E\nb\nE\n, <<-E\n c\n E\n] }",
    "a field twice": WEB + 'Protocol = "tcp"\nProtocol = "http"',
    "no name": 'Kind = "proxy-defaults"\nMeshGateway = [{ Mode = "local" }]',
    "snake_case": WEB + 'external_sni = "a"\nmesh_gateway { mode = "local" }',
    "other types": WEB + 'ExternalSNI = 5\nExpose { Checks = "true", Paths { ListenerPort = "21500" } }',
    "subsets": RESOLVER + 'subsets = { v1 = { filter = "Service.Meta.v == 1" }\n"v2" {} }\nconnect_timeout = "90s"',
    "labels": RESOLVER + 'Subsets "v1" { OnlyPassing = true }\nFailover "*" { Datacenters = ["a", "b", "c"] }',
    "one empty block": ROUTER + "Routes {}",
    "repeated blocks": ROUTER + REPEATED_BLOCKS,
    "repeated lists": ROUTER + "Routes = [{ Destination { RetryOnStatusCodes = [502] } }, {}, {},]\nRoutes = [{}]",
}


def stored(agent):
    return [{key: value for key, value in entry.items() if "Index" not in key} for entry in agent.entries()]


@pytest.mark.parametrize("name", FILES)
async def test_a_file_stores_what_the_consul_command_stores(consul, agent, tmp_path, name):
    def start_afresh():
        agent.clear()
        if FILES[name].startswith(ROUTER):
            agent.call("PUT", "config", {"Kind": "service-defaults", "Name": "web", "Protocol": "http"})

    (tmp_path / "entry.hcl").write_bytes(FILES[name].encode())
    document = hcl.parse(FILES[name], "entry.hcl")
    start_afresh()
    written = agent.command("config", "write", tmp_path / "entry.hcl")
    assert written.returncode == 0, written
    expected = stored(agent)
    over_theirs = await consul.config.apply(document)
    start_afresh()
    assert (await consul.config.apply(document)).action == "created"
    assert json.dumps(stored(agent)) == json.dumps(expected)
    assert over_theirs.action == "unchanged", over_theirs.diff


MISTAKES = [
    ("Protocol = hunter2", 3, "needs double quotes"),
    ('Hosts = ["a", hunter2]', 3, "needs double quotes"),
    ("Protocol = 'hunter2'", 3, 'character "\'"'),
    ("Protocol = “hunter2”", 3, r"character '\u201c'"),
    ('Protocol: "hunter2"', 3, "character ':'"),
    ("Port = 1 + 2", 3, "character '+'"),
    ("Port = 09", 3, "not octal"),
    ("Interval = 30s", 3, "needs double quotes"),
    ('\nProtocol = "hunter2\nMode = "a"', 4, "not closed on its line"),
    ('Protocol = "hunter2\\d"', 3, "unknown escape"),
    ('Protocol = "${hunter2"', 3, "never closed"),
    ("Protocol = <<EOF\nhunter2\n", 3, "heredoc"),
    ("Protocol = <<EOF\nhunter2\nEOF \n", 3, "no space after it"),
    ("A = <<E\n\nE\n/* a\n*/ /* hunter2", 7, "comment is never closed"),
    ("Expose {\n  Paths = [\n    {}\n}", 6, "'}' is not expected"),
    ("Expose {\n  Paths = []\n\n", 3, "'{' is never closed"),
    ('Hosts = [\n"a"\n"hunter2"]', 5, "not expected here"),
    ('Hosts = ["a" ["hunter2"]]', 3, "'[' is not expected"),
    ("A = " + "[" * 5000, 3, "nested more than"),
    ("A " * 5000, 3, "nested more than"),
    ("A = 1,\n, B = 2", 4, "',' is not expected"),
    ("A = 1 }", 3, "'}' is not expected"),
    ("A = " + "1" * 100_000 + "x", 3, "needs double quotes"),
    ('Protocol "hunter2"\nMode = "a"', 4, "'=' is not expected"),
    ("Protocol", 3, "ends too soon"),
]


@pytest.mark.parametrize(("text", "line", "message"), MISTAKES, ids=lambda value: str(value)[:30])
def test_a_mistake_gives_its_file_and_line_and_no_value(text, line, message):
    with pytest.raises(SettingsError, match=rf"^'web\.hcl', line {line}: ") as caught:
        hcl.parse(WEB + text, "web.hcl")
    assert message in str(caught.value) and "hunter2" not in str(caught.value)


async def test_a_bad_field_gives_its_line_too_whoever_finds_it(consul):
    for text, line, message in [
        (WEB + "MeshGateway {}\nmesh_gateway {}", 4, "also given as MeshGateway"),
        (PROXY + "Config {\n  a = 1\n  b = []\n}", 5, "empty list"),
        (PROXY + 'Config {\n  a = "\\xff"\n}', 4, "not valid Unicode"),
        (PROXY + WEB, 3, "second entry"),
        ('Kind = "proxy-defaults"\nName = "web"', 2, "must be named 'global'"),
        (WEB + '\nprotocl = "http"', 4, "Protocl"),
        (ROUTER + "Routes {}\nRoutes {\n  Destination {\n    Retries = 1\n  }\n}", 6, "Retries"),
        (ROUTER + 'Routes {\n  Destination {\n    num_retries = "many"\n  }\n}', 5, "NumRetries"),
        (RESOLVER + 'Subsets "v1" {}\nSubsets "v2" {\n  Filtr = ""\n}', 4, "Filtr"),
        (RESOLVER + '\nconnect_timeout = "soon"', 3, "ConnectTimeout"),
    ]:
        with pytest.raises((SettingsError, ConsulError), match=rf"^'a\.hcl', line {line}: .*{message}"):
            await consul.config.apply(hcl.parse(text, "a.hcl"))


def test_a_field_that_comes_twice_is_a_warning(caplog):
    assert hcl.parse("a = 1\nb = 2\na = 3", "a.hcl") == {"a": 3, "b": 2}
    assert "'a.hcl', line 3: 'a' is given again" in caplog.text


def test_a_file_has_a_limit(monkeypatch):
    monkeypatch.setattr(hcl, "MAX_TOKENS", 6)
    with pytest.raises(SettingsError, match="line 3: The file has more than 6"):
        hcl.parse("a = 1\nb = 2\nc = 3", "a.hcl")


def written(value):
    if isinstance(value, dict):
        return "{" + "\n".join(f"{written(key)} = {written(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(written, value)) + "," * (len(value) % 2) + "]"
    return json.dumps(value, ensure_ascii=False)


texts = st.text('a\\"\n\t#$é\x01/*', max_size=5)
simple = texts | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False)
objects = st.recursive(
    st.dictionaries(texts, simple, max_size=3),
    lambda inner: st.dictionaries(texts, inner | st.lists(inner | simple | st.lists(simple), max_size=5), max_size=3),
    max_leaves=5,
)
pieces = st.sampled_from([*'{}[]=,"\\\n-.#', "a ", '"b"', "1 ", "true ", "<<E\n", "E\n", "${", "/*"])


@given(objects)
def test_any_object_is_read_back(value):
    assert json.dumps(hcl.parse(written(value)[1:-1], "a.hcl")) == json.dumps(value)


@given(st.lists(pieces, max_size=12))
def test_any_text_is_refused_or_gives_json(pieces):
    with contextlib.suppress(SettingsError):
        document = hcl.parse("".join(pieces), "a.hcl")
        assert json.loads(json.dumps(document)) == document
