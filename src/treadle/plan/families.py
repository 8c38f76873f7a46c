"""Finds the planning of a target's family. Only that family's templates are imported."""

from __future__ import annotations

from treadle.plan.planning import Planning
from treadle.targets import families
from treadle.targets.target import Target


def planning_for(target: Target) -> Planning:
    planning = _PLANNINGS[target.family]()
    return planning.scalar if planning.scalar and target.most_lanes == 1 else planning


def _cpu() -> Planning:
    from treadle.plan.for_cpu import CPU

    return CPU


def _gpu() -> Planning:
    from treadle.plan.for_gpu import GPU

    return GPU


def _vector_engine() -> Planning:
    from treadle.plan.for_ve import VECTOR_ENGINE

    return VECTOR_ENGINE


_PLANNINGS = {
    families.CPU: _cpu,
    families.AMD: _gpu,
    families.NVIDIA: _gpu,
    families.VECTOR_ENGINE: _vector_engine,
}
