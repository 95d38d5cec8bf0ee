"""Lets a model's own forward add what it will, such as its routers' auxiliary loss, to a loss of ours."""

import contextlib
from collections.abc import Callable, Iterator

import transformers
from torch import Tensor

# transformers' property `loss_function` reads this first.
_OWN_FUNCTION = "_loss_function"


@contextlib.contextmanager
def computed_by(model: transformers.PreTrainedModel, loss_of: Callable[[Tensor], Tensor]) -> Iterator[None]:
    """`loss_of` takes the logits."""
    attributes = vars(model)
    usual = attributes.get(_OWN_FUNCTION)
    attributes[_OWN_FUNCTION] = lambda logits, *_, **__: loss_of(logits)
    try:
        yield
    finally:
        if usual is None:
            del attributes[_OWN_FUNCTION]
        else:
            attributes[_OWN_FUNCTION] = usual
