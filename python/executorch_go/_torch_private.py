"""Every private API of torch that exporting, loading and running need. `make test-torch` tries them on other releases.

`ship` uses others. It runs only beside ExecuTorch, whose wheels each suit one torch.
"""

import collections
import contextlib
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode
from torch.utils._pytree import register_pytree_node as register_pytree_node
from torch.utils._pytree import tree_leaves as tree_leaves
from torch.utils._pytree import tree_map_only as tree_map_only
from torch.utils._pytree import tree_structure as tree_structure
from torch.utils._pytree import tree_unflatten as tree_unflatten

# The library that links all the others.
EXTENSION_FILE = torch._C.__file__
# The one with the CPU's kernels. internal/system/onednn names the symbols that we need of it.
LINUX_KERNELS_LIBRARY = "libtorch_cpu.so"
# What it calls MKL's mkl_free_buffers. That one leaves alone the buffers that are in use.
FREE_MKL_BUFFERS = "mkl_serv_free_buffers"

# Modes. Unlike their public twins, these run no Python code, so Ctrl-C cannot leave one in force.
NoAutocast = torch._C._DisableAutocast
NoAutograd = torch._C._AutoDispatchBelowADInplaceOrView
InferenceMode = torch._C._InferenceMode
set_grad_enabled = torch._C._set_grad_enabled

# What is going on around a call.
is_profiling = torch._C._autograd._profiler_enabled
is_under_dispatch_mode = torch._C._len_torch_dispatch_stack
is_recording = torch._C._is_tracing
is_inside_transform = torch._C._are_functorch_transforms_active


def is_inside_forward_ad() -> bool:
    return forward_ad._current_level >= 0


# torch.compiler.disable would import the compiler, which takes a second.
disable_compiler_lazily: Callable[[Any], Any] = torch._compile._disable_dynamo
COMPILER_MODULE = "torch._dynamo"


@contextlib.contextmanager
def as_if_exporting() -> Iterator[None]:
    """Models and distributions then skip what reads values, and autograd repeats a view without using its strides."""
    from torch.export._trace import _compiling_state_context  # type: ignore[attr-defined]

    distribution = torch.distributions.Distribution
    validates, distribution._validate_args = distribution._validate_args, False
    try:
        with _compiling_state_context(), torch.autograd.grad_mode._force_original_view_tracking(True):
            yield
    finally:
        distribution._validate_args = validates


# Autograd numbers its nodes in the order in which it makes them.
next_node_number: Callable[[], int] = torch._C._autograd._get_sequence_nr


def running_node_number() -> int | None:
    node = torch._C._current_autograd_node()
    return None if node is None else int(node._sequence_nr())


def drain_saved_tensors(ctx: Any) -> Iterator[Tensor]:
    """For a Function's `backward`. Unless the graph is retained, each is freed once the caller has done with it."""
    waiting = collections.deque(ctx.saved_tensors)
    ctx.maybe_clear_saved_tensors()
    while waiting:
        yield waiting.popleft()


# The dispatcher's operators.
all_operator_names = torch._C._dispatch_get_all_op_names
schemas_named = torch._C._jit_get_schemas_for_operator
has_any_kernel = torch._C._dispatch_has_kernel
has_kernel_for_key = torch._C._dispatch_has_kernel_for_dispatch_key
dispatch_key_of_device = torch._C._dispatch_key_for_device


def schema_of(overload: Any) -> Any:
    return overload._schema


def function_of(overload: Any) -> Any:
    """It skips the overload's own `__call__`, which is Python."""
    return overload._op


# Tensors.
is_alias_of: Callable[[Tensor, Tensor], bool] = torch._C._is_alias_of  # type: ignore[attr-defined]


def copy_each(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    """One call, so that Ctrl-C comes before all the copies or after them."""
    torch._foreach_copy_(tuple(targets), tuple(sources))


def version_of(tensor: Tensor) -> int:
    """It counts the writes in place. An inference tensor has no count."""
    return 0 if tensor.is_inference() else tensor._version


def was_written(tensor: Tensor) -> bool:
    return tensor._version > 0


# Subclasses of Tensor.
make_wrapper_subclass = Tensor._make_wrapper_subclass
NoTorchFunction = torch._C.DisableTorchFunctionSubclass
disabled_torch_function = torch._C._disabled_torch_function_impl


# Modules. `Model` also overrides `_apply` and `_save_to_state_dict`.
CHILDREN = "_modules"
PARAMETERS = "_parameters"
BUFFERS = "_buffers"
# A module's own children, parameters and buffers, each a dict by name.
tables_of = operator.attrgetter(CHILDREN, PARAMETERS, BUFFERS)
# A module's own hooks around its two passes, each a dict.
hooks_of = operator.attrgetter("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")


def global_hooks() -> Sequence[dict[int, Any]]:
    kinds = ("forward_pre", "forward", "backward_pre", "backward")
    return [getattr(torch.nn.modules.module, f"_global_{kind}_hooks") for kind in kinds]


int_mm = torch._int_mm
