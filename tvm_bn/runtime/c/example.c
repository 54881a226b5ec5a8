/* Runs the model on NumPy's files. For strings, the files are text with one on each line.
 *
 *     cc example.c libmodel.a -lm -pthread -o example
 *     ./example IN.npy... OUT.npy...
 */
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "model.h"

enum { MAX_AXES = 64, MAX_HEADER = 4096 };

static void require(int holds, const char *subject, const char *problem) {
    if (holds) return;
    fprintf(stderr, "example: %s: %s\n", subject, problem);
    exit(1);
}

/* As a .npy header gives it, such as '<f4'. To NumPy, bfloat16 is two opaque bytes. */
static void describe_dtype(const model_port *port, char text[16]) {
    char kind = strcmp(port->dtype, "bfloat16") ? port->dtype[0] : 'V';
    sprintf(text, "'%c%c%d'", port->element_bytes > 1 ? '<' : '|', kind, (int)port->element_bytes);
}

/* Reads the rest of a file, and closes it. */
static char *read_rest(FILE *file, const char *path, size_t *bytes) {
    long position = ftell(file);
    require(position >= 0 && !fseek(file, 0, SEEK_END), path, "it is not a regular file");
    *bytes = (size_t)(ftell(file) - position);
    char *data = malloc(*bytes + 1);
    require(data && !fseek(file, position, SEEK_SET) && fread(data, 1, *bytes, file) == *bytes, path,
            "it cannot be read into memory");
    fclose(file);
    return data;
}

/* The lines fill the first axis. Their text follows them in the same block of memory. */
static model_tensor read_lines(FILE *file, const char *path, const model_port *port, int64_t shape[MAX_AXES]) {
    size_t bytes, count = 0, row = 1;
    char *content = read_rest(file, path, &bytes);
    if (bytes && content[bytes - 1] != '\n') content[bytes++] = '\n';
    for (size_t n = 0; n < bytes; n++) count += content[n] == '\n';
    model_string *lines = malloc(count * sizeof *lines + bytes + 1);
    require(lines != NULL, path, "it cannot be read into memory");
    char *start = memcpy(lines + count, content, bytes), *end = start + bytes;
    free(content);
    if (bytes >= 3 && !memcmp(start, "\357\273\277", 3)) start += 3;
    for (size_t n = 0; n < count; n++) {
        char *stop = memchr(start, '\n', (size_t)(end - start));
        lines[n] = (model_string){start, (size_t)(stop - start) - (stop > start && stop[-1] == '\r')};
        start = stop + 1;
    }
    for (int axis = 1; axis < port->rank; axis++) row *= (size_t)(shape[axis] = port->shape[axis] < 1 ? 1 : port->shape[axis]);
    shape[0] = (int64_t)(count / row);
    return (model_tensor){lines, count * sizeof *lines, port->rank, shape};
}

static model_tensor read_tensor(const char *path, const model_port *port, int64_t shape[MAX_AXES]) {
    FILE *file = fopen(path, "rb");
    require(file != NULL, path, strerror(errno));
    if (!strcmp(port->dtype, "string")) return read_lines(file, path, port, shape);
    unsigned char start[12] = {0};
    require(fread(start, 1, 10, file) == 10 && !memcmp(start, "\223NUMPY", 6), path, "it is not a .npy file");
    require(start[6] == 1 || fread(start + 10, 1, 2, file) == 2, path, "its end is cut off");
    size_t length = start[8] | start[9] << 8 | start[10] << 16 | (size_t)start[11] << 24;
    char header[MAX_HEADER] = {0}, dtype[16], problem[MAX_HEADER + 64];
    require(length < MAX_HEADER && fread(header, 1, length, file) == length, path, "its header is damaged");

    describe_dtype(port, dtype);
    sprintf(problem, "expected %s, but it holds %.*s", port->dtype, (int)strcspn(header, "}") + 1, header);
    require(strstr(header, dtype) != NULL, path, problem);
    require(!strstr(header, "True"), path, "it is in Fortran order; save numpy.ascontiguousarray of it");
    char *cursor = strchr(header, '('), *end;
    require(cursor != NULL, path, "its header is damaged");
    model_tensor tensor = {NULL, 0, 0, shape};
    for (; tensor.rank < MAX_AXES && *cursor && *cursor != ')'; cursor = end) {
        shape[tensor.rank] = strtoll(cursor + 1, &end, 10);
        if (end == cursor + 1) break;
        tensor.rank++;
    }

    /* The library checks this length against the shape. */
    tensor.data = read_rest(file, path, &tensor.bytes);
    return tensor;
}

static int write_lines(FILE *file, const model_tensor *tensor) {
    const model_string *lines = tensor->data;
    for (size_t n = 0; n < tensor->bytes / sizeof *lines; n++) {
        fwrite(lines[n].data, 1, lines[n].bytes, file);
        fputc('\n', file);
    }
    return !ferror(file);
}

static int write_npy(FILE *file, const model_port *port, const model_tensor *tensor) {
    char header[MAX_HEADER], dtype[16];
    describe_dtype(port, dtype);
    int length = sprintf(header, "{'descr': %s, 'fortran_order': False, 'shape': (", dtype);
    for (int axis = 0; axis < tensor->rank; axis++)
        length += sprintf(header + length, "%lld, ", (long long)tensor->shape[axis]);
    /* The data starts at a multiple of 64 bytes. */
    length += sprintf(header + length, ")}%*s\n", 63 - (length + 12) % 64, "");
    fprintf(file, "\223NUMPY%c%c%c%c%s", 1, 0, length & 255, length >> 8, header);
    return fwrite(tensor->data, 1, tensor->bytes, file) == tensor->bytes;
}

/* An earlier result stays until the new one is whole. */
static void write_tensor(const char *path, const model_port *port, const model_tensor *tensor) {
    char draft[FILENAME_MAX];
    require(snprintf(draft, sizeof draft, "%s.part", path) < (int)sizeof draft, path, "the name is too long");
    FILE *file = fopen(draft, "wb");
    require(file != NULL, path, strerror(errno));
    int is_whole = strcmp(port->dtype, "string") ? write_npy(file, port, tensor) : write_lines(file, tensor);
    if (fclose(file) || !is_whole || rename(draft, path)) {
        const char *problem = strerror(errno);
        remove(draft);
        require(0, path, problem);
    }
}

int main(int count, char **arguments) {
    if (count != 1 + MODEL_INPUTS + MODEL_OUTPUTS) {
        fprintf(stderr, "usage: example IN.npy... OUT.npy..., with one file for each of these:\n");
        for (int n = 0; model_input(n); n++) fprintf(stderr, "  input  %s\n", model_input(n)->name);
        for (int n = 0; model_output(n); n++) fprintf(stderr, "  output %s\n", model_output(n)->name);
        return 2;
    }
    int64_t shapes[MODEL_INPUTS + 1][MAX_AXES];
    model_tensor inputs[MODEL_INPUTS + 1], outputs[MODEL_OUTPUTS + 1];
    for (int n = 0; n < MODEL_INPUTS; n++) inputs[n] = read_tensor(*++arguments, model_input(n), shapes[n]);

    model_context *context = model_new();
    model_status status = model_run(context, inputs, outputs);
    require(status == MODEL_OK, "the model failed", model_error(context));
    for (int n = 0; n < MODEL_OUTPUTS; n++) write_tensor(*++arguments, model_output(n), &outputs[n]);

    model_free(context);
    for (int n = 0; n < MODEL_INPUTS; n++) free((void *)inputs[n].data);
    return 0;
}
