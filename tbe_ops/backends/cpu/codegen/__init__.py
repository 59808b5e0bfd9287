"""From a compute graph to an object file. Imported only when a kernel is missing from the cache."""
