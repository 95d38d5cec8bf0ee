"""Run by torchrun: each rank trains on half a batch, and must end where one process does on the whole."""

import os
import sys

import torch
import torch.distributed as dist
from support import files, inputs

import executorch_go as eg

NAME = "train_dynamic_batch"


def fit(model, batch):
    optimizer = torch.optim.SGD(model.parameters(), 0.5, momentum=0.9)
    for _ in range(5):
        model(*batch).backward()
        optimizer.step()
        optimizer.zero_grad()
    return [parameter.cpu() for parameter in model.parameters()]


dist.init_process_group(sys.argv[1])
device = f"cuda:{os.environ['LOCAL_RANK']}" if sys.argv[1] == "nccl" else "cpu"
model = torch.nn.parallel.DistributedDataParallel(eg.load(*files(NAME), device=device))
half = [tensor.chunk(2)[dist.get_rank()] for tensor in inputs(NAME)]
torch.testing.assert_close(fit(model, half), fit(eg.load(*files(NAME)), inputs(NAME)))
dist.destroy_process_group()
