"""Run by torchrun: under Trainer, each rank takes half a batch, and must end where plain PEFT does on the whole."""

import sys
import warnings

import torch
import transformers as hf
from twins import assert_close, pair, trained

warnings.filterwarnings("error", "executorch_go runs")
ours, theirs = pair(sys.argv[1])
ids = torch.randint(3, 90, (4, 12), generator=torch.Generator().manual_seed(0))
labels = ids.where(ids > 20, -100)
STEPS, RATE = 3, 0.1

optimizer = torch.optim.SGD(trained(theirs).values(), RATE)
for _ in range(STEPS):
    theirs(input_ids=ids, labels=labels).loss.backward()
    optimizer.step()
    optimizer.zero_grad()

arguments = hf.TrainingArguments(
    f"{sys.argv[1]}/../out",
    per_device_train_batch_size=2,
    max_steps=STEPS,
    optim="sgd",
    learning_rate=RATE,
    lr_scheduler_type="constant",
    max_grad_norm=0,
    use_cpu=True,
    ddp_backend="gloo",
    save_strategy="no",
)
writes = {each: each._version for each in ours.parameters() if not each.requires_grad}
data = [{"input_ids": row, "labels": its} for row, its in zip(ids, labels, strict=True)]
trainer = hf.Trainer(ours, arguments, train_dataset=data)
trainer.train()
assert trainer.accelerator.num_processes == 2
assert_close(trained(ours), trained(theirs))
assert all(each._version == count for each, count in writes.items())
