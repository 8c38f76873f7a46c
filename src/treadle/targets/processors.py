"""The table of processors and of their instruction-set features.

Only features that Treadle's code can use are listed. An artifact demands its target's features
of the machine that runs it, and must not be refused for the lack of one such as `aes`.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

from treadle.frozen import frozen
from treadle.targets.target import Target


@frozen
class Feature:
    #: Its name in /proc/cpuinfo.
    flag: str
    #: The features that LLVM turns on with it.
    implies: tuple[str, ...] = ()


@frozen
class Processor:
    features: tuple[str, ...]
    l1_kib: int
    l2_kib: int


class VectorUnit(NamedTuple):
    size_bytes: int
    registers: int
    has_fma: bool
    most_lanes: int = Target.most_lanes
    lane_bytes: int = Target.lane_bytes


@frozen
class Toolchain:
    """How an architecture's code is made and linked, and how it calls Linux."""

    #: LLVM's name for a processor that brings no features of its own.
    llvm_cpu: str
    elf_machine: int
    #: The C compiler that links for it.
    driver: str
    futex_call: int
    #: LLVM's name for the calling convention, where there is a choice, and its mark in ELF.
    abi: str = ""
    elf_flags: int = 0
    lld_can_link: bool = True
    #: If not, every page is huge, up to 64 MiB.
    has_small_pages: bool = True
    #: What the driver needs for `-libs=cblas`.
    blas_flags: tuple[str, ...] = ("-lopenblas",)


@frozen
class Architecture:
    name: str
    triple: str
    #: The processor with only the features that every one has.
    baseline: str
    features: Mapping[str, Feature]
    processors: Mapping[str, Processor]
    #: Other names that `-mattr` takes, and the features above that each one stands for.
    aliases: Mapping[str, tuple[str, ...]]
    vector_unit: Callable[[frozenset[str]], VectorUnit]
    #: The feature that brings instructions for `floor` and its like, if any does.
    rounding_feature: str | None
    toolchain: Toolchain
    #: The line of /proc/cpuinfo that lists the features' flags, if one does.
    features_line: str | None = None
    #: Of a card, which is the same whatever its host is.
    cores: int | None = None

    def with_implied(self, names: Iterable[str]) -> frozenset[str]:
        return frozenset().union(
            *[self.with_implied(self.features[name].implies) | {name} for name in names]
        )

    def usable(self, names: frozenset[str]) -> frozenset[str]:
        """Those of `names` whose implied features are among them too."""
        return frozenset(name for name in names if self.with_implied([name]) <= names)

    def target(
        self, name: str, cpu: str, features: frozenset[str], l1_bytes: int, l2_bytes: int
    ) -> Target:
        unit = self.vector_unit(features)
        return Target(
            name=name,
            triple=self.triple,
            cpu=cpu,
            features=features,
            vector_bytes=unit.size_bytes,
            vector_registers=unit.registers,
            has_fma=unit.has_fma,
            most_lanes=unit.most_lanes,
            lane_bytes=unit.lane_bytes,
            cores=self.cores,
            l1_bytes=l1_bytes,
            l2_bytes=l2_bytes,
        )


def _x86_unit(features: frozenset[str]) -> VectorUnit:
    if "avx512f" in features:
        return VectorUnit(64, 32, has_fma=True)
    return VectorUnit(32 if "avx" in features else 16, 16, "fma" in features)


_V2 = ("sse4.2", "popcnt")
_V3 = (*_V2, "avx2", "fma", "f16c", "bmi", "bmi2", "lzcnt", "movbe")
_V4 = (*_V3, "avx512bw", "avx512cd", "avx512dq", "avx512vl")
_ICE_LAKE = (*_V4, "avx512vnni", "avx512vbmi", "avx512vbmi2")
_SAPPHIRE_RAPIDS = (*_ICE_LAKE, "avx512bf16", "avx512fp16", "avxvnni")

