"""`ai.onnx.ml`, against ONNX Runtime. Each test puts many nodes in one model."""

import copy
import itertools

import numpy as np
import pytest
from onnx import TensorProto, helper, numpy_helper

import treadle
from tests.frontends.onnx import engines
from tests.frontends.onnx.node_cases import assert_same
from tests.support.graphs import normal

F32, F64, I64, TEXT = TensorProto.FLOAT, TensorProto.DOUBLE, TensorProto.INT64, TensorProto.STRING
MODES = [f"BRANCH_{each}" for each in ("LEQ", "LT", "GTE", "GT", "EQ", "NEQ")]
TRANSFORMS = ["NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO"]
#: Features and thresholds are drawn from these, so that they are often equal.
EDGES = [-np.inf, -3e38, -1.5, -1e-45, -0.0, 0.0, 1e-45, 0.1, 1, 2, 3e38, np.inf, np.nan]
_names = map("v{}".format, itertools.count())


def node(kind, inputs="x", **attributes):
    outputs = [next(_names) for _ in range(2 if kind.endswith("Classifier") else 1)]
    return helper.make_node(kind, inputs.split(), outputs, domain="ai.onnx.ml", **attributes)


def model(nodes, version=3, **inputs):
    """Every node's results are outputs. An input is an element type and a shape, or a type."""
    declared = [
        helper.make_tensor_value_info(name, *kind)
        if isinstance(kind, tuple)
        else helper.make_value_info(name, kind)
        for name, kind in inputs.items()
    ]
    outputs = [helper.make_empty_tensor_value_info(x) for each in nodes for x in each.output]
    opsets = [helper.make_opsetid("", 19), helper.make_opsetid("ai.onnx.ml", version)]
    graph = helper.make_graph(nodes, "model", declared, outputs)
    return helper.make_model(graph, ir_version=9, opset_imports=opsets)


def alike(proto, *runs, engine=engines.compiled, oracle=engines.onnx_runtime):
    run, expect = engine(proto), oracle(proto)
    makers = {name: each for each in proto.graph.node for name in each.output}
    for inputs in runs:
        found = run(inputs)
        for name, expected in expect(inputs).items():
            try:
                assert_same(found[name], expected, atol=1e-5)
            except AssertionError as error:
                error.add_note(helper.printable_node(makers[name])[:1500])
                raise
    return run


def edges(*shape, dtype="f", seed=0):
    return np.random.default_rng(seed).choice(EDGES, shape).astype(dtype)


def forest(prefix, trees, targets_of, *, modes=MODES, low=-1.0, seed=0):
    """The attributes of random trees. `targets_of(tree)` are those that its leaves vote for."""
    random, nodes, votes = np.random.default_rng(seed), [], []

    def grow(tree, numbers, depth):
        number, position = next(numbers), len(nodes)
        nodes.append((tree, number, 0, "LEAF", 0.0, 0, 0, 0))
        if depth == 0 or random.random() < 0.15:
            votes.extend((tree, number, n, random.uniform(low, 1)) for n in targets_of(tree))
        else:
            test = int(random.integers(5)), str(random.choice(modes)), float(random.choice(EDGES))
            children = [grow(tree, numbers, depth - 1) for _ in range(2)]
            nodes[position] = (tree, number, *test, *children, int(random.integers(2)))
        return number

    for tree in range(trees):
        grow(tree, itertools.count(), 1 + tree % 6)
    fields = "treeids nodeids featureids modes values truenodeids falsenodeids"
    names = [f"nodes_{x}" for x in (*fields.split(), "missing_value_tracks_true")]
    names += [f"{prefix}_{x}" for x in ("treeids", "nodeids", "ids", "weights")]
    return dict(zip(names, (*zip(*nodes, strict=True), *zip(*votes, strict=True)), strict=True))


def regressor(trees, targets, targets_of, **attributes):
    trees = forest("target", trees, targets_of, seed=trees)
    return node("TreeEnsembleRegressor", n_targets=targets, **trees, **attributes)


