"""What a new batch costs the host, and what its backward pass needs beyond its results.

    python benchmarks/planning.py

Planning is the host's time for the first forward and backward call with a forest, less its time
for the second. It includes the upload of the plans.
"""

import statistics
import time

import torch
from workloads import agent_tree, chance, groups, star

import treefold

BATCHES = {
    "one prompt": star(41, 16384, 2048),
    "short": groups(32, 8, (60, 400), (30, 700)),
    "agent": agent_tree(3001, (100, 1200), (3, 4, 4, 2)),
    "chance": chance(5, 32, (2000, 4000), (100, 1200)),
}
RUNS = 9


def host_ms(step):
    torch.cuda.synchronize()
    start = time.perf_counter()
    step()
    return (time.perf_counter() - start) * 1e3


def measure(workload):
    ids = workload.token_ids(vocab=50_000)
    sequences = [ids[path] for path in workload.paths()]
    *qkv, grad = (
        torch.randn(len(ids), heads, 128, device="cuda", dtype=torch.bfloat16, requires_grad=True)
        for heads in (32, 8, 8, 32)
    )

    def attend():
        return torch.autograd.grad(treefold.attention(*qkv, forest), qkv, grad)

    packing, planning = [], []
    for _ in range(RUNS):
        packing.append(host_ms(lambda: treefold.pack(sequences)))
        forest = treefold.pack(sequences).forest.to("cuda")
        planning.append(host_ms(attend) - host_ms(attend))

    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    results = sum(gradient.nbytes for gradient in attend()) + grad.nbytes
    extra = torch.cuda.max_memory_allocated() - before - results
    return (
        len(ids),
        statistics.median(packing),
        statistics.median(planning),
        extra / grad.nbytes / 2,
    )


def main():
    print(torch.cuda.get_device_name())
    print("batch        tokens  pack ms  plan ms  extra memory / float32 dQ")
    for name, workload in BATCHES.items():
        print("{:11} {:7} {:8.2f} {:8.2f} {:8.2f}".format(name, *measure(workload)))


if __name__ == "__main__":
    main()
