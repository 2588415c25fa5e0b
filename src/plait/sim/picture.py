"""Draws a timeline as SVG: a lane for the main thread and one for each queue, wrapped like a score."""

from __future__ import annotations

from collections.abc import Iterable
from xml.etree.ElementTree import Element, SubElement, tostring

from plait.base.source import Line
from plait.sim.spans import Group, Spans, Step

_UNIT = 8  # pixels for a unit of time
_BAND = 112  # units in one band, at most
_MOST_BANDS = 12
_LEFT, _MARGIN, _HEADER = 78, 14, 62
_MAIN, _ROW, _GAP = 30, 19, 8
_LETTER = 6.3  # the width of an average letter

_INK, _FAINT, _LANE, _RUN, _WAIT = "#1f2933", "#6b7785", "#f3f5f7", "#cfd6de", "#c2410c"
_QUEUES = (("#2563eb", "#c7dbfe"), ("#047857", "#b9ecd6"), ("#7c3aed", "#ddd2fd"), ("#a16207", "#f8e5a8"))


def draw(spans: Spans, title: str) -> str:
    rows, bands = spans.rows, _bands(spans.steps)
    shown = bands[:_MOST_BANDS]
    longest = max([band[-1].end - band[0].start for band in shown], default=0)
    width = max(_LEFT + longest * _UNIT + _MARGIN, 620)
    svg = Element("svg", {"xmlns": "http://www.w3.org/2000/svg", "role": "img", "font-size": "11"})
    svg.set("font-family", "system-ui, Helvetica, Arial, 'DejaVu Sans', sans-serif")
    SubElement(svg, "title").text = _printable(title)
    _shape(svg, "rect", width="100%", height="100%", fill="white")
    _text(svg, _MARGIN, 23, _fitted(title, (width - 2 * _MARGIN) * 0.7), font_size=14, font_weight="bold")
    _legend(svg, 43)
    y: float = _HEADER
    for steps in shown:
        y = _Band(svg, spans, rows, steps, y).draw()
    if (left := len(spans.steps) - sum(map(len, shown))) or not shown:
        note = f"{left:,} more events are not drawn. A .json trace has them all." if shown else "Nothing ran."
        _text(svg, _LEFT, y + 8, note, fill=_FAINT)
        y += 22
    svg.attrib |= {"width": str(width), "height": f"{y:g}", "viewBox": f"0 0 {width} {y:g}"}
    return tostring(svg, encoding="unicode")


def _bands(steps: list[Step]) -> list[list[Step]]:
    bands: list[list[Step]] = []
    for step in steps:
        if not bands or step.end - bands[-1][0].start > _BAND:
            bands.append([])
        bands[-1].append(step)
    return bands


def _legend(svg: Element, y: float) -> None:
    strong, light = _QUEUES[0]
    _shape(svg, "rect", x=_MARGIN, y=y - 7, width=20, height=14, rx=3, fill=_RUN)
    _issue(svg, _MARGIN + 66, y, strong)
    _commit(svg, _MARGIN + 128, y, strong)
    _shape(svg, "rect", x=_MARGIN + 194, y=y - 7, width=30, height=14, rx=3, fill=light, stroke=strong)
    _wait(svg, _MARGIN + 342, y, "n")
    labels = ("run", "issue", "commit", "group in flight", "wait, which leaves n groups in flight")
    for x, label in zip((26, 76, 136, 230, 355), labels, strict=True):
        _text(svg, _MARGIN + x, y + 4, label, fill=_FAINT)


