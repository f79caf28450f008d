import os
import random
import subprocess

import pytest

from tests.lab.programs import need
from tunnelkit import SettingsError
from tunnelkit.consul.patterns import KeyPatterns

FOLDERS = ["", "a/", "a/a/", "a/b/", "b/", "b/x.c/", "c d/"]
FILES = [folder + name for folder in FOLDERS for name in ("keep", "y.c", ".env", "#n#", "!", "s ")]
PIECES = ["a", "b", "*", "**", "*.c", "keep", ".*", "?", "[ab]", "[!a]", r"\#*", r"\!", "c d", r"s\ "]


def test_patterns_exclude_what_git_ignores(home):
    git = need("git")
    subprocess.run([git, "init", "-q", home], check=True)
    for folder in FOLDERS:
        os.makedirs(home / folder, exist_ok=True)
    rng = random.Random(1)

    def pattern():
        middle = "/".join(rng.choices(PIECES, k=rng.choice([1, 1, 2, 3])))
        return rng.choice(["", "", "!"]) + rng.choice(["", "", "/"]) + middle + rng.choice(["", "", "/", " "])

    chosen = [["a/**", "!a/keep"], ["a/", "!a/keep"], ["*", "!*/", "!*.c"], ["# a", "", "#n#"], ["*.c", "!x.c/"]]
    for patterns in chosen + [[pattern() for _ in range(4)] for _ in range(100)]:
        (home / ".gitignore").write_text("\n".join(patterns))
        asked = "\0".join(FILES)
        done = subprocess.run(
            [git, "check-ignore", "-z", "--stdin"], cwd=home, input=asked, capture_output=True, text=True
        )
        assert list(filter(KeyPatterns(patterns).covers, FILES)) == done.stdout.split("\0")[:-1], patterns


@pytest.mark.parametrize("pattern", ["!", "/", "a\\", "./a", "../a", "[z-a]", 5])
def test_a_pattern_that_cannot_be_meant_is_refused(pattern):
    with pytest.raises(SettingsError, match="pattern"):
        KeyPatterns([pattern])
