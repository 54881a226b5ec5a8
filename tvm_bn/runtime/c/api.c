/* The functions of the public header, here named api.h, for the model that description.h describes. */
#define _GNU_SOURCE
#include "api.h"

#include <inttypes.h>
#include <stdarg.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "pool.h"
#include "processor.h"
#include "sizes.h"

struct port {
    model_port told;
    int first_size;  /* The number by which `size_of` knows its first axis. The others follow. */
    int64_t initial; /* For a variable, the offset of its initial value in the weights. */
};

struct axis {
    int input, number;
};

struct check {
    const char *message;
    int first_size, sizes; /* Those to show after it. */
};

/* The model's code for one kind of CPU. */
struct level {
    const char *name;
    unsigned needs;
    int32_t (*run)(const void *weights, int64_t *frame);
    int arena_size;
    /* For each output that is left in the heap, the entry of the arena's table with its offset. Otherwise 0. */
    const int *late;
};

/* A variable's change comes as one output with all its values, or as two: the indices and the values of some rows. */
struct update {
    int variable;
    bool by_rows;
};

struct signature {
    model_signature told;
    const struct port *inputs, *outputs;
    /* The code's last outputs are `updates`, and its last inputs are `variables`. */
    int all_outputs, variable_count, dynamic_dims, found_dims;
    /* To the code a string is a span of a pool of bytes: its start in the high half, and its length in the low. A pool
     * follows the caller's inputs or outputs, and that of the inputs has the last dynamic dimension. */
    bool takes_strings, gives_strings;
    const int *variables;
    const struct update *updates;
    const struct axis *axes;
    const struct check *checks;
    const struct level *levels;
};

#include "description.h"

enum { CACHE_LINE = 64, HUGE_PAGE = 2 << 20 };

struct block {
    char *data;
    int64_t capacity;
};

struct result {
    struct block memory;
    int64_t bytes, shape[MAX_RANK + 1];
};

struct variable {
    struct block memory;
    /* If not, the value is the initial one, whatever the memory holds. */
    bool has_changed;
};

struct model_context {
    int level;
    struct block arena, strings;
    /* Calls write to these in turn, so the last good results outlive a failure, and can be inputs. */
    struct result results[2][MAX_OUTPUTS + 1];
    int latest;
    struct variable variables[VARIABLES + 1];
    uint64_t entropy[2];
    char error[1024];
};

/* Appends to the error text. */
__attribute__((format(printf, 2, 3))) static void say(model_context *context, const char *format, ...) {
    size_t used = strlen(context->error);
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(context->error + used, sizeof context->error - used, format, arguments);
    va_end(arguments);
}

#define FAIL(context, status, ...) (say(context, __VA_ARGS__), status)

static void say_shape(model_context *context, const int64_t *shape, int rank) {
    say(context, "(");
    for (int axis = 0; axis < rank; axis++) say(context, "%s%" PRId64, axis ? ", " : "", shape[axis]);
    say(context, ")");
}

/* What the block held is lost if it has to grow. */
static model_status reserve(model_context *context, struct block *block, int64_t bytes) {
    if (block->data && block->capacity >= bytes) return MODEL_OK;
    free(block->data);
    *block = (struct block){0};
    void *data;
    bool is_huge = bytes >= HUGE_PAGE;
    if (bytes >= TOO_LARGE || posix_memalign(&data, is_huge ? HUGE_PAGE : CACHE_LINE, (size_t)larger(bytes, 1)))
        return FAIL(context, MODEL_NO_MEMORY, "cannot allocate %" PRId64 " bytes", bytes);
    if (is_huge) madvise(data, (size_t)bytes, MADV_HUGEPAGE);
    *block = (struct block){data, bytes};
    return MODEL_OK;
}

static bool is_string(const struct port *port) { return !strcmp(port->told.dtype, "string"); }

/* Fills in the shape that a port has at these sizes, and gives its bytes. */
static int64_t measure(const struct port *port, const int64_t *sizes, int64_t *shape) {
    int64_t bytes = (int64_t)port->told.element_bytes;
    for (int axis = 0; axis < port->told.rank; axis++)
        bytes = times(bytes, shape[axis] = size_of(port->first_size + axis, sizes));
    return bytes;
}

