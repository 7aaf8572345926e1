"""The random generators that a model or a data loader may draw from."""

import json
import random
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch


def parts_of(loader: object) -> list[object]:
    """A source of batches, and the samplers and dataset of a DataLoader: all that may decide the order."""
    sampler, batch_sampler, dataset = (getattr(loader, name, None) for name in ("sampler", "batch_sampler", "dataset"))
    parts = [loader, sampler, batch_sampler, dataset, getattr(batch_sampler, "sampler", None)]
    return list({id(part): part for part in parts if part is not None}.values())


class Randomness:
    """The global generators of torch, NumPy and Python, and those that a loader, its samplers or its dataset hold."""

    def __init__(self, device: torch.device, loader: object = None) -> None:
        self.device = device
        held = [value for part in parts_of(loader) for value in getattr(part, "__dict__", {}).values()]
        self.generators = [torch.default_generator, *(one for one in held if isinstance(one, torch.Generator))]
        self.others = [one for one in held if type(one) in (random.Random, np.random.Generator, np.random.RandomState)]

    def state(self) -> dict[str, Any]:
        """The generators' states, in a form that a checkpoint can hold."""
        version, words, gauss = random.getstate()
        numpy: Any = np.random.get_state()
        state = {
            "torch": [generator.get_state() for generator in self.generators],
            "python": (version, torch.from_numpy(np.array(words, np.int64)), gauss),
            "others": [_state_of(generator) for generator in self.others],
            "numpy": (numpy[0], torch.from_numpy(numpy[1].astype(np.int64)), *numpy[2:]),
        }
        if self.device.type != "cpu":
            state[self.device.type] = torch.get_device_module(self.device).get_rng_state(self.device)
        return state

    def restore(self, state: Mapping[str, Any]) -> None:
        """Put back what `state` gave."""
        for generator, saved in zip(self.generators, state["torch"]):
            generator.set_state(saved)
        for generator, saved in zip(self.others, state.get("others", ())):
            _restore(generator, saved)
        version, words, gauss = state["python"]
        random.setstate((version, tuple(words.tolist()), gauss))
        kind, keys, position, has_gauss, gauss = state["numpy"]
        np.random.set_state((kind, keys.numpy().astype(np.uint32), position, has_gauss, gauss))
        if self.device.type in state:
            torch.get_device_module(self.device).set_rng_state(state[self.device.type], self.device)

    @contextmanager
    def preserved(self) -> Iterator[None]:
        """Undo afterwards whatever is drawn inside."""
        before = self.state()
        try:
            yield
        finally:
            self.restore(before)

    @contextmanager
    def seeded(self, seed: int) -> Iterator[None]:
        """Seed the global generators, and give the caller's states back afterwards."""
        with self.preserved():
            torch.default_generator.manual_seed(seed)
            random.seed(seed)
            np.random.seed(seed % 2**32)
            if self.device.type != "cpu":
                state = torch.Generator(self.device).manual_seed(seed).get_state()
                torch.get_device_module(self.device).set_rng_state(state, self.device)
            yield


def _state_of(generator: Any) -> str:
    """The state of one of Python's or NumPy's generators, as JSON."""
    if isinstance(generator, random.Random):
        return json.dumps(generator.getstate())
    state = generator.bit_generator.state if hasattr(generator, "bit_generator") else generator.get_state(legacy=False)
    return json.dumps(state, default=np.ndarray.tolist)


def _restore(generator: Any, saved: str) -> None:
    state = json.loads(saved)
    if isinstance(generator, random.Random):
        generator.setstate((state[0], tuple(state[1]), state[2]))
    elif hasattr(generator, "bit_generator"):
        generator.bit_generator.state = state
    else:
        generator.set_state(state)
