"""Draw docs/race.svg from the tables of the race in docs/performance.md.

python tools/draw_race.py
"""

from __future__ import annotations

import math
import re
from pathlib import Path

PAGE = Path(__file__).parents[1] / "docs/performance.md"
CHART = PAGE.with_name("race.svg")

_ROW = re.compile(r"^\| (norm|map|dot|call) \| `(\w+)` \|.*\| \*\*([\d.]+)\*\* \|$", re.MULTILINE)
_TICKS = (0.5, 1, 2, 4, 8)
_LEFT, _TOP, _OCTAVE, _LINE = 220, 48, 110, 18  # pixels
_WIN, _LOSS = "#2b6cb0", "#c2410c"


def _x(ratio: float) -> int:
    """The scale is logarithmic, so that a loss looks as large as the same gain."""
    return _LEFT + round(_OCTAVE * math.log2(min(max(ratio, _TICKS[0]), _TICKS[-1]) / _TICKS[0]))


def _text(x: int, y: int, words: str, anchor: str = "start") -> str:
    return f'<text x="{x}" y="{y}" text-anchor="{anchor}">{words}</text>'


def source() -> str:
    bars, y, last = [], _TOP - _LINE // 2, None
    for group, name, figure in _ROW.findall(PAGE.read_text()):
        if group != last:
            y, last = y + _LINE // 2, group
            bars.append(_text(8, y + 13, group))
        left, right = sorted((_x(1), _x(float(figure))))
        colour = _WIN if float(figure) >= 1 else _LOSS
        bars += [
            _text(_LEFT - 8, y + 13, name, "end"),
            f'<rect x="{left}" y="{y + 3}" width="{max(right - left, 1)}" height="12" fill="{colour}"/>',
            _text(right + 5, y + 13, figure),
        ]
        y += _LINE
    grid = [_text(_LEFT, 18, "The fastest peer's time, over Plait's")]
    for tick in _TICKS:
        grid.append(_text(_x(tick), _TOP - 8, f"{tick}&#215;", "middle"))
        grid.append(f'<path d="M{_x(tick)} {_TOP - 4}V{y}" stroke="{"#333" if tick == 1 else "#ddd"}"/>')
    size = f'width="{_x(_TICKS[-1]) + 48}" height="{y + 8}"'
    head = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="12">'
    return "\n".join([head, f'<rect {size} fill="white"/>', *grid, *bars, "</svg>\n"])


if __name__ == "__main__":
    CHART.write_text(source())
