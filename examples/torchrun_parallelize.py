"""This script uses the parallelizer without Ray. It teaches a model to count, under TP, SP and CP.

uv run torchrun --standalone --nproc-per-node 4 examples/torchrun_parallelize.py MODEL OUT_DIR

MODEL is a Hub name or a folder. The model's number of attention heads must be a multiple of 4.
"""

import os
import sys

import torch
import torch.distributed as dist

from nemo_rl.api import (
    Layout,
    clip_grad_norm,
    open_model,
    parallelize,
    parameter_groups,
    save_model,
)

SAMPLES = 8
LENGTH = 24

on_gpus = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if on_gpus else "cpu")
if on_gpus:
    torch.cuda.set_device(device)
dist.init_process_group("nccl" if on_gpus else "gloo")

layout = Layout(
    tensor_parallel_size=2,
    sequence_parallel=True,
    context_parallel_size=2,
    precision="bfloat16" if on_gpus else "float32",
)
model, weights = open_model(sys.argv[1])
mesh = parallelize(model, layout, device)
weights.load_into(model)
optimizer = torch.optim.AdamW(parameter_groups(model), lr=1e-3)

# Each sample counts up from its own start. Ranks with the same data_rank work on one micro-batch
# together, so they must be given the same samples.
samples = [start + torch.arange(LENGTH) for start in range(SAMPLES)]
samples = samples[mesh.data_rank :: mesh.data_size]
row = model.pack(samples, [torch.arange(LENGTH) > 0 for _ in samples])
for step in range(1, 11):
    # Gradients are summed over the ranks, so divide by the number of targets on all ranks.
    loss = -model(row).logprobs.unfiltered.sum() / (SAMPLES * (LENGTH - 1))
    loss.backward()
    norm = clip_grad_norm(model, 1.0)
    optimizer.step()
    optimizer.zero_grad()
    if dist.get_rank() == 0:
        print(f"step {step}: this rank's part of the loss {loss.item():.4f}, grad norm {norm:.4f}")
save_model(model, weights, sys.argv[2])
dist.destroy_process_group()
