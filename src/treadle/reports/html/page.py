"""One page with no script, which fetches nothing. A link to a kernel shows that kernel's code."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator
from importlib.resources import files

from treadle.data.shapes import format_shape
from treadle.reports.html import charts
from treadle.reports.html.facts import Facts, Launch
from treadle.reports.html.markup import Markup, element, quantity

_HEAD = Markup(
    '<meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">'
    '<meta http-equiv="Content-Security-Policy" '
    "content=\"default-src 'none'; style-src 'unsafe-inline'\">"
)
#: The style sheet's `.kind0` and so on. The last is for all other kinds.
_COLOURS = 7


def render(facts: Facts) -> str:
    style = Markup(files(__package__).joinpath("style.css").read_text("utf-8"))
    head = element("head", _HEAD, element("title", facts.name), element("style", style))
    body = element("body", _Page(facts).parts())
    return f"<!doctype html>\n{element('html', head, body, lang='en')}\n"


def _kind(kernel: str) -> str:
    match = re.match(r"generic|[a-z]+", kernel)
    return match[0] if match else kernel


def _card(name: str, title: str, note: str, content: Markup | None, absent: str) -> Markup:
    shown = content or element("p", absent, class_="absent")
    caption = element("p", note, class_="note")
    return element("section", element("h2", title), caption, shown, id=name)


class _Page:
    def __init__(self, facts: Facts) -> None:
        self._facts = facts
        launches: dict[str, list[Launch]] = defaultdict(list)
        for launch in facts.launches:
            launches[launch.kernel].append(launch)
        #: The costliest first.
        self._kernels = dict(sorted(launches.items(), key=lambda pair: -self._cost(pair[1])))
        self._anchors = {name: f"k{number}" for number, name in enumerate(self._kernels)}
        self._kinds = list(dict.fromkeys(map(_kind, self._kernels)))[: _COLOURS - 1]

    def parts(self) -> Iterator[Markup]:
        yield self._header()
        cards = self._graph(), self._times(), self._roofline(), self._arena()
        yield element("main", cards)
        yield element("div", map(self._code, self._kernels), id="code")

    def _cost(self, launches: list[Launch]) -> float:
        return sum(each.seconds if self._facts.place else each.flops for each in launches)

    def _show_cost(self, launches: list[Launch]) -> str:
        return quantity(self._cost(launches), "s" if self._facts.place else "FLOP")

    def _colour(self, kernel: str) -> str:
        kind = _kind(kernel)
        return f"kind{self._kinds.index(kind) if kind in self._kinds else _COLOURS - 1}"

    def _link(self, number: int, mark: Markup, detail: str) -> Markup:
        launch = self._facts.launches[number]
        tip = element("title", f"{launch.kernel}: {detail}\n{', '.join(launch.sources)}")
        href = f"#{self._anchors[launch.kernel]}"
        return element("a", tip, mark, href=href, class_=self._colour(launch.kernel))

    def _header(self) -> Markup:
        facts, summary = self._facts, self._facts.summary
        inputs, outputs = (
            ", ".join(f"{x['name']} {format_shape(x['shape'])}" for x in summary[side])
            for side in ("inputs", "outputs")
        )
        sizes = "".join(f", {name}={size}" for name, size in summary["memory"]["sizes"].items())
        about = f"{inputs} → {outputs}{sizes} · for {summary['target']}, {summary['math']} math"
        figures = {
            facts.place: self._show_cost(facts.launches),
            "of work": quantity(sum(each.flops for each in facts.launches), "FLOP"),
            f"launches, for {sum(summary['operators'].values())} nodes": str(len(facts.launches)),
            "of weights": quantity(summary["weight_bytes"], "B"),
            "of arena" * bool(facts.arena): quantity(summary["memory"]["arena_bytes"] or 0, "B"),
        }
        tiles = (element("li", element("b", x), label) for label, x in figures.items() if label)
        title = element("div", element("h1", facts.name), element("p", about, class_="note"))
        return element("header", title, element("ul", tiles))

    def _graph(self) -> Markup:
        launches = self._facts.launches
        rows = (
            element(
                "a",
                element("b", launch.kernel),
                element("span", " + ".join(launch.sources), class_="nodes"),
                element("span", launch.result, class_="note"),
                href=f"#{self._anchors[launch.kernel]}",
                title=", ".join(launch.sources),
                class_="row",
            )
            for launch in launches
        )
        content = element("div", charts.edges(launches, self._link), element("div", rows))
        note = "Each launch, with the nodes that it fuses. A line is a tensor that it reads."
        shown = element("div", content, class_="scroll") if launches else None
        return _card("graph", "Fused graph", note, shown, "The model launches no kernel.")

    def _times(self) -> Markup:
        total = self._cost(self._facts.launches)
        most = max(map(self._cost, self._kernels.values()), default=0)

        def row(name: str, launches: list[Launch]) -> Markup:
            cost = self._cost(launches)
            bar = element("i", style=f"width:{cost / (most or 1):.1%}")
            return element(
                "a",
                element("b", name),
                element("span", f"\N{MULTIPLICATION SIGN}{len(launches)}", class_="note"),
                element("span", bar),
                element("span", self._show_cost(launches), class_="number"),
                element("span", f"{cost / (total or 1):.0%}", class_="number note"),
                href=f"#{self._anchors[name]}",
                class_=f"row {self._colour(name)}",
            )

        rows = [row(name, launches) for name, launches in self._kernels.items()]
        title = "Time per kernel"
        note = f"Measured {self._facts.place}. Choose one to see its code."
        if not self._facts.place:
            title, note = "Work per kernel", "The model was not run here, so there are no times."
        shown = element("div", rows, class_="scroll") if rows else None
        return _card("times", title, note, shown, "The model launches no kernel.")

    def _roofline(self) -> Markup:
        roofs = self._facts.roofs
        note = "FLOP/s of each launch" if self._facts.place else "FLOP of each launch"
        if roofs:
            peak = quantity(roofs.flops_per_second, "FLOP/s")
            bandwidth = quantity(roofs.bytes_per_second, "B/s")
            note += f", with measured roofs of {peak} and {bandwidth}."
        else:
            note += ". Roofs are measured only on a CPU that runs the model."
        plot = charts.roofline(self._facts.launches, roofs, self._link)
        absent = "No launch has a known count of operations."
        return _card("roofline", "Roofline", note, plot, absent)

    def _arena(self) -> Markup:
        arena, launches = self._facts.arena, len(self._facts.launches)
        plot = charts.arena(arena, launches, self._link) if arena else None
        note = "Each box is a tensor, from its making to its last use."
        absent = "No tensor lives in the arena." if arena else "This artifact has no map of it."
        return _card("arena", "Arena over time", note, plot, absent)

    def _code(self, kernel: str) -> Markup:
        launches = self._kernels[kernel]
        nodes = "; ".join(", ".join(launch.sources) for launch in launches)
        absent = "An artifact holds no listings. Inspect its model to see them."
        panes = [element("p", absent, class_="absent")]
        if kernel in self._facts.code:
            texts = zip(("Loop IR", "Assembly"), self._facts.code[kernel], strict=True)
            panes = [element("div", element("h3", x), element("pre", text)) for x, text in texts]
        return element(
            "section",
            element("h2", kernel),
            element("p", f"{self._show_cost(launches)} for {nodes}", class_="note"),
            element("div", panes, class_="panes"),
            id=self._anchors[kernel],
        )
