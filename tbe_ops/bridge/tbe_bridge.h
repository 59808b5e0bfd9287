/* The pack's CPU kernels behind one C interface, for frameworks. Every function is safe from several threads. */
#ifndef TBE_OPS_BRIDGE_H
#define TBE_OPS_BRIDGE_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif
#pragma GCC visibility push(default)

/* Dense and row-major. An optional input that is absent has a null dtype, or is left off the end. */
typedef struct {
    const char *dtype; /* NumPy's name: "float16", "bfloat16", "float32", "int32", "int64" */
    int32_t rank;
    const int64_t *shape;
    const void *data;
} tbe_tensor;

/* Gives the memory for output `index`, whose dtype and shape are in `output`. Null fails the call unless it is empty. */
typedef void *(*tbe_output_fn)(void *context, int index, const tbe_tensor *output);

/* Runs a declared operator, such as "FusedLayerNorm". `attributes` is a JSON object on one line, with the declared
   names. Returns null, or a message that stays valid until this thread's next call. */
const char *tbe_call(const char *op_type, const char *attributes, const tbe_tensor *inputs, int input_count,
                     tbe_output_fn output, void *context);

/* Aligned to 64 bytes and recycled, which spares a large output its page faults. */
void *tbe_output_allocate(size_t bytes);
void tbe_output_release(void *data);

/* tbe_ops.bridge.load() calls this. `command`, which ends with a null, starts the resolver. */
void tbe_configure(const char *const *command, int threads);

#pragma GCC visibility pop
#ifdef __cplusplus
}
#endif

#endif
