import contextlib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.lab.fleet import FakeFleet
from tunnelkit import SettingsError
from tunnelkit.fleet import parse_unit
from tunnelkit.fleet.unit_file import unit_text

UNIT = """\
# a comment
[Service]
  Environment = A=1
ExecStartPre=
; a comment that is continued \\
   --over two=lines
ExecStart=/bin/echo "a" \\
  # b \\
  c # d

[Empty]
[X-Custom.Section]
net.ipv4.forward=é
[Service]
Environment=A=1
ExecStop=/bin/true \\

User=www"""


@pytest.mark.parametrize("text", [UNIT, UNIT.replace("\n", "\r\n"), UNIT.replace("\n", "\r"), f"\ufeff{UNIT}\n\n"])
def test_repeated_keys_dotted_keys_and_continuations_in_any_line_ending(text):
    assert parse_unit(text) == [
        ("Service", "Environment", "A=1"),
        ("Service", "ExecStartPre", ""),
        ("Service", "ExecStart", '/bin/echo "a" \\\n  # b \\\n  c # d'),
        ("Service", "Environment", "A=1"),
        ("Service", "ExecStop", "/bin/true \\\n"),
        ("Service", "User", "www"),
        ("X-Custom.Section", "net.ipv4.forward", "é"),
    ]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("# nothing\n[Service]\n", "no options"),
        ("A=1\n[Service]\nB=2", "Line 1 .* before any section"),
        ("[Service] # web\nA=1", "Line 1 .* section header"),
        ("[ Service ]\nA=1", "Line 1 .* section header"),
        ("[Service]\nA=1\n  --flag\n", "Line 3 .* Name=Value"),
        ("[Service]\nEnvironment: A=1", "Line 2 .* Name=Value"),
        ("[Service]\n=1", "Line 2 .* Name=Value"),
        ("[Service]\nA=1 \\\n 2 \\ \nB=2", "Line 3 .* space after its backslash"),
        ("[Service]\nA=\0", "Line 2 .* UTF-8"),
        ("[Service]\nA=\\\n" + "é" * 1024, "Line 3 .* 2047 bytes"),
        ("[Service]\nA=" + "x" * 2046, "Line 2 .* 2047 bytes"),
        (b"[Service]\nA=1", "is text"),
    ],
    ids=range(12),
)
def test_what_fleet_would_misread_is_refused_by_line(text, message):
    with pytest.raises(SettingsError, match=message):
        parse_unit(text)


def test_the_longest_line_is_accepted():
    assert len(parse_unit("[Service]\nA = " + "x" * 2045)[0].value) == 2045


@given(
    st.lists(st.sampled_from(["\nA=", "\n[T]", "\n", "\\\n", "\\", " ", "\xa0", "#", "b", "=", "\r", "]", "\u2028"]))
)
def test_whatever_is_accepted_comes_back_the_same_from_fleet(pieces):
    with contextlib.suppress(SettingsError):
        options = parse_unit("[S]\nA=" + "".join(pieces))
        fake = FakeFleet()
        fake.add("a.service", unit_text(options))
        status, unit = fake.answer("GET", "/fleet/v1/units/a.service", {}, b"")
        assert status == 200
        # fleet leaves an empty value out of its reply.
        assert [{"value": ""} | option for option in unit["options"]] == [option._asdict() for option in options]
        assert parse_unit(unit_text(options)) == options
