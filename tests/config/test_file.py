"""tunnelkit.toml."""

import contextlib
import json
import re
import traceback

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.lab.manual import blocks
from tunnelkit.config.file import read_file
from tunnelkit.config.setting import revealed
from tunnelkit.config.settings import SETTINGS
from tunnelkit.config.sources import make_plan
from tunnelkit.errors import SettingsError

DB = "[tunnels.db]\ngateway = 'gw'\n"


@pytest.fixture
def write(home):
    def write(text):
        path = home / "project/tunnelkit.toml"
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return str(path)

    return write


@pytest.fixture
def read(write):
    return lambda text, name="db": make_plan(f"@{name}", file=write(text))


def test_the_example_in_the_manual(read, home):
    text = "".join(blocks("config-file.md", "toml"))
    staging, dev = read(text, "staging"), read(text, "dev")
    assert (staging.gateway, staging.settings.connect_timeout) == ("deploy@bastion.example.com", 5)
    assert [(spec.name, spec.listen.port) for spec in staging.forwards] == [("db", 5432), ("consul", 0)]
    assert [spec.kind for spec in dev.forwards] == ["local", "reverse", "socks"]
    assert dev.settings.known_hosts == (str(home / "project/known_hosts"),)


def test_paths_are_relative_to_the_file_except_on_the_gateway(read, home):
    text = "[defaults]\nkey = ['keys/id', '~/id']\nreverse = '/r.sock:./app.sock'\n"
    request = read(text + DB + "targets = ['./d.sock:/d.sock']\nssh-config = '../config'")
    assert revealed(request.settings.key) == (str(home / "project/keys/id"), str(home / "id"))
    assert request.settings.ssh_config == str(home / "config")
    assert [(spec.listen.path, spec.target.path) for spec in request.forwards] == [
        (str(home / "project/d.sock"), "/d.sock"),
        ("/r.sock", str(home / "project/app.sock")),
    ]


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("${SET}-${SET:-other}", "x-x"),
        ("${UNSET:-a:b}${EMPTY:-c}", "a:bc"),
        ("$SET $$ $${SET}", "$SET $$ ${SET}"),
        ("${TRICKY}", '"\n${SET}'),
        ("${UNSET:-}", None),
    ],
)
def test_variables(text, value, read, monkeypatch):
    for name, content in (("SET", "x"), ("EMPTY", ""), ("TRICKY", '"\n${SET}')):
        monkeypatch.setenv(name, content)
    password = read(DB + f"password = '{text}'").settings.password
    assert (password and password.get_secret_value()) == value


def test_an_empty_variable_does_not_switch_a_pin_off(read, monkeypatch):
    monkeypatch.setenv("PIN", "")
    with pytest.raises(SettingsError, match="needs the variable PIN"):
        read(DB + "host_key = '${PIN}'")
    monkeypatch.setenv("TUNNELKIT_HOST_KEY", pin := "SHA256:" + "a" * 43)
    assert read(DB + "host_key = ['${PIN:-}']").settings.host_key == (pin,)


