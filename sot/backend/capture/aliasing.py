"""Creates a graph's variables, and tracks which share memory, a layout or autograd state."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Collection, Sequence

from sot.backend.capture.probe import InputMutation, OutputMeta
from sot.diagnostics.reasons import GraphBreak, Reason
from sot.ir.function_graph import Storage, TensorMeta, Variable
from sot.ir.pytree import has_contiguous_strides


class AliasTracker:
    def __init__(self) -> None:
        self.shared_layouts: set[Variable] = set()  # a new layout also applies to another tensor
        self.shared_autograd_metas: set[Variable] = set()  # and so does a new `stop_gradient`
        self.changed_metas: set[Variable] = set()
        self._indices = itertools.count()
        self._variable_counts: Counter[Storage] = Counter()

    def create_variable(self, meta: TensorMeta, storage: Storage) -> Variable:
        self._variable_counts[storage] += 1
        return Variable(next(self._indices), meta, storage)

    def create_output(self, output: OutputMeta, operands: Sequence[Variable]) -> Variable:
        """Return the variable for `output` of a call on `operands`, which may be one of them."""
        if output.same_as is not None:
            return operands[output.same_as]
        if output.view_of is None:
            return self.create_variable(output.meta, Storage(decoder=output.decoder))
        base = operands[output.view_of]
        view = self.create_variable(output.meta, base.storage)
        if output.shares_layout:
            self.shared_layouts |= {view, base}
        if output.shares_autograd_meta:
            self.shared_autograd_metas |= {view, base}
        return view

    def add_whole_slice(self, view: Variable, base: Variable, base_meta: TensorMeta) -> None:
        """Record that `view` is all of `base` at some sizes, where Paddle shares their state."""
        self.shared_autograd_metas |= {view, base}
        if not has_contiguous_strides(base_meta):
            self.shared_layouts |= {view, base}

    def check_mutation(self, op_name: str, variable: Variable, mutation: InputMutation) -> None:
        """Raise `GraphBreak` if `mutation` of `variable` may change another tensor's metadata.

        Tensors that share memory may share metadata too, and no probe shows which do.
        """
        is_shared = variable.storage.is_input or self._variable_counts[variable.storage] > 1
        if is_shared and (mutation.moved or mutation.meta[:3] != variable.meta[:3]):
            raise GraphBreak(
                Reason.UNSUPPORTED_TENSOR,
                f"{op_name} changes the layout of a shared {list(variable.meta.shape)} tensor",
            )
        if variable in self.shared_autograd_metas and mutation.meta != variable.meta:
            raise GraphBreak(
                Reason.AUTOGRAD,
                f"{op_name} changes the metadata of a tensor that shares its autograd state, "
                f"from {variable.meta} to {mutation.meta}",
            )

    def apply_mutation(self, variable: Variable, mutation: InputMutation) -> None:
        if mutation.meta != variable.meta:
            self.changed_metas.add(variable)
        variable.meta = mutation.meta
        if mutation.moved:
            self._assign_new_storage(variable)

    def move_variable(self, variable: Variable, meta: TensorMeta) -> Variable:
        """Give `variable` new memory and `meta`, and return a variable for its previous state."""
        previous = Variable(next(self._indices), variable.meta, variable.storage)
        variable.meta = meta
        self._assign_new_storage(variable)
        return previous

    def find_aliases(self, variable: Variable, candidates: Collection[Variable]) -> list[Variable]:
        """Return the `candidates` that share the memory of `variable`."""
        if self._variable_counts[variable.storage] == 1:
            return [variable] if variable in candidates else []
        return [other for other in candidates if other.storage is variable.storage]

    def _assign_new_storage(self, variable: Variable) -> None:
        variable.storage = Storage()
        self._variable_counts[variable.storage] = 1
