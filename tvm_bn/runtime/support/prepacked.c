/* The memory of the weights that a model expands in its first call. It is linked into each model that has some.
 * Calls that start together all write the same bytes, so none has to wait for another. */
#define _GNU_SOURCE
#include <stdatomic.h>
#include <stdint.h>
#include <sys/mman.h>

/* `codegen/entry.py` defines this as zeros, which take no room in a file. */
extern char tvm_bn_prepacked[];
static atomic_int is_filled;

/* These are weak so that an export makes them private to each instruction set. */
__attribute__((weak)) char *tvm_bn_prepacked_start(void) { return tvm_bn_prepacked; }

__attribute__((weak)) int tvm_bn_must_prepack(int64_t bytes) {
    if (atomic_load_explicit(&is_filled, memory_order_acquire)) return 0;
    madvise(tvm_bn_prepacked, bytes, MADV_HUGEPAGE);
    return 1;
}

__attribute__((weak)) int tvm_bn_end_prepacking(void) {
    atomic_store_explicit(&is_filled, 1, memory_order_release);
    return 0;
}
