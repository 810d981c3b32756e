// All threads run the same code `together`. Each SHARE loop deals its tasks out among them, and
// ends when all are done. The tasks are the same for any number of threads, and so are the results.

#pragma once

#include "structs.h"

#ifdef _OPENMP  // PyTorch's own threads, which would otherwise spin beside ours

#define SHARE(task, count) \
    _Pragma("omp for schedule(guided)") for (Size task = 0; task < (count); task++)

static void together(void work(const void *), const void *step, int threads) {
#pragma omp parallel num_threads(threads)
    work(step);
}

#else

#include <pthread.h>
#include <sched.h>

#define SPINS 20000  // before a waiting thread offers its core to others

// A step's tasks are numbered through all of its loops, and each thread draws the next number.
typedef struct {
    void (*work)(const void *);
    const void *step;
    _Atomic Size drawn, done;
} Team;

static _Thread_local Team *team;
static _Thread_local Size ticket, end;  // this thread's task, and the first after its current loop

#define SHARE(task, count)                                                            \
    for (Size start = end, task = (end += (count), ticket - start); has_task_or_waits(); \
         team->done++, ticket = team->drawn++, task = ticket - start)

static int has_task_or_waits(void) {
    for (Size spins = 0; ticket >= end && team->done < end; spins++)
        if (spins > SPINS) sched_yield();
    return ticket < end;
}

static void *join(void *joined) {
    team = joined, end = 0, ticket = team->drawn++;
    team->work(team->step);
    return NULL;
}

// If a thread cannot start, the others do its share.
static void together(void work(const void *), const void *step, int threads) {
    Team all = {work, step, 0, 0};
    pthread_t helpers[threads];
    int started = 0;
    while (started < threads - 1 && !pthread_create(helpers + started, NULL, join, &all)) started++;
    join(&all);
    while (started--) pthread_join(helpers[started], NULL);
}

#endif
