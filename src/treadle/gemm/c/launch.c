/* Selects and launches the kernels of a GEMM library that Treadle generated. */
#include "treadle_gemm.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* Declared here, so that this compiles without ROCm's headers. */
int hipModuleLoadData(void **module, const void *image);
int hipModuleGetFunction(void **function, void *module, const char *name);
int hipModuleUnload(void *module);
int hipModuleLaunchKernel(void *function, unsigned grid_x, unsigned grid_y, unsigned grid_z,
                          unsigned block_x, unsigned block_y, unsigned block_z,
                          unsigned shared_bytes, void *stream, void **parameters, void **extra);

#define COUNT(array) ((int)(sizeof(array) / sizeof((array)[0])))

typedef treadle_gemm_problem problem;

typedef struct {
    const char *name;
    size_t size;
    uint32_t crc;
} code_object;

typedef struct {
    const char *name, *symbol;
    int file, tile_m, tile_n, tile_k, threads, parts;
    /* The case of `holds` that has its predicates. */
    int predicates;
    /* Only a custom kernel has these. */
    int argument_bytes, stagger, stagger_steps, mapping;
} solution;

typedef struct {
    int32_t m, n, batch, k, solution, is_exact_only;
} row;

typedef struct {
    const char *arch;
    treadle_gemm_types types;
    int trans_a, trans_b, has_tables, is_stochastic, sum_bytes;
    /* Positions in `solutions`. */
    int fallback, part_sums;
    const row *rows;
    int row_count;
} table;

/* TABLES */

struct treadle_gemm_library {
    const char *arch;
    void *images[COUNT(files)], *modules[COUNT(files)], *functions[COUNT(solutions)];
    char folder[];
};

/* How like `wanted` an offered target id is, or -100 if it contradicts it. */
static int likeness(const char *wanted, const char *offered) {
    size_t length = strcspn(offered, ":");
    int score = 0;
    if (length != strcspn(wanted, ":") || strncmp(wanted, offered, length)) return -100;
    while (*(offered += length)) {
        char setting[32] = {0};
        length = 1 + strcspn(offered + 1, ":");
        memcpy(setting, offered, length - 1);
        const char *found = strstr(wanted, setting);
        if (found && found[length - 1] != offered[length - 1]) return -100;
        score += found ? 1 : -4;
    }
    return score;
}

int treadle_gemm_open(const char *folder, const char *arch, treadle_gemm_library **library) {
    const char *best = NULL;
    if (!folder || !arch || !library) return TREADLE_GEMM_INVALID;
    *library = NULL;
    for (int i = 0; i < COUNT(tables); i++)
        if (likeness(arch, tables[i].arch) > (best ? likeness(arch, best) : -100))
            best = tables[i].arch;
    if (!best) return TREADLE_GEMM_NOT_BUILT;
    if (!(*library = calloc(1, sizeof **library + strlen(folder) + 1))) return TREADLE_GEMM_MEMORY;
    (*library)->arch = best;
    strcpy((*library)->folder, folder);
    return TREADLE_GEMM_OK;
}

void treadle_gemm_close(treadle_gemm_library *library) {
    for (int i = 0; library && i < COUNT(files); i++) {
        if (library->modules[i]) hipModuleUnload(library->modules[i]);
        free(library->images[i]);
    }
    free(library);
}

static int within(int64_t value, int64_t low, int64_t high) { return low <= value && value <= high; }

static int is_int32(double value) {
    return value >= -INT32_MAX && value <= INT32_MAX && value == (int32_t)value;
}

static int is_integer(treadle_gemm_types types) {
    return types == TREADLE_GEMM_I8II || types == TREADLE_GEMM_4XI8II;
}

static int is_complex(treadle_gemm_types types) {
    return types == TREADLE_GEMM_C || types == TREADLE_GEMM_Z;
}

static int reads_c(const problem *p) { return p->beta != 0 || p->beta_im != 0; }

static int is_valid(const problem *p) {
    const int64_t sizes[] = {p->m, p->n, p->batch, p->k};
    const int64_t rows[] = {p->trans_a ? p->k : p->m, p->trans_b ? p->n : p->k,
                            reads_c(p) ? p->m : 0, p->m};
    const int64_t leading[] = {p->lda, p->ldb, p->ldc, p->ldd};
    const int64_t strides[] = {p->stride_a, p->stride_b, p->stride_c, p->stride_d};
    for (int i = 0; i < 4; i++)
        if (!within(sizes[i], 0, INT32_MAX) || !within(leading[i], rows[i], INT32_MAX) ||
            !within(strides[i], 0, INT64_C(1) << 48))
            return 0;
    return !is_integer(p->types) || (is_int32(p->alpha) && is_int32(p->beta));
}

static uint64_t square(int64_t value) { return (uint64_t)(value * value); }

