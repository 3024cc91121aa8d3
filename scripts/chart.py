"""Draw the README's table of speeds. After changing the table: python scripts/chart.py > docs/speed.svg"""

import re
from html import escape
from pathlib import Path

README = Path(__file__).parents[1] / "README.md"
WIDTH, ROW, LABELS, LONGEST_BAR = 840, 24, 450, 330
COLOURS = {"CPU": "#2f7ec7", "GPU": "#d9822b"}
INK = "#7d8590"  # reads on light and dark pages


def headlines():
    """Each row's device, work, rival and speed."""
    return re.findall(r"^\| (CPU|GPU)[^|]*\| ([^|]+) \| ([^|]+) \| ([\d.]+)x \|$", README.read_text("utf-8"), re.M)


def shapes(rows):
    unit = LONGEST_BAR / max(float(speed) for *_, speed in rows)
    for number, (device, work, rival, speed) in enumerate(rows):
        top, length = ROW * number + 4, unit * float(speed)
        label = f"<tspan font-weight='bold'>{device}, {escape(work)}</tspan> beside {escape(rival)}"
        yield f"<text x='{LABELS - 8}' y='{top + 13}' text-anchor='end'>{label}</text>"
        yield f"<rect x='{LABELS}' y='{top}' width='{length:.0f}' height='17' fill='{COLOURS[device]}'/>"
        yield f"<text x='{LABELS + max(length, unit) + 6:.0f}' y='{top + 13}'>{speed}x</text>"
    level, bottom = round(LABELS + unit), ROW * len(rows) + 4
    yield f"<path d='M{level} 0V{bottom}' stroke='{INK}' stroke-dasharray='3'/>"
    yield f"<text x='{level}' y='{bottom + 14}' text-anchor='middle'>the rival's speed</text>"


def chart():
    rows = headlines()
    size = f"width='{WIDTH}' height='{ROW * (len(rows) + 1)}'"
    style = f"font-family='Helvetica, Arial, sans-serif' font-size='13' fill='{INK}'"
    return "\n".join([f"<svg xmlns='http://www.w3.org/2000/svg' {size} {style}>", *shapes(rows), "</svg>\n"])


if __name__ == "__main__":
    print(chart(), end="")
