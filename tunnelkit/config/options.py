"""What each keyword argument may be, for editors and type checkers. Nothing reads this as the program runs.

TunnelSettings defines the settings. A type checker cannot derive keywords from it, so a test holds the two together.
"""

import os
from collections.abc import Sequence
from datetime import timedelta
from typing import Literal, TypedDict

Path = str | os.PathLike[str]
Duration = float | str | timedelta
Strings = str | Sequence[str]


class Options(TypedDict, total=False):
    """docs/settings.md describes each."""

    user: str | None
    port: int | None
    jump: Strings | None
    ssh_config: Path | None
    ssh_option: Strings | None
    key: Path | bytes | Sequence[Path | bytes] | None
    key_passphrase: str | None
    password: str | None
    known_hosts: Path | bytes | Sequence[Path | bytes] | None
    host_key_policy: Literal["ask", "strict", "accept-new", "insecure"] | None
    host_key: Strings | None
    forward_agent: bool | None
    forward_agent_keys: Path | Sequence[Path] | None
    connect_timeout: Duration | None
    login_timeout: Duration | None
    connect_retries: int | Literal["forever"] | None
    on_demand: bool | None
    resume: bool | None
    resume_timeout: Duration | None
    links: int | None
    consul_addr: str | None
    target_timeout: Duration | None
    keepalive: Duration | None
    hold: Duration | None
    drain: Duration | None
    idle_timeout: Duration | None
    bind: str | None
    allow: Strings | None
    reverse: Strings | None
    socks: int | str | Sequence[int | str] | None
    proxy_password: str | None
    route: Strings | None
    dns: str | None
    max_connections: int | None
    window_budget: int | str | None
    check: bool | None
