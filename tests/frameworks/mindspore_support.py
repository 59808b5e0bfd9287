"""What the MindSpore tests share."""

import mindspore as ms
import numpy as np
import pytest

_PYNATIVE, _GRAPH = pytest.param(ms.PYNATIVE_MODE, id="pynative"), pytest.param(ms.GRAPH_MODE, id="graph")
_SLOW_GRAPH = pytest.param(ms.GRAPH_MODE, id="graph", marks=pytest.mark.slow)
both_modes = pytest.mark.parametrize("mode", [_PYNATIVE, _GRAPH], indirect=True)
graph_mode = pytest.mark.parametrize("mode", [_GRAPH], indirect=True)
slow_in_a_graph = pytest.mark.parametrize("mode", [_PYNATIVE, _SLOW_GRAPH], indirect=True)


@pytest.fixture(autouse=True)
def away_from_the_checkout(tmp_path, monkeypatch):
    """MindSpore writes rank_0/ and the like into the working directory."""
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def mode(request):
    ms.set_context(mode=request.param)
    yield request.param
    ms.set_context(mode=ms.PYNATIVE_MODE)


def normal(*shape, dtype="float32", seed=0):
    return np.random.default_rng([seed, *shape]).normal(size=shape).astype(dtype)