static model_status check_rank(model_context *context, const char *kind, const model_port *port,
                               const model_tensor *given) {
    if (given->shape && given->rank != port->rank)
        return FAIL(context, MODEL_BAD_ARGUMENT, "%s '%s' must have %d axes, but has %d", kind, port->name,
                    port->rank, given->rank);
    for (int axis = 0; axis < port->rank; axis++) {
        if (!given->shape && port->shape[axis] < 0)
            return FAIL(context, MODEL_BAD_ARGUMENT, "input '%s' is dynamic, but its shape is NULL", port->name);
        if (given->shape && (given->shape[axis] < 0 || given->shape[axis] >= TOO_LARGE))
            return FAIL(context, MODEL_BAD_ARGUMENT, "%s '%s' cannot have the size %" PRId64, kind, port->name,
                        given->shape[axis]);
    }
    return MODEL_OK;
}

static model_status check_size(model_context *context, const char *kind, const struct port *port,
                               const model_tensor *given, const int64_t *sizes) {
    const model_port *told = &port->told;
    int64_t shape[MAX_RANK + 1], bytes = measure(port, sizes, shape);
    if (given->shape && memcmp(given->shape, shape, (size_t)told->rank * sizeof *shape)) {
        say(context, "%s '%s' must have shape ", kind, told->name);
        say_shape(context, shape, told->rank);
        say(context, ", but has ");
        say_shape(context, given->shape, told->rank);
        return MODEL_BAD_ARGUMENT;
    }
    if (given->bytes != (size_t)bytes)
        return FAIL(context, MODEL_BAD_ARGUMENT, "%s '%s' must be %" PRId64 " bytes of %s, but is %zu bytes", kind,
                    told->name, bytes, told->dtype, given->bytes);
    if (bytes && !given->data)
        return FAIL(context, MODEL_BAD_ARGUMENT, "the data of %s '%s' is NULL", kind, told->name);
    size_t alignment = is_string(port) ? _Alignof(model_string) : told->element_bytes;
    if ((uintptr_t)given->data % alignment)
        return FAIL(context, MODEL_BAD_ARGUMENT, "the data of %s '%s' is not aligned to %zu bytes", kind, told->name,
                    alignment);
    return MODEL_OK;
}

/* One call of a signature. `sizes` has its dynamic dimensions, and in the end the data-dependent ones. */
struct call {
    model_context *context;
    const struct signature *signature;
    const struct level *level;
    const model_tensor *inputs;
    struct result *results;
    int64_t sizes[MAX_DIMS + 1];
    /* The inputs as the code takes them, apart from variables. */
    const void *operands[MAX_INPUTS + 1];
};

/* Reads the dynamic dimensions off the inputs, and checks every input against them. */
static model_status bind_sizes(struct call *call) {
    const struct signature *own = call->signature;
    model_status status = MODEL_OK;
    for (int n = 0; n < own->told.inputs && !status; n++)
        status = check_rank(call->context, "input", &own->inputs[n].told, &call->inputs[n]);
    for (int n = 0; n < own->dynamic_dims - own->takes_strings && !status; n++)
        call->sizes[n] = call->inputs[own->axes[n].input].shape[own->axes[n].number];
    for (int n = 0; n < own->told.inputs && !status; n++)
        status = check_size(call->context, "input", &own->inputs[n], &call->inputs[n], call->sizes);
    return status;
}

static size_t string_count(const struct call *call, int input) {
    return is_string(&call->signature->inputs[input]) ? call->inputs[input].bytes / sizeof(model_string) : 0;
}

