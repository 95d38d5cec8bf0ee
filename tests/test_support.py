"""The checks that the other tests rely on can fail."""

import pytest
import torch
from support import assert_same, calls, files, replay

import executorch_go as eg


def test_a_large_value_excuses_no_error():
    masked = torch.tensor([-1e9, -1e9, -1e9, 1, 2])
    assert_same(masked * (1 + 1e-6), masked)
    with pytest.raises(AssertionError):
        assert_same(masked + torch.tensor([0, 0, 0, 0, 0.01]), masked)


def test_a_refusal_for_another_reason_fails():
    module = eg._load_for_executorch(*files("view_of_map_operand"))
    module.close()
    with pytest.raises(AssertionError, match="closed"):
        replay(module, calls("view_of_map_operand"))
