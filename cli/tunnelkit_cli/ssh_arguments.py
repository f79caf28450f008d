"""Reading the arguments of ssh or autossh as they read them. It does no I/O, and raises only SettingsError."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

from tunnelkit.errors import SettingsError
from tunnelkit.model.addresses import parse_gateway
from tunnelkit.model.secrets import is_key_text, shown

_SWITCHES = {
    "4": "AddressFamily=inet",
    "6": "AddressFamily=inet6",
    "C": "Compression=yes",
    "N": "SessionType=none",
    "f": "ForkAfterAuthentication=yes",
    "g": "GatewayPorts=yes",
    "n": "StdinNull=yes",
}
_UNNAMED_SWITCHES = {
    "K": ("GSSAPIAuthentication=yes", "GSSAPIDelegateCredentials=yes"),
    "M": ("ControlMaster=yes",),
    "k": ("GSSAPIDelegateCredentials=no",),
}
_KEYWORDS = {
    "B": "BindInterface",
    "D": "DynamicForward",
    "I": "PKCS11Provider",
    "L": "LocalForward",
    "P": "Tag",
    "R": "RemoteForward",
    "b": "BindAddress",
    "c": "Ciphers",
    "i": "IdentityFile",
    "m": "MACs",
}
_REPEATABLE = "DLRi"
_IGNORED = "2Tex"
_NO_EFFECT = {
    "E": "the log goes to stderr, and with -f to `tunnelkit logs`",
    "y": "the log goes to stderr, and with -f to `tunnelkit logs`",
}
_REFUSED = {
    "1": "Protocol 1 is not spoken",
    "G": "To see the settings in force, use `tunnelkit doctor`",
    "Q": "It only lists what ssh itself supports",
    "W": "Use `tunnelkit connect GATEWAY HOST:PORT`, or -L for a port",
    "s": "A tunnel runs no subsystem",
    "w": "There are no tun devices here",
}
_FOR_A_SESSION = {"X": "X11 is not forwarded", "Y": "X11 is not forwarded", "t": "A tunnel has no remote terminal"}
"""These do nothing in ssh under -N, and are refused otherwise."""
_REQUESTS = ("check", "exit", "forward", "cancel")
_TAKES_VALUE = "BDEFIJLOPRSbceilmop"
_MONITOR_PORT = re.compile(r"\d+(:\d+)?")


@dataclass
class SshArguments:
    """What a command line asks for."""

    words: Sequence[str] = ()
    """The line as it was given, without the name of a program."""
    gateway: str = ""
    command: list[str] = field(default_factory=list)
    settings: dict[str, object] = field(default_factory=dict)
    overrides: list[str] = field(default_factory=list)
    """ssh_config lines from flags such as -C. They beat every -o."""
    options: list[str] = field(default_factory=list)
    """ssh_config lines in the order that they were given."""
    ours: list[str] = field(default_factory=list)
    """tunnelkit's own options, as typer is to read them."""
    warnings: list[str] = field(default_factory=list)
    unnamed: list[str] = field(default_factory=list)
    """ssh_config lines from -K, -k, -M and -S. Stored ports are found by a derived name that leaves those flags out."""
    request: str | None = None
    """What -O asks of a running tunnel."""
    session_refusal: str | None = None
    """The error for a flag that is accepted only if no session is asked for."""
    is_autossh: bool = False


def read_arguments(words: Sequence[str], long_with_value: Collection[str] = ()) -> SshArguments:
    """Return what the words ask for. They may begin with `ssh` or `autossh`, as when a whole line is pasted.

    `long_with_value` lists those of tunnelkit's own options that take the next word as their value.
    """
    if words and words[0] in ("ssh", "autossh"):
        pasted = _Reader(words[1:], long_with_value).read()
        if pasted.gateway:  # Otherwise it is the name of a host.
            pasted.is_autossh |= words[0] == "autossh"
            return pasted
    return _Reader(words, long_with_value).read()


