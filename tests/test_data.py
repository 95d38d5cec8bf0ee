"""Loaders, data maps and stores."""

import array
import gc
import os
import random

import numpy as np
import pytest
import torch
from support import FORMATS, calls, files, linux_only, make_old, memory_bytes, needs_links, replay, run_isolated

import executorch_go as eg
from executorch_go._engine.delegates import executorch_runtime

SAMPLE = random.Random(0).randbytes(200_001)
LOADERS = [eg.MmapDataLoader, eg.FileDataLoader, lambda path: eg.BufferDataLoader(path.read_bytes())]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "poids é.ptd"


@pytest.mark.parametrize("open_loader", LOADERS)
def test_loaders(open_loader, path):
    path.write_bytes(SAMPLE)
    with open_loader(path) as loader:
        view = loader.load(3, 100_000)
        assert loader.size() == len(SAMPLE) and loader.load(len(SAMPLE), 0) == b""
        for destination in (
            bytearray(8),
            array.array("i", [0, 0]),
            np.zeros((2, 2), "u2"),
            torch.zeros(4, dtype=torch.bfloat16),
        ):
            loader.load_into(5, destination)
            written = destination.view(torch.uint8).numpy() if isinstance(destination, torch.Tensor) else destination
            assert bytes(written) == SAMPLE[5:13]
        for offset, size in [(len(SAMPLE), 1), (-1, 1), (0, -1), (2**63 - 1, 2), (2**64, 1)]:
            with pytest.raises(eg.Error):
                loader.load(offset, size)
        base = torch.zeros(4, 4)
        for refused in (
            b"1234",
            base.t(),
            base[:, 1],
            base.numpy()[:, ::2],
            base[0].expand(2, 4),
            [0],
            np.array([None]),
        ):
            with pytest.raises(eg.Error, match="destination"):
                loader.load_into(0, refused)
        assert not base.any()
    assert view.readonly and view == SAMPLE[3:100_003]
    with pytest.raises(eg.Error, match="closed"):
        loader.size()


@pytest.mark.parametrize("open_loader", LOADERS)
def test_programs_from_loaders(open_loader):
    program, data = files("phi3_lora_split")
    with open_loader(program) as loader:
        module = eg._load_for_executorch_from_data_loader(loader, [open_loader(data[0]), data[1]])
    replay(module, calls("phi3_lora_split"))


@linux_only
def test_locking_copies_no_page(path):
    path.write_bytes(bytes(4 << 20))
    eg.MmapDataLoader(path, "advise").load(0, 4 << 20)
    locked, private = memory_bytes("VmLck"), memory_bytes("RssAnon")
    view = eg.MmapDataLoader(path, eg.MmapMode.LOCK).load(0, 4 << 20)
    assert memory_bytes("VmLck") - locked == 4 << 20 and memory_bytes("RssAnon") - private < 2 << 20
    del view
    assert memory_bytes("VmLck") == locked


@linux_only
def test_a_refused_lock_names_the_limit(path):
    path.write_bytes(SAMPLE)
    run_isolated(
        """
        import os, pytest, executorch_go as eg
        strict, lenient = (eg.MmapDataLoader(sys.argv[1], mode) for mode in ("lock", "lock_ignore_errors"))
        resource.setrlimit(resource.RLIMIT_MEMLOCK, (4096, 4096))
        if os.geteuid() == 0:
            os.setuid(65534)
        with pytest.raises(eg.Error, match="RLIMIT_MEMLOCK .ulimit -l, now 4 KiB"):
            strict.load(0, 100_000)
        assert len(lenient.load(0, 100_000)) == 100_000
        """,
        path,
    )


def random_value(chance):
    if chance.random() < 0.15:
        return chance.randbytes(chance.randrange(40))
    dtype = chance.choice([torch.float32, torch.bfloat16, torch.int64, torch.bool, torch.float64, torch.float16])
    sizes = [chance.choice([0, 1, 2, 3, 3, 5]) for _ in range(chance.randrange(6))]
    value = torch.randint(chance.choice([1, 50]), sizes).to(dtype)
    for _ in range(chance.randrange(3) if sizes else 0):
        channels_last = lambda v: v.contiguous(memory_format=torch.channels_last) if v.dim() == 4 else v  # noqa: E731
        changes = [lambda v: v[..., 1::2], lambda v: v.transpose(0, -1), lambda v: v.expand(2, *v.shape), channels_last]
        value = chance.choice(changes)(value)
    if dtype is not torch.bfloat16 and sizes and chance.random() < 0.3:
        return value.numpy()[::-1]
    return value


def random_store(seed, folder):
    """Saves it, and gives the values that each file should hold."""
    chance, store, tagged = random.Random(seed), eg.NamedDataStore(alignment=[1, 24, 128][seed % 3]), {}
    for index in range(20):
        key, value, tag = f"clé {index}\0\n", random_value(chance), chance.choice([None, "a b", "c"])
        store.add(key, value, alignment=chance.choice([1, 3, 64]), tag=tag)
        expected = torch.from_numpy(value.copy()) if isinstance(value, np.ndarray) else value
        tagged.setdefault(folder / f"{tag or '_default_external_constant'}.ptd", {})[key] = expected
    assert store.save(folder) == list(tagged)
    return tagged


