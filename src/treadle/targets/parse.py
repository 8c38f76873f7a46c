"""Target strings: Treadle's short names, and TVM's `llvm -mcpu=...`, `rocm` and `cuda`."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from dataclasses import replace

from treadle.errors import TargetError
from treadle.targets import gpus, host, installed
from treadle.targets.processors import AARCH64, ARCHITECTURES, RISCV64, VE, X86_64, Architecture
from treadle.targets.target import Target

#: The architecture, the processor, and any further features.
_SHORT_NAMES: dict[str, tuple[Architecture, str, *tuple[str, ...]]] = {
    "x86-64-v2": (X86_64, "x86-64-v2"),
    "x86-64-v3": (X86_64, "x86-64-v3"),
    "x86-64-v4": (X86_64, "x86-64-v4"),
    "aarch64": (AARCH64, "generic"),
    "riscv64": (RISCV64, "generic-rv64", "v"),
    "ve": (VE, "generic"),
}
_OPTIONS = ("-mtriple", "-mcpu", "-mattr", "-mabi", "-libs")
#: In TVM these choose among schedules and tuning logs. They say nothing about the instructions.
_LABELS = ("-device", "-keys", "-model")
#: TVM's name for a kind of GPU: its vendor, and the options that name the chip.
_GPU_KINDS = {
    "rocm": ("amd", ("-mcpu", "-arch")),
    "cuda": ("nvidia", ("-arch", "-mcpu")),
    "nvptx": ("nvidia", ("-mcpu", "-arch")),
}


def list_targets() -> tuple[Target, ...]:
    """The targets that have a short name, the host first."""
    return tuple(map(parse_target, ("cpu", *_SHORT_NAMES, *gpus.CHIPS)))


def host_target() -> Target:
    """For the code that drives a GPU, which any machine of this one's architecture can run."""
    family = host.architecture()
    return _from_table(family.name, family, family.baseline)


def parse_target(text: str) -> Target:
    if not isinstance(text, str) or not text.strip():
        raise TargetError(f"a target is a name such as 'cpu' or 'x86-64-v3', not {text!r}.")
    kind, *words = text.split()
    if kind in _GPU_KINDS:
        return _from_gpu_options(kind, words)
    if kind.startswith(("gfx", "sm_")):
        if words:
            raise TargetError(f"the target {kind!r} takes no options, but got {words[0]!r}.")
        return _from_chip(kind, gpus.CHIPS)
    if kind == "llvm":
        return _from_options(" ".join([kind, *words]), words) if words else host.target()
    if kind != "cpu" and kind not in _SHORT_NAMES:
        if any(kind in family.processors for family in ARCHITECTURES.values()):
            raise TargetError(f"{kind!r} is a processor, not a target. Write 'llvm -mcpu={kind}'.")
        raise _unknown("target", kind, ["cpu", "llvm", *_SHORT_NAMES, *_GPU_KINDS])
    if words:
        raise TargetError(
            f"the target {kind!r} takes no options, but got {words[0]!r}. "
            "To give options, write 'llvm -mcpu=... -mattr=... -libs=...'."
        )
    return host.target() if kind == "cpu" else _from_table(kind, *_SHORT_NAMES[kind])


def _from_gpu_options(kind: str, words: list[str]) -> Target:
    vendor, spellings = _GPU_KINDS[kind]
    chips = gpus.chips_of(vendor)
    options = _read_options(" ".join([kind, *words]), words, (*spellings, "-mtriple", "-mattr"))
    if not options.get("-mtriple", gpus.TRIPLES[vendor]).startswith(gpus.TRIPLES[vendor][:5]):
        raise TargetError(f"the triple of {kind} is {gpus.TRIPLES[vendor]}. Leave -mtriple out.")
    named = [options[option] for option in spellings if option in options]
    if len(named) > 1:
        raise TargetError(f"{' and '.join(spellings)} both name the chip. Give only one.")
    attributes = filter(None, options.get("-mattr", "").split(","))
    settings = [each.lstrip("+-") + ("-" if each[0] == "-" else "+") for each in attributes]
    return _from_chip(":".join([named[0] if named else installed.chip(vendor), *settings]), chips)


