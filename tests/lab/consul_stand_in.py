"""A stand-in for today's Consul, with namespaces and partitions, written from its source. No such server installs here.

It has config entries, the parts of KV that a sync uses, and whatever replies a test queues for it.
"""

import json
from urllib.parse import parse_qsl, unquote

from tests.lab import consul_structs as structs
from tests.lab.web import read_request, reply

_ACCEPTED = {"Type": "Accepted", "Status": "True", "Reason": "Accepted", "LastTransitionTime": "2026-01-01T00:00:00Z"}


class StandIn:
    """Give `serve` to a Target. `entries` and `keys` are by partition and namespace first.

    With `skips`, a write of what is stored already succeeds whatever its index, and changes nothing, as it does today.
    `amend` is called on each entry before it is stored, to stand for the defaults of a later version.
    """

    def __init__(self):
        self.entries, self.keys, self.queued = {}, {}, []
        self.index, self.requests = 1, 0
        self.skips = True
        self.amend = lambda entry: None

    async def serve(self, reader, writer):
        while True:
            method, target, _, body = await read_request(reader)
            self.requests += 1
            status, answer = self.queued.pop(0) if self.queued else self._answer(method, target, body)
            text = answer if isinstance(answer, str) else json.dumps(answer)
            writer.write(reply(text.encode(), status, b"X-Consul-Index: %d\r\n" % self.index))

    def _answer(self, method, target, body):
        path, _, query = target.partition("?")
        query = dict(parse_qsl(query, keep_blank_values=True))
        place = (query.get("partition", "default"), query.get("ns", "default"))
        match method, unquote(path).split("/")[2:]:
            case "PUT", ["config"]:
                return self._apply(json.loads(body), place, int(query["cas"]))
            case _, ["config", kind, *_] if kind not in structs.STRUCTS:
                return 500, f"invalid config entry kind: {kind}"
            case "GET", ["config", kind]:
                return 200, [self.shown(key) for key in self.entries if key[:3] == (*place, kind)]
            case "GET", ["config", kind, name] if (*place, kind, name) in self.entries:
                return 200, self.shown((*place, kind, name))
            case "GET", ["config", kind, name]:
                return 404, f'Config entry not found for "{kind}" / "{name}"'
            case "DELETE", ["config", kind, name]:
                self.entries.pop((*place, kind, name), None)
                return 200, {}
            case "GET", ["kv", *steps]:
                found = [item for key, item in self.keys.items() if key[:2] == place]
                found = [item for item in found if item["Key"].startswith("/".join(steps))]
                return (200, found) if found else (404, "")
            case "PUT", ["txn"]:
                return self._transact([operation["KV"] for operation in json.loads(body)])
        return 404, ""

    def shown(self, key):
        return {"Kind": key[2]} | structs.encode(self.entries[key], key[2])

    def _apply(self, raw, place, cas):
        kind = raw["Kind"]
        if kind not in structs.STRUCTS:
            return 400, f"Request decoding failed: invalid config entry kind: {kind}"
        if "Kind" not in structs.STRUCTS[kind]:
            del raw["Kind"]
        try:
            entry = structs.decode(raw, kind)
        except ValueError as error:
            return 400, f"Request decoding failed: 1 error occurred:\n\t* {error}\n\n"
        entry |= {"Partition": entry["Partition"] or place[0], "Namespace": entry["Namespace"] or place[1]}
        structs.normalise(kind, entry)
        self.amend(entry)
        key = (entry["Partition"], entry["Namespace"], kind, entry.get("Name", "mesh"))
        old = self.entries.get(key, {"CreateIndex": self.index + 1, "ModifyIndex": 0})
        entry |= {"Hash": 2**63 + 1, "CreateIndex": old["CreateIndex"], "ModifyIndex": old["ModifyIndex"]}
        if self.skips and entry == old:
            return 200, True
        if cas != old["ModifyIndex"]:
            return 200, False
        self.index += 1
        self.entries[key] = entry | {"ModifyIndex": self.index}
        if "Status" in entry:
            self.entries[key]["Status"] = {"Conditions": [_ACCEPTED]}
        return 200, True

    def _transact(self, operations):
        """The URL's namespace and partition play no part in this."""
        keys = [
            (each.get("Partition", "default"), each.get("Namespace", "default"), each["Key"]) for each in operations
        ]
        for key, operation in zip(keys, operations, strict=True):
            if operation["Index"] != self.keys.get(key, {}).get("ModifyIndex", 0):
                return 409, {"Errors": [{"What": f'failed to set key "{key[2]}", index is stale'}]}
        self.index += 1
        for key, operation in zip(keys, operations, strict=True):
            if operation["Verb"] == "delete-cas":
                del self.keys[key]
            else:
                self.keys[key] = operation | {"CreateIndex": self.index, "ModifyIndex": self.index}
        return 200, {"Errors": None}
