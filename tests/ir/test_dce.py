from sot.ir.dce import drop_dead_statements
from sot.ir.dtype import DType
from sot.ir.function_graph import Effect, FunctionGraph, Statement, Storage, TensorMeta, Variable


def make_variables(count):
    return [Variable(n, TensorMeta((), (), DType.FLOAT32, True), Storage()) for n in range(count)]


def make_statement(name, args=(), result=None, effects=Effect.NONE):
    return Statement(name, print, args, {}, result, None, {}, effects)


def get_live_names(statements, outputs):
    graph = FunctionGraph({}, statements, outputs)
    drop_dead_statements(graph)
    return [statement.name for statement in graph.statements]


def test_only_unused_statements_without_effects_are_removed():
    a, b, c, d, e = make_variables(5)
    statements = [
        make_statement("feeds the output", (), [a, None]),
        make_statement("dead", (a,), b),
        make_statement("feeds a check", (), c),
        make_statement("check", ({"index": slice(c, None)},), d, Effect.MAY_FAIL),
        make_statement("draw", effects=Effect.RANDOM),
        make_statement("write", effects=Effect.WRITES),
        make_statement("output", ([a],), e),
    ]
    assert get_live_names(statements, [e]) == [
        statement.name for statement in statements if statement.name != "dead"
    ]


def test_overwritten_mode_change_is_removed():
    a, b = make_variables(2)
    mode = [make_statement("mode", effects=Effect.SETS_GLOBAL_STATE) for _ in range(3)]
    statements = [
        mode[0],
        make_statement("dead", (), a),
        mode[1],
        make_statement("live", (), b),
        mode[2],
    ]
    assert get_live_names(statements, [b]) == ["mode", "live", "mode"]
