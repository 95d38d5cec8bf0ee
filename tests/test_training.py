import os
import random

import decoders
import pytest
import torch
from support import assert_same, calls, eager_phi3, files, inputs

import executorch_go as eg


@pytest.mark.parametrize("name", ["phi3_lora", "phi3_lora_split"])
def test_thirty_sgd_steps_follow_eager(name, tmp_path):
    program, data = files(name, tmp_path)
    before = [path.read_bytes() for path in (program, *data)]
    trainer, eager = eg._load_for_executorch_for_training(program, data), eager_phi3()
    sgd = eg.get_sgd_optimizer(trainer.named_parameters(), 0.1, momentum=0.9)
    reference = torch.optim.SGD(eager.parameters(), 0.1, momentum=0.9)
    losses = []
    for _ in range(30):
        (loss,) = trainer.forward_backward("forward", inputs(name))
        sgd.step(trainer.named_gradients())
        reference.zero_grad()
        (expected := eager(*inputs(name))).backward()
        reference.step()
        losses.append(loss.item())
        assert loss.item() == pytest.approx(expected.item(), abs=1e-4)
    assert losses[-1] < losses[0] - 0.1
    assert [path.read_bytes() for path in (program, *data)] == before


def test_slicing_when_the_model_mutates_buffers():
    name = "train_with_mutated_buffer"
    trainer, call = eg._load_for_executorch_for_training_from_buffer(files(name)[0].read_bytes()), calls(name)[0]
    with pytest.raises(eg.Error, match="forward_backward first"):
        trainer.named_gradients()
    outputs = trainer.forward_backward("forward", call["inputs"])
    assert list(trainer.named_gradients()) == list(trainer.named_parameters()) == ["net.weight", "net.bias"]
    assert_same([*outputs, *trainer.named_gradients().values(), *trainer.named_parameters().values()], call["outputs"])


def test_uncloned_parameters_are_the_live_weights():
    module, given = eg._load_for_executorch(*files("train_with_mutated_buffer")), inputs("train_with_mutated_buffer")
    for parameter in module.forward(given, clone_outputs=False)[-2:]:
        parameter.zero_()
    assert_same(module.forward(given)[0], given[1].square().mean())


def test_sgd_options_and_checks():
    weights = {"a": torch.ones(2), "b": torch.ones(2)}
    gradient = torch.full((2,), 2.0)
    sgd = eg.get_sgd_optimizer(weights, 0.1, 0.5, 0, 1.0, True)
    sgd.step({"a": gradient, "surplus": gradient})
    assert_same(list(weights.values()), [torch.full((2,), 1 - 0.1 * (3 + 0.5 * 3)), torch.ones(2)])
    assert gradient.tolist() == [2, 2]
    with pytest.raises(eg.Error, match=r"'b' must be float32\[2\]"):
        sgd.step({"a": gradient, "b": torch.ones(3)})


def test_an_inference_program_has_no_backward_pass():
    with pytest.raises(eg.Error, match="has no backward pass"):
        eg._load_for_executorch_for_training(*files("wrong_inputs")).named_parameters()


@pytest.mark.parametrize("bits", [32, 8, 4])
def test_a_decoder_learns_as_eager_does_and_is_saved_over_its_own_file(bits, tmp_path):
    """It needs no exporter, so that every platform runs it."""
    eager, weights = decoders.eager("usual", tmp_path), tmp_path / "weights.ptd"
    if bits < 32:
        eg.quantize(decoders.FOLDER / "usual.pte", weights, output=tmp_path / "packed.ptd", bits=bits, progress=False)
        os.replace(tmp_path / "packed.ptd", weights)
        eager.load_state_dict(eg.load_ptd(weights))
    model, batch = decoders.load("usual", tmp_path), decoders.batch(random.Random(0), rows=2, length=40)
    losses = []
    for each in (model, eager):
        optimizer = torch.optim.SGD(each.parameters(), 0.05)
        for _ in range(5):
            optimizer.zero_grad()
            (loss := each(*batch)).backward()
            optimizer.step()
            losses.append(loss.item())
    assert losses[:5] == pytest.approx(losses[5:], rel=1e-4) and losses[4] < losses[0]
    model.save(weights, complete=True)
    assert_same([decoders.load("usual", tmp_path)(*batch), model(*batch)], [eager(*batch)] * 2)
