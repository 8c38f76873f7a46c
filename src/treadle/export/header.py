"""The C header of an exported library, and a program that uses it."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from string import Template

from treadle.artifact import Manifest, formula
from treadle.export.functions import calls_of, tensors_of
from treadle.export.records import DTYPE_CODES, OPEN, Status
from treadle.export.sequences import Sequences
from treadle.ir import abi
from treadle.ir.interface import STRING
from treadle.ir.program import FunctionInfo, TensorInfo

_HEADER = Template("""\
/* A model that Treadle compiled for $triple.
 * The processor must have: $features.
 *
$tensors
 */
#ifndef TREADLE_LIBRARY_${name}_H
#define TREADLE_LIBRARY_${name}_H

#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* Every library from Treadle shares these. */
#ifndef TREADLE_TYPES_1
#define TREADLE_TYPES_1

enum {
$statuses
};

/* Numbered as in ONNX. A bool is one byte that holds 0 or 1. */
enum {
$dtypes
};

/* Row-major elements without gaps, aligned for one element. */
typedef struct {
    const void *data;
    int64_t dtype;
    int64_t rank;
    const int64_t *shape;
} treadle_tensor;

/* A size of $open may differ from run to run. The pointers are to the library's constants. */
typedef struct {
    const char *name;
    int64_t dtype;
    int64_t rank;
    const int64_t *shape;
} treadle_tensor_info;

#endif

/* Holds threads and working memory. It refuses a second call at once: for more, create more. */
typedef struct ${name}_model ${name}_model;

/* Runs on at most `threads` threads, counting the caller's, or with 0 on $default_threads.
 * Gives NULL if `threads` is not from 0 to $most_threads, or if memory runs out. */
${name}_model *${name}_create(int64_t threads);

/* Ends the model's threads, waits for them, and frees its memory. NULL is allowed. */
void ${name}_destroy(${name}_model *model);

/* Why the last call failed, in UTF-8, or "". It lasts until the next call. */
const char *${name}_error(const ${name}_model *model);
$more
#ifdef __cplusplus
}
#endif

#endif
""")

_RUN = Template("""
/* Checks the inputs, which it only reads, runs the model and fills in `outputs`. Both lists are in
 * the order above. The outputs' data and shapes are the model's, and last until its next run has
 * succeeded, so they may be that run's inputs. Gives TREADLE_OK, or else leaves `outputs` as they
 * were, and the model usable. */
int ${name}_run(${name}_model *model, const treadle_tensor *inputs, treadle_tensor *outputs);

int64_t ${name}_input_count(void);
int64_t ${name}_output_count(void);

/* Each gives TREADLE_OK, or TREADLE_BAD_INPUT if there is no such tensor. */
int ${name}_input_info(int64_t index, treadle_tensor_info *info);
int ${name}_output_info(int64_t index, treadle_tensor_info *info);

/* The name or formula of a size that may differ, or NULL. Equal names mean equal sizes. */
const char *${name}_dimension_name(const treadle_tensor_info *info, int64_t axis);
""")

_CALLS = """
/* Each call takes a tensor for each argument above, in order, with no axes for a number. It writes
 * in place, though `data` is const. Gives TREADLE_OK, or else the error says why. */
"""

_GPU = Template("""
/* The kernels are for $chip. `create` takes the first GPU, whatever `threads` is, and uploads the
 * weights. This takes another, by its number. If that fails, each run says why, and gives
 * TREADLE_WRONG_PROCESSOR. */
${name}_model *${name}_create_on(int64_t gpu);
""")

_STREAM = Template("""
/* As `run`, but the data of both lists are in the GPU's memory, and the work is only put on the
 * stream, which is a CUstream or a hipStream_t. Inputs that are aligned to $alignment bytes are not
 * copied. Use the outputs on that stream, or wait for it. A change of stream waits for the GPU. */
int ${name}_run_on_stream(${name}_model *model, const treadle_tensor *inputs,
    treadle_tensor *outputs, void *stream);
""")

_STATE = Template("""
/* So many of the last inputs are the state. They are the caller's, overlap nothing, and are
 * written by each run. One that fails changes only the rows that it was to add to a cache. */
int64_t ${name}_state_count(void);
""")

_SEQUENCES = Template("""
enum { ${name}_VOCABULARY = $vocabulary, ${name}_CONTEXT = $context };

