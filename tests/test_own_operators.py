"""The recurrence and the products with experts, against their definitions in float64."""

import pytest
import torch
from torch.nn.functional import normalize

from executorch_go._recording.operators import expert_product, recur


def token_by_token(query, key, value, log_decay, rate, documents, corrects):
    repeats = value.shape[2] // key.shape[2]
    query, key = (each.repeat_interleave(repeats, dim=2) for each in (query, key))
    state, results = value.new_zeros(len(value), value.shape[2], key.shape[3], value.shape[3]), []
    for token in range(value.shape[1]):
        state = state * log_decay[:, token, :, None, None].exp()
        if documents is not None and token:
            state = state * (documents[:, token] == documents[:, token - 1]).view(-1, 1, 1, 1)
        own_key, target = key[:, token, :, None], value[:, token, :, None]
        target = target - own_key @ state if corrects else target
        state = state + own_key.mT @ (rate[:, token, :, None, None] * target)
        results.append((query[:, token, :, None] @ state).squeeze(2))
    return torch.stack(results, dim=1)


def assert_same_with_gradients(ours, theirs, tensors):
    outcomes = []
    for function, dtype in ((ours, torch.float32), (theirs, torch.float64)):
        given = [each.to(dtype).requires_grad_() for each in map(torch.clone, tensors)]
        result = function(*given)
        seed = torch.randn(result.shape, generator=torch.Generator().manual_seed(0)).to(dtype)
        outcomes.append([result, *torch.autograd.grad(result, given, seed)])
    for got, wanted in zip(*outcomes, strict=True):
        assert got.shape == wanted.shape and (got - wanted).norm() <= 2e-5 * wanted.norm()


@pytest.mark.parametrize("corrects", [True, False])
@pytest.mark.parametrize(
    ("length", "starts", "strength"),
    [
        (2, None, 1),
        (64, None, 0.01),
        (65, [64], 0.01),
        (150, [1, 2, 63, 128, 149], 0.1),
        (130, None, 8),
        (1100, [70], 0.01),
    ],
)
def test_a_recurrence_is_its_definition(length, starts, strength, corrects):
    query, key = torch.randn(2, length, 2, 6), normalize(torch.randn(2, length, 2, 6), dim=-1)
    value, log_decay, rate = (
        torch.randn(2, length, 4, 5),
        -strength * torch.rand(2, length, 4),
        torch.rand(2, length, 4),
    )
    documents = None
    if starts:
        documents = torch.zeros(2, length, dtype=torch.int64)
        documents[0, starts] = 1
        documents = documents.cumsum(1)
    assert_same_with_gradients(
        lambda *given: recur(*given, documents, corrects),
        lambda *given: token_by_token(*given, documents, corrects),
        [query, key, value, log_decay, rate],
    )


@pytest.mark.parametrize("sums", [False, True])
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("shares_rows", [False, True])
def test_a_product_with_experts_is_its_definition(shares_rows, transposed, sums):
    # Expert 0 gets more tokens than are gathered at once, and expert 4 none.
    choices = torch.stack([torch.zeros(700, dtype=torch.int64), torch.randint(1, 4, (700,))], dim=1)
    x, weights = torch.randn(700, 6) if shares_rows else torch.randn(700, 2, 6), torch.randn(5, 6, 3)

    def by_copies(x, weights):
        rows = x[:, None, None] if shares_rows else x[:, :, None]
        y = (rows @ (weights.mT if transposed else weights)[choices]).squeeze(2)
        return y.sum(1) if sums else y

    assert_same_with_gradients(
        lambda x, weights: expert_product(x, choices, weights, transposed, sums),
        by_copies,
        [x, weights.mT.contiguous() if transposed else weights],
    )


@pytest.mark.parametrize("expert", [-1, 5])
def test_an_expert_that_does_not_exist_is_an_error(expert):
    with pytest.raises(IndexError, match=f"expert {expert}, and there are 5"):
        expert_product(torch.ones(1, 6), torch.tensor([[expert]]), torch.ones(5, 6, 3), False, True)
