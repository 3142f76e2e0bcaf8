"""Handlers that simulate builtin callables. Importing each module registers its handlers."""

from sot.simulator.builtins import (  # noqa: F401
    arrays,
    classes,
    copying,
    debugging,
    deferred_logging,
    deferred_warnings,
    functions,
    inspection,
    iterators,
    lru_cache,
    mappings,
    objects,
    ordering,
    printing,
    protocols,
    sequences,
    sets,
    text,
)
