# cython: auto_pickle=False, cdivision=True
"""Runs a list of generated kernels, with no Python between them."""

cimport cython
from cpython cimport array
from cpython.ref cimport Py_INCREF
from cpython.tuple cimport PyTuple_New, PyTuple_SET_ITEM
from libc.stdint cimport int64_t
from libc.stdlib cimport calloc, free, llabs, malloc
from libc.string cimport memmove, memset
from posix.mman cimport MADV_DONTNEED, madvise
from posix.unistd cimport _SC_PAGESIZE, sysconf

from sot._core.tensors cimport MAX_RANK, DLDataType, DLTensor, DLPackBridge, get_dlpack_dtype

include "marks.pxi"
include "native_memory.pxi"
include "native_threads.pxi"

cdef enum:
    MIN_POOLED_BYTES = 1 << 14  # bytes of an output
    MIN_WORK_PER_THREAD = 1 << 15  # in vector instructions, for each thread
    MIN_WORK_WITHOUT_GIL = 1 << 17
    MAX_FLAT_INPUTS = 16
    MAX_CACHED_TABLES = 1024
    STACK_WORKSPACE_WORDS = 1024
    DLPACK_CPU = 1


cdef struct SizeExpr:  # a constant plus an entry of the call's table, whose first entry is 0
    int64_t constant
    Py_ssize_t entry


cdef struct Layout:
    int ndim
    bint is_written  # an input that the program updates in place
    DLDataType dtype
    SizeExpr shape[MAX_RANK]
    SizeExpr strides[MAX_RANK]


cdef struct ByteRange:
    char* start
    char* stop


cdef struct Launch:
    Kernel kernel
    SizeExpr task_count
    SizeExpr work
    SizeExpr trip_count
    Py_ssize_t scan_length
    Py_ssize_t first_argument
    Py_ssize_t stepped_argument_count


cdef struct Argument:
    Py_ssize_t slot
    SizeExpr offset
    SizeExpr step


cdef int64_t STATIC_TABLE = 0


cdef inline int64_t evaluate_size(SizeExpr amount, const int64_t* table) noexcept nogil:
    return amount.constant + table[amount.entry]


cdef SizeExpr make_size_expr(size, dict entries) except *:
    if isinstance(size, int):
        return SizeExpr(size, 0)
    return SizeExpr(0, entries.setdefault(size, len(entries)))


cdef void* allocate_zeroed(size_t count, size_t size) except NULL:
    cdef void* memory = calloc(count + 1, size)
    if memory == NULL:
        raise MemoryError
    return memory


cdef bint has_layout(const DLTensor* view, const Layout* layout, const int64_t* table) noexcept:
    cdef int axis
    cdef bint strides_match = True, is_empty = False
    if view.ndim != layout.ndim or view.dtype.bits != layout.dtype.bits:
        return False
    for axis in range(view.ndim):
        if view.shape[axis] != evaluate_size(layout.shape[axis], table):
            return False
        is_empty |= view.shape[axis] == 0
        if view.shape[axis] != 1:
            strides_match &= view.strides[axis] == evaluate_size(layout.strides[axis], table)
    return view.dtype.code == layout.dtype.code and (strides_match or is_empty)


cdef ByteRange get_byte_range(const DLTensor* view) noexcept:
    """Return the smallest range that contains every element of `view`."""
    cdef int64_t itemsize = view.dtype.bits // 8, axis_span
    cdef ByteRange span = ByteRange(<char*>view.data, <char*>view.data + itemsize)
    cdef int axis
    for axis in range(view.ndim):
        if view.shape[axis] == 0:
            return ByteRange(NULL, NULL)
        axis_span = (view.shape[axis] - 1) * view.strides[axis] * itemsize
        span.start += min(axis_span, 0)
        span.stop += max(axis_span, 0)
    return span


cdef bint may_overlap_itself(const DLTensor* view) noexcept:
    """Return False if each stride of `view` exceeds the span of all axes with smaller strides."""
    cdef int axis, other
    cdef int64_t span
    for axis in range(view.ndim):
        span = 0
        for other in range(view.ndim):
            if other != axis and llabs(view.strides[other]) <= llabs(view.strides[axis]):
                span += (view.shape[other] - 1) * llabs(view.strides[other])
        if view.shape[axis] > 1 and llabs(view.strides[axis]) <= span:
            return True
    return False


