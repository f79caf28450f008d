"""Coverage-guided fuzzing of what one end of `resume` reads from the other. Needs `pip install atheris`.

    python -m tests.fuzz.resume_protocol [libFuzzer flags, such as -max_total_time=120]

The check takes any bytes, and fails only on a fault. The ordinary tests run it too, on hypothesis's input.
"""

import contextlib
import sys
import tempfile
from pathlib import Path

from tests.lab.clock import SteppedClock


def check(data):
    """The first byte says how the rest is cut into pieces. Both ends read it, and keep within their limits."""
    from tunnelkit.resume.protocol.frames import ProtocolError
    from tunnelkit.resume.protocol.lane import Lane
    from tunnelkit.resume.protocol.streams import FIRST_CREDIT, Streams

    size, accepted, clock = 1 + int.from_bytes(data[:1]), [], SteppedClock()
    near, far = Streams(clock, [].append), Streams(clock, [].append, accepted.append)
    near.open(b"target").write(bytes(FIRST_CREDIT + 1))
    for end in (near, far):
        end.attach(lane := Lane(1, lambda data: None, lambda: None))
        with contextlib.suppress(ProtocolError):
            for start in range(1, len(data), size):
                end.receive(lane, [data[start : start + size]])
                end.settle()
        clock.advance(1)
        assert lane.gauge.in_flight >= 0
        assert all(sum(map(len, each.backlog)) == each.arrived <= FIRST_CREDIT for each in end.open_streams.values())
    assert len({stream.number for stream in accepted}) == len(accepted)


def main():
    import atheris

    with atheris.instrument_imports(include=["tunnelkit"]):
        from tunnelkit.resume.protocol.frames import HEADER, HEARTBEAT

        check(b"")
    corpus = Path(tempfile.mkdtemp(prefix="fuzz-resume-"))  # kept, with any failing input: libFuzzer names it
    frames = [HEADER.pack(kind, 8, 1, kind - 1) + bytes(8) for kind in range(1, HEARTBEAT + 1)]
    (corpus / "seed").write_bytes(b"\x10" + b"".join(frames))
    atheris.Setup([sys.argv[0], f"-artifact_prefix={corpus}/", "-timeout=10", *sys.argv[1:], str(corpus)], check)
    atheris.Fuzz()


if __name__ == "__main__":
    main()
