"""ExecuTorch's training module and optimizer."""

from collections.abc import Mapping, Sequence
from typing import Any, SupportsFloat

import torch
from torch import Tensor

from executorch_go._compat.module import ExecuTorchModule, _load_for_executorch, _load_for_executorch_from_buffer
from executorch_go._engine.steps.modes import keeping_grad_mode
from executorch_go._errors import BadTypeError, Code, Error, type_name
from executorch_go._files.loaders import DataPaths
from executorch_go._files.memory import BytesLike
from executorch_go._files.source import StrPath
from executorch_go._native.messages import Method
from executorch_go._text import quoted, shaped


class TrainingModule:
    """Runs a joint graph and keeps its gradients by name, as ExecuTorch's class of this name does.

    `_load_for_executorch_for_training` makes one from a file. To train with autograd and `torch.optim`, use `load`
    instead.

    Args:
        module: The loaded program.

    Attributes:
        model (ExecuTorchModule): The loaded program.
        named_grads: The gradients from the last `forward_backward`, or None before the first.
        named_params: The parameters of the method that `forward_backward` ran last, or None before the first call.

    Raises:
        TypeError: If `module` is not this package's `ExecuTorchModule`.
    """

    def __init__(self, module: ExecuTorchModule) -> None:
        if not isinstance(module, ExecuTorchModule):
            raise BadTypeError(f"expected executorch_go's ExecuTorchModule, not {type_name(module)}")
        self.model = module
        self.named_grads: dict[str, Tensor] | None = None
        self.named_params: dict[str, Tensor] | None = None

    def _joint(self, name: str | None) -> Method:
        program = self.model._session.program
        method = program.main_method() if name is None else program.method(name)
        if not method.trains:
            joint = quoted(other.name for other in program.methods.values() if other.trains) or "none"
            raise Error(
                f"method {method.name!r} of {program.name!r} has no backward pass; its joint graphs are: {joint}"
            )
        return method

    def forward_backward(self, method_name: str, inputs: Sequence[Any]) -> list[Any]:
        """Runs the forward and backward passes. The new gradients replace the old ones, and are not added to them.

        Args:
            method_name: The name of a method that is a joint graph.
            inputs: The method's inputs, as a list or tuple. A single tensor needs no list. NumPy arrays, DLPack objects
                and buffers can stand in for tensors.

        Returns:
            The user outputs, such as the loss.

        Raises:
            Error: If the method has no backward pass, and in the same cases as `ExecuTorchModule.run_method`.
        """
        method = self._joint(method_name)
        first_parameter = method.first_parameter
        outputs = self.model._session.run(method_name, inputs, uncopied_from=first_parameter)
        self.named_grads = dict(zip(method.parameters, outputs[method.user_outputs : first_parameter], strict=True))
        self.named_params = dict(zip(method.parameters, outputs[first_parameter:], strict=True))
        return outputs[: method.user_outputs]

    def named_gradients(self) -> dict[str, Tensor]:
        """Returns the gradients from the last `forward_backward`, by the names of their parameters.

        Raises:
            Error: If `forward_backward` has not run yet.
        """
        if self.named_grads is None:
            raise Error("there are no gradients yet; call forward_backward first", Code.INVALID_STATE)
        return self.named_grads

    def named_parameters(self, method_name: str | None = None) -> dict[str, Tensor]:
        """Returns a method's trainable parameters by name. Changing these tensors in place changes the model.

        Args:
            method_name: The name of a method that is a joint graph. The default is the one that ran last. Before any
                has run, it is `forward` if that is a joint graph, and otherwise the first that is.

        Raises:
            Error: If the method does not exist, has no backward pass or cannot be loaded. A program with delegates
                gives its parameters only after `forward_backward`, and only without a `method_name`.
        """
        if method_name is None and self.named_params is not None:
            return self.named_params
        return self.model._session.runner(self._joint(method_name).name).parameters()


