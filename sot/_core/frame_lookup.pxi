# Finds the cache entry for a frame, invokes the callback on a miss, and runs the entry.

from cpython.mem cimport PyMem_Malloc

cdef enum:
    STACK_REGISTERS = 48


@cython.final
cdef class FrameView:
    """The read-only view of a frame that a callback receives."""

    cdef readonly CodeCache cache
    cdef readonly object code
    cdef readonly object globals
    cdef readonly object builtins
    cdef readonly tuple slots
    cdef readonly bint is_entry
    cdef object layout  # a code object that names the slots

    def __init__(self):
        raise TypeError("only the frame hook can create a FrameView")

    @property
    def locals(self):
        """Return the bound variables by name, as `locals()` would."""
        plain, cells, free = (
            self.layout.co_varnames, self.layout.co_cellvars, self.layout.co_freevars
        )
        count = sot_count_slots(<PyCodeObject*>self.layout)
        shares_slots = len(plain) + len(cells) + len(free) > count  # an argument and its cell
        names = plain + tuple([name for name in cells if not (shares_slots and name in plain)])
        started = self.code is None
        variables = {}
        for slot, (name, value) in enumerate(zip(names + free, self.slots)):
            in_cell = slot >= len(names) or started and name in cells
            if in_cell and PyCell_Check(<PyObject*>value):
                value = get_value_or_absent(PyCell_GET(<PyObject*>value))
            if value is not absent:
                # An inlined comprehension's variable hides a free one of the same name.
                variables.setdefault(name, value)
        return variables


cdef inline object get_value_or_absent(PyObject* value):
    return absent if value == NULL else <object>value


cdef FrameView create_frame_view(CodeCache cache, Scope* scope, code, bint is_entry):
    cdef FrameView view = FrameView.__new__(FrameView)
    cdef Py_ssize_t slot
    view.cache = cache
    view.layout = code
    view.globals = <object>scope.globals
    view.builtins = <object>scope.builtins
    view.is_entry = is_entry
    if scope.frame == NULL:
        view.slots = tuple([<object>scope.slots[slot] for slot in range(scope.slot_count)])
    else:
        view.code = code
        view.slots = tuple([
            get_value_or_absent(sot_get_initial_slot(<SotFrame*>scope.frame, slot))
            for slot in range(scope.slot_count)
        ])
    return view


cdef inline bint should_look_up(HookState* state, CodeCache cache) noexcept:
    if cache.skipped or cache.is_resume_code or cache.closed and not cache.trie_nodes:
        return False
    return has_room_for_lookup(state)


cdef object dispatch_call(HookState* state, CodeCache cache, Scope* scope, code, bint is_entry):
    """Look up and run an entry of `cache`. Return its result, `run_eagerly` or `run_hooked`."""
    cdef bint is_hook_held = hold_hook(state, True)
    cdef PyObject* callback = exchange_callback(state, NULL)
    cdef CacheEntry entry
    try:
        result = run_first_match(cache.trie_nodes, cache.buffer_size, <object>callback, scope)
        if result is not no_match:
            return result
        if cache.closed:
            return run_hooked
        entry = (<object>callback)(create_frame_view(cache, scope, code, is_entry))
        if entry is None:
            return run_hooked
        result = run_first_match((TrieNode(entry, 0),), entry.buffer_size, entry.callback, scope)
        return run_hooked if result is no_match else result
    finally:
        restore_callback(state, callback)
        if is_hook_held:
            release_hook(state, True)


cdef object no_match = object()


cdef object run_first_match(tuple trie_nodes, Py_ssize_t buffer_size, callback, Scope* scope):
    cdef PyObject* stack_buffer[STACK_REGISTERS]
    cdef Registers registers = Registers(&stack_buffer[0], 0)
    if buffer_size > STACK_REGISTERS:
        registers.items = <PyObject**>PyMem_Malloc(buffer_size * sizeof(PyObject*))
        if registers.items == NULL:
            raise MemoryError
    try:
        end_event = start_event("guards") if is_profiling() else None
        entry = find_first_match(trie_nodes, callback, scope, &registers)
        if end_event is not None:
            end_event()
        return no_match if entry is None else run_entry(entry, &registers)
    finally:
        truncate_registers(&registers, 0)
        if buffer_size > STACK_REGISTERS:
            PyMem_Free(registers.items)


cdef inline CacheEntry find_first_match(
    tuple trie_nodes, callback, Scope* scope, Registers* registers
):
    cdef TrieNode node
    cdef GuardProgram guards
    cdef Py_ssize_t shared = 0  # steps in common with the guards that ran last
    cdef Py_ssize_t passed = 0  # how many of those guards' steps passed
    for node in trie_nodes:
        shared = min(shared, node.shared)
        if shared > passed or node.entry.callback is not callback:
            continue
        guards = node.entry.guards
        truncate_registers(registers, guards.registers_before[shared])
        passed = guards.evaluate(shared, scope, registers)
        if passed == guards.length:
            return node.entry
        shared = guards.length
    return None


cdef inline void truncate_registers(Registers* registers, Py_ssize_t count) noexcept:
    cdef PyObject** items = registers.items
    cdef Py_ssize_t index
    for index in range(count, registers.count):
        Py_DECREF(items[index])
    registers.count = count


cdef inline object run_entry(CacheEntry entry, Registers* registers):
    cdef PyObject** arguments = registers.items + registers.count
    cdef Py_ssize_t index
    if entry.profitability is not None:
        entry.profitability.add(entry.gain)
        hook_state.profitable_run_count += entry.gain > 0
    if entry.replacement is None:
        return run_hooked if entry.keep_hook else run_eagerly
    for index in range(entry.argument_count):
        arguments[index] = registers.items[entry.arguments[index]]
    return call_vector(entry.replacement, arguments, entry.argument_count, NULL)
