"""Damaged models and artifacts, each of which must work or raise one of Treadle's own errors.

`python -m tests.fuzz.mutations 0 100` tries that range of seeds. A crash ends it with a signal.
"""

import random
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import treadle
from tests.fuzz.graphs import RandomGraph
from tests.support.graphs import artifact_of
from treadle.data.inputs import example_inputs
from treadle.errors import ArtifactError, Error, InternalError
from treadle.frontends.source import open_source
from treadle.graph.passes import optimize
from treadle.ir import index as ix
from treadle.module import Module

MUTANTS_PER_SEED = 10
#: A model whose tensors have grown beyond this is compiled, but not run.
MOST_ELEMENTS = 1 << 20


def mutated(data, generator):
    data, position = bytearray(data), generator.randrange(len(data))
    match generator.randrange(6):
        case 0:
            del data[position : position + generator.choice([1, 4, len(data)])]
        case 1:
            data.insert(position, generator.randrange(256))
        case 2:
            data[position] = generator.choice([0, 1, 2, 127, 255])
        case _:
            data[position] ^= 1 << generator.randrange(8)
    return bytes(data)


def try_model(data):
    try:
        model = optimize(open_source(data).load(), "default")
        module = Module(artifact_of(model), threads=2)
        values = [*model.graph.inputs, *(x for node in model.graph.nodes for x in node.outputs)]
        counts = [ix.product(x.shape) for x in values]
        sizes = dict.fromkeys(ix.symbols_of(*counts), 3)
        if all(ix.evaluate(count, sizes) <= MOST_ELEMENTS for count in counts):
            shapes = [[n if isinstance(n, int) else 3 for n in x.shape] for x in module.inputs]
            named = dict(zip(model.input_names, shapes, strict=True))
            module.run(example_inputs(module.inputs, shapes=named).arrays)
    except InternalError:
        raise
    except Error:
        pass


def try_seed(seed):
    graph, generator = RandomGraph(seed), random.Random(seed)
    data = graph.model().SerializeToString()
    # Most of a larger model is weights, where damage changes nothing but numbers.
    for _ in range(MUTANTS_PER_SEED if len(data) < 3000 else 0):
        try_model(mutated(data, generator))
    with tempfile.TemporaryDirectory() as folder:
        artifact_of(open_source(data).load()).save(path := Path(folder, "model.trd"))
        for number in range(MUTANTS_PER_SEED):
            damaged = path.with_name(f"{number}.trd")
            damaged.write_bytes(mutated(path.read_bytes(), generator))
            with suppress(ArtifactError):
                treadle.load(damaged).run(graph.arrays())


if __name__ == "__main__":
    for seed in range(*map(int, sys.argv[1:])):
        print(f"seed {seed}", flush=True)
        try_seed(seed)
