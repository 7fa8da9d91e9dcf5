"""The shared checks must be able to fail."""

import pytest
import torch

import references
from helpers import PoisonedAllocator, assert_same_bits, assert_within_bound
from seqfuse.reference.rotary import rotary

EXACT = torch.tensor([1.0, -torch.inf], dtype=torch.float64)
PLAIN = torch.tensor([1.01, -torch.inf])


def test_the_bound_admits_twice_the_plain_error():
    assert_within_bound(torch.tensor([0.981, -torch.inf]), EXACT, PLAIN)


@pytest.mark.parametrize("actual", [[1.021, -torch.inf], [torch.nan, -torch.inf], [1.0, torch.inf], [1.0, -1e30]])
def test_the_bound_refuses(actual):
    with pytest.raises(AssertionError, match="exceeds"):
        assert_within_bound(torch.tensor(actual), EXACT, PLAIN)


def test_zeros_of_two_signs_are_not_the_same_bits():
    with pytest.raises(AssertionError, match="bits differ"):
        assert_same_bits(torch.tensor([0.0]), torch.tensor([-0.0]))


@pytest.mark.parametrize("offset", [-1, 6])
def test_a_write_beside_a_poisoned_tensor_is_caught(offset):
    allocator = PoisonedAllocator(guard_bytes=64)
    tensor = allocator.poisoned(torch.empty(2, 3))
    assert tensor.isnan().all()
    tensor.as_strided((1,), (1,), tensor.storage_offset() + offset).zero_()
    with pytest.raises(AssertionError, match="wrote outside"):
        allocator.check()


def test_a_reference_is_reused_only_for_the_very_same_inputs(monkeypatch):
    monkeypatch.setattr(references, "_sharing", True)
    runs, x = [], torch.zeros(2, 2)

    def run(function, inputs):
        runs.append(inputs)
        return {"run": torch.tensor(len(runs))}

    changes = [{}, {"x": x.clone()}, {"x": -x}, {"x": x.T}, {"x": x.int()}, {"x": x.view(4)}, {"inverse": True}, {}]
    found = [int(references.once(run, rotary, {"x": x} | change)["run"]) for change in changes]
    assert found == [1, 1, 2, 3, 4, 5, 6, 1]
