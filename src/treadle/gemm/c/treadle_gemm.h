/* A GEMM library that Treadle generated: D = alpha * op(A) * op(B) + beta * C.
 *
 * Compile treadle_gemm.c as C99 or later, and link with -lamdhip64. */
#ifndef TREADLE_GEMM_H
#define TREADLE_GEMM_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* The letters are the types of A and B, of C and D, and of the sums. An element of 4XI8 is four
 * neighbours along K, and k counts those. F8 is e4m3fnuz, and B8 is e5m2fnuz. */
typedef enum {
    TREADLE_GEMM_S,
    TREADLE_GEMM_D,
    TREADLE_GEMM_HHS,
    TREADLE_GEMM_HSS,
    TREADLE_GEMM_BBS,
    TREADLE_GEMM_BSS,
    TREADLE_GEMM_I8II,
    TREADLE_GEMM_4XI8II,
    TREADLE_GEMM_C,
    TREADLE_GEMM_Z,
    TREADLE_GEMM_F8SS,
    TREADLE_GEMM_F8HS,
    TREADLE_GEMM_F8F8S,
    TREADLE_GEMM_B8SS,
    TREADLE_GEMM_B8HS,
    TREADLE_GEMM_B8B8S,
    TREADLE_GEMM_F8B8SS,
    TREADLE_GEMM_F8B8HS,
    TREADLE_GEMM_F8B8B8S,
    TREADLE_GEMM_B8F8SS,
    TREADLE_GEMM_B8F8HS,
    TREADLE_GEMM_B8F8B8S
} treadle_gemm_types;

/* A positive status is a hipError_t. */
enum {
    TREADLE_GEMM_OK = 0,
    TREADLE_GEMM_NOT_BUILT = -1, /* the library lacks this architecture, type or transposes */
    TREADLE_GEMM_INVALID = -2,   /* a size, stride, scalar or pointer is out of range */
    TREADLE_GEMM_WORKSPACE = -3, /* the workspace is too small */
    TREADLE_GEMM_TOO_LARGE = -4, /* the launch would have 2**32 threads or more */
    TREADLE_GEMM_FILE = -5,      /* a code object is missing, damaged or another build's */
    TREADLE_GEMM_MEMORY = -6
};

/* Matrices are column-major, in device memory. Leading dimensions and strides count elements, and
 * a stride leads from one matrix of a batch to the next. C may be D. With beta 0, C is not read;
 * with alpha 0, nor are A and B. */
typedef struct {
    treadle_gemm_types types;
    int trans_a, trans_b; /* 2 also conjugates */
    int64_t m, n, batch, k;
    double alpha, beta;
    const void *a, *b, *c;
    void *d;
    int64_t lda, ldb, ldc, ldd;
    int64_t stride_a, stride_b, stride_c, stride_d;
    void *workspace;
    size_t workspace_bytes;
    double alpha_im, beta_im; /* for C and Z */
    /* If set, a, b, c and d are tables of `batch` pointers in device memory, with no strides. */
    int has_tables;
    /* If set, 8-bit results are rounded up or down at random. */
    int is_stochastic;
    uint32_t seed;
} treadle_gemm_problem;

/* It holds the code objects that have been loaded, for one device and one thread at a time. */
typedef struct treadle_gemm_library treadle_gemm_library;

/* `arch` is a target id, such as the gcnArchName of hipDeviceProp_t. This reads no file. */
int treadle_gemm_open(const char *folder, const char *arch, treadle_gemm_library **library);
void treadle_gemm_close(treadle_gemm_library *library);

/* The name of the solution, or NULL if the problem is not built or is invalid. */
const char *treadle_gemm_select(const treadle_gemm_library *library,
                                const treadle_gemm_problem *problem);
/* Above 0 only for a solution with GlobalSplitU. */
size_t treadle_gemm_workspace_bytes(const treadle_gemm_library *library,
                                    const treadle_gemm_problem *problem);
/* Launches on a hipStream_t of the current device, and does not wait. No call changes that device. */
int treadle_gemm(treadle_gemm_library *library, const treadle_gemm_problem *problem, void *stream);

#ifdef __cplusplus
}
#endif
#endif
