"""A plan as text, for people to read. Sizes are in bytes."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator

from treadle.ir.index import Index
from treadle.ir.sizes import spelled
from treadle.plan import steps as s


def show(plan: s.Plan) -> str:
    printer = _Printer()
    head = f"plan({printer.listed(plan.inputs)}), with {plan.weight_bytes} bytes of weights:"
    return "\n".join([head, *printer.body(plan.body, plan.region)]) + "\n"


class _Printer:
    def __init__(self) -> None:
        self._numbers: dict[str, dict[s.Buffer, int]] = defaultdict(dict)

    def name(self, item: s.Buffer | s.Place | Index) -> str:
        if isinstance(item, s.Place):
            base = self.name(item.buffer)
            return base if item.offset == 0 else f"{base} + {spelled(item.offset)}"
        if not isinstance(item, s.Buffer):
            return spelled(item)
        numbers = self._numbers[item.kind]
        number = numbers.setdefault(item, len(numbers))
        return item.kind if item is s.WEIGHTS else f"{item.kind}{number}"

    def listed(self, items: Iterable[s.Buffer | s.Place | Index]) -> str:
        return ", ".join(map(self.name, items))

    def body(self, body: s.Body, region: s.Region | None = None) -> list[str]:
        lines = list(self._region(region)) if region else []
        for step in body.steps:
            first, *rest = self._step(step)
            lines += f"{first}  # {step.source}" if step.source else first, *rest
        return [f"  {line}" for line in (*lines, f"give {self.listed(body.outputs)}")]

    def _region(self, region: s.Region) -> Iterator[str]:
        yield f"{self.name(region.scratch)}: {spelled(region.map.scratch)} bytes for each thread"
        lives = defaultdict(list)
        for each in region.map.tenants:
            lives[each.slot].append(f"{each.start}-{each.stop - 1}")
        for number, (slot, size) in enumerate(zip(region.slots, region.map.slots, strict=True)):
            use = f", live in launches {', '.join(lives[number])}" if number in lives else ""
            yield f"{self.name(slot)}: {spelled(size)} bytes{use}"

    def _step(self, step: s.Step) -> Iterator[str]:
        name, listed = self.name, self.listed
        match step:
            case s.Allocate(block):
                yield f"{name(block)} = allocate {name(block.size)} bytes"
            case s.Copy(block, original):
                yield f"{name(block)} = copy {name(block.size)} bytes of {name(original)}"
            case s.Grow(block, old):
                yield f"{name(block)} = grow {name(old)} to {name(block.size)} bytes"
            case s.Write(place, original, size):
                yield f"write {name(size)} bytes of {name(original)} to {name(place)}"
            case s.Commit(state, block):
                yield f"move {name(block)} to {name(state)}"
            case s.Free(block):
                yield f"free {name(block)}"
            case s.Launch(kernel, _, arguments, site):
                yield f"launch {site}: {kernel}({listed(arguments)})"
            case s.ReadSize(symbol, place):
                yield f"{symbol} = read {name(place)}"
            case s.Require(number, left, relation, right):
                sign = "==" if relation == "eq" else "<="
                yield f"check {number}: {name(left)} {sign} {name(right)}"
            case s.RefuseOverflow(number):
                yield f"check {number}: no size overflows"
            case s.If(condition, then, otherwise, results):
                yield f"{listed(results)} = if {name(condition)}, with room in {name(then.slot)}:"
                yield from self.body(then.body, then.region)
                yield f"else, with room in {name(otherwise.slot)}:"
                yield from self.body(otherwise.body, otherwise.region)
            case s.Loop(first, carried, body=body, results=results):
                yield f"{listed(results)} = loop over {listed(carried)}, first {listed(first)}:"
                yield from self.body(body)
