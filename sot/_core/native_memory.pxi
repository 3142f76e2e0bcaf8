# Memory that is kept between runs. The C library hands large blocks back to the system as soon as
# they are freed, and faulting them in again can take longer than a whole graph. All of this is
# used with the GIL held.
#
# Above RETAINED_BYTES, memory is freed once it has been idle for a number of runs. That limit
# starts low, so that one large run leaves nothing behind. It grows when freed memory is requested
# again, so that a program that repeats its large runs stops faulting pages in.

cdef extern from *:
    """
    #include <stdlib.h>
    #ifdef __GLIBC__
    #include <malloc.h>
    #define sot_trim_heap() ((void)malloc_trim(0))
    #else
    #define sot_trim_heap() ((void)0)
    #endif
    """
    void trim_heap "sot_trim_heap"()

cdef enum:
    PAGE = 4096
    MAX_POOLED_BLOCKS = 128
    MAX_POOLED_BYTES = 64 << 20
    RETAINED_BYTES = 16 << 20  # of the workspace, and again of the pooled blocks
    MIN_TRIM_BYTES = 4 << 20
    MIN_IDLE_RUNS = 2
    MAX_IDLE_RUNS = 1024


cdef struct Block:
    char* memory
    size_t size


cdef struct PooledBlock:
    Block block  # its `memory` is NULL if it was idle for too long
    int64_t last_run


cdef int64_t run_count = 0
# The working memory of the last run, which the next finds warm in the cache, whatever its graph.
cdef Block cached_workspace = Block(NULL, 0)
cdef int64_t workspace_last_run = -MAX_IDLE_RUNS  # that used over half of a large workspace
cdef int64_t workspace_idle_limit = 0
cdef PooledBlock pool[MAX_POOLED_BLOCKS]  # the memory of freed outputs, oldest first
cdef int pooled_count = 0
cdef size_t pooled_bytes = 0
cdef int64_t pool_idle_limit = MIN_IDLE_RUNS


cdef inline size_t round_up_to_pages(size_t size) noexcept nogil:
    return (size + PAGE - 1) & ~<size_t>(PAGE - 1)


cdef Block allocate_block(size_t size) except *:
    cdef Block block = Block(<char*>malloc(size), size)
    if block.memory == NULL:
        raise MemoryError
    return block


cdef inline int64_t extend_idle_limit(int64_t limit, int64_t idle_runs) noexcept:
    """Return the limit after memory was freed too early: it was needed after `idle_runs`."""
    return min(max(limit, 2 * idle_runs + MIN_IDLE_RUNS), MAX_IDLE_RUNS)


cdef Block acquire_workspace(size_t size) except *:
    """Return a block of at least `size` bytes. Concurrent runs get different blocks."""
    global run_count, workspace_last_run, workspace_idle_limit
    cdef Block cached = cached_workspace
    cdef int64_t idle_runs = run_count - workspace_last_run
    cached_workspace.memory, cached_workspace.size = NULL, 0
    run_count += 1
    if size > RETAINED_BYTES and cached.size <= RETAINED_BYTES:
        if idle_runs < MAX_IDLE_RUNS:
            workspace_idle_limit = extend_idle_limit(workspace_idle_limit, idle_runs)
        else:
            workspace_idle_limit = 0
    if max(size, cached.size) > RETAINED_BYTES and 2 * size > cached.size:
        workspace_last_run = run_count
    if cached.size >= size:
        return cached
    free(cached.memory)
    if size > max(<size_t>MIN_TRIM_BYTES, 2 * cached.size):
        trim_heap()  # the workspace replaces temporaries that Paddle's kernels have freed
    return allocate_block(size)


cdef void release_workspace(Block workspace) noexcept:
    cdef bint is_idle = run_count - workspace_last_run >= workspace_idle_limit
    if workspace.size > RETAINED_BYTES and is_idle:
        free(workspace.memory)
    else:
        free(cached_workspace.memory)
        cached_workspace.memory, cached_workspace.size = workspace.memory, workspace.size
    if pooled_bytes > RETAINED_BYTES:
        free_idle_blocks()


cdef void free_idle_blocks() noexcept:
    """Free idle blocks. Their entries remain, so that a later request shows a premature free."""
    global pooled_bytes
    cdef int index
    for index in range(pooled_count):
        if pooled_bytes <= RETAINED_BYTES or run_count - pool[index].last_run < pool_idle_limit:
            break
        if pool[index].block.memory != NULL:
            free(pool[index].block.memory)
            pool[index].block.memory = NULL
            pooled_bytes -= pool[index].block.size


cdef Block remove_pooled_block(int index) noexcept:
    global pooled_count, pooled_bytes
    cdef Block block = pool[index].block
    pooled_count -= 1
    if block.memory != NULL:
        pooled_bytes -= block.size
    memmove(&pool[index], &pool[index + 1], (pooled_count - index) * sizeof(PooledBlock))
    return block


cdef inline bint is_close_fit(size_t size, size_t capacity) noexcept:
    return size <= capacity <= size + size // 4


cdef Block acquire_block(size_t size) except *:
    global pool_idle_limit
    cdef int index
    for index in reversed(range(pooled_count)):  # the freed entries are the oldest
        if is_close_fit(size, pool[index].block.size):
            if pool[index].block.memory != NULL:
                return remove_pooled_block(index)
            pool_idle_limit = extend_idle_limit(pool_idle_limit, run_count - pool[index].last_run)
            remove_pooled_block(index)
            return allocate_block(size)
    for index in reversed(range(pooled_count)):
        if is_close_fit(pool[index].block.size, size):  # the new block can serve its requests
            free(remove_pooled_block(index).memory)
            break
    return allocate_block(size)


cdef void free_unused_memory() noexcept:
    global workspace_last_run, pool_idle_limit
    release_workspace(Block(NULL, 0))
    while pooled_count:
        free(remove_pooled_block(pooled_count - 1).memory)
    workspace_last_run, pool_idle_limit = run_count - MAX_IDLE_RUNS, MIN_IDLE_RUNS


@cython.final
@cython.no_gc
@cython.freelist(32)
cdef class PooledBuffer:
    """Owns the memory of one output, and returns it to the pool when that tensor is freed."""

    cdef Block block

    cdef char* acquire_memory(self, size_t size) except NULL:
        self.block = acquire_block(size + 64)
        return <char*>((<size_t>self.block.memory + 63) & ~<size_t>(63))

    def __dealloc__(self):
        global pooled_count, pooled_bytes
        if self.block.memory == NULL or self.block.size > MAX_POOLED_BYTES:
            free(self.block.memory)
            return
        cdef size_t max_other_bytes = MAX_POOLED_BYTES - self.block.size
        while pooled_count == MAX_POOLED_BLOCKS or pooled_bytes > max_other_bytes:
            free(remove_pooled_block(0).memory)
        pool[pooled_count] = PooledBlock(self.block, run_count)
        pooled_count += 1
        pooled_bytes += self.block.size
