"""The products of a mixture of experts, in which each token meets only the weights of the experts chosen for it.

`choices` is [token, choice], and holds the numbers of experts. A tensor of rows is [token, choice, feature], or
[token, feature] if a token's choices share one row. The weights are a stack of one matrix for each expert.
"""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

# internal/planner/memory has this number too.
_ROWS_AT_ONCE = 512


class Block(NamedTuple):
    """Some rows of an expert's matrix. A checkpoint may store those of the gate apart from the others."""

    rows: int
    # Gives x times the block, or times its transpose if the whole product is so.
    multiply: Callable[[Tensor], Tensor]


def dense_block(matrix: Tensor, *, transposed: bool) -> Block:
    """It computes in the dtype of x."""
    return Block(len(matrix), lambda x: x.mm((matrix.t() if transposed else matrix).to(x.dtype)))


class _Group(NamedTuple):
    """Choices of one expert."""

    expert: int
    # Their positions among all choices, and among the tokens.
    choices: Tensor
    tokens: Tensor

    def rows_of(self, tensor: Tensor) -> Tensor:
        if tensor.dim() == 2:
            return tensor.index_select(0, self.tokens)
        if tensor.is_contiguous():
            return tensor.flatten(0, 1).index_select(0, self.choices)
        return tensor[self.tokens, self.choices % tensor.shape[1]]


def _groups(choices: Tensor, experts: int) -> Iterator[_Group]:
    listed, positions = choices.flatten().sort(stable=True)
    chosen, counts = (each.tolist() for each in listed.unique_consecutive(return_counts=True))
    tokens = positions // choices.shape[1]
    end = 0
    for expert, count in zip(chosen, counts, strict=True):
        if not 0 <= expert < experts:
            raise IndexError(f"a token is routed to expert {expert}, and there are {experts}")
        start, end = end, end + count
        parts = -(-count // _ROWS_AT_ONCE)
        for part in range(parts):
            taken = slice(start + part * count // parts, start + (part + 1) * count // parts)
            yield _Group(expert, positions[taken], tokens[taken])


def _require_fit(rows: Tensor, choices: Tensor) -> None:
    if choices.dim() != 2 or rows.shape[:-1] not in (choices.shape, choices.shape[:1]):
        raise ValueError(f"rows of the shape {list(rows.shape)} do not fit choices of the shape {list(choices.shape)}")


@dataclasses.dataclass(frozen=True)
class Stack:
    """The experts' matrices, however they are stored."""

    shape: Sequence[int]
    transposed: bool
    blocks_of: Callable[[int], Sequence[Block]]

    def multiply(self, x: Tensor, choices: Tensor, *, sums: bool, empty: Callable[..., Tensor] | None = None) -> Tensor:
        """With `sums`, the results of a token's choices are added up. `empty` takes a shape and a dtype."""
        _require_fit(x, choices)
        empty = empty or x.new_empty
        experts, width = self.shape[0], self.shape[1 if self.transposed else 2]
        if sums:
            total = empty((len(choices), width), dtype=torch.promote_types(x.dtype, torch.float32)).zero_()
            for group in _groups(choices, experts):
                total.index_add_(0, group.tokens, self._times(group.rows_of(x), group.expert).to(total.dtype))
            return total if total.dtype == x.dtype else empty(total.shape, dtype=x.dtype).copy_(total)
        y = empty((choices.numel(), width), dtype=x.dtype)
        for group in _groups(choices, experts):
            y.index_copy_(0, group.choices, self._times(group.rows_of(x), group.expert))
        return y.view(*choices.shape, width)

    def _times(self, x: Tensor, expert: int) -> Tensor:
        blocks = self.blocks_of(expert)
        if len(blocks) == 1:
            return blocks[0].multiply(x)
        if self.transposed:
            return torch.cat([block.multiply(x) for block in blocks], dim=1)
        parts = x.split([block.rows for block in blocks], dim=1)
        first, *others = (block.multiply(part) for block, part in zip(blocks, parts, strict=True))
        return sum(others, first)


def product(x: Tensor, choices: Tensor, weights: Tensor, transposed: bool, sums: bool) -> Tensor:
    stack = Stack(weights.shape, transposed, lambda expert: [dense_block(weights[expert], transposed=transposed)])
    return stack.multiply(x, choices, sums=sums)


def weight_gradient(left: Tensor, right: Tensor, choices: Tensor, experts: int) -> Tensor:
    """For each expert, the product of the transpose of its rows on the left with those on the right."""
    _require_fit(left, choices)
    _require_fit(right, choices)
    gradient = left.new_zeros(experts, left.shape[-1], right.shape[-1])
    for group in _groups(choices, experts):
        gradient[group.expert].addmm_(group.rows_of(left).t(), group.rows_of(right))
    return gradient


OPERATORS: dict[str, Callable[..., Tensor]] = {
    "executorch_go::expert_product.out": product,
    "executorch_go::expert_weight_gradient.out": weight_gradient,
}