@pytest.mark.parametrize("seed", range(25))
def test_random_stores_round_trip(seed, tmp_path):
    for path, values in random_store(seed, tmp_path).items():
        loaded = eg.load_ptd(path)
        assert list(loaded) == list(values)
        for key, value in values.items():
            if isinstance(value, bytes):
                assert loaded[key] == value
            else:
                assert loaded[key].dtype is value.dtype and torch.equal(loaded[key], value)


@pytest.mark.parametrize("seed", range(25))
def test_executorch_reads_random_stores(seed, tmp_path):
    from executorch.exir._serialize._cord import Cord
    from executorch.extension.flat_tensor.serialize.serialize import FlatTensorSerializer

    for path, values in random_store(seed, tmp_path).items():
        theirs = FlatTensorSerializer().deserialize(Cord(path.read_bytes()))
        assert list(theirs.named_data) == list(values)
        for key, value in values.items():
            entry = theirs.named_data[key]
            found = theirs.buffers[entry.buffer_index]
            if isinstance(value, bytes):
                assert found == value and entry.tensor_layout is None
                continue
            assert entry.tensor_layout.sizes == list(value.shape)
            stored = value.permute(tuple(entry.tensor_layout.dim_order)).flatten()
            stored = stored.clone(memory_format=torch.contiguous_format)
            assert found == (stored.view(torch.uint8).numpy().tobytes() if stored.numel() else b"")


def test_keys_may_be_numpys_strings(path):
    (key,) = np.array(["a"])
    eg.save_ptd({key: torch.ones(2)}, path)
    target = torch.zeros(2)
    eg.DataMap(path).load_into(key, target)
    assert target.tolist() == [1, 1] and list(eg.load_ptd(path)) == ["a"]


def test_bytes_are_not_loaded_where_they_would_read_as_other_numbers(path):
    image = torch.randn(1, 2, 3, 4).bfloat16().contiguous(memory_format=torch.channels_last)
    eg.save_ptd({"image": image}, path)
    with eg.DataMap(path) as data:
        for unsuited in (torch.zeros_like(image, dtype=torch.float16), np.zeros(24), image.contiguous().zero_()):
            with pytest.raises(eg.Error, match=r"key 'image' .* but the destination .* copy from get"):
                data.load_into("image", unsuited)
            assert not unsuited.any()
        data.load_into("image", same := torch.empty_like(image))
        data.load_into("image", raw := torch.empty(48, dtype=torch.uint8))
    eg.save_ptd({"counts": torch.arange(3)}, path)
    with pytest.raises(eg.Error, match="the destination is int32"):
        eg.DataMap(path).load_into("counts", torch.zeros(6, dtype=torch.int32))
    assert torch.equal(same, image) and torch.equal(raw.view(torch.bfloat16), image.permute(0, 2, 3, 1).flatten())


def test_a_pending_conjugation_is_stored(path):
    eg.save_ptd({"z": torch.tensor([1 + 2j]).conj()}, path)
    assert eg.load_ptd(path)["z"].tolist() == [1 - 2j]


@pytest.mark.usefixtures("exporter")
def test_executorchs_runtime_runs_on_our_file(path):
    eg.save_ptd({"weight": torch.arange(6.0).reshape(3, 2).t(), "bias": np.array([1, 2], ">f4"), "blob": b"x"}, path)
    module = executorch_runtime.find()._load_for_executorch(str(FORMATS / "external_1.4.pte"), str(path))
    assert module(torch.ones(1, 3))[0].tolist() == [14, 22]


@pytest.mark.parametrize("size", [3, 100_000])
def test_writes_to_results_reach_nothing(size, path):
    eg.save_ptd({"a": torch.zeros(size), "b": torch.zeros(size), "c": bytes(4 * size)}, path)
    before = path.read_bytes()
    assert len(before) < 4 * size + 600
    loaded, data = eg.load_ptd(path), eg.DataMap(path)
    loaded["a"] += 1
    loaded["c"][0] = 7
    data.get("b").add_(1)
    assert not loaded["b"].any() and not data.get("b").any() and not eg.load_ptd(path)["a"].any()
    assert loaded["a"].all() and path.read_bytes() == before


@linux_only
def test_loading_is_lazy_and_saving_streams(path):
    before = memory_bytes("RssAnon")
    eg.save_ptd({"wide": torch.arange(1024.0).expand(32 * 1024, 1024)}, path)
    wide = eg.load_ptd(path)["wide"]
    assert wide[:, 5].sum() == 5 * 32 * 1024 and memory_bytes("RssAnon") - before < 40 << 20