def regressors():
    return [
        regressor(21, 1, lambda _: [0], base_values=[0.5]),
        regressor(30, 3, lambda n: [n % 3], aggregate_function="MAX", base_values=[1.0, 2, 3]),
        regressor(9, 19, lambda n: range(n % 3, 18, 2), aggregate_function="MIN"),
        regressor(1, 2, lambda _: [0, 1], aggregate_function="AVERAGE"),
        regressor(11, 2, lambda _: [0, 1], aggregate_function="AVERAGE", post_transform="SOFTMAX"),
    ]


def test_trees_of_every_mode_and_aggregate():
    runs = ({"x": edges(rows, 6)} for rows in (1, 700))
    run = alike(model(regressors(), x=(F32, ["n", "f"])), *runs)
    assert run({"x": edges(0, 5)}).popitem()[1].shape == (0, 2)
    with pytest.raises(treadle.InputError, match="a tree reads feature 4 of 3"):
        run({"x": edges(2, 3)})


@pytest.mark.parametrize("target", ["evaluator", "gfx90a", "sm_80", "ve"])
def test_trees_elsewhere(target):
    def simulated(proto):
        return engines.compiled(proto, target, "sim")

    engine = engines.evaluated if target == "evaluator" else simulated
    alike(model(regressors()[:3], x=(F32, ["n", 5])), {"x": edges(7, 5)}, engine=engine)


def test_trees_compare_doubles_and_integers_as_they_are():
    trees = forest("target", 9, lambda _: [0], modes=MODES[:4])
    exact = {**trees, "nodes_values": None}
    exact["nodes_values_as_tensor"] = numpy_helper.from_array(np.float64(trees["nodes_values"]))
    exact["target_weights_as_tensor"] = numpy_helper.from_array(
        np.float64(exact.pop("target_weights"))
    )
    nodes = [node("TreeEnsembleRegressor", n_targets=1, **each) for each in (exact, trees)]
    votes = forest("class", 9, lambda tree: [tree % 3])
    nodes.append(node("TreeEnsembleClassifier", "i", **votes, classlabels_int64s=[0, 1, 2]))
    inputs = {"x": edges(99, 5, dtype="d"), "i": (2 * normal(99, 5)).astype(np.int64)}
    alike(model(nodes, x=(F64, [99, 5]), i=(I64, [99, 5])), inputs)


def test_two_classes_as_each_exporter_spells_them():
    nodes = [
        node(
            "TreeEnsembleClassifier",
            **forest("class", 2, lambda _, voted=voted: [voted], low=low, seed=3),
            classlabels_int64s=[4, 7],
            base_values=bases,
            post_transform=transform,
        )
        for voted, bases in ((0, None), (0, [0.25]), (1, None))
        for low, transform in itertools.product([-1.0, 0.0], TRANSFORMS[:3])
    ]
    alike(model(nodes, x=(F32, [40, 5])), {"x": edges(40, 5)}, engine=engines.evaluated)


def test_two_classes_that_both_have_weights():
    """ONNX Runtime then gives labels that the model does not have, and drops weights."""
    attributes = {"base_values": [0.25, -0.5], "post_transform": "SOFTMAX"}
    votes = forest("class", 9, lambda tree: [tree % 2], seed=9)
    classifier = node("TreeEnsembleClassifier", **votes, **attributes, classlabels_int64s=[4, 7])
    same, inputs = regressor(9, 2, lambda tree: [tree % 2], **attributes), {"x": edges(40, 5)}
    (scores,) = engines.onnx_runtime(model([same], x=(F32, [40, 5])))(inputs).values()
    found = engines.evaluated(model([classifier], x=(F32, [40, 5])))(inputs)
    assert_same([*found.values()], [4 + 3 * scores.argmax(1), scores])


