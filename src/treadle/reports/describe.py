"""What is in an artifact, as JSON data."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from treadle.artifact import Artifact, Manifest, formula
from treadle.data.calls import signature
from treadle.ir.interface import Interface, Port
from treadle.ir.program import ArenaMap, Tenant, TensorInfo
from treadle.reports.resources import resources_of
from treadle.system.threads import map_on_threads


def describe(artifact: Artifact, sizes: Mapping[str, int]) -> dict[str, Any]:
    """`sizes` has the inputs' named dimensions, on which the memory depends. The state's are 1."""
    manifest = artifact.manifest
    interface = manifest.interface or Interface((), ())
    sizes = {n: 1 for info in manifest.state for n in info.shape if isinstance(n, str)} | {**sizes}
    launches = Counter(site.kernel for site in manifest.sites)
    kernels: dict[str, dict[str, Any]] = {
        name: {"name": name, "launches": launches[name], "sources": []}
        for name in (*launches, *(kernel.name for kernel in manifest.kernels))
    }
    for site in manifest.sites:
        kernels[site.kernel]["sources"] += site.sources
    # Each may wait for ptxas.
    used = map_on_threads(partial(resources_of, target=manifest.target), artifact.kernels)
    for kernel, resources in zip(manifest.kernels, used, strict=True):
        kernels[kernel.name] |= {"code": kernel.code, "threads": kernel.workgroup}
        kernels[kernel.name] |= vars(resources)
    return {
        "target": manifest.target.name,
        "math": manifest.math,
        "weight_bytes": manifest.weight_bytes,
        "inputs": _tensors(manifest.inputs, interface.inputs),
        "outputs": _tensors(manifest.outputs, interface.outputs),
        "states": _tensors(manifest.state),
        "functions": list(map(signature, manifest.functions)),
        "operators": dict(manifest.operators),
        "kernels": list(kernels.values()),
        "memory": _memory(manifest, sizes),
    }


def arena_for(manifest: Manifest, sizes: Mapping[str, int]) -> ArenaMap[int] | None:
    if not (arena := manifest.arena):
        return None
    size = partial(formula.evaluate, sizes=manifest.all_sizes(sizes))
    tenants = tuple(Tenant(x.slot, size(x.size), x.start, x.stop) for x in arena.tenants)
    return ArenaMap(size(arena.scratch), tuple(map(size, arena.slots)), tenants)


def _memory(manifest: Manifest, sizes: Mapping[str, int]) -> dict[str, Any]:
    """An older artifact has no map of its arena."""
    arena = arena_for(manifest, sizes)
    tenants = arena.tenants if arena else ()
    live = (sum(x.size for x in tenants if x.start <= each.start < x.stop) for each in tenants)
    return {
        "sizes": dict(sizes),
        "arena_bytes": sum(arena.slots) if arena else None,
        "most_live_bytes": max(live, default=0) if arena else None,
        "scratch_bytes_per_thread": arena.scratch if arena else None,
    }


def _tensors(infos: Sequence[TensorInfo], ports: Sequence[Port] = ()) -> list[dict[str, Any]]:
    """With the type of elements that a caller has, where compiled code has codes for them."""
    elements = {port.name: port.element for port in ports}
    return [
        {"name": x.name, "dtype": elements.get(x.name, x.dtype.value), "shape": list(x.shape)}
        for x in infos
    ]
