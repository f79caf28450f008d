"""A seeded soak: many checked streams through one tunnel, while everything around it fails.

    python -m tests.soak --connections 100000 --faults 500 [--resume] [--links 4] [--uneven]

The seed fixes every stream and the order of the faults; their timing is the machine's.
"""

import argparse
import asyncio
import contextlib
import errno
import json
import os
import random
import socket
import struct
import subprocess
import sys
import tempfile
from collections import Counter

from tests.bench import work
from tests.lab.link import FaultyLink
from tests.lab.sshd import Sshd
from tests.lab.target import Target, reset
from tests.lab.waiting import free_port
from tunnelkit.runtime import loops
from tunnelkit.runtime.threads import in_thread

CLIENTS = 24
HANG = 90
MEMORY_GROWTH = 16 * 1024
"""KiB that the tunnel may grow by between the first quarter and the end."""
UNEVEN = [None, 125_000, 10_000_000, 1_000_000]
"""The bytes a second that links get in turn with --uneven."""
PATTERN = memoryview(random.Random(0).randbytes(8 << 20))
HEADER = struct.Struct("!III?")

# The tunnel has a process to itself, so that its descriptors, tasks and memory can be counted.
TUNNEL = """
import asyncio, ctypes, gc, json, os, sys
from tunnelkit.config.sources import make_plan
from tunnelkit.engine.engine import Engine
from tunnelkit.runtime import loops
from tunnelkit.runtime.threads import in_thread
async def main(gateway, target, settings):
    engine = Engine(make_plan(gateway, [target], {"keepalive": 0.5, "hold": 80, **json.loads(settings)}))
    await engine.start()
    print(engine.status().forwards[0].port, flush=True)
    opener, pool = engine.opener, engine.pool
    while await in_thread(sys.stdin.readline):
        alarm = asyncio.get_running_loop().call_later(60, lambda: print(json.dumps(repr(engine.status())), flush=True))
        while engine.admission.taken or opener.channels or not engine.status().ready:
            await asyncio.sleep(0.05)
        while not len(pool.all_links) == len(pool.links) == engine.plan.settings.links:
            if pool.links and pool.gateway.needs_person:  # A freeze in mid-login looks like that, until the next.
                for link in pool.links:
                    link.close()
            await asyncio.sleep(0.05)
        await asyncio.gather(*(link.ping() for link in pool.links))  # A slow link's queue drains.
        await asyncio.sleep(1)  # Sessions that the last links started come to their end.
        tasks = [await asyncio.sleep(0.05, len(asyncio.all_tasks())) for _ in range(10)]  # A probe comes and goes.
        gc.collect()
        ctypes.CDLL(None).malloc_trim(0)  # Otherwise the figure is that of the worst moment so far.
        memory = [line.split()[1] for line in open("/proc/self/status").readlines() if line.startswith("VmRSS")]
        counts = {
            "descriptors": len(os.listdir("/proc/self/fd")),
            "tasks": min(tasks),
            "budget_used": opener.budget.charged + opener.budget.extra_credit + len(opener.budget.busy),
        }
        alarm.cancel()
        print(json.dumps([counts, int(memory[0]), engine.status().reconnects]), flush=True)
import logging; logging.basicConfig(level=logging.ERROR)
(asyncio.run if sys.argv[4] == "asyncio" else loops.run)(main(*sys.argv[1:4]))
"""


