"""Functions that add nodes to the current graph, with the broadcasts and checks they need.

They simplify as they go, so a result may be a constant or a value that exists already. Operands
that can never be valid raise `ModelError`.
"""

# Every name here is imported for others to use.
# mypy: implicit-reexport
# ruff: noqa: F401

from treadle.graph.folding import constant, emit, full, packed, sizes
from treadle.graph.ops.arithmetic import (
    Operand,
    absolute,
    add,
    both,
    cast,
    ceil,
    clip,
    div,
    either,
    elementwise,
    equal,
    exp,
    floor,
    invert,
    is_nan,
    less,
    less_equal,
    log,
    maximum,
    minimum,
    mul,
    neg,
    reinterpret,
    scalar,
    sqrt,
    square,
    sub,
    where,
)
from treadle.graph.ops.checks import (
    MAX_TENSOR_ELEMENTS,
    NotConstantError,
    SizeError,
    check_choice,
    check_extents,
    check_length,
    check_rank,
    checked_axes,
    checked_axis,
    checked_shape,
    common_dtype,
    is_from_data,
    known_indices,
    require,
)
from treadle.graph.ops.control import branch, condition_of, loop, repeat
from treadle.graph.ops.indexing import (
    checked_indices,
    checked_within,
    define_size,
    gather,
    iota,
    ravel,
    read_count,
    read_size,
    read_sizes,
    scatter,
    take,
    true_positions,
)
from treadle.graph.ops.reductions import (
    attention,
    conv,
    matmul,
    mean,
    normalize,
    pool,
    reduce,
    reduce_all,
    scan,
    softmax,
)
from treadle.graph.ops.sorting import (
    is_below,
    position_of,
    ranking,
    sort_by,
    sort_pairs,
    take_in_rows,
    top_k,
)
from treadle.graph.ops.views import (
    broadcast_shapes,
    broadcast_to,
    concat,
    flatten,
    flip,
    move_axis,
    pad,
    pick,
    plainest,
    replaced,
    reshape,
    slice_axis,
    squeeze,
    stack,
    swap_axes,
    transpose,
    unsqueeze,
    with_length,
    with_shape,
)