/* Fills in `operands`, copying all strings to one block: first their spans, and then their pool. */
static model_status pack_inputs(struct call *call) {
    const struct signature *own = call->signature;
    size_t count = 0, bytes = 0;
    for (int n = 0; n < own->told.inputs; n++) {
        const model_string *each = call->operands[n] = call->inputs[n].data;
        for (size_t left = string_count(call, n); left; left--, count++, bytes += each++->bytes)
            if ((each->bytes && !each->data) || each->bytes > INT32_MAX - bytes)
                return FAIL(call->context, MODEL_BAD_ARGUMENT, "input '%s' has a string that is NULL, or over 2 GiB in all",
                            own->inputs[n].told.name);
    }
    if (!own->takes_strings) return MODEL_OK;
    model_status status = reserve(call->context, &call->context->strings, (int64_t)(count * sizeof(uint64_t) + bytes));
    if (status) return status;
    uint64_t *span = (uint64_t *)(void *)call->context->strings.data, start = 0;
    char *pool = (char *)(span + count);
    for (int n = 0; n < own->told.inputs; n++) {
        const model_string *each = call->inputs[n].data;
        if (is_string(&own->inputs[n])) call->operands[n] = span;
        for (size_t left = string_count(call, n); left; left--, start += each++->bytes) {
            *span++ = start << 32 | each->bytes;
            if (each->bytes) memcpy(pool + start, each->data, each->bytes);
        }
    }
    call->operands[own->told.inputs] = pool;
    call->sizes[own->dynamic_dims - 1] = (int64_t)bytes;
    return MODEL_OK;
}

/* Turns spans into strings where they lie. Those are larger, so the last goes first. */
static void unpack_strings(struct result *result, const char *pool) {
    for (size_t n = (size_t)result->bytes / sizeof(model_string); n--;) {
        uint64_t span;
        memcpy(&span, result->memory.data + n * sizeof span, sizeof span);
        model_string string = {pool + (span >> 32), span & UINT32_MAX};
        memcpy(result->memory.data + n * sizeof string, &string, sizeof string);
    }
}

static model_status make_room(struct call *call, int output) {
    struct result *result = &call->results[output];
    result->bytes = measure(&call->signature->outputs[output], call->sizes, result->shape);
    return reserve(call->context, &result->memory, result->bytes);
}

static const void *value_of(const model_context *context, int n) {
    if (n == ENTROPY) return context->entropy;
    return context->variables[n].has_changed ? context->variables[n].memory.data : WEIGHTS + STATE[n].initial;
}

static int64_t bytes_of(int variable) {
    int64_t shape[MAX_RANK + 1];
    return measure(&STATE[variable], NULL, shape);
}

/* Gives a variable this value, which may be its present one, in memory of its own. */
static model_status assign(model_context *context, int n, const void *value) {
    struct variable *variable = &context->variables[n];
    model_status status = reserve(context, &variable->memory, bytes_of(n));
    if (status) return status;
    if (value && value != variable->memory.data) memmove(variable->memory.data, value, (size_t)bytes_of(n));
    variable->has_changed = true;
    return MODEL_OK;
}

/* Calls the generated code once, in the arena as it is, and gives its status. */
static int64_t launch(struct call *call) {
    const struct signature *own = call->signature;
    int64_t frame[MAX_INPUTS + MAX_OUTPUTS + MAX_DIMS + 3], *word = frame;
#define PLACE(address) (*word++ = (int64_t)((uintptr_t)(address) - (uintptr_t)frame))
    for (int n = 0; n < own->told.inputs + own->takes_strings; n++) PLACE(call->operands[n]);
    for (int n = 0; n < own->variable_count; n++) PLACE(value_of(call->context, own->variables[n]));
    for (int n = 0; n < own->all_outputs; n++)
        if (!call->level->late[n]) PLACE(call->results[n].memory.data);
    PLACE(call->context->arena.data);
    for (int n = 0; n < own->dynamic_dims; n++) *word++ = call->sizes[n];
    if (own->found_dims) *word++ = call->context->arena.capacity;
    call->level->run(WEIGHTS, frame);
    return *word;
}

