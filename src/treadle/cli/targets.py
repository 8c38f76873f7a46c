"""`treadle targets`."""

from __future__ import annotations

from treadle.cli.terminal import say, say_table


def command() -> None:
    """List the machines that Treadle compiles for."""
    from treadle.targets import list_targets
    from treadle.targets.matrix import INSTRUCTIONS

    rows = [
        (
            target.name,
            target.triple,
            target.cpu,
            f"{target.vector_registers} x {8 * target.vector_bytes} bits",
            "yes" if target.has_fma else "no",
        )
        for target in list_targets()
        if not target.family.has_own_memory
    ]
    say_table(("Target", "Triple", "Processor", "Vector registers", "FMA"), rows, "<<<<<")
    say("", '`cpu` is this machine. TVM\'s spelling works too, as in "llvm -mcpu=znver4".', "")
    gpus = [
        (
            target.name,
            target.triple,
            str(gpu.wave_size),
            f"{gpu.shared_bytes >> 10} KiB",
            " ".join(dict.fromkeys(str(INSTRUCTIONS[n].dtype) for n in gpu.matrix_instructions))
            or "-",
        )
        for target in list_targets()
        if (gpu := target.gpu)
    ]
    say_table(("GPU", "Triple", "Wave", "Shared memory", "Matrix cores"), gpus, "<<>><")
    say("", "`rocm` and `cuda` are the installed GPU. `--device sim` runs a model without one.")
