# Code caches, their entries, and the rule that skips code by its path.

from cpython.mem cimport PyMem_Calloc, PyMem_Free
from cpython.pyport cimport PY_SSIZE_T_MAX


@cython.final
cdef class CacheEntry:
    """The guards and the replacement function of one translation."""

    cdef readonly object callback
    cdef readonly GuardProgram guards
    cdef public object data
    cdef public ProfitabilityCounter profitability
    cdef public long long gain
    cdef object replacement
    cdef int* arguments
    cdef Py_ssize_t argument_count
    cdef Py_ssize_t buffer_size  # its registers, then its arguments
    cdef bint keep_hook
    cdef object __weakref__

    def __cinit__(
        self, callback, GuardProgram guards not None, replacement, arguments=(), keep_hook=False
    ):
        cdef Py_ssize_t index, register_count = guards.registers_before[guards.length]
        self.callback = callback
        self.guards = guards
        self.replacement = replacement
        self.keep_hook = keep_hook
        arguments = tuple(arguments)
        self.argument_count = len(arguments)
        self.buffer_size = register_count + self.argument_count
        self.arguments = <int*>PyMem_Calloc(self.argument_count, sizeof(int))
        if self.arguments == NULL:
            raise MemoryError
        for index, register in enumerate(arguments):
            if not 0 <= register < register_count:
                raise ValueError(f"the guards do not fill register {register}")
            self.arguments[index] = register

    def __dealloc__(self):
        PyMem_Free(self.arguments)


@cython.final
@cython.internal
cdef class TrieNode:
    """An entry, and the number of guard steps that it shares with the preceding entry."""

    cdef CacheEntry entry
    cdef Py_ssize_t shared

    def __cinit__(self, CacheEntry entry, Py_ssize_t shared):
        self.entry = entry
        self.shared = shared


cdef tuple insert_entry(tuple trie_nodes, CacheEntry entry):
    """Return `trie_nodes` with `entry` after the last node that shares the most guard steps with
    it, which preserves the depth-first order of the guard trie."""
    cdef Py_ssize_t index, shared, max_shared = 0, insert_index = 0
    for index in range(len(trie_nodes)):
        shared = entry.guards.count_shared_steps((<TrieNode>trie_nodes[index]).entry.guards)
        if shared >= max_shared:
            max_shared, insert_index = shared, index + 1
    return trie_nodes[:insert_index] + (TrieNode(entry, max_shared),) + trie_nodes[insert_index:]


cdef tuple remove_entry(tuple trie_nodes, CacheEntry entry):
    cdef list remaining = []
    cdef TrieNode node
    cdef Py_ssize_t shared = PY_SSIZE_T_MAX
    for node in trie_nodes:
        shared = min(shared, node.shared)
        if node.entry is not entry:
            remaining.append(TrieNode(node.entry, shared))
            shared = PY_SSIZE_T_MAX
    return tuple(remaining)


cdef PyObject* newest_cache = NULL  # head of the linked list of all caches (borrowed)


cdef class CodeCache:
    """The cache of one frame start or resume point."""

    cdef public bint skipped
    cdef public bint closed
    cdef public bint only_as_entry
    cdef public object data
    cdef public object program
    cdef public ProfitabilityCounter profitability
    cdef tuple trie_nodes  # replaced, never mutated, so that a lookup in progress is safe
    cdef Py_ssize_t buffer_size  # the maximum over all entries ever added
    cdef bint is_resume_code
    cdef bint on_skipped_path
    cdef size_t path_rule  # the version of the rule that `on_skipped_path` came from
    cdef PyObject* older
    cdef PyObject* newer
    cdef object __weakref__

    def __cinit__(self):
        global newest_cache
        self.trie_nodes = ()
        self.older = newest_cache
        if newest_cache != NULL:
            (<CodeCache>newest_cache).newer = <PyObject*>self
        newest_cache = <PyObject*>self

    def __dealloc__(self):
        global newest_cache
        if self.older != NULL:
            (<CodeCache>self.older).newer = self.newer
        if self.newer != NULL:
            (<CodeCache>self.newer).older = self.older
        elif newest_cache == <PyObject*>self:
            newest_cache = self.older

    @property
    def entries(self):
        return tuple([(<TrieNode>node).entry for node in self.trie_nodes])

    def add(self, CacheEntry entry not None):
        self.buffer_size = max(self.buffer_size, entry.buffer_size)
        self.update_entries(insert_entry, entry)

    def remove(self, CacheEntry entry not None):
        self.update_entries(remove_entry, entry)

    cdef update_entries(self, tuple (*change)(tuple, CacheEntry), CacheEntry entry):
        while True:  # another thread may run during `change`
            before = self.trie_nodes
            after = change(before, entry)
            if self.trie_nodes is before:
                self.trie_nodes = after
                return


