"""The settings table, the order of its sources, and its secrets."""

import base64
import contextlib
import json
import random
import traceback
from datetime import timedelta
from pathlib import Path

import pytest
import typer
from hypothesis import given
from hypothesis import strategies as st

from tests.lab.sshd import make_key, public
from tunnelkit.config import values
from tunnelkit.config.environment import misspelt_variables
from tunnelkit.config.options import Options
from tunnelkit.config.plan import Plan
from tunnelkit.config.setting import revealed
from tunnelkit.config.settings import SETTINGS
from tunnelkit.config.sources import make_plan
from tunnelkit.errors import SettingsError
from tunnelkit.model.secrets import SECRET_VARIABLES, is_key_text
from tunnelkit_cli.main import build

PIN = "SHA256:" + "a" * 43


@pytest.fixture(scope="module")
def key(tmp_path_factory):
    return make_key(tmp_path_factory.mktemp("key") / "key")


def settings(**arguments):
    return make_plan("gw", (), arguments).settings


def test_keywords_flags_and_secret_variables_match_the_table():
    assert list(Options.__annotations__) == list(SETTINGS)
    flags = {flag for option in typer.main.get_command(build("open")).commands["open"].params for flag in option.opts}
    without_flag = {name for name in SETTINGS if "--" + name.replace("_", "-") not in flags}
    assert without_flag == {"password", "key_passphrase", "proxy_password"}
    secrets = [name.upper() for name, setting in SETTINGS.items() if setting.secret]
    assert {f"TUNNELKIT_{name}{end}" for name in secrets for end in ("", "_FILE")} == SECRET_VARIABLES


def test_the_defaults():
    found = settings()
    assert (found.connect_retries, found.target_timeout, found.hold, found.drain) == (0, 10, 30, 5)
    assert (found.bind, found.allow, found.max_connections, found.check) == ("127.0.0.1", None, 10_000, False)


@pytest.mark.parametrize(
    ("name", "given", "parsed"),
    [
        *(("hold", given, 90) for given in (90, 90.0, " 90 ", "90s", "1.5m", "1m30s", timedelta(seconds=90))),
        ("hold", "500ms", 0.5),
        *(("check", given, True) for given in (True, "TRUE", "yes", "1")),
        *(("check", given, False) for given in (False, "off", 0)),
        ("port", "22\r\n", 22),
        ("window_budget", "2 MiB", 2 << 20),
        ("host_key_policy", "Accept_New", "accept-new"),
        ("host_key", f"{PIN}= Jump={PIN}", (PIN, f"jump={PIN}")),
        ("allow", "10.1.2.3/8, ::1", ("10.0.0.0/8", "::1/128")),
        ("bind", "[::]", "::"),
        ("jump", ["a", "me@b:22"], "a,me@b:22"),
        ("socks", 1080, ("1080",)),
        ("ssh_config", "None", "none"),
        ("ssh_option", "Ciphers=a,b\nUser me", ("Ciphers=a,b", "User me")),
        ("key", [Path("/a,b"), "/My Keys/id"], ("/a,b", "/My Keys/id")),
        ("known_hosts", "", ("",)),
        ("password", " spaces, kept ", " spaces, kept "),
    ],
)
def test_values(name, given, parsed):
    assert revealed(getattr(settings(**{name: given}), name)) == parsed


@pytest.mark.parametrize(
    ("name", "given"),
    [
        *(("hold", given) for given in (-1, "nan", "inf", "1,5", "10 parsecs", True)),
        *(("port", given) for given in (0, 65536, 22.5, True)),
        *((name, "") for name in ("host_key", "allow", "key", "host_key_policy", "bind", "check", "user")),
        ("connect_timeout", 0),
        ("host_key", "MD5:aa:bb"),
        ("bind", "127.0.0.1:80"),
        ("jump", "a,b:c"),
        ("user", "a\nb"),
        pytest.param("port", 10**5000, id="huge"),
    ],
)
def test_a_bad_value_is_an_error_that_says_where_it_was_given(name, given):
    with pytest.raises(SettingsError, match=f"the argument {name}"):
        settings(**{name: given})


def test_an_unknown_setting_gets_the_nearest_known_one():
    with pytest.raises(SettingsError, match="Did you mean keepalive"):
        settings(keep_alive=1)


@pytest.mark.parametrize("first", range(5))
def test_the_order_is_argument_entry_environment_defaults(first, home, monkeypatch):
    argument, entry, variable, shared = (rank if rank >= first else None for rank in range(4))
    file = home / "tunnelkit.toml"
    line = "hold = {0}\nsocks = {0}\n".format
    file.write_text(f"[defaults]\n{line(3) if shared else ''}[tunnels.db]\ngateway = 'gw'\n{line(1) if entry else ''}")
    for name in ("TUNNELKIT_HOLD", "TUNNELKIT_SOCKS"):
        monkeypatch.setenv(name, str(variable or ""))
    request = make_plan("@db", (), {"hold": argument, "socks": argument}, file=str(file))
    assert request.settings.hold == (first if first < 4 else 30)
    assert [spec.listen.port for spec in request.forwards] == [first][: 4 - first]  # lists are replaced, not joined


def test_the_address_comes_after_an_argument_and_before_the_environment(monkeypatch):
    monkeypatch.setenv("TUNNELKIT_USER", "variable")
    monkeypatch.setenv("TUNNELKIT_PORT", "3")
    found = make_plan("typed@gw:2", (), {"port": 1}).settings
    assert (found.user, found.port, settings().user) == ("typed", 1, "variable")