class ExecuTorchSGD:
    """Stochastic gradient descent over named tensors, computed by `torch.optim.SGD`. `get_sgd_optimizer` makes one."""

    def __init__(self, parameters: Mapping[str, Tensor], **options: Any) -> None:
        self._parameters = {name: tensor.detach() for name, tensor in parameters.items()}
        self._optimizer = torch.optim.SGD(self._parameters.values()) if parameters else None
        # ExecuTorch takes combinations that torch's constructor refuses, such as Nesterov without momentum.
        for group in self._optimizer.param_groups if self._optimizer else ():
            group.update(options)

    def step(self, gradients: Mapping[str, Tensor], /) -> None:
        """Updates the parameters in place, and leaves the gradients unchanged.

        Args:
            gradients: The gradients by name, as from `TrainingModule.named_gradients`. A parameter without a gradient
                is skipped, and a gradient without a parameter is ignored.

        Raises:
            Error: If a gradient's shape or dtype is not that of its parameter. No parameter is changed then.
            TypeError: If `gradients` is not a dict of tensors.
        """
        _require_tensors(gradients, "gradients")
        found = {name: gradients[name] for name in self._parameters if name in gradients}
        for name, gradient in found.items():
            parameter = self._parameters[name]
            if gradient.shape != parameter.shape or gradient.dtype is not parameter.dtype:
                raise Error(
                    f"the gradient of {name!r} must be {shaped(parameter.dtype, parameter.shape)}, "
                    f"but is {shaped(gradient.dtype, gradient.shape)}"
                )
        if self._optimizer:
            for name, parameter in self._parameters.items():
                # Nesterov's step may write to the gradient.
                parameter.grad = found[name].detach().clone() if name in found else None
            keeping_grad_mode(self._optimizer.step)
            self._optimizer.zero_grad()


def _require_tensors(named: object, role: str) -> None:
    if not isinstance(named, Mapping) or not all(isinstance(value, Tensor) for value in named.values()):
        raise BadTypeError(f"the {role} must be a dict of tensors by name")


def get_sgd_optimizer(
    named_params: Mapping[str, Tensor],
    lr: float = 0.1,
    momentum: float = 0.0,
    dampening: float = 0.0,
    weight_decay: float = 0.0,
    nesterov: bool = False,
) -> ExecuTorchSGD:
    """Makes an SGD optimizer for the parameters of a `TrainingModule`.

    The options mean what they do in `torch.optim.SGD`, but their ranges and combinations are not checked.

    Args:
        named_params: The tensors to update, as from `TrainingModule.named_parameters`.
        lr: The learning rate.
        momentum: The momentum factor.
        dampening: The dampening of the momentum.
        weight_decay: The factor of the L2 penalty.
        nesterov: Whether to use Nesterov momentum.

    Raises:
        TypeError: If `named_params` is not a dict of tensors, or one of the four factors is not a number.
    """
    _require_tensors(named_params, "parameters")
    if not all(isinstance(option, SupportsFloat) for option in (lr, momentum, dampening, weight_decay)):
        raise BadTypeError("lr, momentum, dampening and weight_decay must be numbers")
    return ExecuTorchSGD(
        named_params, lr=lr, momentum=momentum, dampening=dampening, weight_decay=weight_decay, nesterov=nesterov
    )


def _load_for_executorch_for_training(path: StrPath, data_path: DataPaths = None) -> TrainingModule:
    """Loads a program with a joint graph from a file, for training as in ExecuTorch.

    An invalid program, or missing data, raises only when the module is used.

    Args:
        path: A `.pte` file, or a folder that `export` made.
        data_path: The program's data files: a path, a loader or a list of them. A path may name a `.ptd` file, a
            `.safetensors` file or a checkpoint's folder. With an export's folder, it takes the place of the base.

    Raises:
        Error: If a path cannot be opened, or an export's base cannot be found.
    """
    return TrainingModule(_load_for_executorch(path, data_path))


def _load_for_executorch_for_training_from_buffer(
    buffer: BytesLike, data_map_buffer: BytesLike | Sequence[BytesLike] | None = None
) -> TrainingModule:
    """Loads a program with a joint graph from memory, for training as in ExecuTorch.

    The buffers are kept alive and not copied, so do not change them afterwards. Training does not write to them. An
    invalid program, or missing data, raises only when the module is used.

    Args:
        buffer: The contents of a `.pte` file.
        data_map_buffer: The contents of a data file, or a list with those of several.

    Raises:
        TypeError: If a buffer is not bytes-like.
    """
    return TrainingModule(_load_for_executorch_from_buffer(buffer, data_map_buffer))
