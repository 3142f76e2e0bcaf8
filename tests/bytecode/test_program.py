import pytest

from sot.bytecode.program import decode_code
from tests.bytecode.corpus import CORPUS, Context, get_failure_points, run_with_log
from tests.bytecode.reference import Frame, make_initial_slots


def create_frame(function, log):
    return Frame(
        decode_code(function.__code__), function.__globals__, make_initial_slots(function, log)
    )


def summarize_run(run, failing_call):
    events, result, error = run_with_log(run, failing_call)
    return events, result, type(error)


@pytest.mark.parametrize("function", CORPUS)
def test_lowered_program_matches_cpython(function):
    for failing_call in get_failure_points(function):
        lowered = summarize_run(lambda log: create_frame(function, log).run(), failing_call)
        assert lowered == summarize_run(function, failing_call)


def test_lowered_generator_matches_cpython():
    def inner(log):
        yield log(1)
        return 2

    def generator(log):
        with Context(log):
            for i in range(2):
                log((yield i))
            try:
                log((yield from inner(log)))
            except KeyError:
                yield from "ab"

    def run_lowered(log):
        frame = create_frame(generator, log)
        frame.run()
        return frame.yielded

    def run_real(log):
        return list(generator(log))

    for failing_call in get_failure_points(run_real):
        assert summarize_run(run_lowered, failing_call) == summarize_run(run_real, failing_call)


def test_decoded_programs_and_resume_points_are_cached():
    code = CORPUS[0].__code__
    program = decode_code(code)
    offset = program.instructions[0].resume_offset
    assert decode_code(code) is program
    assert program.get_instruction_index(offset) == 0
    assert program.get_resume_point(offset) is program.get_resume_point(offset)
    assert program.get_resume_point(offset).program is program


def test_get_resume_point_rejects_other_offsets():
    with pytest.raises(ValueError, match="cannot be resumed at offset 1"):
        decode_code(CORPUS[0].__code__).get_resume_point(1)