cdef int64_t get_contiguous_size(const DLTensor* view) noexcept:
    """Return the element count of `view`, or 0 if it is not contiguous."""
    cdef int64_t size = 1
    cdef int axis
    for axis in reversed(range(view.ndim)):
        if view.shape[axis] != 1 and view.strides[axis] != size:
            return 0
        size *= view.shape[axis]
    return size


cdef void release_pages(char* start, size_t size) noexcept nogil:
    """Return the whole pages of this range to the system. Their contents become undefined."""
    cdef size_t page_size = sysconf(_SC_PAGESIZE)
    cdef size_t first = (<size_t>start + page_size - 1) // page_size * page_size
    cdef size_t stop = (<size_t>start + size) // page_size * page_size
    if first < stop:
        madvise(<void*>first, stop - first, MADV_DONTNEED)


cdef int choose_thread_count(const Launch* launch, const int64_t* table, int limit) noexcept nogil:
    if limit == 1:
        return 1
    cdef int64_t max_threads = evaluate_size(launch.work, table) // MIN_WORK_PER_THREAD
    return max(1, min(limit, evaluate_size(launch.task_count, table), max_threads))


@cython.final
cdef class ProgramRunner:
    cdef DLPackBridge bridge
    cdef readonly object program  # keeps the machine code alive
    cdef dict flat_tables  # by the element count of a flat call
    cdef object failure, evaluate, make_contiguous
    cdef Py_ssize_t input_count, symbol_count, output_count, launch_count, argument_count
    cdef Py_ssize_t arena_slot  # follows the inputs and outputs
    cdef Layout* layouts
    cdef SizeExpr* output_bytes
    cdef Launch* launches
    cdef Argument* arguments
    cdef SizeExpr arena_bytes, scratch_bytes, work
    cdef size_t address_bytes
    cdef int max_threads
    cdef bint is_linked, writes_inputs

    def __init__(
        self, DLPackBridge bridge not None, program, inputs, outputs, int threads, failure,
        sizing=None,
    ):
        entries = {0: 0}
        self.flat_tables = {}
        self.bridge, self.program, self.failure = bridge, program, failure
        self.input_count, self.output_count, self.max_threads = len(inputs), len(outputs), threads
        self.arena_slot = self.input_count + self.output_count
        self.layouts = <Layout*>allocate_zeroed(self.arena_slot, sizeof(Layout))
        for slot, meta in enumerate([*inputs, *outputs]):
            if len(meta.shape) > MAX_RANK:
                raise ValueError(f"shape {meta.shape} of slot {slot} exceeds rank {MAX_RANK}")
            self.layouts[slot].ndim = len(meta.shape)
            self.layouts[slot].dtype = get_dlpack_dtype(meta.dtype)
            for axis, (size, stride) in enumerate(zip(meta.shape, meta.strides)):
                self.layouts[slot].shape[axis] = make_size_expr(size, entries)
                self.layouts[slot].strides[axis] = make_size_expr(stride, entries)
        for slot in program.written_inputs:
            self.layouts[slot].is_written = self.writes_inputs = True
        self.output_bytes = <SizeExpr*>allocate_zeroed(self.output_count, sizeof(SizeExpr))
        for index, meta in enumerate(outputs):
            itemsize = self.layouts[self.input_count + index].dtype.bits // 8
            self.output_bytes[index] = make_size_expr(meta.size * itemsize, entries)

        all_arguments = [argument for launch in program.launches for argument in launch.arguments]
        self.argument_count = len(all_arguments)
        self.arguments = <Argument*>allocate_zeroed(len(all_arguments), sizeof(Argument))
        for index, (slot, offset) in enumerate(all_arguments):
            self.arguments[index] = Argument(slot, make_size_expr(offset, entries), SizeExpr(0, 0))

        self.launch_count = len(program.launches)
        self.launches = <Launch*>allocate_zeroed(self.launch_count, sizeof(Launch))
        first = 0
        for index, launch in enumerate(program.launches):
            work = make_size_expr(launch.work if threads > 1 else 0, entries)
            task_count = make_size_expr(launch.task_count, entries)
            trip_count = make_size_expr(launch.trip_count, entries)
            self.launches[index] = Launch(
                NULL, task_count, work, trip_count, launch.scan_length, first, len(launch.steps)
            )
            for position, step in enumerate(launch.steps, first):
                self.arguments[position].step = make_size_expr(step, entries)
            first += len(launch.arguments)

        work = sum([launch.work * launch.trip_count for launch in program.launches])
        self.work = make_size_expr(work, entries)
        self.arena_bytes = make_size_expr(program.arena_bytes, entries)
        self.scratch_bytes = make_size_expr(program.scratch_bytes, entries)
        self.address_bytes = (self.arena_slot + 2 + self.argument_count) * sizeof(void*)
        self.address_bytes += self.input_count * sizeof(ByteRange)
        if sizing is not None:
            self.symbol_count, evaluator, self.make_contiguous = sizing
            self.evaluate = evaluator(entries)
        elif len(entries) > 1:
            raise ValueError(f"sizing is None, but the sizes {list(entries)[1:]} are symbolic")

    def __dealloc__(self):
        free(self.layouts)
        free(self.output_bytes)
        free(self.launches)
        free(self.arguments)
        free_unused_memory()  # it may have been sized for this graph

    def __call__(self, *args):
        return self.call(args, None)

    def call_releasing(self, list releases not None, *args):
        return self.call(args, releases)

    def get_flat_address(self, tuple tensors not None):
        cdef ByteRange ranges[MAX_FLAT_INPUTS]
        return <size_t>ranges[0].start if self.bind_flat_inputs(tensors, ranges) else 0

    def call_flat(self, tuple tensors not None, array.array values not None):
        cdef ByteRange ranges[MAX_FLAT_INPUTS]
        cdef char* stack_memory[STACK_WORKSPACE_WORDS]
        cdef int64_t size = self.bind_flat_inputs(tensors, ranges)
        cdef Py_ssize_t index, last = self.input_count - 1
        if size == 0:
            return False
        cdef int64_t value_count = self.layouts[last].shape[0].constant
        if values.ob_descr.typecode != b"d" or len(values) != value_count:
            raise ValueError(f"values must be an array of {value_count} doubles, not {values}")
        ranges[last].start = values.data.as_chars
        cdef array.array entries = self.flat_tables.get(size)
        if entries is None:
            if len(self.flat_tables) == MAX_CACHED_TABLES:
                self.flat_tables.clear()
            entries = self.flat_tables[size] = array.array("q", self.evaluate(size))
        cdef const int64_t* table = <int64_t*>entries.data.as_voidptr
        cdef int threads = self.count_threads(table)
        # The shared workspace is avoided: its idle time is counted in runs, and a step has many.
        cdef size_t byte_count = self.get_workspace_bytes(table, threads)
        cdef char** memory = &stack_memory[0]
        if byte_count > sizeof(stack_memory):
            memory = <char**>allocate_block(byte_count).memory
        try:
            for index in range(self.input_count):
                memory[1 + index] = ranges[index].start
            self.execute(<char*>memory, table, threads, None)
        finally:
            if byte_count > sizeof(stack_memory):
                free(memory)
        return True

    cdef int64_t bind_flat_inputs(self, tuple tensors, ByteRange* ranges) except -1:
        """Fill `ranges` and return the size of the first tensor, or 0 if `tensors` do not fit."""
        cdef DLTensor view
        cdef Layout* layout
        cdef int64_t size, first_size = 0
        cdef Py_ssize_t index
        cdef bint is_flat = self.output_count == 0 and self.symbol_count == 1
        if not (is_flat and 1 < self.input_count <= MAX_FLAT_INPUTS):
            raise TypeError(
                f"a flat call needs 2 to {MAX_FLAT_INPUTS} inputs, 0 outputs and 1 symbol; "
                f"the program has {self.input_count}, {self.output_count} and {self.symbol_count}"
            )
        if len(tensors) != self.input_count - 1:
            return 0
        for index in range(self.input_count - 1):
            layout = &self.layouts[index]
            if not self.bridge.view(tensors[index], &view) or view.device_type != DLPACK_CPU:
                return 0
            if view.dtype.code != layout.dtype.code or view.dtype.bits != layout.dtype.bits:
                return 0
            size = get_contiguous_size(&view)
            if index == 0:
                first_size = size
            if size != (first_size if layout.shape[0].entry else layout.shape[0].constant):
                return 0
            ranges[index].start = <char*>view.data
            ranges[index].stop = <char*>view.data + size * (view.dtype.bits // 8)
        ranges[self.input_count - 1] = ByteRange(NULL, NULL)
        return 0 if self.has_overlapping_write(ranges) else first_size

    cdef tuple call(self, tuple args, list releases):
        cdef array.array entries
        cdef const int64_t* table = &STATIC_TABLE
        cdef Py_ssize_t expected_count = self.input_count + self.symbol_count
        if len(args) != expected_count:
            raise TypeError(f"args must have {expected_count} elements, not {len(args)}")
        if self.evaluate is not None:
            entries = array.array("q", self.evaluate(*args[self.input_count :]))
            table = <int64_t*>entries.data.as_voidptr
        cdef int threads = self.count_threads(table)
        cdef Block workspace = acquire_workspace(self.get_workspace_bytes(table, threads))
        try:
            return self.run(args, workspace.memory, table, threads, releases)
        finally:
            release_workspace(workspace)

    cdef inline int count_threads(self, const int64_t* table) noexcept:
        cdef Py_ssize_t index
        cdef int threads = 1, limit = self.max_threads
        for index in range(self.launch_count if limit > 1 else 0):
            threads = max(threads, choose_thread_count(&self.launches[index], table, limit))
        return threads

    cdef inline size_t get_workspace_bytes(self, const int64_t* table, int threads) noexcept:
        """Return the bytes of the addresses, the page-aligned arena and all scratch memory."""
        cdef size_t size = self.address_bytes + PAGE
        size += round_up_to_pages(evaluate_size(self.arena_bytes, table))
        return size + threads * round_up_to_pages(evaluate_size(self.scratch_bytes, table))

    cdef tuple run(
        self, tuple tensors, char* memory, const int64_t* table, int max_threads, list releases
    ):
        cdef char** slots = <char**>memory + 1
        cdef ByteRange* ranges = <ByteRange*>(memory + self.address_bytes) - self.input_count
        cdef DLTensor view
        cdef Py_ssize_t index
        cdef bint is_dense
        cdef list copies = None
        cdef tuple results = PyTuple_New(self.output_count)
        for index in range(self.output_count):
            result = self.allocate_output(index, table, &slots[self.input_count + index])
            Py_INCREF(result)
            PyTuple_SET_ITEM(results, index, result)
        for index in range(self.input_count):
            is_dense = self.bridge.view(tensors[index], &view)
            if self.writes_inputs:  # before any copy, which would hide an overlap
                if not is_dense or (self.layouts[index].is_written and may_overlap_itself(&view)):
                    raise self.failure(True)
                ranges[index] = get_byte_range(&view)
            if not (is_dense and has_layout(&view, &self.layouts[index], table)):
                if self.make_contiguous is None or self.layouts[index].is_written:
                    raise self.failure(True)
                copies = [self.make_contiguous(tensors[index]), copies]
                if not self.view_input(copies[0], index, table, &view):
                    raise self.failure(True)
            slots[index] = <char*>view.data
        if self.writes_inputs and self.has_overlapping_write(ranges):
            raise self.failure(True)
        self.execute(memory, table, max_threads, releases)
        return results

    cdef inline int execute(
        self, char* memory, const int64_t* table, int max_threads, list releases
    ) except -1:
        """Run all kernels. The slots of the inputs and outputs in `memory` are already filled."""
        cdef char** slots = <char**>memory + 1
        cdef Py_ssize_t index
        cdef int failed
        if not self.is_linked:  # only now, since the kernels may be compiled after `__init__`
            for index, launch in enumerate(self.program.launches):
                self.launches[index].kernel = <Kernel><size_t>launch.code.address
            self.is_linked = True
        slots[self.arena_slot] = <char*>round_up_to_pages(<size_t>memory + self.address_bytes)
        (<char**>memory)[0] = NULL  # slot -1, for immediate arguments

        cdef int threads = acquire_workers(max_threads)
        try:
            failed = self.launch_all(slots, table, threads, releases)
        finally:
            if threads > 1:
                release_workers()
        if failed:
            raise self.failure(False)
        return 0

    cdef bint has_overlapping_write(self, const ByteRange* ranges) noexcept:
        """Return whether a written input overlaps another input. Kernel arguments are noalias."""
        cdef Py_ssize_t slot, other
        for slot in range(self.input_count):
            for other in range(self.input_count if self.layouts[slot].is_written else 0):
                if other != slot and ranges[slot].start < ranges[other].stop:
                    if ranges[other].start < ranges[slot].stop:
                        return True
        return False

    cdef inline bint view_input(
        self, tensor, Py_ssize_t slot, const int64_t* table, DLTensor* view
    ) except -1:
        return self.bridge.view(tensor, view) and has_layout(view, &self.layouts[slot], table)

    cdef object allocate_output(self, Py_ssize_t output, const int64_t* table, char** data):
        cdef Layout* layout = &self.layouts[self.input_count + output]
        cdef int64_t shape[MAX_RANK]
        cdef int64_t strides[MAX_RANK]
        cdef int64_t size = evaluate_size(self.output_bytes[output], table)
        cdef DLTensor view
        cdef int axis
        for axis in range(layout.ndim):
            shape[axis] = evaluate_size(layout.shape[axis], table)
            strides[axis] = evaluate_size(layout.strides[axis], table)
        view.ndim, view.dtype = layout.ndim, layout.dtype
        view.shape, view.strides = &shape[0], &strides[0]
        if size < MIN_POOLED_BYTES:
            tensor = self.bridge.allocate(&view)
        else:
            buffer = <PooledBuffer>PooledBuffer.__new__(PooledBuffer)
            view.data = buffer.acquire_memory(size)
            tensor = self.bridge.wrap(&view, buffer)
        data[0] = <char*>view.data
        return tensor

    cdef int launch_all(
        self, char** slots, const int64_t* table, int threads, list releases
    ) except -1:
        cdef size_t* addresses = <size_t*>slots + self.arena_slot + 1
        cdef Argument* argument
        cdef Py_ssize_t index, first = 0, stop, offset, size
        cdef int failed = 0
        for index in range(self.argument_count):
            argument = &self.arguments[index]
            addresses[index] = <size_t>slots[argument.slot] + evaluate_size(argument.offset, table)
        if is_profiling():
            for index, launch in enumerate(self.program.launches):
                end_event = start_event(launch.name)
                failed = failed or self.launch_range(index, index + 1, slots, table, threads)
                end_event()
        elif releases is not None:
            for stop, offset, size in [*releases, (self.launch_count, 0, 0)]:
                with nogil:
                    failed = failed or self.launch_range(first, stop, slots, table, threads)
                    release_pages(slots[self.input_count - 1] + offset, size)
                first = stop
        elif evaluate_size(self.work, table) >= MIN_WORK_WITHOUT_GIL:
            with nogil:
                failed = self.launch_range(0, self.launch_count, slots, table, threads)
        else:
            failed = self.launch_range(0, self.launch_count, slots, table, threads)
        return failed

    cdef int launch_range(
        self, Py_ssize_t first, Py_ssize_t stop, char** slots, const int64_t* table, int available
    ) noexcept nogil:
        cdef Py_ssize_t index, member
        cdef int64_t iteration
        for index in range(first, stop):
            for iteration in range(evaluate_size(self.launches[index].trip_count, table)):
                for member in range(index, index + self.launches[index].scan_length):
                    if self.launch_one(&self.launches[member], slots, table, available):
                        return 1
        return 0

    cdef inline int launch_one(
        self, Launch* launch, char** slots, const int64_t* table, int available
    ) noexcept nogil:
        cdef size_t scratch_bytes = round_up_to_pages(evaluate_size(self.scratch_bytes, table))
        cdef char* scratch = slots[self.arena_slot]
        cdef char** pointers = slots + self.arena_slot + 1 + launch.first_argument
        cdef void** arguments = <void**>pointers
        cdef int64_t task_count = evaluate_size(launch.task_count, table)
        cdef int threads = choose_thread_count(launch, table, available), failed
        cdef Py_ssize_t index
        scratch += round_up_to_pages(evaluate_size(self.arena_bytes, table))
        if threads == 1:
            failed = launch.kernel(arguments, scratch, 0, task_count)
        else:
            failed = run_parallel(
                launch.kernel, arguments, scratch, scratch_bytes, task_count, threads
            )
        cdef Argument* stepped = self.arguments + launch.first_argument
        for index in range(launch.stepped_argument_count):
            pointers[index] += evaluate_size(stepped[index].step, table)
        return failed
