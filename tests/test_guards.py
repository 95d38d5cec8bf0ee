"""Arguments that ATen's kernels would trust are stopped on their way from a file to the kernel."""

import pytest
import torch
from make_programs import R, T
from support import assert_same, single_operator

import executorch_go as eg
from executorch_go._engine.operators import guards

aten = torch.ops.aten
X, VOLUME, PAIR, ONE = R(1, 2, 2, 2), R(1, 2, 2, 2, 2), T([0.5, 2.0]), T([1.0])
SPECTRUM, WEIGHT = torch.fft.fft(X), R(2, 2, 1, 1)
CONVOLUTION = [[1, 1], [0, 0], [1, 1], False, [0, 0], 1]


def indices(like, value=0):
    return torch.full(like.shape, value)


def pool(x):
    ones, zeros = [1] * (x.dim() - 2), [0] * (x.dim() - 2)
    return [x, x, ones, ones, zeros, ones, False, indices(x)]


# An out variant, good arguments, and the position, bad value and message of one that a guard must stop.
CASES = [
    (aten.max_pool2d_with_indices_backward.grad_input, pool(X), 7, indices(X, 4), "outside a plane of 4"),
    (aten.max_pool3d_with_indices_backward.grad_input, pool(VOLUME), 7, indices(VOLUME, 8), "outside a plane of 8"),
    (aten.adaptive_max_pool2d_backward.grad_input, [X, X, indices(X)], 2, indices(X, -2), "outside a plane"),
    (aten.adaptive_max_pool3d_backward.grad_input, [VOLUME, VOLUME, indices(VOLUME)], 2, indices(X), "do not match"),
    (aten.native_batch_norm.out, [X, None, None, PAIR, PAIR, False, 0.1, 1e-5], 3, ONE, "does not fit an input"),
    (aten._native_batch_norm_legit.no_stats_out, [X, None, None, True, 0.1, 1e-5], 3, False, "running statistics"),
    (aten._native_batch_norm_legit_no_training.out, [X, None, None, PAIR, PAIR, 0.1, 1e-5], 4, ONE, "does not fit"),
    (aten._native_batch_norm_legit_functional.default, [X, None, None, PAIR, PAIR, True, 0.1, 1e-5], 3, ONE, "not fit"),
    (aten.native_group_norm.out, [X, None, None, 1, 2, 4, 1, 1e-5], 5, 400, "do not describe an input"),
    (aten._fft_r2c.out, [X, [3], 0, True], 1, [9], "do not fit an input"),
    (aten._fft_c2c.out, [SPECTRUM, [3], 0, True], 1, [3, 3], "do not fit an input"),
    (aten._fft_c2r.out, [SPECTRUM, [3], 0, 2], 3, 100, "cannot give 100 values"),
    (aten.convolution.out, [X, WEIGHT, None, *CONVOLUTION], 3, [0, 1], "must be positive"),
    (aten.convolution_backward.out, [X, X, WEIGHT, [2], *CONVOLUTION, [True] * 3], 0, X[:, :1], "a gradient of"),
    (aten.pixel_shuffle.out, [X, 1], 1, 2**32, "its factor is"),
    (aten.pixel_unshuffle.out, [X, 2], 1, 0, "its factor is"),
    (aten.arange.start_out, [0, 4, 1], 1, 2**40, "far past the shape"),
]


def run(operator, arguments, results):
    module = eg._load_for_executorch_from_buffer(single_operator(operator.name(), arguments, results))
    return module([argument for argument in arguments if isinstance(argument, torch.Tensor)])


@pytest.mark.parametrize("case", CASES, ids=lambda case: case[0].name())
def test_a_guard_stops_only_bad_arguments(case):
    operator, arguments, position, bad, message = case
    expected = operator.overloadpacket(*arguments)
    expected = [expected] if isinstance(expected, torch.Tensor) else list(expected)
    assert_same(run(operator, arguments, expected), expected)
    with pytest.raises(eg.Error, match=message):
        run(operator, [*arguments[:position], bad, *arguments[position + 1 :]], expected)


def test_every_guard_has_a_case():
    assert set(guards.CHECKS) <= {case[0].name().partition(".")[0] for case in CASES}
