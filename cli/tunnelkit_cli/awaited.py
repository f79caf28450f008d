"""The named tunnels that `tunnelkit wait` waits for. A health check that gets its answer never loads this."""

import time

from tunnelkit.config.environment import variable
from tunnelkit.errors import SettingsError, TunnelError
from tunnelkit.named import registry
from tunnelkit.named.identity import identify, project_in_force
from tunnelkit.named.state import Identity, is_running, known_identities, of_project

_GRACE = 5.0
"""A failure from before `wait` began may be that of an earlier try. A new one gets this long to show itself."""
_RECENT = 600.0
"""A failure that is older than this is not taken for that of the tunnel that is awaited."""


class Awaited:
    """The named tunnel that is waited for or, with no name, all of the project's and of the user's own."""

    def __init__(self, name: str | None, file: str | None) -> None:
        self._name = name
        self._file = file
        self._began = time.time()
        self._identities: list[Identity] = []
        self._has_checked_settings = False

    def why_not_ready(self) -> str | None:
        """Ask the tunnels. Raises SettingsError."""
        if self._name is None:
            project = project_in_force(self._file)
            self._identities = of_project(project) + of_project(None) if project else known_identities()
        elif not any(map(is_running, self._identities)):  # A name's meaning depends on what runs.
            self._identities = [identify(self._name, self._file)]
        try:
            one = [registry.status(self._identities[0])] if self._name else []
        except SettingsError:
            raise
        except TunnelError as error:  # It may be about to start.
            return str(error)
        tunnels = one or registry.statuses(self._identities)
        if not tunnels:
            return "No named tunnel is running, and TUNNELKIT_HEALTH is not set."
        return next((f"{tunnel.name}: {tunnel.reason}" for tunnel in tunnels if not tunnel.ready), None)

    def failure(self) -> registry.Ended | None:
        """Return a failure that makes waiting useless. Raises SettingsError for a mistake that starts nothing."""
        is_overdue = time.time() > self._began + _GRACE and not any(map(is_running, self._identities))
        if is_overdue and not self._has_checked_settings:
            self._has_checked_settings = True
            self._check_settings()
        since = self._began - _RECENT if is_overdue else self._began
        return next((e for e in registry.ended(self._identities) if e.exit_code and (e.time or 0) >= since), None)

    def _check_settings(self) -> None:
        """`up` leaves no record if it cannot read the file or the environment, so read them as it does."""
        from tunnelkit_cli.options import Flags  # These load pydantic, which a health check is spared.
        from tunnelkit_cli.up import requests_of

        is_projects = any(each.project for each in self._identities)
        if is_projects or (self._name is None and (project_in_force(self._file) or variable("gateway"))):
            requests_of(Flags({}, self._file), [self._name] if self._name else [], None)
