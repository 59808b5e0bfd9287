"""The C compiler, the cache of what it builds, and the runtime that runs kernels on threads."""
