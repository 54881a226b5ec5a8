/* A compiled neural network, with its weights. Link libmodel.a and `-lm -pthread`, or libmodel.so.
 *
 *     model_context *context = model_new();
 *     model_tensor inputs[MODEL_INPUTS] = {{pixels, sizeof pixels, 0, NULL}}, outputs[MODEL_OUTPUTS];
 *     if (model_run(context, inputs, outputs) != MODEL_OK) puts(model_error(context));
 *     model_free(context);
 *
 * No function prints or aborts. Any number of threads may run the model at once, each with a context of its own.
 *
 * @PORTS@
 */
#ifndef MODEL_H_INCLUDED
#define MODEL_H_INCLUDED

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* The inputs and outputs are those of the first signature. */
enum { MODEL_INPUTS = @INPUTS@, MODEL_OUTPUTS = @OUTPUTS@, MODEL_SIGNATURES = @SIGNATURES@, MODEL_VARIABLES = @VARIABLES@ };

typedef enum model_status {
    MODEL_OK = 0,
    MODEL_BAD_ARGUMENT = 1, /* A null pointer, or an input of the wrong shape or size. */
    MODEL_NO_MEMORY = 2,
    MODEL_FAILED = 3 /* A check in the graph failed, as it would in TensorFlow. */
} model_status;

/* The name, dtype and shape of an input, an output or a variable. */
typedef struct model_port {
    const char *name;  /* In UTF-8. */
    const char *dtype; /* As NumPy names it, such as "float32". A "bool" is one byte, 0 or 1, and a "string" is
                        * one `model_string`. */
    size_t element_bytes;
    int rank;
    const int64_t *shape; /* -1 stands for a dynamic dimension, which may differ from call to call. */
} model_port;

/* One of the model's functions. All share its variables. */
typedef struct model_signature {
    const char *name; /* In UTF-8. Empty unless a list of signatures was exported. */
    int inputs, outputs;
} model_signature;

/* Any bytes, usually UTF-8. No zero need follow them, and none does in an output. */
typedef struct model_string {
    const char *data;
    size_t bytes;
} model_string;

/* Elements in row-major order, without gaps. */
typedef struct model_tensor {
    const void *data; /* Aligned to one element. */
    size_t bytes;
    int rank;
    const int64_t *shape; /* For an input with a static shape this may be NULL, and `rank` is then ignored. */
} model_tensor;

/* The working memory, the results and the state of one series of calls. One thread may use it at a time. */
typedef struct model_context model_context;

/* Describes an input or output, or returns NULL if there is no such index. The result lives as long as the library. */
const model_port *model_input(int index);
const model_port *model_output(int index);

/* The same for a signature, for the inputs and outputs of any signature, and for a variable that the model keeps. */
const model_signature *model_signature_at(int index);
const model_port *model_signature_input(int signature, int index);
const model_port *model_signature_output(int signature, int index);
const model_port *model_variable(int index);

/* Returns a new context, or NULL if memory is short. Passing NULL on is an error like any other. */
model_context *model_new(void);

/* Frees the context and its results. NULL is allowed. */
void model_free(model_context *context);

/* Reads MODEL_INPUTS tensors and fills in MODEL_OUTPUTS. Their memory belongs to the context, and stays valid until
 * its next call succeeds, so an output may be that call's input. A call that fails changes no output and no state. */
model_status model_run(model_context *context, const model_tensor *inputs, model_tensor *outputs);

/* The same for any signature, with its own numbers of tensors. */
model_status model_call(model_context *context, int signature, const model_tensor *inputs, model_tensor *outputs);

/* Shows a variable's value. The memory belongs to the context, and is valid until its next call, write or reset. */
model_status model_read(model_context *context, int variable, model_tensor *value);

/* Copies a new value into a variable, whose shape it must have. */
model_status model_write(model_context *context, int variable, const model_tensor *value);

/* Gives the variables that the model keeps between calls, if it has any, their initial values. */
model_status model_reset(model_context *context);

/* Why the context's last call failed, or "". Never NULL. Valid until the context's next call. */
const char *model_error(const model_context *context);

/* Which code the context runs: @LEVELS@.
 * It is the best for this CPU, but no better than the one that the variable TVM_BN_INSTRUCTIONS names. */
const char *model_instructions(const model_context *context);

/* The number of threads that work on one call, the caller included. A positive `count` sets it first.
 *
 * All models in a process share one pool of threads, and so this number. Unless set, it is TVM_NUM_THREADS, or
 * OMP_NUM_THREADS, or as many cores as the affinity mask and the container's quota allow. After `fork` it is 1 in the
 * child. Results do not depend on it. */
int model_threads(int count);

#ifdef __cplusplus
}
#endif
#endif