/* Predicates, then an exact size, then the nearest without the batch, then the fallback. */
static const solution *choose_from(const table *t, const problem *p) {
    int best = t->fallback;
    uint64_t least = UINT64_MAX;
    for (int i = 0; i < t->row_count; i++) {
        const row *r = &t->rows[i];
        uint64_t distance = square(r->m - p->m) + square(r->n - p->n) + square(r->k - p->k);
        if (!holds(solutions[r->solution].predicates, p)) continue;
        if (distance == 0 && r->batch == p->batch) return &solutions[r->solution];
        if (!r->is_exact_only && distance < least) best = r->solution, least = distance;
    }
    return &solutions[best];
}

typedef struct {
    problem problem;
    const table *table;
    const solution *solution;
} choice;

static int choose(const treadle_gemm_library *library, const problem *given, choice *chosen) {
    if (!library || !given) return TREADLE_GEMM_INVALID;
    problem *p = &chosen->problem;
    *p = *given;
    if (!is_complex(p->types)) p->alpha_im = p->beta_im = 0;
    if (!is_valid(p)) return TREADLE_GEMM_INVALID;
    if ((p->alpha == 0 && p->alpha_im == 0) || p->k == 0) p->alpha = p->alpha_im = 0, p->k = 0;
    if (!is_complex(p->types) || p->trans_a != 2) p->trans_a = !!p->trans_a;
    if (!is_complex(p->types) || p->trans_b != 2) p->trans_b = !!p->trans_b;
    for (const table *t = tables; t < tables + COUNT(tables); t++) {
        if (!strcmp(t->arch, library->arch) && t->types == p->types &&
            t->trans_a == p->trans_a && t->trans_b == p->trans_b &&
            t->has_tables == !!p->has_tables && t->is_stochastic == !!p->is_stochastic) {
            chosen->table = t;
            chosen->solution = choose_from(t, p);
            return TREADLE_GEMM_OK;
        }
    }
    return TREADLE_GEMM_NOT_BUILT;
}

const char *treadle_gemm_select(const treadle_gemm_library *library, const problem *given) {
    choice chosen;
    return choose(library, given, &chosen) ? NULL : chosen.solution->name;
}

static size_t workspace_bytes(const choice *chosen) {
    const problem *p = &chosen->problem;
    int parts = chosen->solution->parts;
    size_t each = parts == 1 ? 0 : parts * chosen->table->sum_bytes;
    if ((double)each * p->m * p->n * p->batch >= SIZE_MAX / 2.0) return SIZE_MAX;
    return each * p->m * p->n * p->batch;
}

size_t treadle_gemm_workspace_bytes(const treadle_gemm_library *library, const problem *given) {
    choice chosen;
    return choose(library, given, &chosen) ? 0 : workspace_bytes(&chosen);
}

static uint32_t crc_of(const unsigned char *bytes, size_t size) {
    uint32_t crc = UINT32_MAX;
    while (size--) {
        crc ^= *bytes++;
        for (int bit = 0; bit < 8; bit++) crc = crc >> 1 ^ (crc & 1 ? 0xEDB88320 : 0);
    }
    return ~crc;
}

/* HIP is given no size, and another build's kernel may have the same name. So both are checked. */
static int read_file(const char *folder, const code_object *wanted, void **contents) {
    char *path = malloc(strlen(folder) + strlen(wanted->name) + 2);
    if (!path) return TREADLE_GEMM_MEMORY;
    sprintf(path, "%s/%s", folder, wanted->name);
    FILE *file = fopen(path, "rb");
    free(path);
    if (!file) return TREADLE_GEMM_FILE;
    free(*contents);
    *contents = malloc(wanted->size);
    int is_read = *contents && fread(*contents, wanted->size, 1, file) == 1;
    fclose(file);
    if (!*contents) return TREADLE_GEMM_MEMORY;
    int is_wanted = is_read && crc_of(*contents, wanted->size) == wanted->crc;
    return is_wanted ? TREADLE_GEMM_OK : TREADLE_GEMM_FILE;
}

static int launch(treadle_gemm_library *library, const solution *s, const int64_t grid[3],
                  void *arguments, size_t size, void *stream) {
    void **image = &library->images[s->file], **module = &library->modules[s->file];
    void **function = &library->functions[s - solutions], *found = NULL;
    int status;
    if (grid[0] * s->threads > UINT32_MAX) return TREADLE_GEMM_TOO_LARGE;
    if (!*module) {
        if ((status = read_file(library->folder, &files[s->file], image))) return status;
        if ((status = hipModuleLoadData(&found, *image))) return status;
        *module = found;
    }
    if (!*function) {
        if ((status = hipModuleGetFunction(&found, *module, s->symbol))) return status;
        *function = found;
    }
    /* HIP_LAUNCH_PARAM_BUFFER_POINTER, _BUFFER_SIZE and _END. */
    void *extra[] = {(void *)1, arguments, (void *)2, &size, (void *)3};
    return hipModuleLaunchKernel(*function, grid[0], grid[1], grid[2], s->threads, 1, 1, 0, stream,
                                 NULL, extra);
}

