"""A seeded soak of endings: the command closes, removes and reloads in the middle of uploads.

    python -m tests.soak_endings --rounds 200 [--resume]

Each upload has a forward and a target of its own, which may be slow, stalled or half-closed. An upload must arrive
whole, or its client must get an error, or the command must fail and name its forward.
"""

import argparse
import contextlib
import json
import random
import re
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests.lab.command import Running, tunnelkit
from tests.lab.link import FaultyLink
from tests.lab.sink import Sink
from tests.lab.sshd import Sshd
from tests.lab.target import dial
from tests.lab.waiting import until

UPLOADS = 12
MIB = 1 << 20
ENDINGS = ["close", "remove", "reload"]


class Upload:
    """One client with its target. It sends in pieces, so that the ending may find it at any stage."""

    def __init__(self, name, rng, stack):
        self.name = name
        self.size = int(2 ** rng.uniform(8, 24))
        self.pauses = [rng.uniform(0, 0.5) for _ in range(rng.randint(1, 5))]
        self.sink = stack.enter_context(Sink(rng.choice([MIB // 4, 2 * MIB, 100 * MIB]), rng.random() < 0.4))
        if rng.random() < 0.1:
            self.sink.reading.clear()

    def send(self, port):
        """Return whether the client believes that it has sent everything."""
        try:
            with dial(port) as sock:
                piece, rest = divmod(self.size, len(self.pauses))
                for number, pause in enumerate(self.pauses):
                    time.sleep(pause)
                    sock.sendall(bytes(piece + (0 if number else rest)))
        except ConnectionError:
            return False
        return True

    def judge(self, has_finished, reported, resume):
        self.sink.rate = float("inf")
        self.sink.reading.set()
        if not has_finished or self.name in reported:
            is_false_eof = resume and any(each[0] < self.size and each[1] == "eof" for each in self.sink.uploads)
            if is_false_eof and not self.sink.half_close:
                return "VIOLATION: a cut upload ended as if whole"
            return "reported by the command" if has_finished else "told by a reset"
        with contextlib.suppress(AssertionError):
            until(lambda: self.sink.uploads, timeout=10)
        if [size for size, _ in self.sink.uploads] == [self.size]:
            return "delivered"
        return f"VIOLATION: {self.sink.uploads} of {self.size} bytes arrived, and nobody was told"


def write_file(path, settings, uploads):
    targets = ["kept=127.0.0.1:1", *(f"{each.name}={each.sink.address}" for each in uploads)]
    lines = [f"{key} = {json.dumps(value)}" for key, value in (settings | {"targets": targets}).items()]
    path.write_text("\n".join(["[tunnels.t]", *lines]))


def one_round(sshd, rng, how, resume):
    """Return the outcome of each upload."""
    with contextlib.ExitStack() as stack:
        home = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        where = {"cwd": home, "env": {"HOME": str(home)}}
        link = stack.enter_context(FaultyLink(sshd.port, delay=rng.choice([0, 0, 0.01, 0.05])))
        uploads = [Upload(f"u{number}", rng, stack) for number in range(UPLOADS)]
        settings = sshd.settings | {"gateway": f"{sshd.user}@127.0.0.1:{link.port}", "resume": resume}
        settings["drain"] = rng.choice([0, 0, 2])
        write_file(home / "tunnelkit.toml", settings, uploads)
        process = stack.enter_context(Running("up", "t", "--json", **where))
        ports = {forward["name"]: forward["port"] for forward in process.ready()["forwards"]}
        with ThreadPoolExecutor(UPLOADS) as threads:
            sending = [threads.submit(each.send, ports[each.name]) for each in uploads]
            time.sleep(rng.uniform(0, 1))
            if how == "reload":
                write_file(home / "tunnelkit.toml", settings, [])
            done = tunnelkit(how, "t", *(each.name for each in uploads if how == "remove"), **where)
        if how != "close":  # What the first ending called delivered must not depend on the link any more.
            process.terminate()
            process.wait()
        if done.returncode not in (0, 1) or bool(done.returncode) != ("not delivered" in done.stderr):
            return [f"VIOLATION: {how} exited with {done.returncode}: {done.stderr}"]
        reported = re.findall(r"\bu\d+\b", done.stderr) if done.returncode else []
        return [each.judge(sent.result(), reported, resume) for each, sent in zip(uploads, sending, strict=True)]


def soak(seed, rounds, resume):
    """Return how often each outcome came about."""
    outcomes = Counter()
    with tempfile.TemporaryDirectory() as folder, Sshd(folder, "LogLevel INFO") as sshd:
        for number in range(rounds):
            how = ENDINGS[number % len(ENDINGS)]
            for outcome in one_round(sshd, random.Random(f"{seed}/{number}"), how, resume):
                outcomes[f"{outcome} (round {number}, {how})" if "VIOLATION" in outcome else outcome] += 1
    return outcomes


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=200)
    parser.add_argument("--resume", action="store_true")
    outcomes = soak(**vars(parser.parse_args()))
    print("\n".join(f"{count:6} {outcome}" for outcome, count in outcomes.most_common()))
    sys.exit(any("VIOLATION" in outcome for outcome in outcomes))


if __name__ == "__main__":
    main()
