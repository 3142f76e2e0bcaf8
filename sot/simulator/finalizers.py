"""Detects that a frame releases an object that has a finalizer.

The simulator cannot create such an object, so it sees a function's own only at a resume point. A
replacement keeps its slots alive until it returns, which would delay the finalizer.
"""

from __future__ import annotations

from collections.abc import Iterable

from sot.guards.sources import Source
from sot.simulator.frame import SimulatedFrame
from sot.values.base import Item, Value
from sot.values.finalizers import has_finalizer, require_no_finalizer


def find_finalizable_objects(slots: Iterable[Item]) -> list[object]:
    return [slot.obj for slot in slots if isinstance(slot, Source) and has_finalizer(slot.obj)]


def require_referenced(objects: list[object], frames: list[SimulatedFrame]) -> None:
    items = (item for frame in frames for item in (*frame.slots, *frame.stack))
    sources = (item.source if isinstance(item, Value) else item for item in items)
    referenced_ids = {id(source.obj) for source in sources if source is not None}
    require_no_finalizer(obj for obj in objects if id(obj) not in referenced_ids)