@pytest.mark.parametrize("empty", ["", " \n"])
def test_an_empty_variable_is_unset(empty, monkeypatch):
    plain = settings()
    for name in {f"TUNNELKIT_{name.upper()}" for name in SETTINGS} | SECRET_VARIABLES:
        monkeypatch.setenv(name, empty)
    assert settings() == plain


def test_a_misspelt_variable_is_pointed_out_but_not_those_that_kubernetes_injects(monkeypatch):
    monkeypatch.setenv("TUNNELKIT_PORT", "tcp://10.0.0.1:8500")
    monkeypatch.setenv("TUNNELKIT_SERVICE_HOST", "10.0.0.1")
    monkeypatch.setenv("TUNNELKIT_PASWORD", "hunter2")
    assert misspelt_variables(SETTINGS) == [
        "TUNNELKIT_PASWORD is not a setting, and is ignored. Did you mean TUNNELKIT_PASSWORD?"
    ]
    assert settings().port is None


@pytest.mark.parametrize("content", [b"a b ", b"a b \n", b"\xef\xbb\xbfa b \r\n"])
def test_a_secret_can_be_in_a_file(content, home, monkeypatch):
    (home / "secret").write_bytes(content)
    for name in ("PASSWORD", "KEY_PASSPHRASE", "KEY"):
        monkeypatch.setenv(f"TUNNELKIT_{name}_FILE", str(home / "secret"))
    found = settings()
    assert revealed([found.password, found.key_passphrase, *found.key]) == ("a b ", "a b ", str(home / "secret"))


def told(call):
    """All that a user could be shown of the error."""
    with pytest.raises(SettingsError) as raised:
        call()
    return "".join(traceback.format_exception(raised.value.with_traceback(None)))


def test_a_bad_secret_file_is_an_error_that_shows_no_secret(monkeypatch):
    monkeypatch.setenv("TUNNELKIT_PASSWORD_FILE", "hunter2")
    assert "cannot read" in told(settings)
    assert "hunter2" not in told(settings)
    monkeypatch.setenv("TUNNELKIT_PASSWORD_FILE", "/dev/zero")
    assert "larger than" in told(settings)
    monkeypatch.setenv("TUNNELKIT_PASSWORD", "hunter2")
    assert "Unset one" in told(settings)


def test_secrets_are_in_no_repr_and_no_error(key):
    secret, text = "hunter2", key.read_text()
    shown = repr(make_plan("gw", (), {"password": secret, "key_passphrase": secret, "key": text}))
    for name in ("password", "key_passphrase", "key"):
        shown += told(lambda name=name: settings(**{name: [secret, None]}))
    body = "".join(text.splitlines()[1:-1])
    for form in (
        text,
        text.replace("\n", " "),
        text.replace("\n", "\\n"),
        body,
        base64.b64encode(text.encode()).decode(),
    ):
        assert revealed(settings(key=form).key) == (form,)
        for name in ("user", "port", "jump", "ssh_config", "host_key", "hold", "allow", "reverse"):
            shown += told(lambda name=name, form=form: settings(**{name: form}))
        shown += told(lambda form=form: make_plan(form)) + told(lambda form=form: make_plan("gw", [form]))
    assert secret not in shown
    assert not any(line[:30] in shown for line in [*text.splitlines()[1:-2], "LS0tLS1"])


@pytest.mark.parametrize(
    "text",
    [
        "/builds/app.tmp/SSH_PRIVATE_KEY",
        "./PRIVATE-KEY.pem",
        "~/.ssh/id_ed25519",
        "IdentityFile=/home/ci/builds/platform/infrastructure/infrastructure/keys/deploy",
        "IdentityFile /Users/Ann/Library/CloudStorage/OneDrive/Documents/Engineering/Keys/Bastion",
        "/BUILDS/PLATFORM/INFRASTRUCTURE/PRODUCTION/NETWORKING/BASTIONS/KEYS/DEPLOY",
        "/var/lib/jenkins/workspace/3f9a8c71d2e04b5f9a8c71d2e04b53f9a8c71d2e/secrets/key",
        "ProxyCommand cloudflared access ssh hostname bastion production europe west two",
    ],
)
def test_a_path_or_a_command_is_not_taken_for_a_key(text):
    assert not is_key_text(text)
    assert settings(ssh_option=text).ssh_option == (text,)


def test_a_piece_of_a_key_is_still_taken_for_one():
    noise = random.Random(1)
    pieces = [base64.b64encode(noise.randbytes(48)).decode() for _ in range(2000)]
    assert sum(map(is_key_text, pieces)) >= 1995


def test_a_pin_may_be_a_public_key(key):
    fingerprint = values.fingerprint(base64.b64decode(public(key).split()[1]))
    assert settings(host_key=[public(key) + " comment", f"jump={public(key)}"]).host_key == (
        fingerprint,
        f"jump={fingerprint}",
    )


scalars = st.one_of(
    st.booleans(),
    st.integers(),
    st.floats(),
    st.text(),
    st.binary(),
    st.sampled_from(["1", "2m", PIN, "::1", "a:1", "./a"]),
)


@given(st.sampled_from(list(SETTINGS)), scalars | st.lists(scalars, max_size=3))
def test_any_value_is_refused_cleanly_or_reaches_another_process_unchanged(name, value):
    with contextlib.suppress(SettingsError):
        request = make_plan("gw", ["db:1"], {name: value})
        assert Plan.from_json(json.loads(json.dumps(request.to_json()))) == request


@given(st.integers(0, 999), st.integers(0, 59), st.integers(0, 59))
def test_the_parts_of_a_duration_add_up(hours, minutes, seconds):
    assert values.duration(f"{hours}h{minutes}m{seconds}s") == hours * 3600 + minutes * 60 + seconds
