"""Unified diffs, in near-linear time. No I/O.

difflib's matching is at least quadratic in the number of changes, which takes seconds for a value that Consul accepts.
Here the lines that occur once on each side are matched first, as in a patience diff, and each gap between them is
crossed in one pass. The result is always a correct diff, though not always the shortest.
"""

import bisect
import difflib
import re
from collections import Counter
from collections.abc import Iterator, Sequence

_Pair = tuple[int, int]
"""The position of a line in the old text, and of one in the new."""

_CONTEXT = 3
"""Unchanged lines around each change, as in `diff -u`."""


def diff(name: str, before: str | None, after: str | None) -> str:
    """A unified diff that is safe to print. None is for something that does not exist."""
    if before == after:
        return ""
    # The labels come even if no line differs, so that it shows when something empty is created or deleted.
    lines = [
        f"--- {'/dev/null' if before is None else name}\n",
        f"+++ {'/dev/null' if after is None else name}\n",
    ]
    for line in _hunks(_lines(before), _lines(after)):
        lines.append(line if line.endswith("\n") else line + "\n\\ No newline at end of file\n")
    return "".join(map(_escaped, "".join(lines)))


def matching_lines(old: Sequence[str], new: Sequence[str]) -> Iterator[_Pair]:
    """The lines that stay, in rising order on both sides."""
    start = (0, 0)
    for anchor in _anchors(old, new):
        yield from _cross(old, new, start, anchor)
        yield anchor
        start = (anchor[0] + 1, anchor[1] + 1)
    yield from _cross(old, new, start, (len(old), len(new)))


def _anchors(old: Sequence[str], new: Sequence[str]) -> list[_Pair]:
    """The most lines that occur once on each side and keep their order: a longest increasing subsequence."""
    old_counts = Counter(old)
    new_counts = Counter(new)
    positions = {line: j for j, line in enumerate(new) if old_counts[line] == new_counts[line] == 1}
    # `ends[n]` is the last pair of the best run of n + 1 pairs so far.
    ends: list[_Pair] = []
    previous: dict[_Pair, _Pair] = {}
    for i, line in enumerate(old):
        if line in positions:
            pair = (i, positions[line])
            length = bisect.bisect(ends, pair[1], key=lambda end: end[1])
            ends[length : length + 1] = [pair]
            if length:
                previous[pair] = ends[length - 1]
    run = ends[-1:]
    while run and run[-1] in previous:
        run.append(previous[run[-1]])
    return run[::-1]


def _cross(old: Sequence[str], new: Sequence[str], start: _Pair, end: _Pair) -> Iterator[_Pair]:
    """Match the lines of a gap. After a difference, both sides are read in step until they have shown the same line."""
    i, j = start
    old_seen: dict[str, int] = {}
    new_seen: dict[str, int] = {}
    while i < end[0] or j < end[1]:
        shared = None
        if i < end[0]:
            old_seen.setdefault(old[i], i)
            shared = old[i] if old[i] in new_seen else None
        if j < end[1]:
            new_seen.setdefault(new[j], j)
            shared = new[j] if new[j] in old_seen else shared
        if shared is not None:
            i = old_seen[shared]
            j = new_seen[shared]
            yield i, j
            old_seen.clear()
            new_seen.clear()
        i += 1
        j += 1


class _Matcher(difflib.SequenceMatcher[str]):
    """difflib's grouping of changes into hunks, over our own matches."""

    def __init__(self, old: list[str], new: list[str]) -> None:
        super().__init__()
        self._blocks: list[difflib.Match] = []
        for i, j in matching_lines(old, new):
            size = 0
            if self._blocks:
                last = self._blocks[-1]
                if (last.a + last.size, last.b + last.size) == (i, j):
                    size = self._blocks.pop().size
            self._blocks.append(difflib.Match(i - size, j - size, size + 1))
        self._blocks.append(difflib.Match(len(old), len(new), 0))

    def get_matching_blocks(self) -> list[difflib.Match]:
        return self._blocks


def _hunks(old: list[str], new: list[str]) -> Iterator[str]:
    for hunk in _Matcher(old, new).get_grouped_opcodes(_CONTEXT):
        _, old_start, _, new_start, _ = hunk[0]
        _, _, old_end, _, new_end = hunk[-1]
        yield f"@@ -{_span(old_start, old_end)} +{_span(new_start, new_end)} @@\n"
        for change, old_from, old_to, new_from, new_to in hunk:
            if change == "equal":
                yield from (" " + line for line in old[old_from:old_to])
            else:
                yield from ("-" + line for line in old[old_from:old_to])
                yield from ("+" + line for line in new[new_from:new_to])


def _span(start: int, end: int) -> str:
    """A hunk's lines as its header gives them. An empty span is named by the line before it."""
    if end - start == 1:
        return str(end)
    return f"{min(start + 1, end)},{end - start}"


def _lines(text: str | None) -> list[str]:
    """The lines with their endings. Unlike in `str.splitlines`, only a line feed ends one."""
    return re.findall(r"[^\n]*\n|[^\n]+", text or "")


def _escaped(character: str) -> str:
    if character.isprintable() or character in "\n\t":
        return character
    return ascii(character)[1:-1]
