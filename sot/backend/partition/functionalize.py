"""Rewrites in-place writes as pure statements, in static single assignment form.

Each write gives its base tensor a new version: a new `Variable` with a new `Storage`. A view of an
earlier version is created again, from the latest one, when it is next read.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeAlias

from sot.backend.ops import decompose, is_native
from sot.backend.ops.view_updates import scatter_into_base
from sot.ir.function_graph import Statement, Storage, TensorMeta, Variable
from sot.ir.primitives import ELEMENTWISE, Node, PrimitiveGraph, Unsupported, require_supported
from sot.ir.pytree import find_variables, get_operands, tree_leaves, tree_map

FUNCTIONAL_WRITE = "functional_write"  # the name of a statement whose target is a `FunctionalWrite`
MAX_VIEW_DEPTH = 32
_WRITTEN_VIEW = object()  # in the arguments of a `FunctionalWrite`, the preceding view's result

NodeGetter: TypeAlias = Callable[[Variable], Node]
Decomposer: TypeAlias = Callable[[Statement, NodeGetter], dict[Variable, Node | None]]


class View(NamedTuple):
    statement: Statement  # has no constants, since those do not hold after a write
    parent: Variable
    result: Variable


@dataclass(eq=False)
class FunctionalWrite:
    """Returns a copy of a base tensor, with `write` applied to it through `views`."""

    views: Sequence[View]  # from the base to the written variable
    write: Statement

    def __call__(self, base: Any, arguments: Sequence[Any]) -> Any:
        """Run Paddle's kernels. `arguments` has the args and kwargs of each view and the write."""
        tensor = copy = base.clone()
        for view, view_arguments in zip(self.views, arguments, strict=False):
            results = tree_leaves(_call_on_view(view.statement, view_arguments, tensor))
            tensor = results[tree_leaves(view.statement.result).index(view.result)]
        _call_on_view(self.write, arguments[-1], tensor)
        return copy

    def apply_views(self, node: Node) -> Node:
        """Return the value of the written variable, given the base's value `node`."""
        for view in self.views:
            result = decompose(view.statement, node.graph, {view.parent: node}.__getitem__)
            node = _require_node(result[view.result])
        return node


def decompose_functional(
    statement: Statement, get_node: NodeGetter, decompose_operator: Decomposer
) -> dict[Variable, Node | None]:
    """Return the value of each result of `statement`, which may be a functional write."""
    functional = statement.target
    if not isinstance(functional, FunctionalWrite):
        return decompose_operator(statement, get_node)
    (written,), base = functional.write.written, get_node(statement.args[0])
    old_value = functional.apply_views(base)
    values = decompose_operator(
        functional.write, lambda variable: old_value if variable is written else get_node(variable)
    )
    new_value = _require_node(values[written])
    return {statement.result: scatter_into_base(base, functional.apply_views, new_value)}