/* Tokens, and the cache of their keys and values, which grows with them. Any model of this library
 * may extend it, in one call at a time. */
typedef struct ${name}_sequence ${name}_sequence;

/* An empty one, or NULL if memory runs out. */
${name}_sequence *${name}_sequence_new(void);

/* NULL is allowed. */
void ${name}_sequence_free(${name}_sequence *sequence);

/* Adds `count` tokens, and points `*logits`, unless that is NULL, at the ${name}_VOCABULARY logits
 * of the next. They last until the model's next call. Gives TREADLE_OK, or else leaves the sequence
 * as it was, and ${name}_error says why. */
int ${name}_sequence_extend(${name}_model *model, ${name}_sequence *sequence,
    const int64_t *ids, int64_t count, const float **logits);

/* Forgets all but the first `length` tokens. Gives TREADLE_BAD_INPUT if there are not so many. */
int ${name}_sequence_truncate(${name}_sequence *sequence, int64_t length);

int64_t ${name}_sequence_length(const ${name}_sequence *sequence);
""")

_GENERATING = Template("""\
/* Prints the ids of the eight likeliest tokens, in turn, after the token 0. */
#include <stdio.h>

#include "$header"

int main(void) {
    ${name}_model *model = ${name}_create(0);
    ${name}_sequence *sequence = ${name}_sequence_new();
    int64_t id = 0;
    int status = TREADLE_OK;
    for (int step = 0; step < 8 && step < ${name}_CONTEXT; step++) {
        const float *logits;
        status = ${name}_sequence_extend(model, sequence, &id, 1, &logits);
        if (status != TREADLE_OK) {
            fprintf(stderr, "%s\\n", ${name}_error(model));
            break;
        }
        for (int64_t other = 0; other < ${name}_VOCABULARY; other++)
            if (logits[other] > logits[id])
                id = other;
        printf("%lld\\n", (long long)id);
    }
    ${name}_sequence_free(sequence);
    ${name}_destroy(model);
    return status;
}
""")

_EXAMPLE = Template("""\
/* Runs the model on zeros, with 1 for each open size, and prints the shapes of its outputs. */
#include <stdio.h>
#include <stdlib.h>

#include "$header"

int main(void) {
$declarations
    treadle_tensor inputs[$input_room] = {
$inputs
    };
    treadle_tensor outputs[$output_room];

    ${name}_model *model = ${name}_create(0);
    int status = ${name}_run(model, inputs, outputs);
    if (status != TREADLE_OK)
        fprintf(stderr, "%s\\n", ${name}_error(model));
    for (int64_t i = 0; status == TREADLE_OK && i < ${name}_output_count(); i++) {
        treadle_tensor_info info;
        ${name}_output_info(i, &info);
        printf("%s:", info.name);
        for (int64_t axis = 0; axis < outputs[i].rank; axis++)
            printf(" %lld", (long long)outputs[i].shape[axis]);
        printf("\\n");
    }

    ${name}_destroy(model);
    for (int64_t i = 0; i < ${name}_input_count(); i++)
        free((void *)inputs[i].data);
    return status;
}
""")

_CALLING = Template("""\
/* Calls the first function on zeros, with 1 for each open size. */
#include <stdio.h>
#include <stdlib.h>

#include "$header"

