"""The CPU time of a round of one step, beside the step alone: python -m benchmarks.block_rounds

The service runs in the same process, so a whole round includes its time. The models are on a GPU
if there is one, and waiting for it counts, since CUDA spins.
"""

import statistics
import time
from collections.abc import Callable

import peft
import torch
import transformers
from torch import nn

import fedscaffold.torch
from fedscaffold import Client, Coordinator
from fedscaffold_service import LocalService

REPEATS = 7
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
Workload = tuple[nn.Module, Callable[[], torch.Tensor]]


def lora() -> Workload:
    """Adapters on a frozen GPT-2 of 498 MB, with a batch of 64 tokens."""
    base = transformers.GPT2LMHeadModel(transformers.GPT2Config())
    model = peft.get_peft_model(base, peft.LoraConfig(fan_in_fan_out=True))
    tokens = torch.randint(1000, (1, 64), device=DEVICE)
    return model, lambda: model(input_ids=tokens, labels=tokens).loss


def many_tensors() -> Workload:
    """2,500 layers of 16 by 16, with a batch of 8."""
    layers = nn.ModuleList(nn.Linear(16, 16) for _ in range(2500))
    x = torch.randn(8, 16, device=DEVICE)
    return layers, lambda: torch.stack([layer(x) for layer in layers]).square().mean()


def measure(workload: Callable[[], Workload], address: str) -> str:
    model, loss = workload()
    model.to(DEVICE)
    name = workload.__name__
    optimizer = torch.optim.AdamW(p for p in model.parameters() if p.requires_grad)

    def step() -> None:
        optimizer.zero_grad()
        loss().backward()
        optimizer.step()
        torch.get_device_module(DEVICE).synchronize()

    times = []
    with Coordinator(address) as coordinator:
        job = fedscaffold.torch.create_job(coordinator, name, model, manual=True)
        base = fedscaffold.torch.frozen_tensors(model)
        with Client(address, job=name, name="site", frozen=base) as client:
            for _ in range(REPEATS + 1):
                started = time.process_time()
                step()
                stepped = time.process_time()
                job.open_round()
                round = client.fetch_round()
                before = time.thread_time()
                with fedscaffold.torch.train(round, model, optimizer):
                    step()
                block = time.thread_time() - before
                job.close_round()
                times.append((stepped - started, block, time.process_time() - stepped))
        job.delete()
    alone, *others = map(statistics.median, zip(*times[1:], strict=True))
    cells = [f"{1e3 * seconds:.0f} ms ({seconds / alone:.1f}×)" for seconds in others]
    return f"| {name} | {1e3 * alone:.0f} ms | {' | '.join(cells)} |"


if __name__ == "__main__":
    torch.set_num_threads(1)
    print("| model | step | block | whole round |\n|---|---|---|---|")
    with LocalService() as service:
        for each in lora, many_tensors:
            print(measure(each, service.address), flush=True)
