"""Remake the README's picture from a real run of the demo: `python -m tests.demo_picture`.

The SVG is plain text in the viewer's own monospace font, so it loads nothing.
"""

from html import escape

from tests.lab.command import tunnelkit
from tests.lab.programs import ROOT

PATH = ROOT / "docs/demo.svg"
FONT_SIZE = 14
COLUMN = 8.5  # A monospace character is about 0.6 times as wide as its font size.
ROW = 20
MARGIN = 18
PLAIN = "#d0d7de"
COLOURS = {"$ ": "#79c0ff", "Dropping": "#ffa657", "The same": "#7ee787"}
"""By how a line starts. The demo itself prints no colour."""


def draw(output):
    lines = ["$ tunnelkit demo", *output.splitlines()]
    width = round(max(map(len, lines)) * COLUMN) + 2 * MARGIN
    height = len(lines) * ROW + 2 * MARGIN
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" viewBox="0 0 {width} {height}"',
        f' font-family="Menlo, Consolas, DejaVu Sans Mono, monospace" font-size="{FONT_SIZE}">',
        '<rect width="100%" height="100%" rx="8" fill="#161b22"/>',
    ]
    for number, line in enumerate(lines):
        colour = next((colour for start, colour in COLOURS.items() if line.startswith(start)), PLAIN)
        baseline = MARGIN + FONT_SIZE + number * ROW
        if line:
            parts.append(
                f'<text x="{MARGIN}" y="{baseline}" fill="{colour}" xml:space="preserve">{escape(line)}</text>'
            )
    return "\n".join([*parts, "</svg>\n"])


if __name__ == "__main__":
    PATH.write_text(draw(tunnelkit("demo", check=True).stdout))
