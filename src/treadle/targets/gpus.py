"""The table of GPUs."""

from __future__ import annotations

from dataclasses import replace

from treadle.errors import TargetError
from treadle.frozen import frozen
from treadle.targets.target import Gpu, Target

TRIPLES = {"amd": "amdgcn-amd-amdhsa", "nvidia": "nvptx64-nvidia-cuda"}


@frozen
class Processor:
    """What the waves on one compute unit or streaming multiprocessor share."""

    simds: int
    #: Of one SIMD: the most waves, and the 32-bit registers that each lane has for them all.
    waves: int
    registers: int
    #: A wave gets registers in multiples of this.
    granule: int
    shared_kib: int


@frozen
class Chip:
    gpu: Gpu
    processor: Processor
    l1_kib: int
    l2_kib: int
    line_bytes: int
    #: What a target id may turn on or off.
    settings: tuple[str, ...] = ()
    #: Part of a processor, so that a card beside it is the better choice.
    is_integrated: bool = False


def _amd(wave_size: int, compute_units: int, registers: int = 256, shared_kib: int = 64) -> Gpu:
    return Gpu("amd", wave_size, shared_kib << 10, 1024, registers, compute_units)


def _nvidia(compute_units: int, shared_kib: int) -> Gpu:
    return Gpu("nvidia", 32, shared_kib << 10, 1024, 255, compute_units)


_GCN = Processor(4, 10, 256, 4, 64)
_CDNA2 = Processor(4, 8, 512, 8, 64)
_RDNA = Processor(4, 16, 1024, 16, 128)
_LARGE_RDNA = Processor(4, 16, 1536, 24, 128)
_BOTH = ("sramecc", "xnack")
#: Not gfx10, where a wave of 64 cannot exchange values between its halves.
_WAVE64 = ("wavefrontsize64",)

CHIPS = {
    "gfx803": Chip(_amd(64, 36), _GCN, 16, 2048, 64),
    "gfx900": Chip(_amd(64, 64), _GCN, 16, 4096, 64, ("xnack",)),
    "gfx906": Chip(_amd(64, 60), _GCN, 16, 4096, 64, _BOTH),
    "gfx908": Chip(_amd(64, 120), _GCN, 16, 8192, 64, _BOTH),
    "gfx90a": Chip(_amd(64, 104, registers=512), _CDNA2, 16, 8192, 64, _BOTH),
    "gfx942": Chip(_amd(64, 304, registers=512), _CDNA2, 32, 4096, 128, _BOTH),
    "gfx950": Chip(_amd(64, 256, 512, 160), Processor(4, 8, 512, 8, 160), 32, 4096, 128, _BOTH),
    "gfx1010": Chip(_amd(32, 40), Processor(4, 20, 1024, 8, 128), 16, 4096, 128, ("xnack",)),
    "gfx1030": Chip(_amd(32, 80), _RDNA, 16, 4096, 128),
    "gfx1031": Chip(_amd(32, 40), _RDNA, 16, 3072, 128),
    "gfx1032": Chip(_amd(32, 32), _RDNA, 16, 2048, 128),
    "gfx1033": Chip(_amd(32, 8), _RDNA, 16, 1024, 128, is_integrated=True),
    "gfx1034": Chip(_amd(32, 16), _RDNA, 16, 1024, 128),
    "gfx1035": Chip(_amd(32, 12), _RDNA, 16, 2048, 128, is_integrated=True),
    "gfx1036": Chip(_amd(32, 2), _RDNA, 16, 256, 128, is_integrated=True),
    "gfx1100": Chip(_amd(32, 96), _LARGE_RDNA, 32, 6144, 128, _WAVE64),
    "gfx1101": Chip(_amd(32, 60), _LARGE_RDNA, 32, 4096, 128, _WAVE64),
    "gfx1102": Chip(_amd(32, 32), _RDNA, 32, 2048, 128, _WAVE64),
    "gfx1103": Chip(_amd(32, 12), _RDNA, 32, 2048, 128, _WAVE64, is_integrated=True),
    "gfx1150": Chip(_amd(32, 16), _RDNA, 32, 2048, 128, _WAVE64, is_integrated=True),
    "gfx1151": Chip(_amd(32, 40), _LARGE_RDNA, 32, 2048, 128, _WAVE64, is_integrated=True),
    "gfx1200": Chip(_amd(32, 32), _LARGE_RDNA, 32, 4096, 128, _WAVE64),
    "gfx1201": Chip(_amd(32, 64), _LARGE_RDNA, 32, 8192, 128, _WAVE64),
    "sm_75": Chip(_nvidia(40, 64), Processor(4, 8, 512, 8, 64), 64, 4096, 128),
    "sm_80": Chip(_nvidia(108, 163), Processor(4, 16, 512, 8, 164), 192, 40960, 128),
    "sm_86": Chip(_nvidia(84, 99), Processor(4, 12, 512, 8, 100), 128, 6144, 128),
    "sm_87": Chip(_nvidia(16, 163), Processor(4, 12, 512, 8, 164), 192, 4096, 128),
    "sm_89": Chip(_nvidia(128, 99), Processor(4, 12, 512, 8, 100), 128, 73728, 128),
    "sm_90": Chip(_nvidia(132, 227), Processor(4, 16, 512, 8, 228), 256, 51200, 128),
    "sm_100": Chip(_nvidia(148, 227), Processor(4, 16, 512, 8, 228), 256, 129024, 128),
    "sm_103": Chip(_nvidia(148, 227), Processor(4, 16, 512, 8, 228), 256, 129024, 128),
    "sm_110": Chip(_nvidia(20, 227), Processor(4, 12, 512, 8, 228), 256, 32768, 128),
    "sm_120": Chip(_nvidia(170, 99), Processor(4, 12, 512, 8, 100), 128, 98304, 128),
    "sm_121": Chip(_nvidia(48, 99), Processor(4, 12, 512, 8, 100), 128, 24576, 128),
}


def chips_of(vendor: str) -> list[str]:
    return [name for name, chip in CHIPS.items() if chip.gpu.vendor == vendor]


def target(target_id: str) -> Target:
    """A chip of the table, with any settings: "gfx906" or "gfx906:sramecc+:xnack-"."""
    from treadle.targets.matrix import instructions_of  # Loading an artifact needs no loop IR.

    name, *settings = target_id.split(":")
    chip = CHIPS[name]
    allowed = [each + sign for each in chip.settings for sign in "+-"]
    for setting in settings:
        if setting not in allowed:
            remedy = f"Choose from {', '.join(allowed)}." if allowed else f"Write just {name}."
            raise TargetError(f"{name} has no setting {setting!r}. {remedy}")
    if len({setting[:-1] for setting in settings}) < len(settings):
        raise TargetError(f"the target {target_id!r} gives a setting twice. Give it once.")
    wave_size = 64 if "wavefrontsize64+" in settings else chip.gpu.wave_size
    matrix = instructions_of(name, wave_size)
    return Target(
        name=":".join([name, *sorted(settings)]),
        triple=TRIPLES[chip.gpu.vendor],
        cpu=name,
        features=frozenset(settings),
        # A thread computes on scalars, and loads or stores up to this much at once.
        vector_bytes=16,
        vector_registers=chip.gpu.registers // 4,
        has_fma=True,
        l1_bytes=chip.l1_kib << 10,
        l2_bytes=chip.l2_kib << 10,
        line_bytes=chip.line_bytes,
        gpu=replace(chip.gpu, wave_size=wave_size, matrix_instructions=matrix),
    )
