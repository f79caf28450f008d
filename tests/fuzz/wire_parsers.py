"""Coverage-guided fuzzing of the parsers that read what others send. Needs `pip install atheris`.

    python -m tests.fuzz.wire_parsers health|socks|unit [libFuzzer flags, such as -max_total_time=120]

Each check takes any bytes, and fails only on a fault. The ordinary tests run them too, on hypothesis's input.
"""

import contextlib
import io
import sys
import tempfile
from pathlib import Path


def check_health(data):
    """No answer only while there is room for more; else one well-formed response, which later bytes do not change."""
    from tunnelkit.service import health

    response = health.respond(data, list)
    if response is None:
        assert len(data) < health.MAX_REQUEST
        return
    head, _, body = response.partition(b"\r\n\r\n")
    assert head[:12] in [b"HTTP/1.1 %d" % code for code in (200, 400, 404, 405, 431, 501)]
    assert b"Content-Length: %d\r\n" % len(body) in head or (data.startswith(b"HEAD ") and not body)
    assert health.respond(data + b"more\r\n\r\n", list) == response


def check_socks(data):
    from tunnelkit.forward import socks

    stream = io.BytesIO(data)

    async def read(size):
        if len(chunk := stream.read(size)) < size:
            raise EOFError
        return chunk

    async def write(reply):
        assert reply == b"\x05\x00"

    try:
        socks.read_request(read, write).send(None)
    except StopIteration as done:
        target = done.value.target
        assert 0 < target.port < 65536 and not target.path
        assert 0 < len(target.host) < 256 and target.host.isascii() and target.host.isprintable(), target
        assert " " not in target.host, target
    except socks.BadRequest as problem:
        assert len(problem.reply) <= 10
    except EOFError:
        pass
    assert stream.tell() <= 519


def check_unit(data):
    """What is accepted survives being stored as text and read again, as fleet does."""
    from tunnelkit.errors import SettingsError
    from tunnelkit.fleet.unit_file import parse_unit, unit_text

    options = None
    with contextlib.suppress(SettingsError):
        options = parse_unit(data.decode(errors="surrogateescape"))
    assert options is None or parse_unit(unit_text(options)) == options


PARSERS = {
    "health": (
        check_health,
        b"GET /readyz?x=1 HTTP/1.1\r\nHost: a\r\nConnection: close\r\n\r\n",
        b"HEAD /healthz HTTP/1.0\nA: b\n c\n\n",
        b"POST /status HTTP/1.1\r\nHost: a\r\nContent-Length: 1, 1\r\nTransfer-Encoding: chunked\r\n\r\n",
        b"GET /status HTTP/1.1\r\nHost: a\r\nExpect: 100-continue\r\nUpgrade: " + b"x" * 8100 + b"\r\n\r\n",
    ),
    "socks": (
        check_socks,
        b"\x05\x01\x00\x05\x01\x00\x01\x7f\x00\x00\x01\x00\x50",
        b"\x05\x02\x02\x00\x05\x01\x00\x03\x02db\x00\x50",
        b"\x05\x01\x00\x05\x01\x00\x03\x09fe80::1%a\x00\x50",
        b"\x05\x01\x00\x05\x01\x00\x04" + bytes(15) + b"\x01\x00\x50",
    ),
    "unit": (
        check_unit,
        b"# note \\\nmore\n[Unit]\nA=b\n\n[Service]\r\nExec = a \\\n  b \\\n\n; c\n[Unit]\nB=\n",
        b"\xef\xbb\xbf[A]\nB=" + b"x" * 2040 + b"\xc2\xa0\xe2\x80\xa8\n",
    ),
}


def main():
    if len(sys.argv) < 2 or sys.argv[1] not in PARSERS:
        sys.exit(__doc__)
    import atheris

    check, *seeds = PARSERS[sys.argv[1]]
    with atheris.instrument_imports(include=["tunnelkit", "h11"]):
        check(seeds[0])  # it imports its parser
    corpus = Path(tempfile.mkdtemp(prefix=f"fuzz-{sys.argv[1]}-"))  # kept, with any failing input: libFuzzer names it
    for number, seed in enumerate(seeds):
        (corpus / f"seed{number}").write_bytes(seed)
    atheris.Setup([sys.argv[0], f"-artifact_prefix={corpus}/", "-timeout=10", *sys.argv[2:], str(corpus)], check)
    atheris.Fuzz()


if __name__ == "__main__":
    main()