X86_64 = Architecture(
    name="x86-64",
    triple="x86_64-unknown-linux-gnu",
    baseline="x86-64",
    features={
        "sse2": Feature("sse2"),
        "sse3": Feature("pni", ("sse2",)),
        "ssse3": Feature("ssse3", ("sse3",)),
        "sse4.1": Feature("sse4_1", ("ssse3",)),
        "sse4.2": Feature("sse4_2", ("sse4.1",)),
        "popcnt": Feature("popcnt"),
        "lzcnt": Feature("abm"),
        "movbe": Feature("movbe"),
        "bmi": Feature("bmi1"),
        "bmi2": Feature("bmi2"),
        "avx": Feature("avx", ("sse4.2",)),
        "f16c": Feature("f16c", ("avx",)),
        "fma": Feature("fma", ("avx",)),
        "avx2": Feature("avx2", ("avx",)),
        "avxvnni": Feature("avx_vnni", ("avx2",)),
        "avx512f": Feature("avx512f", ("avx2", "f16c", "fma")),
        "avx512bw": Feature("avx512bw", ("avx512f",)),
        "avx512cd": Feature("avx512cd", ("avx512f",)),
        "avx512dq": Feature("avx512dq", ("avx512f",)),
        "avx512vl": Feature("avx512vl", ("avx512f",)),
        "avx512vnni": Feature("avx512_vnni", ("avx512f",)),
        "avx512vbmi": Feature("avx512vbmi", ("avx512bw",)),
        "avx512vbmi2": Feature("avx512_vbmi2", ("avx512bw",)),
        "avx512bf16": Feature("avx512_bf16", ("avx512bw",)),
        "avx512fp16": Feature("avx512_fp16", ("avx512bw",)),
    },
    processors={
        "x86-64": Processor(("sse2",), 32, 256),
        "x86-64-v2": Processor(_V2, 32, 256),
        "x86-64-v3": Processor(_V3, 32, 512),
        "x86-64-v4": Processor(_V4, 32, 1024),
        "nehalem": Processor(_V2, 32, 256),
        "westmere": Processor(_V2, 32, 256),
        "sandybridge": Processor((*_V2, "avx"), 32, 256),
        "ivybridge": Processor((*_V2, "f16c"), 32, 256),
        "core-avx2": Processor(_V3, 32, 256),
        "haswell": Processor(_V3, 32, 256),
        "broadwell": Processor(_V3, 32, 256),
        "skylake": Processor(_V3, 32, 256),
        "alderlake": Processor((*_V3, "avxvnni"), 48, 1280),
        "raptorlake": Processor((*_V3, "avxvnni"), 48, 2048),
        "meteorlake": Processor((*_V3, "avxvnni"), 48, 2048),
        "skylake-avx512": Processor(_V4, 32, 1024),
        "cascadelake": Processor((*_V4, "avx512vnni"), 32, 1024),
        "cooperlake": Processor((*_V4, "avx512vnni", "avx512bf16"), 32, 1024),
        "icelake-client": Processor(_ICE_LAKE, 48, 512),
        "icelake-server": Processor(_ICE_LAKE, 48, 1280),
        "tigerlake": Processor(_ICE_LAKE, 48, 1280),
        "sapphirerapids": Processor(_SAPPHIRE_RAPIDS, 48, 2048),
        "emeraldrapids": Processor(_SAPPHIRE_RAPIDS, 48, 2048),
        "graniterapids": Processor(_SAPPHIRE_RAPIDS, 48, 2048),
        "znver1": Processor(_V3, 32, 512),
        "znver2": Processor(_V3, 32, 512),
        "znver3": Processor(_V3, 32, 512),
        "znver4": Processor((*_ICE_LAKE, "avx512bf16"), 32, 1024),
        "znver5": Processor((*_ICE_LAKE, "avx512bf16", "avxvnni"), 48, 1024),
    },
    aliases=dict.fromkeys(("aes", "cx16", "pclmul", "rtm", "sha", "sse", "xsave"), ()),
    vector_unit=_x86_unit,
    rounding_feature="sse4.1",
    features_line="flags",
    toolchain=Toolchain("x86-64", elf_machine=62, driver="x86_64-linux-gnu-gcc", futex_call=202),
)

_ARMV8_2 = ("neon", "lse", "fullfp16", "dotprod")
_ARMV8_6 = (*_ARMV8_2, "bf16", "i8mm")