class Soak:
    def __init__(self, seed, connections, faults, resume=False, links=1, pair=False, uneven=False):
        self.rates = UNEVEN if uneven else []
        self.pair = pair
        """Whether there are two gateways, which take turns at being lost."""
        self.resume, self.links = resume, links
        self.seed, self.connections, self.faults = seed, connections, faults
        self.outcomes, self.injected, self.violations = Counter(), Counter(), []
        self.started = self.link_faults = 0
        self.target_epoch = 0
        """Odd while the target is down."""
        self.samples = []

    def run(self, loop="uvloop"):
        with contextlib.ExitStack() as stack:
            folder = stack.enter_context(tempfile.TemporaryDirectory())
            self.sshd = stack.enter_context(Sshd(folder, "LogLevel INFO"))
            self.link = stack.enter_context(FaultyLink(self.sshd.port))
            self.link.rates = self.rates
            self.target = stack.enter_context(Target(self.serve, port=free_port()))
            gateway = f"{self.sshd.user}@127.0.0.1:{self.link.port}"
            if self.pair:
                self.spare = stack.enter_context(FaultyLink(self.sshd.port))
                self.spare.take_down()
                gateway += f",{self.sshd.user}@127.0.0.1:{self.spare.port}"
            settings = json.dumps(self.sshd.settings | {"resume": self.resume, "links": self.links})
            errors = stack.enter_context(tempfile.TemporaryFile("w+"))
            command = [sys.executable, "-c", TUNNEL, gateway, self.target.address, settings, loop]
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": errors}
            self.tunnel = stack.enter_context(subprocess.Popen(command, text=True, env={"HOME": folder}, **pipes))
            stack.callback(self.tunnel.kill)
            self.port = int(self.tunnel.stdout.readline())
            try:
                loops.run(self.drive())
            except (TimeoutError, AssertionError) as error:
                self.violations.append(f"it does not come to rest: {error}")
            errors.seek(0)
            self.violations[:0] = [f"the tunnel logged: {text}" for text in [errors.read()] if text]
        if any(counts != self.samples[0][0] for counts, _, _ in self.samples):
            self.violations.append(f"something leaks: {self.samples}")
        return self

    async def drive(self):
        faults = random.Random(self.seed)
        for quarter in range(1, 5):
            troubling = asyncio.create_task(self.trouble(faults, self.faults * quarter // 4))
            await asyncio.gather(*(self.client(self.connections * quarter // 4, troubling) for _ in range(CLIENTS)))
            await troubling
            print(file=self.tunnel.stdin, flush=True)
            sample = json.loads(await asyncio.wait_for(in_thread(self.tunnel.stdout.readline), HANG))
            assert isinstance(sample, list), sample
            counts, memory, reconnects = sample
            far_memory = 0
            if self.resume:
                (far_end,) = self.sshd.far_ends
                counts |= {"far_end": far_end, "far_descriptors": len(os.listdir(f"/proc/{far_end}/fd"))}
                far_memory = work.memory(far_end)
            self.samples.append([counts, (memory, far_memory), reconnects])

    async def trouble(self, rng, until):
        while self.link_faults < until:
            due = self.started + rng.randint(1, 2 * self.connections // self.faults)
            while self.started < due:
                await asyncio.sleep(0.005)
            kinds = {
                "cut": 8,
                "outage": 3,
                "hiccup": 2,
                "freeze": 1,
                "delay": 3,
                "sshd restart": 2,
                "target restart": 2,
            }
            if self.pair:
                kinds["gateway loss"] = 8
            fault, pause = rng.choices(list(kinds), list(kinds.values()))[0], rng.uniform(0.02, 0.3)
            self.injected[fault] += 1
            self.link_faults += fault not in ("delay", "target restart")
            if fault == "cut":
                self.link.cut_oldest() if self.links > 1 and rng.random() < 0.5 else self.link.cut()
            elif fault == "gateway loss":
                self.spare.restore()
                self.link.take_down()
                self.link, self.spare = self.spare, self.link
            elif fault == "delay":
                self.link.delay = rng.choice([0, 0, 0.002, 0.01])
            elif fault == "sshd restart":
                await in_thread(self.sshd.restart)
            elif fault == "target restart":
                self.target_epoch += 1
                self.target.run(self.target.stop())
                await asyncio.sleep(pause / 10)
                self.target.run(self.target.start())
                self.target_epoch += 1
            else:
                freeze = self.link.freeze_oldest if self.links > 1 and rng.random() < 0.5 else self.link.freeze
                self.link.take_down() if fault == "outage" else freeze()
                await asyncio.sleep(2.2 if fault == "freeze" else pause)  # long enough for the keepalives to give up
                self.link.restore()

    async def client(self, until, troubling):
        while self.started < until or not troubling.done():
            self.started += 1
            number, epoch = self.started, self.target_epoch
            try:
                async with asyncio.timeout(HANG):
                    outcome = await self.session(random.Random(f"{self.seed}/{number}"))
            except (ConnectionResetError, BrokenPipeError):
                outcome = "told by a reset"
            except OSError as error:  # refused, or hung
                outcome = "told by a reset" if error.errno == errno.ENOTCONN else f"VIOLATION: {error!r}"
            explained = epoch % 2 or epoch != self.target_epoch
            if outcome == "told by a reset" and self.resume and not explained:
                outcome = "VIOLATION: a link fault broke a connection"
            if outcome == "short":  # SSH cannot carry the target's own reset, and a target that stops may just close.
                outcome = "cut by the target" if explained else "VIOLATION: a cut download ended as if complete"
            self.outcomes[outcome] += 1
            if outcome.startswith("VIOLATION"):
                self.violations.append(f"connection {number}: {outcome}")

    async def session(self, rng):
        loop = asyncio.get_running_loop()
        up, down = (int(2 ** rng.uniform(0, 22 if rng.random() < 0.1 else 15)) for _ in range(2))
        start, manner = rng.randrange(4 << 20), rng.choices(["plain", "half-close", "stall", "reset"], [10, 6, 1, 3])[0]
        with socket.socket() as sock:
            sock.setblocking(False)
            await loop.sock_connect(sock, ("127.0.0.1", self.port))
            await loop.sock_sendall(sock, HEADER.pack(start, up, down, manner == "half-close") + PATTERN[start:][:up])
            if manner == "half-close":
                sock.shutdown(socket.SHUT_WR)
            await asyncio.sleep(0.1 if manner == "stall" else 0)
            expected = PATTERN[start + 1 :][:down]
            while chunk := await loop.sock_recv(sock, 1 << 18):
                if chunk != expected[: len(chunk)].tobytes():
                    return "VIOLATION: a corrupt download"
                expected = expected[len(chunk) :]
                if manner == "reset":
                    reset(sock)
                    return "reset by the client"
        return "short" if expected else "complete"

    async def serve(self, reader, writer):
        start, up, down, wait_for_eof = HEADER.unpack(await reader.readexactly(HEADER.size))
        expected = PATTERN[start:][:up]
        while (expected or wait_for_eof) and (chunk := await reader.read(1 << 18)):
            if chunk != expected[: len(chunk)].tobytes():
                self.violations.append("a corrupt upload")
            expected = expected[len(chunk) :]
        if not expected:
            writer.write(PATTERN[start + 1 :][:down])  # with no length: only the ending says that it is whole


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--connections", type=int, default=100_000)
    parser.add_argument("--faults", type=int, default=500, help="of the link")
    parser.add_argument("--loop", choices=["uvloop", "asyncio"], default="uvloop")
    parser.add_argument("--resume", action="store_true")
    parser.add_argument("--links", type=int, default=1)
    parser.add_argument("--pair", action="store_true", help="two gateways that are lost in turn; not with --resume")
    parser.add_argument("--uneven", action="store_true", help="links of 1, 8 and 80 Mbit/s beside unlimited ones")
    arguments = vars(parser.parse_args())
    loop = arguments.pop("loop")
    soak = Soak(**arguments).run(loop)
    if len(soak.samples) < 4:
        sys.exit("\n".join(soak.violations[:5] + soak.violations[-1:]))
    memory = [sample[1] for sample in soak.samples]
    if any(last - first > MEMORY_GROWTH for first, last in zip(memory[0], memory[-1], strict=True)):
        soak.violations.append("memory grows")
    print(f"{soak.started} connections: {dict(soak.outcomes)}")
    print(f"{soak.link_faults} link faults, {soak.samples[-1][2]} reconnects: {dict(soak.injected)}")
    print(f"at rest after each quarter: {[sample[0] for sample in soak.samples]}, KiB here and at the far end {memory}")
    print("\n".join(soak.violations[:50]) or "no violation")
    sys.exit(bool(soak.violations))


if __name__ == "__main__":
    main()
