/* Faulting in fresh pages costs more than a norm does, so a few released blocks are kept for the next call. */
#define _GNU_SOURCE
#include "memory.h"

#include <pthread.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

enum {
    ALIGNMENT = 64,
    LARGE_BYTES = 128 << 10, /* from here on, malloc may give a released block's pages back to the system */
    /* Smaller blocks come from malloc even so. A training step holds hundreds, and they share the framework's heap. */
    MAPPED_BYTES = 8 << 20,
    HUGE_PAGE_BYTES = 2 << 20,
    KEPT_BLOCKS = 8,
    KEPT_BYTES = 64 << 20,
};

/* Stands just before the data. */
typedef struct {
    void *start;
    size_t capacity;
    size_t mapped; /* 0 for a block from malloc */
} header;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static void *kept[KEPT_BLOCKS]; /* oldest first */
static int kept_count;
static size_t kept_bytes;

static header *header_of(const void *data) { return (header *)data - 1; }

size_t tbe_capacity(const void *data) { return header_of(data)->capacity; }

static void *take_kept(int index) {
    void *data = kept[index];
    memmove(kept + index, kept + index + 1, (--kept_count - index) * sizeof *kept);
    kept_bytes -= tbe_capacity(data);
    return data;
}

static void give_back(void *data) {
    if (header_of(data)->mapped) munmap(header_of(data)->start, header_of(data)->mapped);
    else free(header_of(data)->start);
}

static void *place(void *start, size_t alignment, size_t capacity, size_t mapped) {
    void *data = (void *)(((uintptr_t)start + sizeof(header) + alignment - 1) / alignment * alignment);
    *header_of(data) = (header){start, capacity, mapped};
    return data;
}

/* The newest block that fits with at most a quarter to spare. Failing that, kept blocks go back to the system until
   they and the new block together are within the limit. */
static void *reuse_or_make_room(size_t bytes) {
    for (int index = kept_count - 1; index >= 0; index--) {
        size_t capacity = tbe_capacity(kept[index]);
        if (capacity >= bytes && capacity - bytes <= bytes / 4) return take_kept(index);
    }
    while (kept_count && kept_bytes + bytes > KEPT_BYTES) give_back(take_kept(0));
    return NULL;
}

void *tbe_allocate(size_t bytes) {
    if (bytes >= LARGE_BYTES) {
        pthread_mutex_lock(&lock);
        void *data = reuse_or_make_room(bytes);
        pthread_mutex_unlock(&lock);
        if (data) return data;
    }
    if (bytes < MAPPED_BYTES) {
        void *start = malloc(bytes + sizeof(header) + ALIGNMENT);
        return start ? place(start, ALIGNMENT, bytes, 0) : NULL;
    }
    size_t mapped = bytes + sizeof(header) + HUGE_PAGE_BYTES;
    void *start = mmap(NULL, mapped, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (start == MAP_FAILED) return NULL;
    void *data = place(start, HUGE_PAGE_BYTES, bytes, mapped);
    madvise(data, bytes, MADV_HUGEPAGE);
    return data;
}

void tbe_release(void *data) {
    if (!data) return;
    if (tbe_capacity(data) < LARGE_BYTES || tbe_capacity(data) > KEPT_BYTES) {
        give_back(data);
    } else {
        pthread_mutex_lock(&lock);
        while (kept_count == KEPT_BLOCKS || kept_bytes + tbe_capacity(data) > KEPT_BYTES) give_back(take_kept(0));
        kept[kept_count++] = data;
        kept_bytes += tbe_capacity(data);
        pthread_mutex_unlock(&lock);
    }
}

static void acquire(void) { pthread_mutex_lock(&lock); }
static void release(void) { pthread_mutex_unlock(&lock); }

__attribute__((constructor)) static void handle_fork(void) { pthread_atfork(acquire, release, release); }
