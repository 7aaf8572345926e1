import math

import pytest

from torchlinear.kernels.cpu import arrays, fused, planning


@pytest.fixture
def lockstep(monkeypatch):
    """Sweep in lockstep wherever that can be done, however small the batch."""
    monkeypatch.setattr(planning, "_OVERHEAD", -math.inf)
    monkeypatch.setattr(arrays, "_MANY_TRANSITIONS", 0)
    for module in arrays, fused:
        for name, way in list(vars(module).items()):
            if isinstance(way, planning.Lockstep):
                monkeypatch.setattr(module, name, way._replace(state_cost=0, label_cost=0))


@pytest.fixture(params=["one at a time", "in lockstep"])
def either_way(request, monkeypatch):
    if request.param == "in lockstep":
        request.getfixturevalue("lockstep")
    else:
        monkeypatch.setattr(planning, "_OVERHEAD", math.inf)
