/* Runs compiled kernels on a pool of threads. Needs neither Python nor TVM. */
#ifndef TBE_OPS_RUNTIME_H
#define TBE_OPS_RUNTIME_H

#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* A kernel runs as `steps` steps in order, each of `tasks` tasks that may run at the same time. */
typedef struct {
    int64_t steps;
    int64_t tasks;
    int64_t shared_bytes; /* scratch that all tasks of a call share */
    int64_t local_bytes;  /* scratch of one task */
} tbe_plan;

/* The two functions that every compiled kernel exports. `run` sets `status` only if it fails. */
typedef struct {
    int32_t (*plan)(const int64_t *sizes, int64_t threads, tbe_plan *plan);
    int32_t (*run)(const int64_t *sizes, int64_t threads, void *const *tensors, const float *scalars, void *shared,
                   void *local, int64_t step, int64_t task, int32_t *status);
} tbe_kernel;

enum { TBE_OK = 0, TBE_BAD_INDEX = 1, TBE_NO_MEMORY = 2 };

/* Call before the first launch. */
void tbe_set_threads(int threads);

/* The threads of a framework that uses OpenMP. */
typedef struct {
    void (*parallel)(void (*body)(void *), void *argument, unsigned size, unsigned flags); /* GOMP_parallel */
    int (*thread_number)(void);                                                            /* omp_get_thread_num */
    unsigned size;
} tbe_team;

/* From now on, the calling thread's launches use this team instead of the pool. A size of 0 ends that. */
void tbe_borrow_team(tbe_team team);

/* `tensors` are dense: inputs, NULL where absent, then outputs. Safe from several threads and after fork. */
int tbe_launch(const tbe_kernel *kernel, const int64_t *sizes, void *const *tensors, const float *scalars);

#ifdef __cplusplus
}
#endif

#endif
