"""Runs tunnelkit and its peers in turn against one sshd, and prints medians and ratios as a Markdown table."""

import argparse
import contextlib
import itertools
import os
import platform
import signal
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

from tests.bench import bad_paths, commands, contenders, long_path, routed, streams, work
from tests.bench.contenders import FLAGS, OURS, TITLES
from tests.bench.work import MIB
from tests.lab.programs import need
from tests.lab.sshd import Sshd
from tests.lab.waiting import free_port, until
from tunnelkit.runtime.limits import raise_descriptor_limit


@dataclass(frozen=True)
class Row:
    key: str
    title: str
    measure: Callable
    who: tuple = ()
    """With none, all those of its table."""
    memory: bool = False
    """Measured once, and not compared by a ratio."""


@dataclass(frozen=True)
class Table:
    path: str
    title: str
    who: tuple
    rows: list
    baseline: str = "ssh"


def warm(transfer, count=1):
    return partial(work.warm, transfer=transfer, size=count * 512 * MIB)


def first_byte(contender):
    return contender.first_byte


NEW = ("links", "resume", "resume-links")
TUNNELS = ("ssh", "ssh-session", "command", *NEW)
INTERFACES = ("command", "with", "async-with")
NEARBY = (*INTERFACES, "resume")
BESIDE_DOWNLOAD, BESIDE_UPLOAD = (partial(work.latency_under, letter=letter) for letter in (b"D", b"U"))
HUNDRED, THOUSAND = (partial(work.stalled_readers, count=count) for count in (100, 1000))
TABLES = [
    Table("long", "50 ms, packets delayed", ("tcp", *TUNNELS), [
        Row("far-down", "one download (MB/s)", warm(work.download)),
        Row("far-up", "one upload (MB/s)", warm(work.upload)),
        Row("far-first-down", "a first download, of 256 MiB (MB/s)", partial(work.download, size=256 * MIB)),
        Row("far-first-up", "a first upload, of 128 MiB (MB/s)", partial(work.upload, size=128 * MIB)),
        Row("far-eight", "eight downloads at once (MB/s)", warm(work.downloads_at_once, 8)),
        Row("far-connects", "new connections with one request (/s)", work.requests_in_turn),
        Row("far-reply", "the same with a 1 MiB reply (MB/s)", work.medium_replies),
        Row("far-pool", "a reply of 256 KiB, in a pool of 20 (ms)", work.pooled_replies),
        Row("far-lag", "round trip beside a download (ms)", BESIDE_DOWNLOAD),
        Row("far-lag-up", "round trip beside an upload (ms)", BESIDE_UPLOAD),
        Row("far-start", "start to first byte (ms)", first_byte, TUNNELS),
        Row("far-stall", "100 stalled readers (+MiB)", HUNDRED, TUNNELS, memory=True),
    ]),
    Table("long", "An echo (ms) / the transfers (KB/s)", ("ssh", "command", "resume"), [
        Row("narrow-down", "2 Mbit/s, beside a download", partial(bad_paths.narrow, letters="D")),
        Row("narrow-up", "beside an upload", partial(bad_paths.narrow, letters="U")),
        Row("narrow-six-down", "beside six downloads", partial(bad_paths.narrow, letters=6 * "D")),
        Row("narrow-six-up", "beside six uploads", partial(bad_paths.narrow, letters=6 * "U")),
        Row("narrow-both", "beside one of each", partial(bad_paths.narrow, letters="DU")),
        Row("dip-down", "the rate dips, beside a download", partial(bad_paths.dip, letters="D")),
        Row("dip-up", "beside an upload", partial(bad_paths.dip, letters="U")),
        Row("loss-down", "1% loss, beside a download", partial(bad_paths.lossy, letters="D")),
        Row("loss-up", "beside an upload", partial(bad_paths.lossy, letters="U")),
        Row("bloat-down", "the round trip grows, beside a download", partial(bad_paths.bloated, letters="D")),
        Row("bloat-up", "beside an upload", partial(bad_paths.bloated, letters="U")),
    ]),
    Table("long", "Four links of 80 Mbit/s / with one at 1 Mbit/s", ("four",), [
        Row("uneven-down", "a download (MB/s)", partial(bad_paths.uneven, letters="D")),
        Row("uneven-up", "an upload (MB/s)", partial(bad_paths.uneven, letters="U")),
    ]),
    Table("loopback", "Loopback", ("ssh", "ssh-gcm", "asyncssh", "sshtunnel", *NEARBY), [
        Row("down", "download (MB/s)", partial(work.download, size=256 * MIB)),
        Row("up", "upload (MB/s)", partial(work.upload, size=256 * MIB)),
        Row("trips", "64-byte round trips (/s)", work.round_trips),
        Row("connects", "new connections, 16 at a time (/s)", work.new_connections),
        Row("lag", "round trip beside a download (ms)", BESIDE_DOWNLOAD),
        Row("start", "start to first byte (ms)", first_byte),
        Row("stall", "100 stalled readers (+MiB)", HUNDRED, memory=True),
        Row("stall-1000", "1,000 stalled readers (+MiB)", THOUSAND, INTERFACES, memory=True),
        Row("idle", "10,000 idle connections (KiB each / % of a core)", work.idle_connections, NEARBY, memory=True),
    ]),
    Table("relay", "50 ms, and the link freezes", ("command", "resume", "resume-links"), [
        Row("freeze-new", "a new client is served (s)", work.new_client_at_freeze),
        Row("freeze-down", "a download stalls (s)", partial(work.stall_at_freeze, letter=b"D"), NEW),
        Row("freeze-up", "an upload stalls (s)", partial(work.stall_at_freeze, letter=b"U"), NEW),
    ]),
    Table("routed", "Under `tunnelkit run`", ("forward", "routed", "swapped"), [
        Row("route-down", "download (MB/s)", partial(work.download, size=1024 * MIB)),
        Row("route-up", "upload (MB/s)", partial(work.upload, size=1024 * MIB)),
        Row("route-connects", "new connections, 16 at a time (/s)", work.new_connections),
        Row("route-clone", "a local `git clone` (ms)", routed.local_clone),
        Row("route-tests", "a pytest run with no connection (ms)", routed.local_tests),
        Row("route-start", "`run -- true`, with its login (ms)", None),
        Row("route-recvmsg", "download with `recvmsg` (MB/s)", partial(work.download_by_recvmsg, size=512 * MIB)),
        Row("route-calls", "a `sendmsg` and a `recvmsg` (µs)", work.message_calls),
    ], baseline="forward"),
]  # fmt: skip
EXTRAS = {"streams": streams, "commands": commands}
"""The modules that make a table of their own."""


