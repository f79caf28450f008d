"""Unified diffs, in near-linear time. This module does no I/O.

difflib's matching is at least quadratic in the number of changes, which takes seconds for a value that Consul accepts.
Here the lines that occur once on each side are matched first, as in a patience diff, and each gap between them is
crossed in one pass. The result is always a correct diff, though not always the shortest.

The libraries do not fit: rapidfuzz is quadratic too, diff-match-patch gives up at a timeout, and patiencediff, which is
fast, is under the GPL and matches nothing where no line is unique.
"""

import bisect
import difflib
import re
from collections import Counter
from collections.abc import Iterator, Sequence

_Pair = tuple[int, int]
"""The position of a line in the old text, and of one in the new."""


def diff(name: str, before: str | None, after: str | None) -> str:
    """Return a unified diff that is safe to print. None stands for something that does not exist."""
    if before == after:
        return ""
    # The labels come even if no line differs, so that it shows when something empty is created or deleted.
    text = f"--- {'/dev/null' if before is None else name}\n+++ {'/dev/null' if after is None else name}\n"
    # Only a line feed ends a line. `str.splitlines` would also split at form feeds and the like.
    old, new = (re.findall(r"[^\n]*\n|[^\n]+", side or "") for side in (before, after))
    text += "".join(
        line if line[-1] == "\n" else line + "\n\\ No newline at end of file\n" for line in _hunks(old, new)
    )
    return "".join(char if char.isprintable() or char in "\n\t" else ascii(char)[1:-1] for char in text)


def matching_lines(old: Sequence[str], new: Sequence[str]) -> Iterator[_Pair]:
    """Yield the positions of the lines that stay, in rising order on both sides."""
    start = (0, 0)
    for anchor in _anchors(old, new):
        yield from _cross(old, new, start, anchor)
        yield anchor
        start = (anchor[0] + 1, anchor[1] + 1)
    yield from _cross(old, new, start, (len(old), len(new)))


def _anchors(old: Sequence[str], new: Sequence[str]) -> list[_Pair]:
    """Return the longest run of lines that occur exactly once on each side and come in the same order on both."""
    old_counts, new_counts = Counter(old), Counter(new)
    positions = {line: j for j, line in enumerate(new) if old_counts[line] == new_counts[line] == 1}
    # `ends[n]` is the last pair of the best run of n + 1 pairs so far.
    ends: list[_Pair] = []
    previous: dict[_Pair, _Pair] = {}
    for pair in ((i, positions[line]) for i, line in enumerate(old) if line in positions):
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
            i, j = old_seen[shared], new_seen[shared]
            yield i, j
            old_seen, new_seen = {}, {}
        i, j = i + 1, j + 1


class _Matcher(difflib.SequenceMatcher[str]):
    """A SequenceMatcher with our own matches, which lets difflib group the changes into hunks."""

    def __init__(self, old: list[str], new: list[str]) -> None:
        super().__init__()
        self._blocks: list[difflib.Match] = []
        for i, j in matching_lines(old, new):
            last = self._blocks[-1] if self._blocks else None
            size = self._blocks.pop().size if last and (last.a + last.size, last.b + last.size) == (i, j) else 0
            self._blocks.append(difflib.Match(i - size, j - size, size + 1))
        self._blocks.append(difflib.Match(len(old), len(new), 0))

    def get_matching_blocks(self) -> list[difflib.Match]:
        return self._blocks


def _hunks(old: list[str], new: list[str]) -> Iterator[str]:
    for hunk in _Matcher(old, new).get_grouped_opcodes():
        _, old_start, _, new_start, _ = hunk[0]
        _, _, old_end, _, new_end = hunk[-1]
        yield f"@@ -{_span(old_start, old_end)} +{_span(new_start, new_end)} @@\n"
        for change, old_from, old_to, new_from, new_to in hunk:
            yield from ((" " if change == "equal" else "-") + line for line in old[old_from:old_to])
            if change != "equal":
                yield from ("+" + line for line in new[new_from:new_to])


def _span(start: int, end: int) -> str:
    """Return a hunk's lines as its header gives them. An empty span is named by the line before it."""
    return str(end) if end - start == 1 else f"{min(start + 1, end)},{end - start}"