int main(void) {
$declarations
    treadle_tensor arguments[$input_room] = {
$inputs
    };

    ${name}_model *model = ${name}_create(0);
    int status = ${name}_$call(model, arguments);
    if (status != TREADLE_OK)
        fprintf(stderr, "%s\\n", ${name}_error(model));

    ${name}_destroy(model);
    for (size_t i = 0; i < sizeof arguments / sizeof *arguments; i++)
        free((void *)arguments[i].data);
    return status;
}
""")


def header(name: str, manifest: Manifest, sequences: Sequences | None = None) -> str:
    def listing(side: str, tensors: Sequence[TensorInfo], first: int = 0) -> list[str]:
        return [f" * {side} {n}: {_described(info)}" for n, info in enumerate(tensors, first)]

    tensors = listing("Input", manifest.inputs)
    tensors += listing("State, as input", manifest.state, len(tensors))
    more = _CALLS if manifest.functions else _RUN.substitute(name=name)
    for call, function in calls_of(manifest).items():
        tensors += f" * {name}_{call}:", *listing("  Argument", tensors_of(function))
        more += f"int {name}_{call}({name}_model *model, const treadle_tensor *arguments);\n"
    if manifest.state:
        more += _STATE.substitute(name=name)
    target = manifest.target
    if manifest.host_triple:
        more += _GPU.substitute(name=name, chip=_in_comment(target.name))
    if manifest.host_triple and not manifest.functions:
        more += _STREAM.substitute(name=name, alignment=abi.ALIGNMENT)
    if sequences:
        more += _SEQUENCES.substitute(
            name=name, vocabulary=sequences.vocabulary, context=sequences.context
        )
    return _HEADER.substitute(
        name=name,
        more=more,
        triple=_in_comment(manifest.host_triple or target.triple),
        features="a GPU"
        if target.gpu
        else _in_comment(" ".join(sorted(target.features))) or "nothing special",
        tensors="\n".join(tensors + listing("Output", manifest.outputs) + _labels(manifest)),
        statuses=",\n".join(f"    TREADLE_{each.name} = {each.value}" for each in Status),
        dtypes=",\n".join(f"    TREADLE_{str(t).upper()} = {n}" for t, n in DTYPE_CODES.items()),
        open=OPEN,
        default_threads=manifest.target.cores
        or "as many as its\n * affinity mask and CPU quota allow",
        most_threads=abi.MAX_THREADS,
    )


def example(
    name: str, header_file: str, manifest: Manifest, sequences: Sequences | None = None
) -> str:
    if sequences:
        return _GENERATING.substitute(name=name, header=header_file)
    declarations, inputs = [], []
    call, function = next(iter(calls_of(manifest).items()), ("", None))
    for n, info in enumerate(_smallest(function) if function else manifest.inputs + manifest.state):
        sizes = [str(size if isinstance(size, int) else 1) for size in info.shape]
        declarations.append(f"    /* {_described(info)} */")
        if sizes:
            declarations.append(f"    const int64_t shape{n}[] = {{{', '.join(sizes)}}};")
        data = f"calloc({' * '.join(['(size_t)1', *sizes])}, {info.dtype.size})"
        dtype, shape = f"TREADLE_{str(info.dtype).upper()}", f"shape{n}" if sizes else "NULL"
        inputs.append(f"        {{{data}, {dtype}, {len(sizes)}, {shape}}},")
    # C has no empty arrays.
    return (_CALLING if function else _EXAMPLE).substitute(
        call=call,
        name=name,
        header=header_file,
        declarations="\n".join(declarations),
        inputs="\n".join(inputs) or "        {NULL, 0, 0, NULL},",
        input_room=max(len(inputs), 1),
        output_room=max(len(manifest.outputs), 1),
    )


def _smallest(function: FunctionInfo[formula.Formula]) -> list[TensorInfo]:
    """Its tensors where each size is 1, apart from those that an integer argument of 0 gives."""
    sizes = defaultdict(lambda: 1, {x.name: 0 for x in function.parameters if x.shape is None})
    infos = tensors_of(function)
    for n, each in enumerate(function.parameters):
        shape = tuple(max(formula.evaluate(size, sizes), 0) for size in each.shape or ())
        infos[n] = replace(infos[n], shape=shape)
    return infos


def _labels(manifest: Manifest) -> list[str]:
    """What the numbers of some tensors stand for."""
    if not (interface := manifest.interface):
        return []
    lines = [f"The columns of {x.name!r} are for {[*x.keys]}." for x in interface.outputs if x.keys]
    ports = (*interface.inputs, *interface.outputs)
    coded = [x.name for x in ports if STRING in (x.element, not x.keys and x.key)]
    if coded:
        lines.append(f"The strings of {', '.join(map(repr, coded))} are given by these codes:")
        lines += (f"  {code}: {text!r}" for code, text in enumerate(interface.strings))
        lines.append("Give each other string a higher code.")
    return [f" * {_in_comment(line)}" for line in lines]


def _described(info: TensorInfo) -> str:
    return _in_comment(f"{info.name!r} {info.dtype} [{', '.join(map(str, info.shape))}]")


def _in_comment(text: str) -> str:
    """ASCII that can neither end a comment or a line, nor start a comment or a trigraph."""
    unsafe = r"[^ -~]|(?<=\*)/|(?<=/)\*|(?<=\?)\?"
    return re.sub(unsafe, lambda found: f"\\u{ord(found[0]):04x}", text)
