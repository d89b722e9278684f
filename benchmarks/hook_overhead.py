"""What the training block adds to a ResNet-18 step: python benchmarks/hook_overhead.py

The hooks run inside `optimizer.step()`. Their cost is the time of that call in a block, less its
time outside one, which is far steadier than the difference of two whole steps.
"""

import argparse
import time
from collections.abc import Callable

import torch
from torch import nn
from torch.profiler import ProfilerActivity, profile

import fedscaffold.torch
from fedscaffold import Client, Coordinator
from fedscaffold_service import LocalService

OPTIMIZERS = {
    "SGD": lambda parameters: torch.optim.SGD(parameters, lr=0.01),
    "SGD, momentum, weight decay": lambda parameters: torch.optim.SGD(
        parameters, lr=0.01, momentum=0.9, weight_decay=1e-4
    ),
    "AdamW": lambda parameters: torch.optim.AdamW(parameters, lr=1e-3),
}


class Residual(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        stride = outputs // inputs
        self.body = nn.Sequential(
            *_normed(inputs, outputs, 3, stride), nn.ReLU(), *_normed(outputs, outputs, 3, 1)
        )
        self.shortcut = nn.Sequential(*(_normed(inputs, outputs, 1, stride) if stride > 1 else ()))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return torch.relu(self.body(x) + self.shortcut(x))


def _normed(inputs: int, outputs: int, size: int, stride: int) -> tuple[nn.Module, ...]:
    return nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False), nn.BatchNorm2d(outputs)


def resnet18() -> nn.Module:
    widths = [64, 64, 64, 128, 128, 256, 256, 512, 512]
    return nn.Sequential(
        *(*_normed(3, 64, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1)),
        *map(Residual, widths, widths[1:]),
        *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(512, 1000)),
    )


def least_seconds(action: Callable[[], object], repeats: int, device: torch.device) -> float:
    def clock() -> float:
        if device.type == "cpu":
            return time.thread_time()
        torch.accelerator.synchronize()
        return time.perf_counter()

    times = []
    for _ in range(repeats):
        started = clock()
        action()
        times.append(clock() - started)
    return min(times)


def peak_bytes(action: Callable[[], object], device: torch.device) -> int:
    """The most that PyTorch's allocator holds during `action`, over what it held before."""
    if device.type != "cpu":
        before = torch.accelerator.memory_allocated()
        torch.accelerator.reset_peak_memory_stats()
        action()
        return torch.accelerator.max_memory_allocated() - before
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        action()
    events = [e for e in profiler.profiler.kineto_results.events() if e.name() == "[memory]"]
    held = peak = 0
    for event in sorted(events, key=lambda event: event.start_ns()):
        held += event.nbytes()
        peak = max(peak, held)
    return peak


def backward(model: nn.Module, rows: int, args: argparse.Namespace) -> None:
    images = torch.randn(rows, 3, args.size, args.size, device=args.device)
    labels = torch.randint(1000, (rows,), device=args.device)
    model.zero_grad()
    nn.functional.cross_entropy(model(images), labels).backward()


def measure(
    name: str, model: nn.Module, passes: float, address: str, args: argparse.Namespace
) -> str:
    """`passes` is the time of the forward and backward pass, which no optimizer changes."""
    device = torch.device(args.device)
    optimizer = OPTIMIZERS[name](model.parameters())

    def short_round() -> None:
        for _ in range(2):
            backward(model, 2, args)  # a small batch, so that activations do not hide the copies
            optimizer.step()

    def short_round_in_block() -> None:
        with fedscaffold.torch.train(round, model, optimizer):
            short_round()

    backward(model, 2, args)
    bare = least_seconds(optimizer.step, 5 * args.steps, device)
    with Coordinator(address) as coordinator:
        job = fedscaffold.torch.create_job(coordinator, name, model, manual=True, corrected=["*"])
        with Client(address, job=name, name="site") as client:
            job.open_round()
            with fedscaffold.torch.train(client.fetch_round(), model, optimizer):
                backward(model, 2, args)
                hooked = least_seconds(optimizer.step, 5 * args.steps, device)
            job.abort_round()
            job.open_round()
            round = client.fetch_round()
            fedscaffold.torch.load(model, round.weights)
            optimizer.zero_grad()
            extra = -peak_bytes(short_round, device)
            optimizer.zero_grad()
            extra += peak_bytes(short_round_in_block, device)
        job.delete()
    if device.type == "cpu":  # there the block uses the downloaded correction where it lies
        extra += sum(array.nbytes for array in round.correction.values())
    copies = extra / sum(parameter.nbytes for parameter in model.parameters())
    whole, hook = passes + bare, hooked - bare
    times = f"{1e3 * whole:.0f} ms | {1e3 * hook:.1f} ms | {hook / whole:.1%}"
    return f"| {name} | {times} | {copies:.2f} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batch", type=int, default=32)
    parser.add_argument("--size", type=int, default=224, help="the images' height and width")
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    args = parser.parse_args()
    torch.set_num_threads(1)
    device = torch.device(args.device)
    model = resnet18().to(device)
    passes = least_seconds(lambda: backward(model, args.batch, args), args.steps, device)
    parameters = sum(parameter.numel() for parameter in model.parameters())
    print(f"{parameters:,} parameters, batch {args.batch}, {args.size} pixels, {args.device}")
    print("| optimizer | step | hook | share | extra copies |\n|---|---|---|---|---|")
    with LocalService() as service:
        for name in OPTIMIZERS:
            print(measure(name, model, passes, service.address, args), flush=True)


if __name__ == "__main__":
    main()