AARCH64 = Architecture(
    name="aarch64",
    triple="aarch64-unknown-linux-gnu",
    baseline="generic",
    features={
        "fp-armv8": Feature("fp"),
        "neon": Feature("asimd", ("fp-armv8",)),
        "lse": Feature("atomics"),
        "fullfp16": Feature("asimdhp", ("fp-armv8",)),
        "dotprod": Feature("asimddp", ("neon",)),
        "bf16": Feature("bf16", ("neon",)),
        "i8mm": Feature("i8mm", ("neon",)),
    },
    processors={
        "generic": Processor(("neon",), 32, 512),
        "cortex-a53": Processor(("neon",), 32, 128),
        "cortex-a55": Processor(_ARMV8_2, 32, 128),
        "cortex-a57": Processor(("neon",), 32, 512),
        "cortex-a72": Processor(("neon",), 32, 256),
        "cortex-a76": Processor(_ARMV8_2, 64, 512),
        "cortex-a78": Processor(_ARMV8_2, 64, 512),
        "cortex-x1": Processor(_ARMV8_2, 64, 1024),
        "neoverse-n1": Processor(_ARMV8_2, 64, 1024),
        "neoverse-n2": Processor(_ARMV8_6, 64, 1024),
        "neoverse-v1": Processor(_ARMV8_6, 64, 1024),
        "neoverse-v2": Processor(_ARMV8_6, 64, 1024),
        "ampere1": Processor(_ARMV8_6, 64, 2048),
        "apple-m1": Processor(_ARMV8_2, 128, 3072),
        "apple-m2": Processor(_ARMV8_6, 128, 4096),
    },
    aliases={
        **dict.fromkeys(("aes", "crc", "crypto", "sha2", "v8a"), ()),
        **dict.fromkeys(("v8.1a", "v8.2a", "v8.3a"), ("lse",)),
        **dict.fromkeys(("v8.4a", "v8.5a"), ("lse", "dotprod")),
        "v8.6a": ("lse", "dotprod", "bf16", "i8mm"),
    },
    vector_unit=lambda features: VectorUnit(16, 32, has_fma=True),
    rounding_feature="neon",
    features_line="Features",
    toolchain=Toolchain("generic", elf_machine=183, driver="aarch64-linux-gnu-gcc", futex_call=98),
)


def _riscv_unit(features: frozenset[str]) -> VectorUnit:
    """A vector is a pair of registers, so that an instruction does more for its issue slot."""
    if "v" not in features:
        return VectorUnit(16, 8, has_fma=True, most_lanes=1)
    bits = 512 if "zvl512b" in features else 256 if "zvl256b" in features else 128
    return VectorUnit(2 * bits // 8, 16, has_fma=True)


_RV64GC = ("m", "a", "d", "c")
_RVA22_V = (*_RV64GC, "zba", "zbb", "v")

RISCV64 = Architecture(
    name="riscv64",
    triple="riscv64-unknown-linux-gnu",
    baseline="generic-rv64",
    features={
        **{name: Feature(name) for name in ("m", "a", "f", "c", "zba", "zbb")},
        "d": Feature("d", ("f",)),
        "v": Feature("v", ("d",)),
        "zvl256b": Feature("zvl256b", ("v",)),
        "zvl512b": Feature("zvl512b", ("zvl256b",)),
    },
    processors={
        "generic-rv64": Processor(_RV64GC, 32, 512),
        "sifive-u74": Processor(_RV64GC, 32, 512),
        "sifive-p670": Processor(_RVA22_V, 64, 256),
        "sifive-x280": Processor((*_RVA22_V, "zvl512b"), 32, 256),
        "spacemit-x60": Processor((*_RVA22_V, "zvl256b"), 32, 128),
    },
    aliases={"64bit": (), "zicsr": (), "zifencei": (), "zvl128b": ("v",)},
    vector_unit=_riscv_unit,
    rounding_feature="d",
    toolchain=Toolchain(
        "generic-rv64",
        elf_machine=243,
        driver="riscv64-linux-gnu-gcc",
        futex_call=98,
        abi="lp64d",
        elf_flags=0x5,  # compressed instructions, and doubles in registers
    ),
)

VE = Architecture(
    name="ve",
    triple="ve-unknown-linux-gnu",
    baseline="generic",
    features={"vpu": Feature("vpu")},
    processors={"generic": Processor(("vpu",), 32, 256)},
    aliases={},
    vector_unit=lambda features: VectorUnit(2048, 64, has_fma=True, most_lanes=256, lane_bytes=8),
    rounding_feature=None,
    cores=8,
    toolchain=Toolchain(
        "generic",
        elf_machine=251,
        driver="ncc",
        futex_call=202,
        lld_can_link=False,
        has_small_pages=False,
        blas_flags=("-lcblas", "-lblas_sequential"),
    ),
)

#: The Vector Engine's `(sums, scalars, factors)`: in each u64 lane, two f32 multiply-adds. Its
#: vector length is left for legalization to add.
PACKED_MULTIPLY_ADD = "llvm.ve.vl.pvfmad.vvsvl"

#: By the first part of a triple, which is also what `uname -m` prints.
ARCHITECTURES = {"x86_64": X86_64, "aarch64": AARCH64, "riscv64": RISCV64, "ve": VE}


def architecture_of(target: Target) -> Architecture:
    return ARCHITECTURES[target.triple.partition("-")[0]]
