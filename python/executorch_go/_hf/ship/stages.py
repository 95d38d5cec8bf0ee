"""The stages of `ship`, as its progress bar names them."""

STAGES = BUILDING, TRACING, DELEGATING, EMITTING, CHECKING = (
    "building the model",
    "tracing the forward pass",
    "lowering to XNNPACK",
    "planning memory",
    "writing and checking",
)
