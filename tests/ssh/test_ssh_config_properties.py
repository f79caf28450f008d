"""Properties of the ssh_config parser and of pattern lists."""

import re
from contextlib import suppress

from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tests.lab.ssh_config import resolve_text
from tunnelkit.errors import SettingsError
from tunnelkit.model.patterns import matches
from tunnelkit.ssh.ssh_config import keywords, syntax

steady = settings(
    derandomize=True, database=None, deadline=None, max_examples=200, suppress_health_check=list(HealthCheck)
)

FRAGMENTS = [
    *(piece.encode() for piece in " \t=\"'\\#%!*,:/[]@~$-\0²"),
    *b"%h %r %C %j ${ } ${HOME} none yes 0 22 1m 1e9 99999999999999999999 a ssh:// exec host final all \xff".split(),
]
lines = st.builds(
    lambda keyword, pieces: keyword.encode() + b" " + b"".join(pieces),
    st.sampled_from(sorted(keywords.KEYWORDS)),
    st.lists(st.sampled_from(FRAGMENTS), max_size=5),
)


@steady
@given(st.binary() | st.lists(lines, max_size=3).map(b"\n".join))
def test_any_bytes_give_a_result_or_a_settings_error(data):
    with suppress(SettingsError):
        resolve_text("h", data)


@steady
@given(st.lists(st.text(" \t\"'\\#=aé", max_size=6), min_size=1, max_size=4))
def test_quoted_words_come_back(words):
    quoted = ('"' + re.sub(r'(["\\])', r"\\\1", word) + '"' for word in words)
    assert syntax.parse_line(f"Host {' '.join(quoted)} # it's a comment").words == words


@steady
@given(st.text("ab[]!.", max_size=6), st.text("ab[]!.*?", max_size=6))
def test_wildcards_are_the_only_special_characters(name, pattern):
    expected = bool(re.fullmatch("".join({"*": ".*", "?": "."}.get(c, re.escape(c)) for c in pattern), name))
    assert matches(name, ["*", "!" + pattern]) != expected
    assert matches(name, [pattern]) == (expected and not pattern.startswith("!"))


def test_many_wildcards_do_not_backtrack():
    assert not matches("a" * 1000, ["*a" * 200 + "b"])


def test_the_text_entry_point_touches_nothing(tmp_path):
    (tmp_path / "more").write_text("Port 1")
    text = f'User u\nInclude {tmp_path}/more\nMatch exec "touch {tmp_path}/ran"\nPort 2'
    assert resolve_text("h", text.encode()).port == 22
    assert not (tmp_path / "ran").exists()
