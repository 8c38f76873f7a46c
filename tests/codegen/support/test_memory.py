import numpy as np
import pytest

from tests.support.programs import artifact, in_new_process, memory
from treadle.errors import Error
from treadle.ir import abi
from treadle.module import Module

MIB = 1 << 20


def run(module, arena=0, freed=0, left=0, output=0):
    return module.run({"sizes": np.array([arena, freed, left, output])})


@pytest.fixture
def module():
    return Module(artifact(memory))


def test_blocks_are_aligned_and_distinct(module):
    sizes = [
        1,
        63,
        64,
        5000,
        20001,
        65535,
        65536,
        2 * MIB - 65,
        2 * MIB - 1,
        2 * MIB,
        3 * MIB + 1,
    ] * 2
    blocks = [run(module, freed=size, left=size, output=size)["block"] for size in sizes]
    for number, block in enumerate(blocks):
        block[:] = number
    for number, block in enumerate(blocks):
        # A small output is a copy of its block.
        assert block.nbytes <= 5000 or block.ctypes.data % abi.ALIGNMENT == 0
        assert (block == number).all()


def test_the_arena_is_reused_and_starts_on_a_huge_page(module):
    arenas = [int(run(module, arena=size)["arena"]) for size in (100, 9 * MIB, MIB, 9 * MIB)]
    assert len(set(arenas[1:])) == 1
    assert arenas[1] % (2 * MIB) == 0


def test_a_large_output_gets_the_pages_of_the_last_one(module):
    run(module, output=25 * MIB)["block"][-1] = 42
    assert run(module, output=25 * MIB)["block"][-1] == 42


def test_many_outputs_that_grow_a_little_are_all_reused(module):
    blocks = [run(module, output=400_000)["block"] for _ in range(48)]
    for number in range(len(blocks)):
        blocks[number][-1] = 42
    del blocks
    # The C library would have merged the free blocks, and cut them up elsewhere for this size.
    grown = [run(module, output=403_000)["block"] for _ in range(48)]
    assert [block[399_999] for block in grown] == [42] * 48


@pytest.mark.parametrize("what", ["arena", "freed", "output"])
@pytest.mark.parametrize("size", [1 << 55, (1 << 63) - 1, -1])
def test_out_of_memory(module, what, size):
    with pytest.raises(Error, match="out of memory"):
        run(module, **{what: size})
    assert run(module, arena=MIB, output=8)["block"].shape == (8,)


def test_nothing_leaks_over_runs_failures_and_loads(tmp_path):
    script = """
        import contextlib, mmap, os
        from treadle.errors import Error

        def use(times):
            for _ in range(times):
                module = load(path)
                for size in (1 << 20, 3 << 20, 70 << 20):
                    module.run({"sizes": np.array([size] * 4)})
                    with contextlib.suppress(Error):
                        module.run({"sizes": np.array([size, size, -1, size])})
            with open("/proc/self/statm") as sizes, open("/proc/self/maps") as maps:
                mapped = int(sizes.read().split()[0]) * mmap.PAGESIZE
                return np.array([mapped >> 20, len(list(maps)), len(os.listdir("/proc/self/fd"))])

        before = use(5)
        growth = use(60) - before
        assert (growth <= [16, 8, 0]).all(), growth
    """
    in_new_process(memory, tmp_path, script)
