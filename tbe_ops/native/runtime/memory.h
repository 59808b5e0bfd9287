/* Cache-line-aligned memory for results and scratch. */
#ifndef TBE_OPS_MEMORY_H
#define TBE_OPS_MEMORY_H

#include <stddef.h>

void *tbe_allocate(size_t bytes); /* NULL if there is none */
void tbe_release(void *data);
size_t tbe_capacity(const void *data);

#endif
