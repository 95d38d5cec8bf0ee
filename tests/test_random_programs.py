"""Seeded random programs of views, state, in-place writes and conds. EXECUTORCH_GO_SEEDS runs more of them."""

import os
import random

import pytest
import torch
from executorch.exir.passes.init_mutable_pass import InitializedMutableBufferPass
from make_programs import Fn, R, T, infer
from support import replay

import executorch_go as eg


def put_row(s, a, b, at):
    return a.index_put((at,), b[2:3], accumulate=True)


def write_row(s, a, b, at):
    a = a.clone()
    a[at] = b[:1]
    return a


def overwrite_frames(s, a, b, at):
    frames = a.reshape(16)[:7].unfold(0, 4, 1).clone()
    frames[:, 1:2] = b[:, :1]
    return frames


def write_cache(s, a, b, at):
    s.cache[at] = a[1:2]
    return s.cache * 1


def swap_state(s, a, b, at):
    old = s.total.clone()
    s.total.copy_(s.cache.t())
    s.cache.copy_(old)
    return old


def branch(s, a, b, at):
    a, b = a.clone(memory_format=torch.contiguous_format), b.clone(memory_format=torch.contiguous_format)
    return torch.cond(a.sum() > 0, lambda a, b: (a * b).view(16).view(4, 4) + 1, lambda a, b: a.cos() - b.t(), (a, b))


# Each takes and gives 4 x 4 tensors.
MOVES = [
    lambda s, a, b, at: a.sin() + b,
    lambda s, a, b, at: a @ b / 4,
    lambda s, a, b, at: a.t(),
    lambda s, a, b, at: a.clone(),
    lambda s, a, b, at: a.reshape(2, 8).t().reshape(4, 4),
    lambda s, a, b, at: a.reshape(2, 2, 4).permute(2, 0, 1).reshape(4, 4),
    lambda s, a, b, at: (a.reshape(16) * 2).reshape(4, 4),
    lambda s, a, b, at: a[1:2].expand(4, 4),
    lambda s, a, b, at: torch.cat([a[:, ::2], b.split(2, 1)[1]], 1),
    lambda s, a, b, at: a.unsqueeze(0).double().squeeze(0).float(),
    put_row,
    lambda s, a, b, at: s.weight.t(),
    lambda s, a, b, at: s.cache.t().clone(),
    lambda s, a, b, at: s.total.add_(a.tanh()) * 1,
    overwrite_frames,
    write_row,
    write_cache,
    swap_state,
    branch,
]


def random_program(seed, **config):
    chance = random.Random(seed)
    script = [(chance.choice(MOVES), chance.randrange(n + 2), chance.randrange(n + 2)) for n in range(14)]

    # The exporter's in-place pass overwrites a tensor even if it is an output, so those are returned as copies.
    bare = set(range(0, 16, 2)) - {a for move, a, _ in script if move is put_row}

    def f(s, x, y, at):
        values = [x, y]
        for move, a, b in script:
            values.append(move(s, values[a], values[b], at))
        return [value if index in bare else value * 1 for index, value in enumerate(values) if index >= 4]

    model = Fn(f, weight=torch.nn.Parameter(R(4, 4), requires_grad=False), cache=R(4, 4), total=R(4, 4))
    runs = [(R(4, 4), R(4, 4), T([row])) for row in (0, 2, 3, 1)]
    options = {"passes": [InitializedMutableBufferPass(["cache", "total"])], "emit_mutable_buffer_names": True}
    return infer(model, *runs, run_reinplace_pass=seed % 2 == 1, **options, **config)


@pytest.fixture
def check(kept_export):
    def run(seed, remove_view_copy=True):
        name = f"random-{seed}-{remove_view_copy}"
        folder = kept_export(name, lambda: random_program(seed, remove_view_copy=remove_view_copy))
        replay(eg._load_for_executorch(folder / "model.pte"), torch.load(folder / "calls.pt"))

    return run


# Every seed below this is known to run.
KNOWN_SEEDS = 25


@pytest.mark.parametrize("seed", range(int(os.environ.get("EXECUTORCH_GO_SEEDS", 12))))
def test_matches_eager(seed, check):
    try:
        check(seed)
    except eg.Error as failure:
        # The exporter's in-place pass can lose the base of a view. The remedy that the error names must then work.
        assert seed >= KNOWN_SEEDS and seed % 2 == 1 and "remove_view_copy=False" in str(failure)
        check(seed, remove_view_copy=False)


def test_a_lost_view_is_refused_and_its_remedy_works(check):
    with pytest.raises(eg.Error, match=r"memory that nothing wrote.*remove_view_copy=False"):
        check(25)
    check(25, remove_view_copy=False)
