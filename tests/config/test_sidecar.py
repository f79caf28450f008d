import pytest

from tunnelkit import SettingsError
from tunnelkit.config.environment import misspelt_variables
from tunnelkit.config.settings import SETTINGS
from tunnelkit.config.sidecar import sidecar_plan
from tunnelkit.model.addresses import Endpoint


@pytest.fixture
def request_of(monkeypatch):
    def make(targets, health=None, flags=None, **variables):
        for name, value in {"gateway": "ci@jump", "targets": targets, **variables}.items():
            monkeypatch.setenv(f"TUNNELKIT_{name.upper()}", value)
        return sidecar_plan(flags or {}, str, health)

    return make


def listeners(request):
    return {spec.name: spec.listen.path or spec.listen.port for spec in request.forwards}


@pytest.mark.parametrize("separator", [",", " ", ", ", "\n", "\t", "\r\n", ",,\n"])
def test_targets_are_split_and_take_their_own_ports(request_of, separator):
    request = request_of(separator.join(["", "consul:8500", "pg=10.0.0.5:5432", ""]))
    assert listeners(request) == {"consul": 8500, "pg": 5432}


def test_a_listener_that_was_typed_is_kept(request_of):
    request = request_of("18500:a:8500 0:b:80 0:c:80 9000:/run/d.sock /tmp/e.sock:e:1")
    assert listeners(request) == {"a": 18500, "b": 0, "c": 0, "d": 9000, "e": "/tmp/e.sock"}


@pytest.mark.parametrize(
    "targets, variables",
    [
        ("a:5432 b:5432", {}),
        ("5432:a:1 b:5432", {}),
        ("0.0.0.0:5432:a:1 b:5432", {}),
        ("localhost:5432:a:1 b:5432", {}),
        ("127.0.0.1:5432:a:1 b:5432", {"bind": "0.0.0.0"}),
    ],
)
def test_a_clash_names_both_and_the_way_out(request_of, targets, variables):
    with pytest.raises(SettingsError, match=r"Both a and b .* port 5432.* 15432:b:5432"):
        request_of(targets, **variables)


def test_socks_and_sockets_can_clash_too(request_of):
    with pytest.raises(SettingsError, match=r"Both a and socks .* as in 11080\.$"):
        request_of("a:1080", socks="1080")
    with pytest.raises(SettingsError, match=r"Both a and b would listen on /tmp/s"):
        request_of("/tmp/s:a:1 /tmp/s:b:1")


def test_a_clash_with_the_health_server(request_of):
    with pytest.raises(SettingsError, match=r"TUNNELKIT_HEALTH.* 19090:prometheus:9090"):
        request_of("prometheus:9090", Endpoint("0.0.0.0", 9090))


def test_one_port_in_different_places_is_no_clash(request_of):
    request = request_of("a:80 127.0.0.2:80:b:80 [::]:80:c:80", reverse="80:d:80")
    assert listeners(request) == dict.fromkeys("abcd", 80)


@pytest.mark.parametrize(
    "targets, message",
    [
        ("/run/fleet.sock", "9000:/run/fleet.sock"),
        ("a:1 consul", "TUNNELKIT_TARGETS.*'consul'.*port is missing"),
        ("", "TUNNELKIT_TARGETS is not set"),
        (",", "TUNNELKIT_TARGETS"),
        ("a:1 " * 1001, "TUNNELKIT_TARGETS.*at most 1000"),
        ("-----BEGIN OPENSSH PRIVATE KEY-----\nc2VjcmV0", "belongs in TUNNELKIT_KEY"),
    ],
    ids=lambda text: text[:20],
)
def test_bad_targets(request_of, targets, message):
    with pytest.raises(SettingsError, match=message):
        request_of(targets)


@pytest.mark.parametrize("gateway", ["", " ", "ci@", "@name", "jump:22x"])
def test_a_bad_gateway_names_its_variable(request_of, gateway):
    with pytest.raises(SettingsError, match="TUNNELKIT_GATEWAY"):
        request_of("a:1", gateway=gateway)


def test_socks_alone_is_enough(request_of):
    assert listeners(request_of("", socks="1080")) == {"socks": 1080}


def test_settings_come_from_variables_and_files_and_flags_win(request_of, home):
    (home / "secret").write_text("hunter2\n")
    request = request_of("a:1", flags={"hold": "1"}, hold="2", drain="1m", password_file=str(home / "secret"))
    settings = request.settings
    assert (settings.hold, settings.drain, settings.password.get_secret_value()) == (
        1,
        60,
        "hunter2",
    )


def test_what_is_injected_for_a_service_called_tunnelkit_is_ignored(request_of):
    injected = {
        "port": "tcp://10.0.0.7:9090",
        "port_9090_tcp": "tcp://10.0.0.7:9090",
        "port_9090_tcp_addr": "10.0.0.7",
        "port_9090_tcp_port": "9090",
        "port_9090_tcp_proto": "tcp",
        "service_host": "10.0.0.7",
        "service_port": "9090",
        "service_port_health": "9090",
        "health_port": "tcp://10.0.0.8:9090",
        "name": "/job/tunnelkit",
        "env_tunnelkit_gateway": "other",
    }
    assert request_of("a:1", **injected).settings.port is None
    assert misspelt_variables(SETTINGS) == []
