import random

import torch

from vllm.v1.attention.backends.burst.tree import Trees


def lineage(parents, node):
    """From the root to `node`."""
    return [*lineage(parents, parents[node]), node] if node else [0]


def random_trees(slots, nodes, seed, device):
    """One for each slot of `slots` that is not -1, and a few more."""
    choose = random.Random(seed).randint
    parents = [
        [choose(max(node - 4, 0), max(node - 1, 0)) for node in range(nodes)]
        for _ in range(len(slots) + 1)
    ]
    lines = [[lineage(tree, node) for node in range(nodes)] for tree in parents]
    depths = [[len(line) - 1 for line in tree] for tree in lines]
    bits = [[sum(1 << node for node in line) for line in tree] for tree in lines]
    return Trees(
        torch.tensor(parents, dtype=torch.int32, device=device),
        torch.tensor(depths, dtype=torch.int32, device=device),
        torch.tensor(bits, device=device),
        torch.tensor(slots, dtype=torch.int32, device=device),
    )