static int launch_generated(treadle_gemm_library *library, const solution *s, const problem *p,
                            double workgroups, void *stream) {
    if (workgroups > UINT32_MAX) return TREADLE_GEMM_TOO_LARGE;
    int64_t words[] = {(intptr_t)p->d, (intptr_t)p->c, (intptr_t)p->a, (intptr_t)p->b, 0, 0,
                       p->ldd, p->stride_d, p->ldc, p->stride_c, p->lda, p->stride_a,
                       p->ldb, p->stride_b, p->m, p->n, p->batch, p->k, p->seed, 0};
    /* Only complex types have the last two words, and only stochastic rounding has a seed. */
    size_t size = sizeof words - (is_complex(p->types) ? 0 : p->is_stochastic ? 8 : 16);
    if (is_complex(p->types)) memcpy(&words[18], &p->alpha_im, 8), memcpy(&words[19], &p->beta_im, 8);
    if (is_integer(p->types)) {
        words[4] = (int64_t)p->alpha, words[5] = (int64_t)p->beta;
    } else {
        memcpy(&words[4], &p->alpha, 8), memcpy(&words[5], &p->beta, 8);
    }
    return launch(library, s, (int64_t[]){(int64_t)workgroups, 1, 1}, words, size, stream);
}

static char *put32(char *at, uint32_t value) { return (char *)memcpy(at, &value, 4) + 4; }

static char *put_scalar(char *at, treadle_gemm_types types, double value) {
    float single = (float)value;
    if (types == TREADLE_GEMM_I8II) return put32(at, (int32_t)value);
    if (types == TREADLE_GEMM_D) return (char *)memcpy(at, &value, 8) + 8;
    return (char *)memcpy(at, &single, 4) + 4;
}

/* With the arguments and the grid that Tensile gives its assembly kernels. */
static int launch_custom(treadle_gemm_library *library, const solution *s, const problem *p,
                         const int64_t grid[3], void *stream) {
    int64_t buffer[32] = {p->lda * (p->trans_a ? p->m : p->k), p->ldb * (p->trans_b ? p->k : p->n),
                          (intptr_t)p->d, (intptr_t)p->c, (intptr_t)p->a, (intptr_t)p->b};
    const int64_t numbers[] = {p->ldd, p->stride_d, p->ldc, p->stride_c, p->lda, p->stride_a,
                               p->ldb, p->stride_b, p->m, p->n, p->batch, p->k};
    char *at = put_scalar(put_scalar((char *)&buffer[6], p->types, p->alpha), p->types, p->beta);
    for (int i = 0; i < COUNT(numbers); i++) at = put32(at, numbers[i]);
    if (s->stagger) {
        int places = s->stagger;
        while (places > 1 && p->k / s->tile_k < places * s->stagger_steps) places /= 2;
        at = put32(at, places - 1);
    }
    at = put32(put32(at, grid[0]), grid[1]);
    if (abs(s->mapping) > 1) {
        uint32_t height = abs(s->mapping), tiles = grid[s->mapping > 0];
        uint32_t last = tiles % height ? tiles % height : height;
        put32(put32(put32(at, tiles / height), last), (UINT32_C(1) << 31) / last + 1);
    }
    return launch(library, s, grid, buffer, s->argument_bytes, stream);
}

int treadle_gemm(treadle_gemm_library *library, const problem *given, void *stream) {
    choice chosen;
    int status = choose(library, given, &chosen);
    if (status) return status;
    const problem *p = &chosen.problem;
    const solution *s = chosen.solution;
    const int64_t grid[] = {(p->m + s->tile_m - 1) / s->tile_m, (p->n + s->tile_n - 1) / s->tile_n,
                            p->batch};
    double workgroups = (double)grid[0] * grid[1] * grid[2] * s->parts;
    if (workgroups == 0) return TREADLE_GEMM_OK;
    if (!p->d || (reads_c(p) && !p->c) || (p->k && !(p->a && p->b))) return TREADLE_GEMM_INVALID;
    if (s->argument_bytes) return launch_custom(library, s, p, grid, stream);
    if (s->parts == 1) return launch_generated(library, s, p, workgroups, stream);

    /* Each part of K writes its sums to the workspace, and a second kernel adds them up. */
    if (!p->workspace || p->workspace_bytes < workspace_bytes(&chosen))
        return TREADLE_GEMM_WORKSPACE;
    problem first = *p, second = *p;
    second.a = first.d = p->workspace, second.k = s->parts;
    if ((status = launch_generated(library, s, &first, workgroups, stream))) return status;
    s = &solutions[chosen.table->part_sums];
    workgroups = (double)((p->m * p->n * p->batch + s->threads - 1) / s->threads);
    return launch_generated(library, s, &second, workgroups, stream);
}
