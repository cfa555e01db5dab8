"""Datasets with every source of randomness. They live in a module so that spawned workers can import them."""

import os
import random

import numpy as np
import torch
from torch.utils.data import Dataset, IterableDataset, get_worker_info


def augmented(index):
    x = torch.full((4,), index / 20) + torch.randn(4) * 0.1 + np.random.rand() * 0.1 + random.random() * 0.1
    return x, index % 3


class Augmented(Dataset):
    def __init__(self):
        self.read = []

    def __len__(self):
        return 22

    def __getitem__(self, index):
        self.read.append(index)
        return augmented(index)


class SeededByWorker(Augmented):
    def __getitem__(self, index):
        if info := get_worker_info():
            random.seed(info.seed)
        return augmented(index)


class Stream(IterableDataset):
    def __iter__(self):
        info = get_worker_info()
        order = range(info.id, 22, info.num_workers) if info else random.sample(range(22), 22)
        return map(augmented, order)


class SizedStream(Stream):
    def __len__(self):
        return 22


class PrivateGenerator(Dataset):
    def __init__(self):
        self.generator = np.random.default_rng(3)

    def __len__(self):
        return 22

    def __getitem__(self, index):
        return self.generator.normal(size=4), index % 3

    def state_dict(self):
        return self.generator.bit_generator.state

    def load_state_dict(self, state):
        self.generator.bit_generator.state = state


class Pids(Dataset):
    def __len__(self):
        return 400

    def __getitem__(self, index):
        return torch.randn(4), index % 3

    def __getitems__(self, indices):
        open(f"worker-{os.getpid()}", "w").close()
        return [self[index] for index in indices]
