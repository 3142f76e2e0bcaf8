import pytest

from sot.config import is_set


@pytest.mark.parametrize("value", ["", "0", "False", "no", "OFF", "1", "yes"])
def test_flag_variable_is_true_unless_empty_or_false_value(value, monkeypatch):
    monkeypatch.setenv("SOT_VERIFY", value)
    assert is_set("SOT_VERIFY") == (value in ("1", "yes"))