/* Runs the model, again with a larger heap if need be, and completes `sizes` with the data-dependent dimensions. */
static model_status compute(struct call *call) {
    model_context *context = call->context;
    const struct signature *own = call->signature;
    int64_t planned = size_of(call->level->arena_size, call->sizes);
    int64_t heap = own->found_dims ? FIRST_HEAP_BYTES : 0, code;
    const int64_t *table;
    if (ENTROPY >= 0 && syscall(SYS_getrandom, context->entropy, sizeof context->entropy, 0) < 0)
        return FAIL(context, MODEL_FAILED, "the system gives no random numbers");
    for (;;) {
        model_status status = reserve(context, &context->arena, plus(planned, heap));
        if (status) return status;
        table = (const int64_t *)(void *)context->arena.data;
        if ((code = launch(call)) != NO_ROOM) break;
        int64_t needed = table[0] - planned;
        if (needed > MAX_HEAP_BYTES)
            return FAIL(context, MODEL_NO_MEMORY,
                        "tensors with data-dependent shapes need %" PRId64 " bytes or more, but the limit is %" PRId64,
                        needed, MAX_HEAP_BYTES);
        heap = smaller(needed * HEAP_GROWTH, MAX_HEAP_BYTES);
    }
    for (int n = 0; n < own->found_dims; n++) call->sizes[own->dynamic_dims + n] = table[1 + n];
    if (!code) return MODEL_OK;
    const struct check *failed = &own->checks[code - 1];
    say(context, "%s", failed->message);
    for (int n = 0; n < failed->sizes; n++)
        say(context, "%s%" PRId64, n ? " is not " : ": ", size_of(failed->first_size + n, call->sizes));
    return MODEL_FAILED;
}

/* Gives memory of their own to the variables that change by rows, since the code may write to them while it runs. */
static model_status prepare_rows(struct call *call) {
    const struct signature *own = call->signature;
    const struct update *update = own->updates;
    model_status status = MODEL_OK;
    for (int n = own->told.outputs + own->gives_strings; n < own->all_outputs && !status; n += 1 + update++->by_rows)
        if (update->by_rows) status = assign(call->context, update->variable, value_of(call->context, update->variable));
    return status;
}

/* Makes a call's updates. A whole value changes places with the old one. */
static void commit(struct call *call) {
    const struct signature *own = call->signature;
    struct result *first = call->results + own->told.outputs + own->gives_strings, *end = call->results + own->all_outputs;
    const struct update *update = own->updates;
    for (struct result *result = first; result < end; result += 1 + update++->by_rows) {
        struct variable *variable = &call->context->variables[update->variable];
        struct block old = variable->memory;
        if (!update->by_rows) {
            *variable = (struct variable){result->memory, true};
            result->memory = old;
            continue;
        }
        const int64_t *indices = (const int64_t *)(void *)result->memory.data, count = result->shape[0];
        const int64_t bytes = count ? result[1].bytes / count : 0;
        for (int64_t n = 0; n < count; n++)
            memcpy(old.data + indices[n] * bytes, result[1].memory.data + n * bytes, (size_t)bytes);
    }
}

model_status model_call(model_context *context, int signature, const model_tensor *inputs, model_tensor *outputs) {
    if (!context) return MODEL_BAD_ARGUMENT;
    context->error[0] = '\0';
    if (!model_signature_at(signature)) return FAIL(context, MODEL_BAD_ARGUMENT, "there is no signature %d", signature);
    const struct signature *own = &SIGNATURES[signature];
    if (!inputs && own->told.inputs) return FAIL(context, MODEL_BAD_ARGUMENT, "the array of inputs is NULL");
    if (!outputs) return FAIL(context, MODEL_BAD_ARGUMENT, "the array of outputs is NULL");

    struct result *results = context->results[!context->latest];
    struct call call = {context, own, &own->levels[context->level], inputs, results, {0}, {0}};
    const int *late = call.level->late;
    model_status status = bind_sizes(&call);
    if (!status) status = pack_inputs(&call);
    for (int n = 0; n < own->all_outputs && !status; n++)
        if (!late[n]) status = make_room(&call, n);
    if (!status) status = prepare_rows(&call);
    if (!status) status = compute(&call);
    for (int n = 0; n < own->all_outputs && !status; n++) {
        if (!late[n] || (status = make_room(&call, n))) continue;
        const char *arena = context->arena.data;
        size_t bytes = (size_t)results[n].bytes / (is_string(&own->outputs[n]) ? sizeof(model_string) / sizeof(uint64_t) : 1);
        memcpy(results[n].memory.data, arena + ((const int64_t *)(const void *)arena)[late[n]], bytes);
    }
    if (status) return status;

    commit(&call);
    context->latest = !context->latest;
    for (int n = 0; n < own->told.outputs; n++) {
        if (is_string(&own->outputs[n])) unpack_strings(&results[n], results[own->told.outputs].memory.data);
        outputs[n] = (model_tensor){results[n].memory.data, (size_t)results[n].bytes, own->outputs[n].told.rank,
                                    results[n].shape};
    }
    return MODEL_OK;
}