def test_saving_over_a_loaded_file(tmp_path):
    program, (base,) = files("phi3_lora_external", tmp_path)
    before = set(base.parent.iterdir())
    module, loaded = eg._load_for_executorch(program, base), eg.load_ptd(base)
    for step in (1, 2):
        eg.save_ptd({key: value + step for key, value in loaded.items()}, base)
        assert all(torch.equal(value, loaded[key] + step) for key, value in eg.load_ptd(base).items())
    replay(module, calls("phi3_lora_external"))
    # Windows keeps the old file, under a hidden name, until a save finds it unused.
    del module, loaded
    gc.collect()
    make_old(base.parent.iterdir())
    eg.save_ptd({"a": b"x"}, base)
    assert set(base.parent.iterdir()) == before


@needs_links
def test_saving_keeps_a_link_and_the_permissions(path):
    path.write_bytes(b"old")
    path.chmod(0o640)
    (link := path.with_name("link.ptd")).symlink_to(path)
    eg.save_ptd({"a": b"x"}, link)
    assert link.is_symlink() and path.stat().st_mode & 0o777 == 0o640 and eg.load_ptd(path)["a"] == b"x"


def test_data_map(path):
    eg.save_ptd({"image": torch.rand(1, 2, 3, 4).contiguous(memory_format=torch.channels_last), "blob": b"abc"}, path)
    with eg.DataMap([path, FORMATS / "external_0.6.ptd"]) as data:
        assert data.keys() == list(data) == ["image", "blob", "weight", "bias"] and "bias" in data
        assert (
            data.layout("image") == eg.TensorLayout("float32", (1, 2, 3, 4), (0, 2, 3, 1))
            and data.layout("blob") is None
        )
        data.load_into("bias", roomy := torch.ones(3))
        assert roomy.tolist() == [10, 20, 1]
        with pytest.raises(eg.Error, match="24 bytes, but the destination holds only 12"):
            data.load_into("weight", roomy)
        assert roomy.tolist() == [10, 20, 1]
        with pytest.raises(KeyError, match="'weigh'"):
            data.get("weigh")


@pytest.mark.parametrize(
    ("key", "value", "options", "message"),
    [
        ("taken", b"other", {}, "different contents"),
        (3, b"", {}, "must be a str"),
        ("\ud800", b"", {}, "valid Unicode"),
        ("k", [1.0], {}, "key 'k'.*not list"),
        ("k", np.array(["text"]), {}, "key 'k'"),
        ("k", np.zeros(1, "datetime64[s]"), {}, "key 'k'"),
        pytest.param("k", np.zeros(1, np.longdouble), {}, "key 'k'.*float128", marks=linux_only),
        ("k", torch.ones(2).to_sparse(), {}, "key 'k'"),
        ("k", torch.ones(2, device="meta"), {}, "key 'k'"),
        ("k", torch.ones(1).expand(2**31), {}, "size 2147483648"),
        ("k", b"", {"alignment": 0}, "positive"),
        ("k", b"", {"tag": "../escape"}, "plain file name"),
    ],
)
def test_store_refusals(key, value, options, message):
    store = eg.NamedDataStore()
    store.add("taken", b"first")
    with pytest.raises(eg.Error, match=message):
        store.add(key, value, **options)


def test_a_tensor_that_moved_is_not_read(tmp_path):
    store, tensor = eg.NamedDataStore(), torch.ones(4)
    store.add("a", tensor)
    tensor.resize_(1 << 20)
    with pytest.raises(eg.Error, match="resized"):
        store.save(tmp_path)


@linux_only
def test_a_full_disk_leaves_the_old_file(path):
    path.write_bytes(b"old")
    run_isolated(
        """
        import pytest, executorch_go as eg
        resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, 1 << 20))
        with pytest.raises(eg.Error, match="cannot save.*too large"):
            eg.save_ptd({"a": bytes(2 << 20)}, sys.argv[1])
        """,
        path,
    )
    assert path.read_bytes() == b"old" and os.listdir(path.parent) == [path.name]


def test_torch_and_go_wait_until_needed(path):
    run_isolated(
        """
        import executorch_go as eg, executorch_go._pytest_plugin
        assert not {"torch", "numpy", "executorch_go._pyext"} & set(sys.modules)
        import numpy as np
        eg.save_ptd({"a": np.ones(3), "b": b"blob"}, sys.argv[1])
        data = eg.DataMap(sys.argv[1])
        data.load_into("a", target := np.zeros(3))
        assert target.all() and data.layout("a").sizes == (3,) and data.get("b") == b"blob"
        assert eg.MmapDataLoader(sys.argv[1]).load(4, 4) == b"FT01" and "torch" not in sys.modules
        eg._load_for_executorch(sys.argv[2])(np.ones((1, 3), "f4"))
        assert "executorch" not in sys.modules
        """,
        path,
        FORMATS / "embedded_1.4.pte",
        fresh=True,
    )
