import difflib
import random
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tunnelkit.http.diffs import diff, matching_lines

texts = st.lists(st.sampled_from(["a\n", "b\n", "\n", "c"]) | st.integers(0, 30).map("{}\n".format), max_size=30)


def patched(text, patch):
    """Apply a unified diff, checking its headers and every line that it quotes."""
    old, new, at = text.splitlines(keepends=True), [], 0
    for hunk in re.split(r"(?m)^(?=@@)", patch)[1:]:
        head, _, body = hunk.partition("\n")
        old_start, old_size, new_start, new_size = (
            int(number or 1) for number in re.fullmatch(r"@@ -(\d+),?(\d*) \+(\d+),?(\d*) @@", head).groups()
        )
        lines = [line.removesuffix("\n\\ No newline at end of file\n") for line in re.findall(r".*\n(?:\\.*\n)?", body)]
        start = old_start - bool(old_size)
        new += old[at:start]
        at = start + old_size
        assert old[start:at] == [line[1:] for line in lines if line[0] != "+"]
        added = [line[1:] for line in lines if line[0] != "-"]
        assert (len(new), len(added)) == (new_start - bool(new_size), new_size)
        new += added
    return "".join(new + old[at:])


@given(texts.map("".join), texts.map("".join))
def test_a_diff_turns_the_old_text_into_the_new(old, new):
    assert patched(old, diff("name", old, new)) == new


def test_an_ordinary_edit_reads_as_difflib_writes_it():
    old = [line for n in range(20) for line in (f"server {n} {{\n", f"  listen {n};\n", "}\n", "\n")]
    new = [*old[:9], "  gzip on;\n", *old[9:41], "  listen 80;\n", *old[42:73], *old[74:]]
    assert diff("a", "".join(old), "".join(new)) == "".join(difflib.unified_diff(old, new, "a", "a"))


class Line(str):
    """A line that counts how often any line is looked at."""

    looks = 0

    def __hash__(self):
        Line.looks += 1
        return str.__hash__(self)

    def __eq__(self, other):
        Line.looks += 1
        return str.__eq__(self, other)


EDITS = {
    "every third line": lambda lines: [line if n % 3 else f"new {line}" for n, line in enumerate(lines)],
    "reversed": lambda lines: lines[::-1],
    "shuffled": lambda lines: random.Random(1).sample(lines, len(lines)),
    "nothing shared": lambda lines: [f"new {line}" for line in lines],
    "mostly cut": lambda lines: ["new", *lines[::100]],
}


@pytest.mark.parametrize("edit", EDITS)
@pytest.mark.parametrize("different", [1, 2, 100, 2500, 5000])
def test_each_line_is_looked_at_a_few_times_however_many_change(edit, different):
    old = [str(n % different) for n in range(5000)]
    new = EDITS[edit](old)
    Line.looks = 0
    pairs = list(matching_lines([*map(Line, old)], [*map(Line, new)]))
    assert Line.looks < 20 * (len(old) + len(new))
    assert all(old[i] == new[j] for i, j in pairs)
    if edit == "every third line":
        assert len(pairs) > 0.6 * len(old)
