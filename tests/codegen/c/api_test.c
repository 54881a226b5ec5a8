/* Two libraries in one program, as test_c_library.py exports them. Prints nothing unless a check fails.
 *
 *   sums(x: float32(?, WIDTH), y: the same)  ->  x + y + the calls so far, and the positive elements of x
 *   twice(x: float32(8, WIDTH))              ->  2 x
 */
#define _GNU_SOURCE
#include <dirent.h>
#include <errno.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "sums.h"
#include "twice.h"

#define CHECK(condition) ((condition) ? (void)0 : (fprintf(stderr, "line %d: %s\n", __LINE__, #condition), exit(1)))

enum { ROWS = 8, WIDTH = 1 << 14, CALLERS = 4 };

static float X[ROWS * WIDTH + 1];

/* The linker sends the libraries' allocations here, where the one that this counts down to fails. */
static _Thread_local int allocations_left = -1;
int __real_posix_memalign(void **, size_t, size_t);
void *__real_calloc(size_t, size_t);
int __wrap_posix_memalign(void **data, size_t alignment, size_t bytes) {
    return allocations_left-- ? __real_posix_memalign(data, alignment, bytes) : ENOMEM;
}
void *__wrap_calloc(size_t count, size_t bytes) { return allocations_left-- ? __real_calloc(count, bytes) : NULL; }

static sums_status try_sums(sums_context *context, int64_t rows, float calls) {
    int64_t shape[] = {rows, WIDTH};
    sums_tensor x = {X, (size_t)rows * WIDTH * sizeof(float), 2, shape}, inputs[] = {x, x}, outputs[SUMS_OUTPUTS];
    sums_status status = sums_run(context, inputs, outputs);
    if (status) return status;
    CHECK(!*sums_error(context) && outputs[0].rank == 2 && outputs[0].shape[0] == rows && outputs[0].bytes == x.bytes);
    const float *total = outputs[0].data, *positive = outputs[1].data;
    int64_t found = 0;
    for (int64_t n = 0; n < rows * WIDTH; n++) {
        CHECK(total[n] == 2 * X[n] + calls);
        if (X[n] > 0) CHECK(found < outputs[1].shape[0] && positive[found++] == X[n]);
    }
    CHECK(outputs[1].rank == 1 && outputs[1].shape[0] == found);
    return status;
}

static void test_ports(void) {
    const sums_port *port = sums_input(1);
    CHECK(port->rank == 2 && port->shape[0] == -1 && port->shape[1] == WIDTH && port->element_bytes == 4);
    CHECK(!strcmp(port->name, "y") && !strcmp(port->dtype, "float32") && sums_output(1)->shape[0] == -1);
    CHECK(!sums_input(-1) && !sums_input(SUMS_INPUTS) && !sums_output(SUMS_OUTPUTS) && TWICE_INPUTS == 1);
}

static void refuse(sums_context *context, sums_tensor x, sums_tensor y, const char *words) {
    sums_tensor inputs[] = {x, y}, outputs[SUMS_OUTPUTS];
    CHECK(sums_run(context, inputs, outputs) == SUMS_BAD_ARGUMENT);
    CHECK(strstr(sums_error(context), words));
}

static void test_bad_calls_change_no_state(void) {
    sums_context *context = sums_new();
    CHECK(!try_sums(context, 2, 1));
    int64_t one[] = {1, WIDTH}, two[] = {2, WIDTH}, narrow[] = {1, 5}, negative[] = {-1, WIDTH};
    int64_t vast[] = {INT64_C(1) << 50, WIDTH};
    size_t row = WIDTH * sizeof(float);
    sums_tensor good = {X, row, 2, one}, outputs[SUMS_OUTPUTS];
    refuse(context, good, (sums_tensor){X, 20, 2, narrow}, "'y' must have shape (1, 16384), but has (1, 5)");
    refuse(context, (sums_tensor){X, row, 2, two}, good, "'x' must be 131072 bytes of float32, but is 65536");
    refuse(context, (sums_tensor){X, row, 1, one}, good, "must have 2 axes, but has 1");
    refuse(context, (sums_tensor){X, row, 2, negative}, good, "cannot have the size -1");
    refuse(context, (sums_tensor){X, 0, 2, vast}, (sums_tensor){X, 0, 2, vast}, "bytes");
    refuse(context, (sums_tensor){X, row, 0, NULL}, good, "its shape is NULL");
    refuse(context, (sums_tensor){NULL, row, 2, one}, good, "is NULL");
    refuse(context, (sums_tensor){(char *)X + 1, row, 2, one}, good, "not aligned");
    CHECK(sums_run(context, NULL, outputs) && sums_run(context, &good, NULL) && sums_run(NULL, &good, outputs));
    CHECK(sums_reset(NULL) == SUMS_BAD_ARGUMENT && *sums_error(NULL) && !*sums_instructions(NULL));
    sums_free(NULL);

    int64_t three[] = {3, WIDTH};
    sums_tensor unequal[] = {{X, 2 * row, 2, two}, {X, 3 * row, 2, three}};
    CHECK(sums_run(context, unequal, outputs) && strstr(sums_error(context), "2") && strstr(sums_error(context), "3"));
    CHECK(!try_sums(context, 0, 2) && !try_sums(context, 3, 3) && !sums_reset(context) && !try_sums(context, 1, 1));
    sums_free(context);
}

