"""A fake of fleet's API, traps included, and of `fleetctl fd-forward`. It shares no code with the adapter.

tests/fleet/test_fake.py holds it to a recording of the real one.
"""

import base64
import fnmatch
import hashlib
import json
import re
import struct
import sys
from urllib.parse import parse_qs, unquote

from tests.lab.web import read_request

FIRST, SECOND = "01" * 16, "02" * 16
_STATES = ("inactive", "loaded", "launched")
_TEMPLATE_TYPES = ["path", "service", "socket", "target", "timer"]
_TYPES = [*_TEMPLATE_TYPES, "automount", "busname", "device", "mount", "scope", "slice", "snapshot", "swap"]

_FLEETCTL = """\
import os, select, socket, sys
assert sys.argv[1] == "fd-forward"
sock = socket.socket(socket.AF_UNIX)
try:
    sock.connect(sys.argv[2])
except OSError as error:
    print("Failed dialing remote address:", error, file=sys.stderr)
    sys.exit(0)
other = {0: sock.fileno(), sock.fileno(): 1}
while True:
    for source in select.select(list(other), [], [])[0]:
        data = os.read(source, 65536)
        if not data:
            sys.exit(0)
        while data:
            data = data[os.write(other[source], data):]
"""


def install_fleetctl(folder):
    """Like the real one, it quits when either direction ends, and exits 0 if the socket is missing."""
    (folder / "fleetctl.py").write_text(_FLEETCTL)
    (folder / "fleetctl").write_text(f'#!/bin/sh\nexec "{sys.executable}" -IS "{folder}/fleetctl.py" "$@"\n')
    (folder / "fleetctl").chmod(0o755)


class Refusal(Exception):
    """Its arguments are the status and the message."""