model_status model_run(model_context *context, const model_tensor *inputs, model_tensor *outputs) {
    return model_call(context, 0, inputs, outputs);
}

static model_status check_variable(model_context *context, int variable, const model_tensor *value) {
    if (!context) return MODEL_BAD_ARGUMENT;
    context->error[0] = '\0';
    if (!model_variable(variable)) return FAIL(context, MODEL_BAD_ARGUMENT, "there is no variable %d", variable);
    return value ? MODEL_OK : FAIL(context, MODEL_BAD_ARGUMENT, "the variable's tensor is NULL");
}

model_status model_read(model_context *context, int variable, model_tensor *value) {
    model_status status = check_variable(context, variable, value);
    if (status) return status;
    const model_port *port = &STATE[variable].told;
    *value = (model_tensor){value_of(context, variable), (size_t)bytes_of(variable), port->rank, port->shape};
    return MODEL_OK;
}

model_status model_write(model_context *context, int variable, const model_tensor *value) {
    model_status status = check_variable(context, variable, value);
    if (!status) status = check_rank(context, "variable", &STATE[variable].told, value);
    if (!status) status = check_size(context, "variable", &STATE[variable], value, NULL);
    return status ? status : assign(context, variable, value->data);
}

static int best_level(void) {
    const struct level *levels = SIGNATURES[0].levels;
    const char *limit = getenv("TVM_BN_INSTRUCTIONS");
    int level = 0;
    for (int n = 0; n < LEVELS; n++)
        if (limit && !strcmp(limit, levels[n].name)) level = n;
    /* The last one needs nothing. */
    for (unsigned usable = usable_instructions(); levels[level].needs & ~usable;) level++;
    return level;
}

model_context *model_new(void) {
    model_context *context = calloc(1, sizeof *context);
    if (context) context->level = best_level();
    model_threads(0);
    return context;
}

void model_free(model_context *context) {
    if (!context) return;
    for (int turn = 0; turn < 2; turn++)
        for (int n = 0; n < MAX_OUTPUTS; n++) free(context->results[turn][n].memory.data);
    for (int n = 0; n < VARIABLES; n++) free(context->variables[n].memory.data);
    free(context->arena.data);
    free(context->strings.data);
    free(context);
}

model_status model_reset(model_context *context) {
    if (!context) return MODEL_BAD_ARGUMENT;
    context->error[0] = '\0';
    for (int n = 0; n < VARIABLES; n++) context->variables[n].has_changed = false;
    return MODEL_OK;
}

static bool is_below(int index, int count) { return 0 <= index && index < count; }

const model_signature *model_signature_at(int index) {
    return is_below(index, MODEL_SIGNATURES) ? &SIGNATURES[index].told : NULL;
}

const model_port *model_signature_input(int signature, int index) {
    const model_signature *told = model_signature_at(signature);
    return told && is_below(index, told->inputs) ? &SIGNATURES[signature].inputs[index].told : NULL;
}

const model_port *model_signature_output(int signature, int index) {
    const model_signature *told = model_signature_at(signature);
    return told && is_below(index, told->outputs) ? &SIGNATURES[signature].outputs[index].told : NULL;
}

const model_port *model_input(int index) { return model_signature_input(0, index); }

const model_port *model_output(int index) { return model_signature_output(0, index); }

const model_port *model_variable(int index) { return is_below(index, MODEL_VARIABLES) ? &STATE[index].told : NULL; }

const char *model_error(const model_context *context) {
    return context ? context->error : "the context is NULL, as it is when model_new finds no memory";
}

const char *model_instructions(const model_context *context) {
    return context ? SIGNATURES[0].levels[context->level].name : "";
}

int model_threads(int count) { return tvm_bn_pool1_threads(count); }