def test_only_the_tunnels_in_use_need_their_variables(write):
    path = write(DB + "[tunnels.other]\ngateway = '${UNSET}'\ntargets = ['${UNSET}:1']")
    assert read_file(path, ["db"])["db"].gateways
    with pytest.raises(SettingsError, match=r"gateway in \[tunnels.other\].*UNSET"):
        read_file(path, ["db", "other"])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "has no tunnels"),
        ("[tunnels.other]\ngateway = 'gw'", "no tunnel 'db'. It has: 'other'"),
        ("[tunnel.db]", "Did you mean tunnels?"),
        ("hold = 1\n" + DB, "belongs under"),
        ("[tunnels]\ngateway = 'gw'", "directly under [tunnels]"),
        ("[[tunnels.db]]\ngateway = 'gw'", "Write [tunnels.NAME], not [["),
        ("[tunnels.db.eu]\ngateway = 'gw'", 'put the name in quotes: [tunnels."db.eu"]'),
        (DB + '[tunnels."db.eu"]', 'In [tunnels."db.eu"]'),
        (DB + "[tunnels.db.envs]", "Did you mean env?"),
        (DB + r'key = "C:\Users\me\key"', "Windows path in single quotes"),
        (DB + r'key = "D:\keys"', "Windows path in single quotes"),
        ("[[tunnels]]\ngateway = 'gw'", "must be a table"),
        ("version = 2\n" + DB, "Upgrade"),
        ("[tunnels.db]", "no gateway"),
        ("[tunnels.db]\ngateway = 22", "must be a string"),
        ("[defaults]\ngateway = 'gw'\n[tunnels.db]\ngateway = ''", "it is empty"),
        (DB + "user =\u00a0'me'", "invisible character"),
        (DB + "user = \u201cme\u201d", "curly quote"),
        (DB + "target = 'db:1'", "Did you mean targets?"),
        (DB + "connect-timeout = 1\nconnect_timeout = 2", "given twice"),
        (DB + "hold = 'soon'", "for hold in [tunnels.db]"),
        (DB + "port = 0x" + "f" * 5000, "for port in"),
        (DB + "password = 1234", "in quotes"),
        (DB + "targets = [5432]", "localhost:5432"),
        (DB + "targets = false", "Bad value for targets"),
        (DB + "targets = ['a=x:1']\nsocks = 'a=1080'", "Two forwards"),
        (DB + "targets = { db = 'db:1' }", "not a table"),
        (DB + "hold" + ".a" * 5 + " = 1", "not a table"),
        (DB + "targets = " + "[" * 2000, "nested too deeply"),
        (DB + "user = '${A-b}'", "Write '$${'"),
        (DB + "user = me", "line 3"),
        (DB + "[tunnels.other]\ngateway = 'gw'\nreverse = '80:81'", "In [tunnels.other]"),
        (DB + "[tunnels.'../x']\ngateway = 'gw'", "Bad tunnel name"),
        (DB.encode() + b"# caf\xe9", "line 3 is not UTF-8"),
        (DB + "#" * 2**20, "larger than"),
    ],
    ids=lambda value: ascii(value[-20:]),
)
def test_a_mistake_is_explained(text, message, read):
    with pytest.raises(SettingsError, match=re.escape(message)):
        read(text)


def test_a_file_needs_an_entry_and_an_entry_needs_a_file(write, home, monkeypatch):
    with pytest.raises(SettingsError, match="Write @NAME"):
        make_plan("gw", file=write(DB))
    monkeypatch.chdir(home)
    with pytest.raises(SettingsError, match=r"Cannot read 'tunnelkit\.toml'"):
        make_plan("@db")


@pytest.mark.parametrize(
    "line", ["password = hunter2", "password = ['hunter2']", "pasword = 'hunter2'", "key = 'hunter2${'"]
)
def test_an_error_shows_no_secret(line, read):
    with pytest.raises(SettingsError) as raised:
        read(DB + line)
    assert "hunter2" not in "".join(traceback.format_exception(raised.value))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\r\n", "\r"])
def test_it_reads_the_same_however_an_editor_saved_it(encoding, newline, read):
    text = DB + "user = 'zoë'\n"
    assert read(text.replace("\n", newline).encode(encoding)) == read(text)


texts = st.lists(st.sampled_from([*"${}:-=/,1a", "${A:-", "db:1"]), max_size=6).map("".join)
toml_values = st.recursive(texts | st.integers() | st.booleans(), st.lists, max_leaves=3)


@given(table=st.dictionaries(st.sampled_from([*SETTINGS, "targets"]), toml_values, max_size=2))
def test_any_table_is_read_or_refused_cleanly(read, table):
    with contextlib.suppress(SettingsError):
        request = read(DB + "".join(f"{key} = {json.dumps(value)}\n" for key, value in table.items()))
        assert set(request.origins) <= set(table)
