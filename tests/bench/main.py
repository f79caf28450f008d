"""Runs tunnelkit and its peers in turn against one sshd, and prints medians and ratios as a Markdown table."""

import argparse
import contextlib
import os
import platform
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from types import SimpleNamespace

from tests.bench import contenders, work
from tests.bench.contenders import BASELINE, OURS, PEERS, TITLES
from tests.bench.work import MIB
from tests.lab.programs import need
from tests.lab.sshd import Sshd
from tests.lab.waiting import free_port
from tunnelkit.runtime.limits import raise_descriptor_limit


@dataclass(frozen=True)
class Row:
    key: str
    title: str
    path: str
    measure: Callable
    memory: bool = False
    """Measured once, and not compared by a ratio."""
    who: tuple = (*PEERS, *OURS)


THOUSAND = partial(work.stalled_readers, count=1000)
ROWS = [
    Row("far-up", "upload, 64 MiB, 50 ms (MB/s)", "far", partial(work.upload, size=64 * MIB)),
    Row("far-reply", "1 MiB reply on a new connection, 50 ms (MB/s)", "far", work.medium_replies),
    Row("down", "download, 256 MiB, loopback (MB/s)", "near", partial(work.download, size=256 * MIB)),
    Row("up", "upload, 256 MiB, loopback (MB/s)", "near", partial(work.upload, size=256 * MIB)),
    Row("trips", "64-byte round trips (/s)", "near", work.round_trips),
    Row("connects", "new connections, 16 at a time (/s)", "near", work.new_connections),
    Row("start", "start to first byte (ms)", "near", lambda contender: contender.first_byte),
    Row("far-start", "start to first byte, 50 ms (ms)", "far", lambda contender: contender.first_byte),
    Row("lag", "round trip beside a download, loopback (ms)", "near", partial(work.latency_under, letter=b"D")),
    Row("far-lag", "round trip beside a download, 50 ms (ms)", "far", partial(work.latency_under, letter=b"D")),
    Row("slow-lag", "the same at 100 Mbit/s (ms)", "slow", partial(work.latency_under, letter=b"D")),
    Row("slow-lag-up", "the same beside an upload (ms)", "slow", partial(work.latency_under, letter=b"U")),
    Row("stall", "100 stalled readers, loopback (+MiB)", "near", partial(work.stalled_readers, count=100), True),
    Row("far-stall", "100 stalled readers, 50 ms (+MiB)", "far", partial(work.stalled_readers, count=100), True),
    Row("stall-1000", "1,000 stalled readers, loopback (+MiB)", "near", THOUSAND, True, OURS),
    Row("far-stall-1000", "1,000 stalled readers, 50 ms (+MiB)", "far", THOUSAND, True, OURS),
    Row("idle", "10,000 idle connections (KiB each / % of a core)", "near", work.idle_connections, True, OURS),
]  # fmt: skip


@contextlib.contextmanager
def running(command, **options):
    with subprocess.Popen(command, stdin=subprocess.DEVNULL, **options) as process:
        try:
            yield process
        finally:
            process.kill()


def server(stack, *arguments):
    command = [sys.executable, "-m", "tests.bench.servers", *map(str, arguments)]
    return int(stack.enter_context(running(command, stdout=subprocess.PIPE)).stdout.readline())


def measure(rows, names, rounds):
    """Every figure, by row and contender. Each is from a new process; contenders take turns within a round."""
    figures = defaultdict(list)
    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        environment = {"PATH": os.environ["PATH"], "HOME": folder}
        sshd, target = stack.enter_context(Sshd(folder, "LogLevel INFO")), server(stack, "target")
        ports = {"near": sshd.port, "far": server(stack, "link", sshd.port, 0.025, 0)}
        ports["slow"] = server(stack, "link", sshd.port, 0.025, 100e6 / 8)
        for number in range(rounds):
            for row in rows:
                for name in [name for name in names if name in row.who and not (row.memory and number)]:
                    port, started = free_port(), time.perf_counter()
                    command = contenders.command(name, sshd, ports[row.path], port, target)
                    with running(
                        command, env=environment, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
                    ) as child:
                        contender = SimpleNamespace(port=port, pid=child.pid, started=started)
                        contender.first_byte = work.first_byte(contender)
                        figures[row.key, name].append(figure := row.measure(contender))
                    print(f"round {number + 1}: {row.key} {name} {shown(figure)}", file=sys.stderr)
    return {key: values[0] if len(values) == 1 else statistics.median(values) for key, values in figures.items()}


def shown(figure):
    if isinstance(figure, tuple):
        return " / ".join(map(shown, figure))
    return f"{figure:,.0f}" if figure >= 20 else f"{figure:.1f}"


def table(rows, names, medians):
    lines = ["| Work | " + " | ".join(TITLES[name] for name in names) + " |", "|---" + "|--:" * len(names) + "|"]
    for row in rows:
        cells, baseline = [], medians.get((row.key, BASELINE))
        for name in names:
            figure = medians.get((row.key, name))
            ratio = f" ({figure / baseline:.2f}×)" if name in OURS and baseline and not row.memory else ""
            cells.append("" if figure is None else shown(figure) + ratio)
        lines.append(f"| {row.title} | " + " | ".join(cells) + " |")
    return "\n".join(lines)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--work", nargs="+", choices=[row.key for row in ROWS])
    parser.add_argument("--who", nargs="+", choices=list(TITLES), default=list(TITLES))
    arguments = parser.parse_args()
    raise_descriptor_limit()
    rows = [row for row in ROWS if not arguments.work or row.key in arguments.work]
    medians = measure(rows, arguments.who, arguments.rounds)

    cpu = Path("/proc/cpuinfo").read_text().partition("model name")[2].partition("\n")[0].strip("\t :")
    ssh = subprocess.run([need("ssh"), "-V"], capture_output=True, text=True).stderr.split()[0]
    print(f"{os.cpu_count()} cores of {cpu or platform.machine()}, Python {platform.python_version()}, {ssh}\n")
    print(table(rows, arguments.who, medians))


if __name__ == "__main__":
    main()
