"""A bar chart as SVG."""

from html import escape


def bars(title, rows):
    """`rows` are (label, value, highlighted)."""
    scale, height = 440 / max(value for _, value, _ in rows), 48 + 28 * len(rows)
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 660 {height}" width="660" font-family="sans-serif" '
        'font-size="14">',
        f'<rect width="660" height="{height}" fill="white"/>',
        f'<text x="12" y="24" font-weight="bold">{escape(title)}</text>',
    ]
    for number, (label, value, highlighted) in enumerate(rows):
        top, width, colour = 40 + 28 * number, value * scale, "#1f6feb" if highlighted else "#8c959f"
        parts += [
            f'<text x="150" y="{top + 15}" text-anchor="end">{escape(label)}</text>',
            f'<rect x="160" y="{top}" width="{width:.0f}" height="20" fill="{colour}"/>',
            f'<text x="{166 + width:.0f}" y="{top + 15}">{value:.0f}</text>',
        ]
    return "\n".join([*parts, "</svg>\n"])
