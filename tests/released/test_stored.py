"""What the first release stored, and the tunnels that it left running."""

import pytest

from tunnelkit.config.sources import make_plan
from tunnelkit.named.derived import derived_name
from tunnelkit_cli import terraform

PIN = "SHA256:" + "a" * 43
EVERY_SETTING = {
    **{"user": "ann", "port": "2222", "jump": "a,b", "ssh_config": "/etc/c", "ssh_option": "Compression=yes"},
    **{"key": "/keys/id", "known_hosts": "/hosts", "host_key_policy": "strict", "host_key": PIN},
    **{"forward_agent": "yes", "forward_agent_keys": PIN, "connect_timeout": "5s", "connect_retries": "2"},
    **{"target_timeout": "3", "keepalive": "0", "hold": "2m", "drain": "1", "idle_timeout": "1h", "bind": "::1"},
    **{"allow": "10.0.0.0/8", "reverse": "8080:localhost:3000", "socks": "1080", "max_connections": "5"},
    **{"window_budget": "1M", "check": "no"},
}


@pytest.mark.parametrize(
    ("gateway", "targets", "settings", "detached", "of_terraform"),
    [
        ("jumpbox", ["consul:8500"], {}, "jumpbox-8fcfc57a", "jumpbox-c0f1796e"),
        (
            "me@Jump.example:22",
            ["db=5432:db:5432", "/run/a.sock:/run/b.sock"],
            {"hold": "30"},
            "jump-example-1d0d6b46",
            "jump-example-7ad60965",
        ),
        ("[::1]", ["0:db:1"], {}, "1-4d1d258a", "1-2c6061a7"),
        ("gw", ["db:1"], EVERY_SETTING, "gw-076878e4", "gw-076878e4"),
    ],
)
def test_derived_names_never_change(gateway, targets, settings, detached, of_terraform):
    """The name leads to the remembered ports."""
    assert derived_name(make_plan(gateway, targets, settings | {"password": "never part of it"})) == detached
    assert (
        derived_name(terraform.request_for({"gateway": gateway, "target": targets[0], **settings}).plan())
        == of_terraform
    )
