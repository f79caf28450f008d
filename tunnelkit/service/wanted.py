"""Whether a running tunnel is the one that a command wants.

Names are shared by all of a user's projects, so one project's `db` must never be taken for another's unsaid.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from tunnelkit.config.file import NoSuchEntry
from tunnelkit.config.finding import DEFAULT_FILE, find_file, real_path
from tunnelkit.config.plan import Plan
from tunnelkit.config.settings import CHAIN_SETTINGS, SETTINGS
from tunnelkit.config.sources import make_plan
from tunnelkit.control.commands import Description, other_settings
from tunnelkit.errors import SettingsError
from tunnelkit.model.status import Status

_FIRST_RELEASE_SETTINGS = """
    user port jump ssh_config ssh_option key key_passphrase password known_hosts host_key_policy host_key
    forward_agent forward_agent_keys connect_timeout connect_retries target_timeout keepalive hold drain idle_timeout
    bind allow reverse socks max_connections window_budget check
""".split()  # noqa: SIM905
_TUNING = """
    connect_timeout login_timeout connect_retries target_timeout keepalive hold drain idle_timeout resume_timeout
    window_budget
""".split()  # noqa: SIM905
"""Flags that are not worth a login. The running tunnel's own values apply."""


class NeedsOwnLogin(SettingsError):
    """The running tunnel cannot do what was asked, but a login of the command's own can."""


@dataclass(frozen=True)
class Terms:
    """What the running tunnel is to compare itself with: a plan, less the `ignored` parts."""

    plan: Plan | None = None
    ignored: Sequence[str] = ()
    warning: str | None = None
    """To be said if the tunnel is used, as it may be another project's."""


class Wanted(Protocol):
    """One way of borrowing."""

    def flag_terms(self, description: Description | None) -> Terms:
        """Those that the tunnel must meet if the command is not to log in by itself. Raises NeedsOwnLogin."""
        return Terms()

    def terms(self, status: Status, description: Description | None) -> Terms:
        """Raises SettingsError if that tunnel will not do. The first release has no `description`."""


class AnyTunnel(Wanted):
    """Whatever runs under the name will do."""

    def terms(self, status: Status, description: Description | None) -> Terms:
        return Terms()


@dataclass(frozen=True)
class SameAs(Wanted):
    """The tunnel must be the same as this plan, but for the `ignored` settings."""

    plan: Plan
    ignored: Sequence[str] = ()

    def terms(self, status: Status, description: Description | None) -> Terms:
        if unknown := _unknown([name for name in self.plan.origins if name not in self.ignored], description):
            raise other_settings(status.name, unknown)
        source = description and description["file"]
        is_foreign = source and self.plan.file and source != self.plan.file
        return Terms(self.plan, self.ignored, _using(status, source) if is_foreign else None)


@dataclass(frozen=True)
class FromEntry(Wanted):
    """The rule of `@NAME`: the tunnel must lead where the entry of `file` does, and agree with the `flags`.

    `read_entry` raises SettingsError if the entry cannot be read.
    """

    read_entry: Callable[[], Plan]
    file: str | None
    flags: Mapping[str, object] = field(default_factory=dict, repr=False)
    origin: Callable[[str], str] = str
    """Says how one of the flags is spelt."""
    uses_forwards: bool = True

    def flag_terms(self, description: Description | None) -> Terms:
        if not self.flags:
            return Terms()
        given = make_plan("any", (), self.flags, origin=self.origin)
        compared = [name for name in self.flags if name not in _TUNING]
        if unknown := _unknown(compared, description):
            raise NeedsOwnLogin(f"The running tunnel is too old to know {', '.join(unknown)}.")
        return Terms(given, _all_but(compared))

    def terms(self, status: Status, description: Description | None) -> Terms:
        try:
            entry = self.read_entry()
        except SettingsError as problem:
            return Terms(warning=self._check_without_entry(problem, status, description))
        source = description and description["file"]
        self._check_ends(entry, status, description)
        if description is None:
            return Terms()
        is_foreign = source not in (None, entry.file)
        # A flag that the tunnel was started with need not be repeated, unless the tunnel is another project's.
        excused = () if is_foreign else description.get("overridden", CHAIN_SETTINGS)
        compared = ["gateway", *(name for name in CHAIN_SETTINGS if name not in excused)]
        return Terms(entry, _all_but(compared), None if source == entry.file else _using(status, source))

    def _check_ends(self, entry: Plan, status: Status, description: Description | None) -> None:
        is_ours = description is not None and description["file"] == entry.file
        offered = {(forward.name, forward.target) for forward in status.forwards}
        if description is not None:  # A forward that was removed by hand does not make it another tunnel.
            offered |= description.get("planned", {}).items()
        wanted = {(spec.name, spec.target and str(spec.target)) for spec in entry.forwards}
        has_targets = wanted <= offered or (is_ours and not self.uses_forwards)
        if status.gateway != entry.shown_gateway or not has_targets:
            name = status.name
            advice = f"Run `tunnelkit reload {name}`" if is_ours else f"End it with `tunnelkit close {name}`"
            raise SettingsError(
                f"The tunnel {name} is running through {status.gateway}, but not with the gateway and targets "
                f"that the file gives it. {advice}, or use it as it is with `tunnelkit run --name {name}`."
            )

    def _check_without_entry(
        self, problem: SettingsError, status: Status, description: Description | None
    ) -> str | None:
        """The entry's variables may be set only where the tunnel was started. Then it is still this file's tunnel."""
        name = status.name
        source = description and description["file"]
        if find_file(self.file) is None:  # The name is all that was asked for.
            return f"There is no {DEFAULT_FILE} here. {_using(status, source)}" if source else None
        if description is None:
            return f"{problem} Using the running tunnel {name} all the same: it is too old to name its file."
        if source is None and isinstance(problem, NoSuchEntry):
            return f"{problem} {_using(status, source)}"
        if source != real_path(self.file):
            raise SettingsError(
                f"{problem}\nThe running tunnel {name} is not from this file, so it is not used. "
                f"To use it as it is, write `tunnelkit run --name {name}`."
            ) from None
        return None


@dataclass(frozen=True)
class TunnelChoice:
    """The running tunnel `name`, if there is one and it is as `wanted`; or else one that is opened for `plan`."""

    name: str | None
    wanted: Wanted
    plan: Callable[[], Plan]
    """It is called only if a tunnel must be opened, as it may fail where borrowing does not."""


def _using(status: Status, source: str | None) -> str:
    return (
        f"Using the running tunnel {status.name}, {f'from {source}' if source else 'which was opened without a file'}."
    )


def _all_but(compared: Sequence[str]) -> list[str]:
    return [name for name in ("gateway", "forwards", "as_ssh", *SETTINGS) if name not in compared]


def _unknown(names: Sequence[str], description: Description | None) -> list[str]:
    """A tunnel drops the settings that its release does not know, so it cannot compare those itself."""
    known = _FIRST_RELEASE_SETTINGS if description is None else description["settings"]
    return [name for name in names if name not in known]
