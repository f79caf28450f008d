"""TunnelSettings, as an application uses it."""

import pickle
import traceback

import pydantic
import pytest
from pydantic_settings import BaseSettings, SettingsConfigDict

import tunnelkit
from tests.lab.target import exchange
from tunnelkit import SettingsError, TunnelSettings
from tunnelkit.config.sources import make_plan


class AppSettings(BaseSettings):
    model_config = SettingsConfigDict(env_nested_delimiter="__")
    tunnel: TunnelSettings


def test_an_application_nests_it_and_opens_a_tunnel_with_it(sshd, echo, monkeypatch):
    variables = {"KEY": sshd.key.read_text(), "KNOWN_HOSTS": str(sshd.known_hosts), "SSH_CONFIG": "none", "HOLD": "2m"}
    variables |= {"ALLOW": "127.0.0.1, ::1", "SSH_OPTION": "Compression=no", "SOCKS": "0", "PASSWORD": "123"}
    for name, value in variables.items():
        monkeypatch.setenv(f"TUNNEL__{name}", value)
    settings = AppSettings().tunnel
    assert (settings.hold, settings.allow) == (120, ("127.0.0.1/32", "::1/128"))
    assert settings.password.get_secret_value() == "123"
    with tunnelkit.open(sshd.address, f"db={echo.address}", settings=settings) as tunnel:
        assert (exchange(tunnel["db"].port), list(tunnel.forwards)) == (b"ping", ["db", "socks"])


def test_it_reads_no_environment_and_is_frozen(monkeypatch):
    monkeypatch.setenv("TUNNELKIT_HOLD", "1")
    monkeypatch.setenv("HOLD", "1")
    assert TunnelSettings().hold == 30
    with pytest.raises(pydantic.ValidationError, match="frozen"):
        TunnelSettings().hold = 1


def test_only_fields_that_were_set_count_and_they_come_just_below_keywords(home, monkeypatch):
    (home / "file.toml").write_text("[tunnels.db]\ngateway = 'typed@gw'\nhold = 3\ndrain = 3\nkeepalive = 3")
    monkeypatch.setenv("TUNNELKIT_TARGET_TIMEOUT", "4")
    settings = TunnelSettings(hold=2, drain=5, keepalive=None, user="model")
    found = make_plan("@db", (), {"hold": 1}, settings=settings, file=str(home / "file.toml")).settings
    assert (found.hold, found.drain, found.keepalive, found.target_timeout, found.user) == (1, 5, 3, 4, "model")


def test_it_survives_a_dump_a_pickle_and_a_schema_but_not_an_unchecked_copy():
    settings = TunnelSettings(password="hunter2", key=["/a", "/b"], hold="2m", allow="::1")
    assert TunnelSettings(**settings.model_dump()).model_dump() == settings.model_dump()
    assert pickle.loads(pickle.dumps(settings)) == settings
    assert "hold" in TunnelSettings.model_json_schema()["properties"]
    assert "hunter2" not in f"{settings!r} {settings} {settings.model_dump_json()}"
    with pytest.raises(SettingsError, match=r"settings\.hold"):
        tunnelkit.open("gw", settings=settings.model_copy(update={"hold": "soon"}))
    with pytest.raises(SettingsError, match="takes a TunnelSettings"):
        tunnelkit.open("gw", settings={"hold": 1})


@pytest.mark.parametrize(
    "given",
    [{"password": ["hunter2"]}, {"password": "hunter2", "hold": "soon"}, {"pasword": "hunter2"}, "hunter2"],
    ids=str,
)
def test_no_error_shows_a_secret_even_when_nested(given):
    for make in (lambda: TunnelSettings.model_validate(given), lambda: AppSettings(tunnel=given)):
        with pytest.raises(SettingsError) as raised:
            make()
        error = raised.value.with_traceback(None)
        assert "hunter2" not in "".join(traceback.format_exception(error)) and error.__context__ is None
