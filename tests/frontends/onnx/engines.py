"""Ways to run a ModelProto. Each gives a function from named inputs to named outputs."""

import onnx

from tests.support.graphs import artifact_of
from treadle.driver.specialization import refined, specialize
from treadle.frontends.binding import UNBOUND, Binding, UnboundInputError
from treadle.frontends.onnx.importer import import_model
from treadle.graph.evaluator import evaluate
from treadle.graph.passes import optimize
from treadle.module import Module
from treadle.targets import parse_target


def compiled(proto, target="cpu", device=None):
    """As `treadle.compile`, but in this process."""

    def build(binding):
        model = optimize(import_model(proto, binding=binding), "default")
        return Module(artifact_of(model, target), 2, device)

    return specialize(build, frozenset(), parse_target(target), 2).run


def evaluated(proto):
    def run(binding, inputs):
        try:
            return evaluate(optimize(import_model(proto, binding=binding), "default"), inputs)
        except UnboundInputError as error:
            return run(refined(binding, error, inputs, run), inputs)

    return lambda inputs: run(UNBOUND, inputs)


def folded(proto):
    """With every input a constant, so that the folder does what it can of the work."""
    return lambda inputs: evaluate(import_model(proto, binding=Binding(inputs)), inputs)


def with_symbolic_sizes(engine, proto):
    """Equal sizes of the first input share a symbol with each other, but not with other inputs."""
    loose = onnx.ModelProto()
    loose.CopyFrom(proto)
    for info in loose.graph.input[:1]:
        for dim in info.type.tensor_type.shape.dim:
            dim.dim_param = f"size{dim.dim_value}"
    return engine(loose)


def onnx_runtime(proto):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(proto.SerializeToString(), options)
    names = [info.name for info in proto.graph.output]
    return lambda inputs: dict(zip(names, session.run(None, inputs), strict=True))


def reference(proto):
    from onnx.reference import ReferenceEvaluator

    names = [info.name for info in proto.graph.output]
    return lambda inputs: dict(zip(names, ReferenceEvaluator(proto).run(None, inputs), strict=True))
