"""Sends timed interrupts into calls, loads and saves, and checks what each leaves behind.

usage: interrupt.py FOLDER COUNT    COUNT interrupts for each kind of work
"""

import concurrent.futures
import copy
import gc
import itertools
import os
import random
import signal
import sys
import time
from pathlib import Path

import torch
from support import FORMATS, files, inputs

import executorch_go as eg
from executorch_go._native import go

JOINT = "train_with_mutated_buffer"
OTHER_THREAD = concurrent.futures.ThreadPoolExecutor(1)


def modes():
    return (
        torch.is_grad_enabled(),
        torch.is_inference_mode_enabled(),
        torch.is_autocast_enabled("cpu"),
        repr(torch._C._dispatch_tls_local_exclude_set()),
        gc.isenabled(),
    )


def interrupted(work, delay):
    """Repeats work until Ctrl-C, and returns the exception, as a notebook would keep it."""
    try:
        signal.setitimer(signal.ITIMER_REAL, delay)
        while signal.getitimer(signal.ITIMER_REAL)[0]:
            work()
        time.sleep(1)
    except KeyboardInterrupt as stop:
        return stop
    raise AssertionError("an interrupt was swallowed")


def storm(name, work, check, count):
    """`check` runs in another thread, where a lock that is still held would block it."""
    work()
    start, before = time.perf_counter(), modes()
    work()
    duration = time.perf_counter() - start
    for _ in range(count):
        kept = interrupted(work, random.uniform(1e-5, 1.2 * duration))
        assert modes() == before, (name, modes())
        OTHER_THREAD.submit(check).result(20)
        del kept


def storm_calls(count):
    model, given = eg.load(*files(JOINT)), inputs(JOINT)
    storm("step", lambda: model(*given).backward(), lambda: model(*given), count)
    with torch.autocast("cpu"), torch.no_grad():
        storm("autocast", lambda: model(*given), lambda: model(*given), count)
    storm("reset and move", lambda: (model.reset_state(parameters=True), model.to("cpu")), lambda: model(*given), count)
    storm("copy", lambda: copy.copy(model)(*given), lambda: model(*given), count)

    trainer = eg._load_for_executorch_for_training(*files(JOINT))
    sgd = eg.get_sgd_optimizer(trainer.named_parameters(), 1e-3)

    def step():
        trainer.forward_backward("forward", given)
        sgd.step(trainer.named_gradients())

    storm("trainer", step, step, count)

    swapper, x = eg.load(*files("states_swap")), torch.ones(2, 2)
    total = swapper.a.sum() + swapper.b.sum()

    def check_both_or_neither_changed():
        torch.testing.assert_close(swapper.a.sum() + swapper.b.sum(), total)

    storm("commit", lambda: swapper(x), check_both_or_neither_changed, count)


def storm_loads(count):
    paths, program = files("train_external_mutable"), eg._load_program(files("counter_state")[0])
    with torch.inference_mode():
        storm("load", lambda: eg.load(*paths), lambda: None, count)
    storm("load_ptd", lambda: eg.load_ptd(paths[1]), lambda: None, count)
    storm("load_method", lambda: program.load_method("forward"), lambda: program.load_method("forward"), count)


def storm_saves(folder, count):
    model, store = eg.load(*files(JOINT)), eg.NamedDataStore()
    model.save(folder / "a.ptd")
    whole = (folder / "a.ptd").read_bytes()

    def check():
        with model._session.lock:
            assert os.listdir(folder) == ["a.ptd"] and (folder / "a.ptd").read_bytes() == whole

    storm("save", lambda: model.save(folder / "a.ptd"), check, count // 4)
    store.add("a", b"x")
    storm("store", lambda: store.save(folder / "store"), lambda: store.add("a", b"x"), count // 4)


def storm_adapters(count):
    model = eg.load(*files("phi3_lora_split"))
    first = copy.deepcopy(model.state_dict())
    adapters = itertools.cycle([files("phi3_lora_split")[1][0], FORMATS / "ours_1_peft"])

    def check():
        assert len({torch.equal(value, first[name]) for name, value in model.state_dict().items()}) == 1

    storm("load_adapter", lambda: model.load_adapter(next(adapters)), check, count)


def main(folder, count):
    dropped = []
    sys.unraisablehook = dropped.append
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    storm_calls(int(count))
    storm_loads(int(count))
    storm_saves(Path(folder), int(count))
    storm_adapters(int(count))
    gc.collect()
    assert not dropped and go.handle_count() == 0


if __name__ == "__main__":
    main(*sys.argv[1:])