static void test_every_allocation_may_fail(void) {
    for (int spared = 0;; spared++) {
        allocations_left = spared;
        sums_context *context = sums_new();
        sums_status status = try_sums(context, 2, 1);
        int has_failed = allocations_left < 0;
        allocations_left = -1;
        CHECK(has_failed ? status == (context ? SUMS_NO_MEMORY : SUMS_BAD_ARGUMENT) : !status && spared > 3);
        CHECK(!status || (strstr(sums_error(context), context ? "allocate" : "memory")));
        if (context && status) CHECK(!try_sums(context, 2, 1));
        sums_free(context);
        if (!has_failed) return;
    }
}

static void test_an_output_is_the_next_input(void) {
    twice_context *context = twice_new();
    twice_tensor tensor = {X, ROWS * WIDTH * sizeof(float), 0, NULL};
    for (int call = 0; call < 3; call++) CHECK(!twice_run(context, &tensor, &tensor));
    for (int n = 0; n < ROWS * WIDTH; n++) CHECK(((const float *)tensor.data)[n] == 8 * X[n]);
    twice_free(context);
}

static void *call_both(void *number) {
    sums_context *context = sums_new();
    for (int call = 1; call <= 10; call++) {
        CHECK(!try_sums(context, 1 + (call + (intptr_t)number) % ROWS, (float)call));
        test_an_output_is_the_next_input();
        if (!number) sums_threads(2 + call % 2);
    }
    sums_free(context);
    return NULL;
}

static int thread_count(void) {
    int count = -2;
    DIR *tasks = opendir("/proc/self/task");
    while (readdir(tasks)) count++;
    closedir(tasks);
    return count;
}

static void *idle(void *unused) { return unused; }

static void test_threads_and_models_share_one_pool(void) {
    /* ThreadSanitizer starts a thread of its own with the program's first. */
    pthread_t callers[CALLERS];
    CHECK(!pthread_create(callers, NULL, idle, NULL) && !pthread_join(*callers, NULL));
    usleep(20000);
    int before = thread_count();
    CHECK(sums_threads(3) == 3 && twice_threads(0) == 3);
    for (intptr_t n = 0; n < CALLERS; n++) CHECK(!pthread_create(&callers[n], NULL, call_both, (void *)n));
    for (int n = 0; n < CALLERS; n++) pthread_join(callers[n], NULL);
    twice_threads(3);
    test_an_output_is_the_next_input();
    /* A joined thread leaves the list a moment later. */
    for (int wait = 0; wait < 500 && thread_count() != before + 2; wait++) usleep(10000);
    CHECK(thread_count() == before + 2);
}

static void test_a_forked_child_runs(void) {
    int status;
    pid_t child = fork();
    if (!child) {
        alarm(60);
        test_an_output_is_the_next_input();
        _exit(twice_threads(0) - 1);
    }
    CHECK(waitpid(child, &status, 0) == child && status == 0);
}

int main(void) {
    for (int n = 0; n < ROWS * WIDTH; n++) X[n] = (float)(n * 7 % 23 - 15);
    test_threads_and_models_share_one_pool();
    test_ports();
    test_bad_calls_change_no_state();
    test_every_allocation_may_fail();
    test_a_forked_child_runs();
    return 0;
}
