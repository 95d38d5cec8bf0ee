import random

import decoders
import pytest
import torch
from support import FORMATS, declined_in, files, inputs

import executorch_go as eg
from executorch_go._engine.kernels import native
from executorch_go._engine.memory import arena, budget
from executorch_go._native import go

LAYER = FORMATS / "embedded_1.4.pte"


@pytest.mark.parametrize("debug", [False, True])
def test_the_inspector_reads_our_etdump(debug, tmp_path):
    module = eg._load_for_executorch(LAYER, enable_etdump=True, debug_buffer_size=4096 * debug)
    for _ in range(3):
        module(torch.ones(1, 3))
    paths = [str(tmp_path / "run.etdp"), str(tmp_path / "debug.bin") if debug else None]
    module.write_etdump_result_to_file(*paths)
    from executorch.devtools import Inspector

    (block,) = Inspector(etdump_path=paths[0], debug_buffer_path=paths[1]).event_blocks
    events = {event.name: event for event in block.events}
    product = events["native_call_addmm.out"]
    assert len(product.perf_data.raw) == 3 and 0 < product.perf_data.avg < events["Method::execute"].perf_data.avg
    if debug:
        assert product.debug_data[0].tolist() == [[13, 32]] and block.run_output[0].tolist() == [26, 64]


def test_etdump_errors(tmp_path):
    plain, small = eg._load_for_executorch(LAYER), eg._load_for_executorch(LAYER, None, True, 4)
    assert not plain.has_etdump() and small.has_etdump()
    with pytest.raises(eg.Error, match="enable_etdump=True"):
        plain.write_etdump_result_to_file(tmp_path / "a")
    small(torch.ones(1, 3))
    with pytest.raises(eg.Error, match="larger debug_buffer_size"):
        small.write_etdump_result_to_file(tmp_path / "a", tmp_path / "b")


def test_anomaly_detection_names_the_first_nan():
    model, given = eg.load(*files("phi3_lora_split")), inputs("phi3_lora_split")
    name = "model.base_model.model.model.layers.1.self_attn.o_proj.lora_B.default.weight"
    with torch.autograd.set_detect_anomaly(True):
        model(*given).backward()
        model.get_parameter(name).data[0, 0] = torch.nan
        with pytest.raises(eg.Error, match=rf"instruction \d+ \(aten::mm.out\): it made a NaN.*{name}"):
            model(*given)
    assert model(*given).isnan()


@pytest.fixture
def decoder(tmp_path):
    decoders.needs_kernels()
    decoders.eager("usual", tmp_path)
    return decoders.load("usual", tmp_path, large_bytes=2**14), decoders.batch(random.Random(0))


def test_the_profile_counts_each_call_that_a_kernel_declines(decoder, monkeypatch):
    (model, given), runs = decoder, []
    assert not declined_in(lambda: model(*given))
    monkeypatch.setattr(go, "run_kernel", lambda *_: runs.append(None) or False)
    declined = declined_in(lambda: model(*given))
    assert declined["attention"] == 6 and declined["attention"] + declined["rows"] == len(runs)


def test_the_profile_counts_what_a_transform_rules_out(decoder, monkeypatch):
    model, given = decoder
    monkeypatch.setattr(budget, "_NEGLIGIBLE_BYTES", 0)
    with torch.no_grad():
        declined = declined_in(lambda: torch.vmap(model)(*(x[None] for x in given)))
    assert declined["attention"] == 3 and declined["memory_limit"] == 1


def test_the_profile_counts_other_fallbacks(decoder, monkeypatch):
    model, (ids, mask, labels) = decoder
    assert declined_in(lambda: model(ids, mask[:1], labels))["presumed_shapes"] == 1
    full = declined_in(lambda: arena.Pool().lend(1).run(lambda: [arena.empty([2**20], torch.uint8)]))
    assert full == declined_in(lambda: arena.Pool().lend(2**62)) == {"arena": 1}
    monkeypatch.setattr(native, "openmp", lambda: 0)
    assert set(declined_in(lambda: model(ids, mask, labels))) == {"openmp"}
