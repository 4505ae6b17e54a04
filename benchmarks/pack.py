"""Times treefold.pack, through the Python call, on forests of 10 million tokens.

python benchmarks/pack.py [WORKLOAD ...]
"""

import argparse
import statistics
import time

import torch

import treefold

VOCABULARY = 150_000
REPEATS = 7


def groups(prompts, responses, prompt_length, response_length):
    """Random prompts, each followed by its own random responses."""
    heads = torch.randint(VOCABULARY, (prompts, prompt_length)).repeat_interleave(responses, 0)
    tails = torch.randint(VOCABULARY, (prompts * responses, response_length))
    return torch.cat([heads, tails], 1)


def shuffled(rows):
    return [rows[row] for row in torch.randperm(len(rows)).tolist()]


def comb(teeth):
    """Row i follows one chain for i tokens and then leaves it: a fork at every token."""
    return [torch.cat([torch.arange(i), torch.tensor([VOCABULARY])]) for i in range(teeth)]


def star(children, length):
    rows = groups(1, children, 1, length - 1)
    rows[:, 1] = torch.arange(children)
    return rows


WORKLOADS = {
    "shared": lambda: groups(64, 16, 8192, 1574),
    "shuffled": lambda: shuffled(groups(64, 16, 8192, 1574)),
    "unshared": lambda: groups(1024, 1, 0, 9766),
    "short": lambda: groups(1250, 8, 200, 800),
    "chain": lambda: comb(4472),
    "chain-reversed": lambda: comb(4472)[::-1],
    "chain-shuffled": lambda: shuffled(comb(4472)),
    "star": lambda: star(100_000, 100),
    "tiny-rows": lambda: groups(125_000, 8, 5, 5),
}


def padded(rows):
    """As a tokenizer pads them: int64 ids and an int64 mask."""
    lengths = torch.tensor([len(row) for row in rows])
    mask = torch.arange(int(lengths.max())) < lengths[:, None]
    ids = torch.zeros(mask.shape, dtype=torch.int64).masked_scatter_(mask, torch.cat(rows))
    return ids, mask.long()


def median_ms(*arguments):
    seconds = []
    for _ in range(REPEATS):
        start = time.perf_counter()
        treefold.pack(*arguments)
        seconds.append(time.perf_counter() - start)
    return 1000 * statistics.median(seconds)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", help=", ".join(WORKLOADS))
    names = parser.parse_args().workloads or WORKLOADS
    if unknown := set(names) - set(WORKLOADS):
        parser.error(f"unknown workloads: {', '.join(sorted(unknown))}")
    torch.set_num_threads(1)

    print("| Workload | Rows | Tokens | Ratio | Padded, ms | Tensors, ms | Lists, ms |")
    print("|---|---|---|---|---|---|---|")
    for name in names:
        torch.manual_seed(0)
        rows = [row.clone() for row in WORKLOADS[name]()]
        packed, tokens = treefold.pack(rows), torch.cat(rows)
        assert torch.equal(torch.cat(packed.unpack(packed.input_ids)), tokens)
        times = [
            median_ms(*padded(rows)),
            median_ms(rows),
            median_ms([row.tolist() for row in rows]),
        ]
        cells = [name, f"{len(rows):,}", f"{len(tokens):,}", f"{packed.ratio:.2f}"]
        print("|", " | ".join(cells + [f"{ms:.0f}" for ms in times]), "|", flush=True)


if __name__ == "__main__":
    main()