@contextlib.contextmanager
def running(command, **options):
    with subprocess.Popen(command, stdin=subprocess.DEVNULL, **options) as process:
        try:
            yield process
        finally:
            process.send_signal(signal.SIGINT)  # so that a far end is sent away
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(3)
            process.kill()


def server(stack, *arguments):
    command = [sys.executable, "-m", "tests.bench.servers", *map(str, arguments)]
    process = stack.enter_context(running(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL))
    return process, int(process.stdout.readline())


@contextlib.contextmanager
def laboratory(path, congestion=None):
    """A gateway with a target beside it, at the other end of some path. This thread is left on the near side."""
    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        host, far_side, relay, way = "127.0.0.1", contextlib.nullcontext(), None, None
        if path == "long":
            way = long_path.LongPath(stack, congestion)
            stack.enter_context(way.near.entered())
            host, far_side = long_path.FAR, way.far.entered()
        with far_side:
            sshd = stack.enter_context(Sshd(folder, "LogLevel VERBOSE", host=host))
            _, target = server(stack, "target", host)
        port = sshd.port
        if path == "relay":
            relay, port = server(stack, "link", sshd.port, 0.025, 0)
        yield SimpleNamespace(folder=folder, sshd=sshd, port=port, target=target, relay=relay, path=way)


