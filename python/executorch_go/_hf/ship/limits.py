"""Says which models cannot be shipped, before any is exported. It does not need ExecuTorch."""

import torch
import transformers

from executorch_go import _quiet
from executorch_go._errors import Code, Error
from executorch_go._hf.models import architecture, experts
from executorch_go._hf.planned.backbone import backbone_of
from executorch_go._hf.ship.cache import static_cache
from executorch_go._native import go
from executorch_go._text import quoted


def notice_for(model: transformers.PreTrainedModel) -> str | None:
    """For a model of `from_pretrained` that has been evaluated, and so has shown its operators."""
    operators = backbone_of(model).forward.forward_operators()  # type: ignore[attr-defined]
    lacking = sorted(operators - go.tables().common_operators.keys())
    kind = f"a model of type {model.config.model_type!r}"
    if reason := _reason(model):
        return f"`ship` cannot take {kind}, because {reason}."
    if lacking:
        return f"`ship` cannot take {kind}, because ExecuTorch's runtime lacks {quoted(lacking)}."
    return None if operators else f"`ship` may not take {kind}, since that needs a graph, and it runs without one."


def require_shippable(config: transformers.PreTrainedConfig) -> None:
    with torch.random.fork_rng(devices=[]), torch.device("cpu"), _quiet.without_logs():
        reason = _reason(architecture.empty_model(config, torch.float32))
    if reason:
        raise Error(
            f"cannot ship a model of type {config.model_type!r}, because {reason}. `merge` serves other runtimes",
            Code.NOT_SUPPORTED,
        )


def _reason(model: transformers.PreTrainedModel) -> str | None:
    if experts.are_in(model):
        return "it is a mixture of experts, which a shipped program cannot route to"
    try:
        static_cache(model.config.get_text_config(), length=1, in_place=True)
    except Error as failure:
        return str(failure)
    return None
