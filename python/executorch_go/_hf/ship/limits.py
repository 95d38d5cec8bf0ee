"""Says which models cannot be shipped, from their configuration alone. It does not need ExecuTorch."""

import torch
import transformers

from executorch_go import _quiet
from executorch_go._errors import Code, Error
from executorch_go._hf.models import architecture, experts
from executorch_go._hf.ship.cache import static_cache


def obstacle_in(model: transformers.PreTrainedModel) -> str | None:
    """It follows "cannot ship"."""
    reason = _reason(model)
    return reason and f"a model of type {model.config.model_type!r}, because {reason}"


def require_shippable(config: transformers.PreTrainedConfig) -> None:
    with torch.random.fork_rng(devices=[]), torch.device("cpu"), _quiet.without_logs():
        obstacle = obstacle_in(architecture.empty_model(config, torch.float32))
    if obstacle:
        raise Error(f"cannot ship {obstacle}. `merge` makes a folder for other runtimes", Code.NOT_SUPPORTED)


def _reason(model: transformers.PreTrainedModel) -> str | None:
    if experts.are_in(model):
        return "it is a mixture of experts, which a shipped program cannot route to"
    try:
        static_cache(model.config.get_text_config(), length=1, in_place=True)
    except Error as failure:
        return str(failure)
    return None
