"""What the package leaves alone in the process that hosts it."""

import subprocess

import pytest
from support import FORMATS, run_isolated


@pytest.mark.slow
def test_thousands_of_interrupts(tmp_path):
    run_isolated("import interrupt; interrupt.main(sys.argv[1], 500)", tmp_path)


def test_ctrl_c_stops_a_call_and_a_long_save(tmp_path):
    run_isolated(
        """
        import os, pathlib, signal, threading, time, pytest, torch, support, executorch_go as eg
        from executorch_go._engine.steps import binding

        def interrupting(*arguments):
            binding._DIRECT["aten::mul.out"] = torch.mul
            if pending:
                os.kill(os.getpid(), pending.pop())
            return torch.mul(*arguments)

        # A shell starts a background job with Ctrl-C ignored.
        signal.signal(signal.SIGINT, signal.default_int_handler)
        pending, binding._DIRECT["aten::mul.out"] = [signal.SIGINT], interrupting
        module = eg._load_for_executorch(*support.files("counter_state"))
        with pytest.raises(KeyboardInterrupt):
            module(torch.ones(2))
        support.replay(module, support.calls("counter_state"))

        folder = pathlib.Path(sys.argv[1])
        (path := folder / "a.ptd").write_bytes(b"old")
        def interrupt_once_writing():
            while len(os.listdir(folder)) == 1:
                time.sleep(0.005)
            os.kill(os.getpid(), signal.SIGINT)
        threading.Thread(target=interrupt_once_writing).start()
        with pytest.raises(KeyboardInterrupt):
            eg.save_ptd({"long": torch.ones(1, dtype=torch.uint8).expand(1 << 16, 1 << 16)}, path)
        assert path.read_bytes() == b"old" and os.listdir(folder) == ["a.ptd"]
        """,
        tmp_path,
    )


def test_loading_changes_nothing_process_wide():
    run_isolated(
        """
        import gc, os, signal, warnings, torch, support, executorch_go as eg

        def settings():
            limits = [resource.getrlimit(limit) for limit in (resource.RLIMIT_NOFILE, resource.RLIMIT_STACK)]
            blocked = signal.pthread_sigmask(signal.SIG_BLOCK, [])
            seed = torch.get_rng_state().tolist()
            return limits, blocked, seed, gc.get_threshold(), dict(os.environ), os.getcwd(), list(warnings.filters)

        resource.setrlimit(resource.RLIMIT_NOFILE, (256, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
        load, before, collector_on = eg.load, settings(), set()
        # Another thread, or a forked child, would see even a change that is undone.
        sys.setprofile(lambda *_: collector_on.add(gc.isenabled()))
        load(*support.files("phi3_lora_split"))
        sys.setprofile(None)
        assert settings() == before and collector_on == {True}
        """,
        fresh=True,
    )


def test_a_low_memory_limit_is_an_error():
    output = run_isolated(
        """
        import os, re, executorch_go as eg
        eg.inspect

        def attempt(limit, field, spare_mib):
            used = int(re.search(field + r":\\s+(\\d+)", open("/proc/self/status").read())[1]) << 10
            _, hard = before = resource.getrlimit(limit)
            resource.setrlimit(limit, (used + (spare_mib << 20), hard))
            try:
                eg.inspect(sys.argv[1])
                return "ran"
            except eg.Error as failure:
                # Raising the limit is then enough.
                resource.setrlimit(limit, before)
                eg.inspect(sys.argv[1])
                return re.search("RLIMIT_[A-Z]+", str(failure))[0]

        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
        for limit, field, step in [(resource.RLIMIT_AS, "VmSize", 50), (resource.RLIMIT_DATA, "VmData", 10)]:
            for spare_mib in range(step, 50 * step, step):
                if not (child := os.fork()):
                    print(attempt(limit, field, spare_mib), flush=True)
                    os._exit(0)
                assert os.waitpid(child, 0)[1] == 0, (field, spare_mib)
        """,
        FORMATS / "embedded_1.4.pte",
        fresh=True,
    )
    assert set(output.split()) == {"ran", "RLIMIT_AS", "RLIMIT_DATA"}


def test_a_preloaded_openmp_runtime_is_found_since_torch_uses_it(tmp_path, monkeypatch):
    (source := tmp_path / "openmp.c").write_text(
        "int regions; void GOMP_parallel(void (*member)(void *), void *data) { regions++; member(data); }"
    )
    subprocess.run(["cc", "-shared", "-fPIC", "-o", library := tmp_path / "openmp.so", source], check=True)
    monkeypatch.setenv("LD_PRELOAD", str(library))
    run_isolated(
        """
        import ctypes, torch
        from executorch_go._engine.kernels import native

        preloaded = ctypes.CDLL(sys.argv[1])
        torch.set_num_threads(2)
        torch.ones(2**20).sum()
        assert ctypes.c_int.in_dll(preloaded, "regions").value
        assert native.openmp() == ctypes.cast(preloaded.GOMP_parallel, ctypes.c_void_p).value
        """,
        library,
        fresh=True,
    )
