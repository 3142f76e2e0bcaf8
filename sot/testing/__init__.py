"""Checks for users' regression suites. The pytest plugin offers them as a fixture."""

from sot.testing.assertions import CALL_COUNT, assert_same_as_eager

__all__ = ["CALL_COUNT", "assert_same_as_eager"]
