"""The page's drawings, as SVG."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence

from treadle.frozen import frozen
from treadle.ir.program import ArenaMap
from treadle.reports.html.facts import Launch, Roofs
from treadle.reports.html.markup import Markup, element, quantity

#: Makes a drawing the link to a launch's kernel, in that kernel's colour and with a tooltip.
Link = Callable[[int, Markup, str], Markup]

ROW_HEIGHT, _EDGES_WIDTH = 24, 64
_WIDTH, _HEIGHT = 440, 250
_LEFT, _RIGHT, _TOP, _BOTTOM = 62, _WIDTH - 20, 10, _HEIGHT - 38


@frozen
class _Axis:
    """Maps values to the pixels from `start` to `stop`."""

    ticks: Sequence[float]
    start: float
    stop: float
    scale: Callable[[float], float] = float

    def __call__(self, value: float) -> float:
        low, high = self.scale(self.ticks[0]), self.scale(self.ticks[-1])
        return self.start + (self.scale(value) - low) / (high - low) * (self.stop - self.start)


def _decades(values: Sequence[float], start: float, stop: float) -> _Axis:
    low, high = math.floor(math.log10(min(values))), math.floor(math.log10(max(values))) + 1
    return _Axis([10.0**power for power in range(low, high + 1)], start, stop, math.log10)


def _from_zero(most: int, start: float, stop: float) -> _Axis:
    steps = (digit * 10**power for power in range(20) for digit in (1, 2, 5))
    step = next(step for step in steps if 6 * step >= most)
    return _Axis(range(0, max(most, 1) + step, step), start, stop)


def _plot(x: _Axis, y: _Axis, x_title: str, y_unit: str, marks: list[Markup], name: str) -> Markup:
    def frame() -> Iterator[Markup]:
        for tick in x.ticks:
            yield element("path", d=f"M{x(tick):.1f} {_TOP}V{_BOTTOM}", class_="grid")
            yield element("text", f"{tick:g}", x=x(tick), y=_BOTTOM + 15, text_anchor="middle")
        for tick in y.ticks:
            yield element("path", d=f"M{_LEFT} {y(tick):.1f}H{_RIGHT}", class_="grid")
            label = quantity(tick, y_unit)
            yield element("text", label, x=_LEFT - 6, y=y(tick) + 4, text_anchor="end")
        yield element("text", x_title, x=(_LEFT + _RIGHT) / 2, y=_HEIGHT - 4, text_anchor="middle")

    box = f"0 0 {_WIDTH} {_HEIGHT}"
    return element("svg", frame(), marks, viewBox=box, class_="plot", aria_label=name)


def roofline(launches: Sequence[Launch], roofs: Roofs | None, link: Link) -> Markup | None:
    """Without times, the height of a launch is its work and not its rate."""
    is_timed = any(each.seconds for each in launches)
    points = {
        number: (each.flops / each.traffic, each.flops / (each.seconds or 1))
        for number, each in enumerate(launches)
        if each.flops and each.traffic and (each.seconds or not is_timed)
    }
    if not points:
        return None
    corner = (
        [(roofs.flops_per_second / roofs.bytes_per_second, roofs.flops_per_second)] if roofs else []
    )
    across, up = zip(*points.values(), *corner, strict=True)
    x = _decades(across, _LEFT, _RIGHT)
    foot = [x.ticks[0] * roofs.bytes_per_second] if roofs else []
    y = _decades([*up, *foot], _BOTTOM, _TOP)
    marks = []
    for ridge, peak in corner:
        line = f"M{_LEFT} {y(foot[0]):.1f}L{x(ridge):.1f} {y(peak):.1f}H{_RIGHT}"
        marks.append(element("path", d=line, class_="roof"))
    longest = max(each.seconds for each in launches) or 1
    unit = "FLOP/s" if is_timed else "FLOP"
    for number in sorted(points, key=lambda number: -launches[number].seconds):
        intensity, height = points[number]
        radius = 3 + 5 * math.sqrt(launches[number].seconds / longest)
        dot = element("circle", cx=x(intensity), cy=y(height), r=radius, class_="mark")
        marks.append(link(number, dot, f"{quantity(height, unit)} at {intensity:.3g} FLOP/byte"))
    return _plot(x, y, "operations per byte of operands and results", "", marks, "Roofline plot")


def arena(plan: ArenaMap[int], launches: int, link: Link) -> Markup | None:
    """A box for each tensor: the launches that it lives through, and its place in the arena."""
    tenants = [each for each in plan.tenants if each.size and each.start < each.stop]
    if not tenants:
        return None
    x, y = _from_zero(launches, _LEFT, _RIGHT), _from_zero(sum(plan.slots), _BOTTOM, _TOP)
    marks = []
    for each in tenants:
        offset = sum(plan.slots[: each.slot])
        left, top = x(each.start), y(offset + each.size)
        width, height = x(each.stop) - left, max(y(offset) - top, 1)
        box = element("rect", x=left, y=top, width=width, height=height, class_="mark")
        marks.append(link(each.start, box, quantity(each.size, "B")))
    marks.append(element("path", d=f"M{_LEFT} {y(sum(plan.slots)):.1f}H{_RIGHT}", class_="roof"))
    return _plot(x, y, "launches so far", "B", marks, "The arena over time")


def edges(launches: Sequence[Launch], link: Link) -> Markup:
    """A dot for each row of the list of launches, and an arc for each tensor that it reads."""
    x = _EDGES_WIDTH - 10
    middles = [(number + 0.5) * ROW_HEIGHT for number in range(len(launches))]
    arcs = []
    for number, launch in enumerate(launches):
        for earlier in launch.reads:
            bend = x - 68 * (1 - 0.8 ** (number - earlier - 1))
            top, bottom = middles[earlier], middles[number]
            curve = f"M{x} {top}C{bend:.0f} {top} {bend:.0f} {bottom} {x} {bottom}"
            arcs.append(element("path", d=curve, class_="edge"))
    dots = [
        link(number, element("circle", cx=x, cy=y, r=5, class_="mark"), launches[number].result)
        for number, y in enumerate(middles)
    ]
    return element("svg", arcs, dots, width=_EDGES_WIDTH, height=len(launches) * ROW_HEIGHT)
