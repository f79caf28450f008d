"""The mkdocs hooks that make one site out of docs/ and the pages in the repository's root.

Pages link to each other by their paths in the repository, so that they also read well there. The site has them all in
one folder, so those links are rewritten.
"""

import re
from pathlib import Path

from mkdocs.structure.files import File

ROOT = Path(__file__).parents[1]
ROOT_PAGES = ("README.md", "CHANGELOG.md", "CONTRIBUTING.md")


def on_config(config):
    """Make the navigation from the table under the README's "Manual". A row in bold begins a section."""
    config.nav = pages = [{"Home": "README.md"}]
    table = (ROOT / "README.md").read_text().partition("\n## Manual\n")[2]
    for section, title, path in re.findall(r"^\| \*\*(.+?)\*\*|\[([^]]+)\]\((?:docs/)?([\w-]+\.md)\)", table, re.M):
        if section:
            pages = []
            config.nav.append({section: pages})
        else:
            pages.append({title: path})


def on_files(files, config):
    """Add the pages in the repository's root."""
    for name in ROOT_PAGES:
        files.append(File.generated(config, name, abs_src_path=str(ROOT / name)))


def on_page_markdown(markdown, **_):
    """Take the folder out of each link between the root and docs/."""
    return re.sub(r"\]\((?:docs|\.\.)/", "](", markdown)