class FakeFleet:
    """Give `serve` to a Target. Machines act on a change at `settle`, or at once if `prompt`.

    A oneshot has ended by then, and a condition on the path /missing does not hold.
    """

    def __init__(self, prompt=True):
        self.prompt, self.available, self.replaces = prompt, True, True
        self.machines = {
            FIRST: {"id": FIRST, "primaryIP": "192.0.2.1", "metadata": {"region": "lab"}},
            SECOND: {"id": SECOND, "primaryIP": "192.0.2.2", "metadata": {}},
        }
        self.units, self.states, self.writes, self.reads = {}, [], [], 0

    async def serve(self, reader, writer):
        while True:
            method, target, headers, body = await read_request(reader)
            status, reply = self.answer(method, target, headers, body)
            if status is None:
                return
            data = b"" if reply is None else json.dumps(reply).encode()
            writer.write(b"HTTP/1.1 %d -\r\nContent-Length: %d\r\n\r\n%b" % (status, len(data), data))

    def answer(self, method, target, headers, body):
        self.reads += method == "GET"
        try:
            status, reply = self._route(method, target, headers, body)
        except Refusal as refusal:
            status, message = refusal.args
            return status, {"error": {"code": status, "message": message}}
        if method != "GET":
            self.writes.append((method, target))
            if self.prompt:
                self.settle()
        return status, _without_empty(reply)

    def add(self, name, text, state="inactive"):
        self.units[name] = {"current": "inactive", "machine": "", **self.units.get(name, {})}
        self.units[name] |= {"text": text, "desired": state}

    def settle(self):
        states = []
        for name, unit in sorted(self.units.items()):
            fleet = _requirements(_parse(unit["text"]))
            wanted = [tuple(pair.split("=")) for pair in fleet.get("MachineMetadata", ())]
            able = [id for id, machine in self.machines.items() if set(wanted) <= set(machine["metadata"].items())]
            placed = [] if unit["desired"] == "inactive" else able if "Global" in fleet else able[:1]
            alone = placed and "Global" not in fleet
            unit["current"], unit["machine"] = (unit["desired"], placed[0]) if alone else ("inactive", "")
            ended = "Type=oneshot" in unit["text"] and "RemainAfterExit=yes" not in unit["text"]
            running = unit["desired"] == "launched" and not ended and "=/missing" not in unit["text"]
            active, sub = ("active", "running") if running else ("inactive", "dead")
            state = {"name": name, "hash": hashlib.sha1(unit["text"].encode()).hexdigest()}
            state |= {"systemdLoadState": "loaded", "systemdActiveState": active, "systemdSubState": sub}
            states += [state | {"machineID": id} for id in placed]
        self.states = states

    def _route(self, method, target, headers, body):
        path, _, query = target.partition("?")
        query = parse_qs(query, keep_blank_values=True)
        if not self.available:
            raise Refusal(503, "fleet server unable to communicate with etcd")
        if "//" in path:
            return 301, None
        match = re.fullmatch(r"(?:/fleet/v1|/v1-alpha)/(\w+)(?:/([^/]+))?", path)
        collection, name = (match[1], unquote(match[2] or "")) if match else ("", "")
        match collection, bool(name), method:
            case "units", True, "GET" | "DELETE" | "PUT":
                return self._unit(method, name, headers, body)
            case "units", True, _:
                raise Refusal(405, "only GET, PUT and DELETE supported against this resource")
            case "units", False, "GET":
                sound = [name for name, unit in sorted(self.units.items()) if unit["desired"] in _STATES]
                return _page("units", [self._shown(name) for name in sound], query)
            case "state", False, "GET":
                keep = {key: query[asked][0] for key, asked in _FILTERS if asked in query}
                return _page("states", [state for state in self.states if keep.items() <= state.items()], query)
            case "state", True, "GET":
                return next(((200, state) for state in self.states if state["name"] == name), (None, None))
            case "units" | "state", _, _:
                raise Refusal(405, "only GET supported against this resource")
            case "machines", False, "GET":
                return _page("machines", list(self.machines.values()), query)
            case "machines", False, "PATCH":
                return self._patch(json.loads(body))
            case "machines", False, _:
                raise Refusal(405, "only GET and PATCH supported against this resource")
            case "discovery", False, "GET":
                return 200, {"kind": "discovery#restDescription", "id": "fleet:v1", "name": "schema", "version": "v1"}
            case "discovery", False, _:
                raise Refusal(400, "only HTTP GET supported against this resource")
        raise Refusal(405 if path in ("/", "/fleet/v1") else 404, "")

    def _shown(self, name):
        unit = self.units[name]
        shown = {"name": name, "options": _parse(unit["text"]), "desiredState": unit["desired"]}
        return shown | {"currentState": unit["current"], "machineID": unit["machine"]}

    def _unit(self, method, name, headers, body):
        unit = self.units.get(name)
        if unit and unit["desired"] not in _STATES:
            raise Refusal(500, "")
        if method == "PUT":
            return self._put(name, unit, _decode(name, headers, body))
        if not unit:
            raise Refusal(404, "unit does not exist")
        if method == "DELETE":
            del self.units[name]
            return 204, None
        shown = self._shown(name)
        return 200, shown | ({"currentState": ""} if "Global" in _requirements(shown["options"]) else {})

    def _put(self, name, unit, sent):
        options, state = sent.get("options"), sent.get("desiredState")
        if not unit and not options:
            raise Refusal(409, "unit does not exist and options field empty")
        if not unit:
            _check_requirements(_requirements(_parse(_serialise(options))))
        if not unit or (options and self.replaces and _serialise(options) != _serialise(_parse(unit["text"]))):
            if state and state not in _STATES:
                raise Refusal(500, "")
            self.add(name, _serialise(options), state or "inactive")
            return 201, None
        if not state:
            raise Refusal(409, "must provide DesiredState to update existing unit")
        if "@." in name and state != "inactive":
            raise Refusal(400, f'cannot activate template "{name}"')
        unit["desired"] = state
        return 204, None

    def _patch(self, operations):
        for operation in operations:
            path = re.fullmatch(r"/([^/]+)/metadata/([\w.-]+)", operation["path"])
            if isinstance(operation.get("value"), str):
                raise Refusal(400, "json: cannot unmarshal string")
            if operation["op"] not in ("add", "remove", "replace"):
                raise Refusal(400, "invalid op: expect add, remove, or replace")
            if not path:
                raise Refusal(400, "machine metadata path invalid")
            metadata = self.machines.get(path[1], {}).get("metadata", {})
            if operation["op"] == "remove":
                metadata.pop(path[2], None)
            elif not operation["value"].get("value"):
                raise Refusal(400, "invalid value: add and replace require a value")
            else:
                metadata[path[2]] = operation["value"]["value"]
        return 204, None


_FILTERS = (("name", "unitName"), ("machineID", "machineID"))


