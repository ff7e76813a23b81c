"""Seed the global generators that users' models and datasets draw from, and put them back afterwards."""

import pickle
import random
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import numpy as np

from autoreg.core import device
from autoreg.core.exclusive import exclusive


def derive(*parts: int) -> int:
    """One seed from several, such as a call's, a repeat's and an epoch's."""
    return hash(parts) % 2**32  # unlike a string's, the hash of integers is the same in every process


def seed_all(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed % 2**32)
    if torch := sys.modules.get("torch"):
        # torch.manual_seed would also queue a call for every accelerator not yet in use, and so change its state.
        torch.default_generator.manual_seed(seed)
        device.seed(seed)


def random_state() -> object:
    """A value that differs from before once anything has drawn from the global generators."""
    torch, numpy_state = sys.modules.get("torch"), pickle.dumps(np.random.get_state())
    torch_states = [torch.get_rng_state(), *device.random_states()] if torch else []
    return random.getstate(), numpy_state, [state.numpy().tobytes() for state in torch_states]


@contextmanager
def private_randomness(seed: int) -> Iterator[None]:
    """Seed the global generators for this thread alone: other threads' calls wait. Do not `yield` within it."""
    with exclusive(), ExitStack() as restore:
        restore.callback(random.setstate, random.getstate())
        restore.callback(np.random.set_state, np.random.get_state())
        if torch := sys.modules.get("torch"):
            restore.callback(torch.set_rng_state, torch.get_rng_state())
            restore.callback(device.set_random_states, device.random_states())
        seed_all(seed)
        yield


def mix(keys: np.ndarray) -> np.ndarray:
    """The SplitMix64 finaliser (Steele, Lea and Flood, 2014): spreads keys evenly over all 64 bits."""
    keys = keys.astype(np.uint64) + np.uint64(0x9E3779B97F4A7C15)
    keys = (keys ^ (keys >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    keys = (keys ^ (keys >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return keys ^ (keys >> np.uint64(31))