def test_many_classes():
    def classifier(classes, transform, **labels):
        trees = forest("class", 2 * classes, lambda tree: [tree % classes])
        bases = normal(classes).tolist()
        return node(
            "TreeEnsembleClassifier", **trees, base_values=bases, post_transform=transform, **labels
        )

    nodes = [classifier(3, each, classlabels_strings=["b", "é", ""]) for each in TRANSFORMS]
    nodes.append(classifier(20, "NONE", classlabels_int64s=range(40, 0, -2)))
    nodes.append(node("ZipMap", nodes[1].output[1], classlabels_strings=["b", "é", ""]))
    nodes.append(node("ZipMap", nodes[4].output[1], classlabels_int64s=range(20)))
    alike(model(nodes, x=(F32, ["n", 5])), {"x": edges(40, 5)})


def test_sets_and_shared_subtrees_of_opset_5():
    tensor = numpy_helper.from_array
    nodes = [
        node(
            "TreeEnsemble",
            tree_roots=[0, 2],
            nodes_featureids=[0, 1, 2, 0],
            nodes_modes=tensor(np.uint8([6, 3, 6, 5])),
            nodes_splits=tensor(np.float64([0, 0.1, 0, 1])),
            nodes_truenodeids=[1, 0, 3, 2],
            nodes_trueleafs=[0, 1, 0, 1],
            nodes_falsenodeids=[1, 1, 3, 3],
            nodes_falseleafs=[1, 1, 1, 1],
            nodes_missing_value_tracks_true=[1, 0, 0, 0],
            membership_values=tensor(np.float64([2, 9, 5, 1, 7, np.nan, 1, 2, np.nan])),
            leaf_targetids=[0, 1, 1, 2],
            leaf_weights=tensor(np.float64([1, 2, 4, -8])),
            n_targets=3,
            aggregate_function=aggregate,
            post_transform=transform,
        )
        for aggregate, transform in ((0, 0), (1, 1), (2, 2), (3, 0), (1, 3))
    ]

    def oracle(proto):
        """ONNX Runtime has the numbers of SOFTMAX and LOGISTIC the wrong way round."""
        swapped = copy.deepcopy(proto)
        for each in (x for node in swapped.graph.node for x in node.attribute):
            if each.name == "post_transform" and each.i in (1, 2):
                each.i = 3 - each.i
        return engines.onnx_runtime(swapped)

    x = (6 * normal(200, 3)).round()
    x = np.where(x < 0, edges(200, 3, dtype="d"), x)
    alike(model(nodes, 5, x=(F64, ["n", 3])), {"x": x}, oracle=oracle)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"nodes_truenodeids": [0, 0, 0]}, "leads back to itself"),
        ({"nodes_truenodeids": [9, 0, 0]}, "tree 0 has no node 9"),
        ({"nodes_nodeids": [0, 1, 1]}, "the same number"),
        ({"nodes_featureids": [-1, 0, 0]}, "nodes_featureids must be from 0"),
        ({"nodes_featureids": [5, 0, 0]}, "reads feature 5 of 5"),
        ({"nodes_values": [0.5]}, r"different lengths: \[1, 3\]"),
        ({"nodes_modes": ["SPLIT", "LEAF", "LEAF"]}, "mode is 'SPLIT'"),
        ({"target_ids": [0, 1]}, "target must be from 0 to 0, not 1"),
    ],
)
def test_a_malformed_tree_is_refused(change, message):
    trees = forest("target", 1, lambda _: [0]) | change
    with pytest.raises(treadle.ModelError, match=message):
        engines.compiled(model([node("TreeEnsembleRegressor", **trees)], x=(F32, [1, 5])))


def numbers(count, seed=0):
    return normal(count, seed=seed).tolist()


def test_linear_models():
    def classifier(rows, transform, labels):
        weights = {"coefficients": numbers(4 * rows), "intercepts": numbers(rows, 1)}
        return node(
            "LinearClassifier", **weights, post_transform=transform, classlabels_ints=labels
        )

    nodes = [classifier(3, each, [5, 3, 1]) for each in TRANSFORMS]
    nodes += [classifier(1, each, [5, 3]) for each in TRANSFORMS[::2]]
    nodes.append(node("LinearRegressor", coefficients=numbers(4), post_transform="LOGISTIC"))
    small = {"coefficients": [x / 50 for x in numbers(8)], "intercepts": [0.3, 0.8]}
    nodes.append(node("LinearRegressor", **small, targets=2, post_transform="PROBIT"))
    alike(model(nodes, x=(F32, ["n", 4])), {"x": normal(9, 4)})