def _refuse_first(*checks):
    for failed, message in checks:
        if failed:
            raise Refusal(400, message)


def _page(key, items, query):
    page, tokens = 1, query.get("nextPageToken")
    if tokens:
        _refuse_first((tokens[1:], "too many values for page token"), (not tokens[0], "EOF"))
        _refuse_first((not re.fullmatch(r"[\w=-]{8}", tokens[0]), "illegal base64 data at input byte 0"))
        limit, page = struct.unpack("<HH", base64.urlsafe_b64decode(tokens[0]))
        _refuse_first((limit != 100, "token limit must be 100"), (not page, "token page must be greater than zero"))
    items = items[(page - 1) * 100 : page * 100]
    token = base64.urlsafe_b64encode(struct.pack("<HH", 100, page + 1)).decode()
    return 200, {key: items, "nextPageToken": token if len(items) == 100 else ""}


def _decode(name, headers, body):
    if "content-type" not in headers:
        raise Refusal(415, "expected 1 Content-Type, got 0")
    if headers["content-type"].partition(";")[0] != "application/json":
        raise Refusal(415, "only acceptable Content-Type is application/json")
    try:
        sent = json.loads(body)
        "".join(option.get("value", "") for option in sent.get("options", ()))
    except (ValueError, TypeError):
        raise Refusal(400, "unable to decode body") from None
    stem, dot, suffix = name.rpartition(".")
    odd = re.search(r"[^A-Za-z0-9:_.\\@-]", stem)
    _refuse_first(
        (
            sent.get("name", name) != name,
            f'name in URL "{name}" differs from unit name in request body "{sent.get("name")}"',
        ),
        (len(name) > 256, "unit name exceeds maximum length (256)"),
        (not dot, 'unit name must contain "."'),
        (not suffix, 'unit name cannot end in "."'),
        (suffix not in _TYPES, f'invalid unit type: "{suffix}"'),
        ("@" in stem and suffix not in _TEMPLATE_TYPES, f'invalid unit type for template: "{suffix}"'),
        (odd, f"invalid character '{odd and odd[0]}' in unit name"),
        (name.startswith("@"), 'unit name cannot start in "@"'),
    )
    return sent


def _serialise(options):
    sections = {}
    for option in options:
        sections.setdefault(option["section"], []).append(f"{option['name']}={option.get('value', '')}\n")
    return "\n".join(f"[{section}]\n{''.join(lines)}" for section, lines in sections.items())


def _parse(text):
    options, lines = [], iter(text.split("\n"))
    _refuse_first((any(len(line.encode()) > 2047 for line in text.split("\n")), "line too long (max 2048 bytes)"))
    for line in lines:
        if line.startswith("["):
            section = line[1:-1]
        elif line:
            name, equals, value = line.partition("=")
            _refuse_first((not equals, "unexpected newline encountered while parsing option name"))
            while value.endswith("\\"):
                value += "\n" + next(lines)
            value = value.strip() + ("\n" if value.endswith("\n") else "")
            options.append({"section": section, "name": name.strip(), "value": value})
    return options


def _requirements(options):
    found = {}
    for option in options:
        if option["section"] == "X-Fleet":
            name = re.sub(r"^X-Condition(?=Machine)|^X-(?=Conflicts)", "", option["name"]).replace("BootID", "ID")
            found.setdefault(name.replace("MachineOf", "Peers"), []).append(option["value"])
    if found.get("Global", [""])[-1] != "true":
        found.pop("Global", None)
    return found


def _check_requirements(found):
    for key, word in (("Conflicts", "conflict"), ("Replaces", "replace")):
        for peer, glob in ((peer, glob) for peer in found.get("Peers", ()) for glob in found.get(key, ())):
            message = f'unresolvable requirements: peer "{peer}" matches {word} "{glob}"'
            _refuse_first((fnmatch.fnmatchcase(peer, glob), message))
    pairs = [("MachineID", other) for other in ("Peers", "Conflicts", "Global", "Replaces")]
    pairs += [("Global", "Peers"), ("Global", "Replaces"), ("Conflicts", "Replaces")]
    _refuse_first(*((a in found and b in found, f"{a} cannot be used with {b}") for a, b in pairs))


def _without_empty(value):
    if isinstance(value, dict):
        return {key: _without_empty(item) for key, item in value.items() if item}
    return [_without_empty(item) for item in value] if isinstance(value, list) else value