def reset():
    """Clear and reopen every code cache."""
    cdef list caches = []
    cdef PyObject* link = newest_cache
    cdef CodeCache cache
    while link != NULL:
        if Py_REFCNT(link) > 0:  # or it is being freed, and this call comes from a finalizer
            caches.append(<object>link)
        link = (<CodeCache>link).older
    for cache in caches:
        cache.closed = cache.only_as_entry = False
        cache.trie_nodes = ()
        cache.data = cache.profitability = None


cdef void release_cache(void* cache) noexcept:
    Py_XDECREF(<PyObject*>cache)


cdef Py_ssize_t code_extra_index = sot_request_code_extra(release_cache)
if code_extra_index < 0:
    raise ImportError("no co_extra index is left for sot's code cache")


cdef inline PyObject* find_cache(code) except? NULL:
    cdef void* cache = NULL
    sot_get_code_extra(<PyObject*>code, code_extra_index, &cache)
    return <PyObject*>cache


cdef PyObject* borrow_cache(code) except NULL:
    cdef PyObject* existing = find_cache(code)
    if existing != NULL:
        return existing
    cache = CodeCache.__new__(CodeCache)
    if find_cache(code) == NULL:  # allocating may have run finalizers, and so other threads
        sot_set_code_extra(<PyObject*>code, code_extra_index, <PyObject*>cache)
        Py_NewRef(<PyObject*>cache)
    return find_cache(code)


cdef object require_code(code):
    if not isinstance(code, types.CodeType):
        raise TypeError(f"expected a code object, not {type(code).__name__}")
    return code


def get_code_cache(code):
    return <object>borrow_cache(require_code(code))


cdef tuple skipped_paths = ()
cdef tuple excepted_paths = ()
cdef size_t path_rule = 0
cdef str separator = os.sep


def skip_paths(prefixes, except_under=()):
    """Skip non-entry frames from the paths `prefixes`, except those under `except_under`."""
    global skipped_paths, excepted_paths, path_rule
    old_rule = skipped_paths, excepted_paths
    skipped_paths, excepted_paths = (
        tuple([<str?>os.fspath(path) for path in prefixes]),
        tuple([<str?>os.fspath(path) for path in except_under]),
    )
    path_rule += 1
    return old_rule


cdef Py_ssize_t find_longest_prefix(str filename, tuple paths) except -1:
    cdef Py_ssize_t longest = 0
    cdef str path
    for path in paths:
        if len(path) > longest and filename.startswith(path) and (
            len(path) == len(filename)
            or path.startswith("<")
            or path.endswith(separator)
            or filename.startswith(separator, len(path))
        ):
            longest = len(path)
    return longest


cdef PyObject* get_cache_with_path_rule(code) except NULL:
    cdef CodeCache cache = <CodeCache>borrow_cache(code)
    if cache.path_rule != path_rule:
        filename = <str>(<PyCodeObject*>code).co_filename
        cache.on_skipped_path = (
            find_longest_prefix(filename, skipped_paths)
            > find_longest_prefix(filename, excepted_paths)
        )
        cache.path_rule = path_rule
    return <PyObject*>cache