def measure_one(lab, row, name):
    """In a new process."""
    if lab.path:
        lab.path.set()
    if name == "tcp":
        return row.measure(SimpleNamespace(address=(lab.sshd.host, lab.target)))
    port, started, logins = free_port(), time.perf_counter(), lab.sshd.count("Accepted publickey")
    command = contenders.command(name, lab.sshd, lab.port, port, lab.target)
    environment = {"PATH": os.environ["PATH"], "HOME": lab.folder}
    with running(command, env=environment, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as child:
        contender = SimpleNamespace(address=("127.0.0.1", port), pid=child.pid, started=started, lab=lab)
        contender.first_byte = work.first_byte(contender)
        others = set(lab.sshd.far_ends[:-1])
        contender.far_ends = lambda: [pid for pid in lab.sshd.far_ends if pid not in others and "resume" in name]
        contender.freeze = lambda: (lab.relay.send_signal(signal.SIGUSR1), time.sleep(0.01))
        if "--links" in FLAGS.get(name, ()):
            until(lambda: lab.sshd.count("Accepted publickey") >= logins + int(FLAGS[name][-1]))
            time.sleep(1)
        return row.measure(contender)


def measure(table, rows, names, rounds, congestion):
    """Each median, by row and contender. Contenders take turns within a round."""
    figures = defaultdict(list)
    is_routed = table.path == "routed"
    one = routed.measure_one if is_routed else measure_one
    with routed.laboratory() if is_routed else laboratory(table.path, congestion) as lab:
        for number, row, name in itertools.product(range(rounds), rows, names):
            if name in (row.who or names) and not (row.memory and number):
                figures[row.key, name].append(figure := one(lab, row, name))
                print(f"round {number + 1}: {row.key} {name} {shown(figure)}", file=sys.stderr)
    return {key: median(values) for key, values in figures.items()}


def median(figures):
    return (
        tuple(map(median, zip(*figures, strict=True))) if isinstance(figures[0], tuple) else statistics.median(figures)
    )


def compared(figure, baseline):
    if isinstance(figure, tuple):
        return " / ".join(map(compared, figure, baseline))
    return f"{shown(figure)} ({figure / baseline:.2f}×)"


def shown(figure):
    if isinstance(figure, tuple):
        return " / ".join(map(shown, figure))
    return f"{figure:,.0f}" if figure >= 20 else f"{figure:.1f}"


def markdown(table, rows, names, medians):
    titles = " | ".join(TITLES[name] for name in names)
    lines = [f"| {table.title} | {titles} |", "|---" + "|--:" * len(names) + "|"]
    for row in rows:
        cells, baseline = [], medians.get((row.key, table.baseline))
        for name in names:
            figure = medians.get((row.key, name))
            has_ratio = name in OURS and baseline and not row.memory
            cells.append("" if figure is None else compared(figure, baseline) if has_ratio else shown(figure))
        lines.append(f"| {row.title} | " + " | ".join(cells) + " |")
    return "\n".join(lines)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--work", nargs="+", choices=[*(row.key for table in TABLES for row in table.rows), *EXTRAS])
    parser.add_argument("--who", nargs="+", choices=list(TITLES), default=list(TITLES))
    parser.add_argument("--congestion", default="bbr", help="TCP's algorithm on the paths of 50 ms")
    arguments = parser.parse_args()
    raise_descriptor_limit()
    cpu = Path("/proc/cpuinfo").read_text().partition("model name")[2].partition("\n")[0].strip("\t :")
    ssh = subprocess.run([need("ssh"), "-V"], capture_output=True, text=True).stderr.split()[0]
    print(f"{os.cpu_count()} cores of {cpu or platform.machine()}, Python {platform.python_version()}, {ssh}")
    for table in TABLES:
        rows = [row for row in table.rows if not arguments.work or row.key in arguments.work]
        names = [name for name in table.who if name in arguments.who]
        rows = rows if names else []
        if rows and table.path in ("long", "routed") and not long_path.is_possible():
            print(f"\nSkipped: {table.title}. That takes root, network namespaces and /dev/net/tun.")
        elif rows:
            medians = measure(table, rows, names, arguments.rounds, arguments.congestion)
            print("\n" + markdown(table, rows, names, medians), flush=True)
    for name, module in EXTRAS.items():
        if not arguments.work or name in arguments.work:
            with laboratory("loopback") as lab:
                print("\n" + module.markdown(lab, arguments.rounds))


if __name__ == "__main__":
    main()