class Functionalizer:
    """Tracks the views and the versions of the variables of one partition.

    Its methods take the graph's original variables. `append` receives each view that is created
    again.
    """

    def __init__(self, append: Callable[[Statement], None]) -> None:
        self.version_increments: Counter[Storage] = Counter()  # of each version, as in eager
        self.overwritten_storages: set[Storage] = set()
        self._append = append
        self._views: dict[Variable, View] = {}
        self._aliases: defaultdict[Storage, dict[Variable, None]] = defaultdict(dict)
        self._latest: dict[Variable, Variable] = {}

    def get_views(self, variable: Variable) -> list[View]:
        """Return the views that lead from the base tensor of `variable` to `variable`."""
        views = []
        while variable in self._views:
            views.append(self._views[variable])
            variable = views[-1].parent
        return views[::-1]

    def get_base(self, variable: Variable) -> Variable:
        views = self.get_views(variable)
        return views[0].parent if views else variable

    def find_live_aliases(
        self, variable: Variable, is_live: Callable[[Variable], bool]
    ) -> list[Variable]:
        """Return the other results that share memory with `variable` and satisfy `is_live`."""
        aliases = dict.fromkeys(filter(is_live, self._aliases[variable.storage]))
        self._aliases[variable.storage] = aliases
        return [alias for alias in aliases if alias is not variable]

    def resolve(self, variable: Variable) -> Variable:
        """Return the version of `variable` that has its current value."""
        view, latest = self._views.get(variable), self._latest.get(variable, variable)
        if view is None or variable.storage not in self.overwritten_storages:
            return latest
        if latest.storage is not self.resolve(view.parent).storage:
            renamed = self.rename_statement(view.statement)
            self._append(renamed)
            self._record_versions(view.statement, renamed)
        return self._latest.get(variable, variable)

    def rename_statement(self, statement: Statement) -> Statement:
        """Return `statement`, which is no functional write, on the current versions."""
        if all(variable.storage not in self.overwritten_storages for variable in statement.metas):
            return statement
        names = {variable: self.resolve(variable) for variable in get_operands(statement)}
        for result in find_variables(statement.result):
            parent = find_parent(statement, result)
            if parent is not None and result not in names:
                names[result] = Variable(-1, statement.metas[result], names[parent].storage)
        return rename_variables(statement, names)

    def record_results(
        self, statement: Statement, renamed: Statement, computed: Container[Variable]
    ) -> None:
        """Record the results of `statement` whose counterparts in `renamed` are `computed`."""
        pairs = zip(find_variables(statement.result), find_variables(renamed.result), strict=True)
        for result, version in pairs:
            if version in computed:
                self._aliases[result.storage][result] = None
                parent = find_parent(statement, result)
                if parent is not None and parent is not result:
                    self._views[result] = View(replace(statement, constants={}), parent, result)
        self._record_versions(statement, renamed)

    def create_write(
        self, write: Statement, base: Variable, old_meta: TensorMeta, new_meta: TensorMeta
    ) -> Statement:
        """Return a pure statement whose result is `base` after `write`.

        `base` is the written variable or its base tensor, with `old_meta` before the write and
        `new_meta` after it. Raises `Unsupported` if the result could differ from eager's.
        """
        (written,) = write.written
        others = [variable for variable in get_operands(write) if variable is not written]
        # What eager reads from memory that it is overwriting depends on its iteration order.
        require_supported(all(variable.storage is not written.storage for variable in others))
        require_supported(write.result is written or not find_variables(write.result))
        if sum(leaf is written for leaf in tree_leaves((write.args, write.kwargs))) > 1:
            require_supported(_is_elementwise_write(write))
        views = [] if base is written else self.get_views(written)
        write = rename_variables(write, {variable: self.resolve(variable) for variable in others})
        calls = [*((view.statement, view.parent) for view in views), (write, written)]
        arguments = [_replace_leaf((call.args, call.kwargs), operand) for call, operand in calls]
        old, new = self.resolve(base), Variable(-1, new_meta, Storage())
        metas = {variable: write.metas[variable] for variable in find_variables(arguments)}
        return Statement(
            FUNCTIONAL_WRITE,
            FunctionalWrite(views, write),
            (old, arguments),
            {},
            new,
            write.origin,
            {old: old_meta, **metas, new: new_meta},
            grad_enabled=write.grad_enabled,
            constants={v: value for v, value in write.constants.items() if v in metas},
            signature=(old_meta, *(call.signature or call for call, _ in calls)),
        )

    def record_write(self, write: Statement, base: Variable, functional: Statement) -> None:
        """Make the result of `functional`, which `create_write` returned, the latest `base`."""
        old, new = functional.args[0], functional.result
        self._views.pop(base, None)
        self._latest[base] = new
        self.overwritten_storages.add(base.storage)
        increments = self.version_increments
        increments[new.storage] = increments[old.storage] + write.version_increment

    def can_recreate(self, variable: Variable) -> bool:
        """Return whether the views that lead to `variable` decompose without their constants."""
        return all(is_native(view.statement) for view in self.get_views(variable))

    def restore_names(
        self, statements: Sequence[Statement], inputs: Container[Variable]
    ) -> list[Statement]:
        """Return `statements` with the original variable in place of each latest version.

        The first version takes the name of the latest, unless it is one of `inputs`: those are
        written in place.
        """
        if not self._latest:
            return list(statements)
        names = {version: variable for variable, version in self._latest.items()}
        names |= {v: version for v, version in self._latest.items() if v not in inputs}
        return [rename_variables(statement, names) for statement in statements]

    def _record_versions(self, statement: Statement, renamed: Statement) -> None:
        pairs = zip(find_variables(statement.result), find_variables(renamed.result), strict=True)
        self._latest |= {result: version for result, version in pairs if version is not result}


def find_parent(statement: Statement, result: Variable) -> Variable | None:
    """Return the operand of `statement` that shares memory with `result`, if there is one."""
    return next((v for v in get_operands(statement) if v.storage is result.storage), None)


def rename_variables(statement: Statement, names: Mapping[Variable, Variable]) -> Statement:
    """Return a copy of `statement` with each key of `names` replaced by its value."""

    def rename_leaf(leaf: Any) -> Any:
        return names.get(leaf, leaf) if type(leaf) is Variable else leaf

    trees = statement.args, statement.kwargs, statement.result, statement.written
    args, kwargs, result, written = tree_map(rename_leaf, trees)
    return replace(
        statement,
        args=args,
        kwargs=kwargs,
        result=result,
        written=written,
        metas={rename_leaf(variable): meta for variable, meta in statement.metas.items()},
        constants={rename_leaf(v): value for v, value in statement.constants.items()},
    )


def _is_elementwise_write(write: Statement) -> bool:
    """Return whether each element that `write` sets depends on no other old element."""
    graph, (written,) = PrimitiveGraph(), write.written
    inputs = {v: graph.add_input(meta.shape, meta.dtype) for v, meta in write.metas.items()}
    result = decompose(write, graph, inputs.__getitem__)[written]
    is_aligned = {inputs[written]: True}  # for each node that depends on `written`
    for node in graph.nodes:
        if operands := [is_aligned[x] for x in node.operands if x in is_aligned]:
            is_aligned[node] = node.op in ELEMENTWISE and all(operands)
    return result is not None and is_aligned.get(result, True)


def _require_node(node: Node | None) -> Node:
    if node is None:
        raise Unsupported
    return node


def _replace_leaf(arguments: Any, variable: Variable) -> Any:
    return tree_map(lambda leaf: _WRITTEN_VIEW if leaf is variable else leaf, arguments)


def _call_on_view(statement: Statement, arguments: Any, tensor: Any) -> Any:
    args, kwargs = tree_map(lambda leaf: tensor if leaf is _WRITTEN_VIEW else leaf, arguments)
    return statement.target(*args, **kwargs)