class _Band:
    """One stretch of time, across all lanes."""

    def __init__(
        self, svg: Element, spans: Spans, rows: dict[int, int], steps: list[Step], top: float
    ) -> None:
        self.svg, self.spans, self.rows, self.steps = SubElement(svg, "g"), spans, rows, steps
        self.start, self.end = steps[0].start, steps[-1].end
        self.top = top + 14 * bool(spans.parts)
        self.engines = {step.event.engine for step in spans.steps} & rows.keys()  # they have a row for waits
        self.lanes: dict[int | None, tuple[float, float]] = {None: (self.top, _MAIN)}
        self.bottom = self.top + _MAIN
        for queue, count in rows.items():
            height = (count + (queue in self.engines)) * _ROW + 5
            self.lanes[queue] = self.bottom + _GAP, height
            self.bottom += _GAP + height

    def x(self, time: float) -> float:
        return _LEFT + (min(max(time, self.start), self.end) - self.start) * _UNIT

    def middle(self, queue: int, row: int) -> float:
        return self.lanes[queue][0] + 2.5 + (row + (queue in self.engines) + 0.5) * _ROW

    def colours(self, queue: int) -> tuple[str, str]:
        return _QUEUES[list(self.rows).index(queue) % len(_QUEUES)]

    def draw(self) -> float:
        """Returns where the next band begins."""
        for queue, (top, height) in self.lanes.items():
            width = self.x(self.end) - _LEFT + 6
            _shape(self.svg, "rect", x=_LEFT - 3, y=top, width=width, height=height, rx=4, fill=_LANE)
            name, colour = ("main", _INK) if queue is None else (f"queue {queue}", self.colours(queue)[0])
            _text(self.svg, _MARGIN, top + height / 2 + 4, name, fill=colour, font_weight="bold")
        parts = [part for part in self.spans.parts if self.start <= part[0] < self.end]
        for (time, name), (until, _) in zip(parts, [*parts[1:], (self.end, "")], strict=False):
            x = self.x(time)
            _shape(
                self.svg,
                "path",
                d=f"M{x:g} {self.top - 13:g}V{self.bottom:g}",
                stroke=_FAINT,
                stroke_width=0.6,
            )
            _text(
                self.svg, x + 4, self.top - 4, _fitted(name, self.x(until) - x - 4), fill=_FAINT, font_size=10
            )
        for step in self.steps:  # under the groups, so that no line crosses a label
            self.link(step)
        for group in self.spans.groups:
            if group.start < self.end and (group.end or 0) > self.start:
                self.group(group)
        for step in self.steps:
            self.step(step)
        return self.bottom + 22

    def group(self, group: Group) -> None:
        strong, light = self.colours(group.queue)
        left, right, y = self.x(group.start), self.x(group.end or 0), self.middle(group.queue, group.row)
        item = _item(self.svg, "group", group.label, [event.line for event in group.operations])
        style = {"fill": light} if group.operations else {"fill": "white", "stroke_dasharray": "3 2"}
        _shape(item, "rect", x=left, y=y - 7.5, width=right - left, height=15, rx=3, stroke=strong, **style)
        room = right - left - 6
        label = group.label.removeprefix("group ") if len(group.label) * _LETTER > room else group.label
        _text(
            item,
            left + 4,
            y + 4,
            _fitted(label if room > min(len(label), 8) * _LETTER else str(group.number), room),
        )

    def place(self, step: Step) -> tuple[float, float]:
        engine = step.event.engine
        y = self.top + _MAIN / 2 if engine is None else self.middle(engine, -1)
        return self.x((step.start + step.end) / 2), y

    def link(self, step: Step) -> None:
        x, y = self.place(step)
        for group in step.covers:
            _shape(self.svg, "path", d=f"M{x:g} {y:g}V{self.middle(group.queue, group.row):g}", stroke=_WAIT)

    def step(self, step: Step) -> None:
        event, (x, y) = step.event, self.place(step)
        item = _item(self.svg, event.kind, step.label, [event.line])
        if event.queue is None:
            width = (step.end - step.start) * _UNIT - 3
            _shape(item, "rect", x=x - width / 2, y=y - 10, width=width, height=20, rx=3, fill=_RUN)
            _text(item, x, y + 4, _fitted(event.name, width), text_anchor="middle")
        elif event.kind == "wait":
            _wait(item, x, y, str(event.in_flight))
            for group in step.covers:
                _shape(item, "circle", cx=x, cy=self.middle(group.queue, group.row), r=3, fill=_WAIT)
        else:
            (_issue if event.kind == "issue" else _commit)(item, x, y, self.colours(event.queue)[0])


def _issue(parent: Element, x: float, y: float, colour: str) -> None:
    _shape(parent, "path", d=f"M{x - 3.8:g} {y - 4:g}h7.6l-3.8 9z", fill=colour)


def _commit(parent: Element, x: float, y: float, colour: str) -> None:
    _shape(
        parent, "path", d=f"M{x - 2.5:g} {y - 7:g}h3.5v14h-3.5", fill="none", stroke=colour, stroke_width=1.5
    )


def _wait(parent: Element, x: float, y: float, count: str) -> None:
    _shape(parent, "circle", cx=x, cy=y, r=7.5, fill=_WAIT)
    size = 11 if len(count) < 2 else 9 if len(count) < 3 else 6
    _text(
        parent,
        x,
        y + size * 0.36,
        count,
        fill="white",
        text_anchor="middle",
        font_weight="bold",
        font_size=size,
    )


def _item(parent: Element, kind: str, label: str, lines: Iterable[Line | None]) -> Element:
    """Something that shows its source lines when the pointer rests on it."""
    item = SubElement(parent, "g", {"class": kind})
    quotes = [line.quote() for line in dict.fromkeys(lines) if line]
    SubElement(item, "title").text = "\n".join(map(_printable, (label, *quotes)))
    return item


def _shape(parent: Element, tag: str, **values: object) -> Element:
    texts = {name: f"{value:g}" if isinstance(value, float) else str(value) for name, value in values.items()}
    return SubElement(parent, tag, {name.replace("_", "-"): text for name, text in texts.items()})


def _text(parent: Element, x: float, y: float, text: str, fill: str = _INK, **style: object) -> None:
    if text:
        _shape(parent, "text", x=x, y=y, fill=fill, **style).text = _printable(text)


def _fitted(text: str, width: float) -> str:
    room = int(width / _LETTER)
    return text if len(text) <= room else text[: room - 1] + "…" if room > 3 else ""


def _printable(text: str) -> str:
    """XML has no way to write most control characters."""
    return "".join(c if c.isprintable() else " " for c in text)
