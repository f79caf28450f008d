"""What a tunnel tells and asks the program that opened it."""

import logging
import time as clock
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from tunnelkit.model.names import NOTICE_LOGGER
from tunnelkit.model.status import State

EventKind = State | Literal["target_error", "client_rejected", "agent_sign", "notice", "failover"]
PromptKind = Literal["host_key", "passphrase", "password", "challenge"]


@dataclass(frozen=True)
class Event:
    """Something that happened to a tunnel, as `on_event` gets it.

    A change of state has the new state as its `kind`. More kinds may be added.
    """

    kind: EventKind
    message: str
    forward: str | None = None
    """The name of the forward that it concerns, if any."""
    time: float = field(default_factory=clock.time)
    """When it happened, in seconds since the epoch."""
    gateway: str | None = None
    """For `up` and `failover`, the gateway of the new link."""


@dataclass(frozen=True)
class Prompt:
    """A question for a person. Answer with a string ("yes" trusts a host key), or None if nobody can."""

    kind: PromptKind
    text: str
    host: str
    echo: bool = False
    """Whether the answer may be shown as it is typed."""

    def __str__(self) -> str:
        return self.text


class Notice(NamedTuple):
    """Lines for the person who is logging in, made safe for a terminal. Each is logged behind its `speaker`."""

    speaker: str
    text: str
    was_prompted: bool = False
    """Whether the person has already seen it, as part of a question."""
    is_ours: bool = False
    """Whether the text is tunnelkit's own. Such a notice is logged, but `on_event` does not get it."""


def log_notice(notice: Notice) -> None:
    """Log each line of a notice, unless the person has already seen it in a question."""
    for line in () if notice.was_prompted else notice.text.splitlines():
        logging.getLogger(NOTICE_LOGGER).info("%s%s", notice.speaker, line)


EventHandler = Callable[[Event], object]
PromptHandler = Callable[[Prompt], str | Awaitable[str | None] | None]


class Audience(NamedTuple):
    """Whoever has caused a login: how to ask them, if they can be asked, and how to tell them."""

    on_prompt: PromptHandler | None
    on_notice: Callable[[Notice], None]