def test_support_vector_machines():
    def machine(kind, kernel, count, **attributes):
        vectors = {"support_vectors": numbers(4 * count, 2), "kernel_params": [0.3, 0.5, 3.0]}
        return node(kind, kernel_type=kernel, **vectors, **attributes)

    def classifier(kernel, counts, has_chances=False, **attributes):
        classes = len(counts)
        pairs = classes * (classes - 1) // 2
        attributes |= {"coefficients": numbers((classes - 1) * sum(counts)), "rho": numbers(pairs)}
        attributes |= {"vectors_per_class": counts, "classlabels_ints": range(classes, 0, -1)}
        if has_chances:
            attributes |= {"prob_a": numbers(pairs, 3), "prob_b": numbers(pairs, 4)}
        return machine("SVMClassifier", kernel, sum(counts), **attributes)

    line = {"coefficients": numbers(5), "rho": [0.1], "n_supports": 5}
    nodes = [
        classifier("RBF", [3, 1, 4, 2], has_chances=True),
        classifier("POLY", [2, 3], has_chances=True),
        classifier("SIGMOID", [2, 3, 2]),
        classifier("LINEAR", [2, 3]),
        classifier("LINEAR", [2, 3], post_transform="LOGISTIC"),
        node(
            "SVMClassifier",
            coefficients=numbers(8),
            rho=[0.1],
            classlabels_ints=[3, 4],
            kernel_params=[0.0] * 3,
        ),
        machine("SVMRegressor", "RBF", 5, **line),
        machine("SVMRegressor", "POLY", 5, **line, one_class=1),
    ]
    alike(model(nodes, x=(F32, ["n", 4])), {"x": normal(30, 4)})


def test_scalers_and_imputers():
    x = normal(6, 3)
    x[1], x[2] = 0, -abs(x[2])
    nodes = [node("Normalizer", norm=each) for each in ("MAX", "L1", "L2")]
    nodes += [
        node("Scaler", offset=numbers(3), scale=numbers(3, 1)),
        node("Scaler", "i", offset=[0.5], scale=[2.0]),
        node("Binarizer", threshold=0.25),
        node("Imputer", "gaps", imputed_value_floats=numbers(3), replaced_value_float=np.nan),
        node("Imputer", "i", imputed_value_int64s=[9], replaced_value_int64=2),
        node("ArrayFeatureExtractor", "x i"),
        node("ArrayFeatureExtractor", "i i"),
        node("FeatureVectorizer", "x gaps", inputdimensions=[2, 5]),
    ]
    proto = model(nodes, x=(F32, ["n", 3]), gaps=(F32, ["n", 3]), i=(I64, [4]))
    alike(proto, {"x": x, "gaps": edges(6, 3), "i": np.int64([2, 0, 2, 1])})