def _from_chip(target_id: str, chips: Collection[str]) -> Target:
    chip = target_id.partition(":")[0]
    if chip not in chips:
        # A name that is spelled nearly the same is another chip, whose code does not run on this.
        own = [name for name in chips if name[:3] == chip[:3]] or chips
        raise TargetError(f"unknown GPU {chip!r}. Treadle compiles only for {', '.join(own)}.")
    return gpus.target(target_id)


def _read_options(name: str, words: list[str], known: Collection[str]) -> dict[str, str]:
    options: dict[str, str] = {}
    for word in words:
        option, _, value = word.partition("=")
        option = "-" + option.lstrip("-")
        if option in _LABELS:
            continue
        if option not in known:
            raise _unknown("target option", option, known)
        if not value or option in options:
            raise TargetError(f"the target {name!r} must give {option} once, as {option}=VALUE.")
        options[option] = value
    return options


def _from_options(name: str, words: list[str]) -> Target:
    options = _read_options(name, words, _OPTIONS)
    triple, cpu = options.get("-mtriple"), options.get("-mcpu")
    attributes = options["-mattr"].split(",") if "-mattr" in options else []
    family = _from_triple(triple) if triple else _from_processor(cpu)
    if cpu == "native" or not (cpu or triple):
        if family is not host.architecture():
            raise TargetError(f"-mcpu=native means this machine, which is not {family.name}.")
        base = host.target()
    else:
        base = _from_table(name, family, family.baseline if cpu in (None, "generic") else cpu)
    features = _with_attributes(family, base.features, attributes)
    if options.get("-mabi", family.toolchain.abi) != family.toolchain.abi:
        raise TargetError(
            f"Treadle has one calling convention for {family.name}, and it is not "
            f"{options['-mabi']!r}. Leave -mabi out."
        )
    if options.get("-libs", "cblas") != "cblas":
        raise _unknown("library", options["-libs"], ["cblas"])
    target = family.target(name, base.cpu, features, base.l1_bytes, base.l2_bytes)
    return replace(target, blas="-libs" in options)


def _from_table(name: str, family: Architecture, cpu: str, *further: str) -> Target:
    if cpu not in family.processors:
        raise _unknown(f"{family.name} processor", cpu, family.processors)
    processor = family.processors[cpu]
    features = family.with_implied((*processor.features, *further))
    return family.target(name, cpu, features, processor.l1_kib << 10, processor.l2_kib << 10)


def _from_triple(triple: str) -> Architecture:
    machine, *system = triple.split("-")
    if machine.startswith(("amdgcn", "nvptx")):
        raise TargetError(
            f"{triple!r} is a GPU's triple. Name its chip, as in 'gfx906' or 'sm_80'."
        )
    machine = {"amd64": "x86_64", "arm64": "aarch64"}.get(machine, machine)
    if machine not in ARCHITECTURES:
        raise _unknown("architecture", machine, ARCHITECTURES)
    family = ARCHITECTURES[machine]
    if system and ("linux" not in system or system[-1] not in ("linux", "gnu", "musl")):
        raise TargetError(
            f"the triple {triple!r} is not for Linux, the only system that Treadle compiles for. "
            f"Use -mtriple={family.triple}."
        )
    return family


def _from_processor(cpu: str | None) -> Architecture:
    for family in ARCHITECTURES.values():
        if cpu != "generic" and cpu in family.processors:
            return family
    return host.architecture()


def _with_attributes(
    family: Architecture, features: frozenset[str], attributes: Iterable[str]
) -> frozenset[str]:
    required = family.with_implied(family.processors[family.baseline].features)
    for attribute in attributes:
        name = attribute.lstrip("+-")
        if name not in family.features and name not in family.aliases:
            raise _unknown(f"{family.name} feature", name, family.features)
        if name in required and attribute.startswith("-"):
            raise TargetError(f"Treadle needs {name} on {family.name}. Remove {attribute}.")
        named = family.aliases.get(name, (name,))
        if attribute.startswith("-"):
            features = family.usable(features.difference(named))
        else:
            features |= family.with_implied(named)
    return features


def _unknown(what: str, name: str, valid: Iterable[str]) -> TargetError:
    import difflib

    choices = list(valid)
    if near := difflib.get_close_matches(name, choices):
        return TargetError(f"unknown {what} {name!r}. Did you mean {' or '.join(near)}?")
    return TargetError(f"unknown {what} {name!r}. Choose from {', '.join(choices)}.")
