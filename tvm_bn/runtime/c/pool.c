/* Connects the pool of threads.ll to a C program, as native.py and host.py connect it to Python. */
#define _GNU_SOURCE
#include "pool.h"

#include <limits.h>
#include <pthread.h>
#include <sched.h>
#include <semaphore.h>
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define SHARED __attribute__((weak))
#define HIDDEN __attribute__((weak, visibility("hidden")))

#ifndef SYSTEM_ROOT
#define SYSTEM_ROOT ""
#endif

/* From threads.ll. */
void tvm_bn_pool1_resize(int64_t threads, int64_t spins);
int tvm_bn_pool1_size(void);
void tvm_bn_pool1_forget(void);
int tvm_bn_pool1_run(tvm_bn_task *task, void *closure, int requested);

/* Workers take none of the program's signals, and get more stack than musl would give them. */
static int start_worker(pthread_t *thread, const pthread_attr_t *unused, void *(*work)(void *), void *argument) {
    (void)unused;
    sigset_t all, usual;
    pthread_attr_t attributes;
    sigfillset(&all);
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, 2 << 20);
    pthread_sigmask(SIG_SETMASK, &all, &usual);
    int failure = pthread_create(thread, &attributes, work, argument);
    pthread_sigmask(SIG_SETMASK, &usual, NULL);
    pthread_attr_destroy(&attributes);
    return failure;
}

HIDDEN __typeof__(&pthread_create) __tvm_bn_pthread_create = start_worker;
HIDDEN __typeof__(&sem_init) __tvm_bn_sem_init = sem_init;
HIDDEN __typeof__(&sem_post) __tvm_bn_sem_post = sem_post;
HIDDEN __typeof__(&sem_wait) __tvm_bn_sem_wait = sem_wait;

/* A count from the environment. OpenMP allows a list, whose first entry is for the outermost loop. */
static long setting(const char *variable, long otherwise) {
    char *text = getenv(variable), *end;
    long count = text ? strtol(text, &end, 10) : -1;
    return count >= 0 && end > text && strchr(", ", *end) ? count : otherwise;
}

/* The number at this position in a control group's file. Otherwise 0, as for "max". */
static long control(const char *mount, const char *group, const char *name, int position) {
    char path[PATH_MAX];
    long numbers[2] = {0, 0};
    int length = snprintf(path, sizeof path, SYSTEM_ROOT "/sys/fs/cgroup%s%s/%s", mount, group, name);
    FILE *file = length < PATH_MAX ? fopen(path, "re") : NULL;
    if (!file) return 0;
    int count = fscanf(file, "%ld %ld", &numbers[0], &numbers[1]);
    fclose(file);
    return position < count ? numbers[position] : 0;
}

/* `cores`, or if that is less, the quota of this group or of one above it, rounded up. */
static long within_quota(long cores, char *group, int version) {
    for (char *end = group + strlen(group); end; end = strrchr(group, '/')) {
        *end = '\0';
        long quota = version == 2 ? control("", group, "cpu.max", 0) : control("/cpu", group, "cpu.cfs_quota_us", 0);
        if (quota <= 0) continue;
        long period = version == 2 ? control("", group, "cpu.max", 1) : control("/cpu", group, "cpu.cfs_period_us", 0);
        if (period > 0 && (quota - 1) / period < cores) cores = (quota - 1) / period + 1;
    }
    return cores;
}

static long usable_cores(void) {
    cpu_set_t allowed[8];
    long cores = sched_getaffinity(0, sizeof allowed, allowed) ? 1 : CPU_COUNT_S(sizeof allowed, allowed);
    FILE *groups = fopen(SYSTEM_ROOT "/proc/self/cgroup", "re");
    if (!groups) return cores;
    /* Each line is `number:controllers:group`. */
    for (char line[PATH_MAX]; fgets(line, sizeof line, groups);) {
        char *rest = line;
        strsep(&rest, ":");
        char *controllers = strsep(&rest, ":"), *group = strsep(&rest, "\n");
        if (!group) continue;
        if (!*controllers) cores = within_quota(cores, group, 2);
        for (char *name; (name = strsep(&controllers, ","));)
            if (!strcmp(name, "cpu")) cores = within_quota(cores, group, 1);
    }
    fclose(groups);
    return cores;
}

static void resize(long count) { tvm_bn_pool1_resize(count, setting("TVM_THREAD_POOL_SPIN_COUNT", SPINS)); }

static void start(void) {
    long count = setting("TVM_NUM_THREADS", 0);
    if (!count) count = setting("OMP_NUM_THREADS", 0);
    /* Without the handler, a child could wait for a worker that it has not inherited. */
    resize(pthread_atfork(NULL, NULL, tvm_bn_pool1_forget) ? 1 : count ? count : usable_cores());
}

SHARED int tvm_bn_pool1_threads(int count) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, start);
    if (count > 0) resize(count);
    return tvm_bn_pool1_size();
}

/* In a program built with ThreadSanitizer, which cannot see the pool's atomics, these tell it what they order. */
SHARED void __tsan_acquire(void *address);
SHARED void __tsan_release(void *address);

struct watched {
    tvm_bn_task *task;
    void *closure;
};

static int watched_task(int number, void *job, void *closure) {
    struct watched *watched = closure;
    __tsan_acquire(&watched->task);
    int status = watched->task(number, job, watched->closure);
    __tsan_release(&watched->closure);
    return status;
}

SHARED int tvm_bn_pool1_launch(tvm_bn_task *task, void *closure, int requested) {
    if (!__tsan_acquire) return tvm_bn_pool1_run(task, closure, requested);
    struct watched watched = {task, closure};
    __tsan_release(&watched.task);
    int status = tvm_bn_pool1_run(watched_task, &watched, requested);
    __tsan_acquire(&watched.closure);
    return status;
}