def test_encoders():
    far, texts = [-(2**63), -5, 7, 10**6, 2**63 - 1], ["a", "", "é\0", "b", "c"]
    floats = [np.nan, -0.0, 0.1, np.inf, 2.0]
    nodes = [
        node("LabelEncoder", "s", keys_strings=texts, values_floats=floats, default_float=9.0),
        node("LabelEncoder", "s", keys_strings=texts, values_strings=texts[::-1]),
        node("LabelEncoder", "i", keys_int64s=far, values_strings=texts, default_string="?"),
        node("LabelEncoder", "x", keys_floats=floats, values_int64s=far),
        node("CategoryMapper", "s", cats_strings=texts, cats_int64s=far, default_int64=3),
        node("CategoryMapper", "i", cats_strings=texts, cats_int64s=range(5)),
        node("OneHotEncoder", "s", cats_strings=texts),
        node("OneHotEncoder", "x", cats_int64s=[0, 2, -1]),
        node("OneHotEncoder", "i", cats_int64s=[*far, 0, 3, 8], zeros=0),
        helper.make_node("Transpose", ["s"], ["turned"]),
        helper.make_node("Equal", ["s", "turned"], ["same"]),
    ]
    proto = model(nodes, 4, s=(TEXT, ["n", "n"]), i=(I64, ["m"]), x=(F32, [40]))
    s = np.array([["a", "new", ""], ["new", "é\0", "old"], ["odd", "c", "c"]], object)
    inputs = {"s": s, "i": np.int64([*far, 0, 3, 8]), "x": edges(40)}
    run = alike(proto, inputs)
    with pytest.raises(treadle.InputError, match="a category that the encoder does not know"):
        run({**inputs, "i": np.int64([1])})
    with pytest.raises(treadle.InputError, match=r"float32.*Give an array of strings"):
        run({**inputs, "s": normal(3, 3)})


def test_maps():
    def map_of(key, value):
        return helper.make_map_type_proto(key, helper.make_tensor_type_proto(value, []))

    nodes = [
        node("DictVectorizer", "named", string_vocabulary=["c", "a", "b"]),
        node("DictVectorizer", "numbered", int64_vocabulary=[9, 1, 2]),
        node("CastMap", "numbered", cast_to="TO_INT64"),
        node("CastMap", "numbered", map_form="SPARSE", max_map=5),
    ]
    proto = model(nodes, named=map_of(TEXT, F32), numbered=map_of(I64, F32))
    inputs = {"named": {"b": 2.0, "z": 1.0, "c": 3.5}, "numbered": {9: 1.5, 1: -2.5, 3: 4.0}}
    run = alike(proto, inputs)
    with pytest.raises(treadle.InputError, match="'numbered' must map int64 to float32"):
        run({**inputs, "numbered": {1.5: 1.0}})
    # ONNX Runtime's Python package cannot feed such a map.
    run = engines.compiled(model(nodes[1:2], numbered=map_of(I64, TEXT)))
    (row,) = run({"numbered": {2: "two", 9: "nine", 4: "four"}}).values()
    assert row.tolist() == [["nine", "", "two"]]


def test_an_operator_that_would_read_strings_is_refused():
    proto = model([helper.make_node("Cast", ["s"], ["y"], to=F32)], s=(TEXT, [1]))
    with pytest.raises(treadle.ModelError, match="an input of strings, which Cast cannot take"):
        engines.compiled(proto)


def test_a_chain_of_equalities_is_one_set():
    """LightGBM's categories. Node 3 has two parents, so it starts a chain of its own."""
    rows = [("EQ", 2, 6, 1), ("EQ", -0.0, 6, 2), ("EQ", 1, 6, 3), ("EQ", np.inf, 7, 4)]
    rows += [("EQ", 0.1, 7, 5), ("LT", 0, 8, 9), ("GT", 1, 3, 8)]
    modes, values, firsts, seconds = ([*each, *[0] * 3] for each in zip(*rows, strict=True))
    chains = node(
        "TreeEnsembleRegressor",
        n_targets=1,
        nodes_treeids=[0] * 10,
        nodes_nodeids=range(10),
        nodes_featureids=[0, 0, 0, 1, 1, 0, 1, 0, 0, 0],
        nodes_modes=[f"BRANCH_{x}" if x else "LEAF" for x in modes],
        nodes_values=[*map(float, values)],
        nodes_truenodeids=firsts,
        nodes_falsenodeids=seconds,
        nodes_missing_value_tracks_true=[0, 0, 1, 0, 0, 1, 0, 0, 0, 0],
        target_treeids=[0] * 3,
        target_nodeids=[7, 8, 9],
        target_ids=[0] * 3,
        target_weights=[1.0, 2.0, 4.0],
    )
    x = np.float32([*itertools.product(EDGES, EDGES)])
    alike(model([chains], x=(F32, ["n", 2])), {"x": x}, oracle=engines.reference)