class _Reader:
    """Owns the words that are still to be read."""

    def __init__(self, words: Sequence[str], long_with_value: Collection[str]) -> None:
        self._words = list(words)
        self._long_with_value = long_with_value
        self._found = SshArguments(words)

    def read(self) -> SshArguments:
        """Read the words. Options may stand before and after the gateway, and any other word starts the command."""
        has_ended = self._read_options()
        if self._words:
            self._read_gateway(self._words.pop(0))
        if not has_ended:
            self._read_options()
        self._found.command = self._words
        return self._found

    def _read_options(self) -> bool:
        """Read options up to the next other word, and return whether `--` has ended them for good."""
        while self._words and self._words[0].startswith("-") and self._words[0] != "-":
            word = self._words.pop(0)
            if word == "--":
                return True
            if word.startswith("--"):
                self._found.ours += [word, self._value(word)] if word in self._long_with_value else [word]
            else:
                self._read_bundle(word[1:])
        return False

    def _read_bundle(self, letters: str) -> None:
        if is_key_text(letters):
            raise SettingsError("Key text does not belong among the arguments: put it in TUNNELKIT_KEY.")
        while letters:
            letter = letters[0]
            letters = letters[1:]
            if letter == "M" and _MONITOR_PORT.fullmatch(letters or "".join(self._words[:1])):
                self._found.is_autossh = True  # This is its monitoring port. Keepalives do that work.
                if not letters:
                    self._words.pop(0)
                return
            if letter in _TAKES_VALUE:
                return self._take(letter, letters or self._value(f"-{letter}"))
            self._take(letter, "")

    def _value(self, flag: str) -> str:
        if not self._words:
            raise SettingsError(f"{flag} needs a value.")
        return self._words.pop(0)

    def _take(self, letter: str, value: str) -> None:
        found = self._found
        if letter in _SWITCHES:
            found.overrides.insert(0, _SWITCHES[letter])
        elif letter in _KEYWORDS:
            line = f"{_KEYWORDS[letter]}={quoted(letter, value)}"
            found.overrides.insert(len(found.overrides) if letter in _REPEATABLE else 0, line)
        elif letter in "lpJ":  # As in ssh_config, the first value wins.
            found.settings.setdefault({"l": "user", "p": "port", "J": "jump"}[letter], value)
        elif letter == "o":
            self._take_option(value)
        elif letter == "F":
            found.settings["ssh_config"] = value
        elif letter in _UNNAMED_SWITCHES:
            found.unnamed[:0] = _UNNAMED_SWITCHES[letter]
        elif letter == "S":
            found.unnamed.insert(0, f"ControlPath={quoted(letter, value)}")
        elif letter == "O":
            if value not in _REQUESTS:
                raise SettingsError(f"-O takes one of {', '.join(_REQUESTS)}, and not {shown(value)}.")
            found.request = value
        elif letter in _FOR_A_SESSION:
            found.session_refusal = _refusal(letter, _FOR_A_SESSION[letter])
        elif letter in "Aa":
            found.settings["forward_agent"] = letter == "A"
        elif letter in "hqvV":
            found.ours.append({"h": "--help", "q": "--quiet", "v": "--verbose", "V": "--version"}[letter])
        elif letter in _NO_EFFECT:
            found.warnings.append(f"-{letter} has no effect: {_NO_EFFECT[letter]}.")
        elif letter in _REFUSED:
            raise SettingsError(_refusal(letter, _REFUSED[letter]))
        elif letter not in _IGNORED:
            raise SettingsError(f"{shown('-' + letter)} is not an option of ssh. See `tunnelkit ssh --help`.")

    def _take_option(self, line: str) -> None:
        self._found.options.append(line)
        if keyword := re.match(r"\s*(user|port)[\s=]", line, re.IGNORECASE):
            self._found.settings.setdefault(keyword[1].lower(), None)  # A later -l, -p or user@ is too late.

    def _read_gateway(self, word: str) -> None:
        if word.startswith("ssh://"):
            address = parse_gateway(word)
        else:  # In brackets, a colon or a comma is part of the name.
            user, at, host = word.rpartition("@")
            is_plain = re.fullmatch(r"[\w.-]+", host) or host.startswith("[")
            address = parse_gateway(word if is_plain else f"{user}{at}[{host}]")
        for name, value in (("user", address.user), ("port", address.port)):
            if value is not None:
                self._found.settings.setdefault(name, value)
        self._found.gateway = address.host if re.fullmatch(r"[\w.-]+", address.host) else f"[{address.host}]"


def _refusal(letter: str, why: str) -> str:
    return f"-{letter} makes no sense for a tunnel. {why}. Leave it out, or use ssh."


def quoted(letter: str, value: str) -> str:
    """Return the value of a flag as one word of ssh_config."""
    if not value.isprintable() or is_key_text(value):
        raise SettingsError(f"Bad value {shown(value)} for -{letter}. Key text belongs in TUNNELKIT_KEY.")
    if re.fullmatch(r"""[^\s"'\\#=]+""", value):
        return value
    return '"' + value.replace("\\", "\\\\").replace('"', '\\"') + '"'
