"""MindIR files, and the library whose path they hold. Each step is a process in a directory of its own."""

import os
import shutil
import subprocess
import sys

import numpy as np
import pytest

import tbe_ops as ops
from tbe_ops.native import cache

EXPORT = """
import mindspore as ms
import numpy as np
import tbe_ops.mindspore as fused

class Model(ms.nn.Cell):
    def __init__(self):
        super().__init__()
        self.norm, self.rotary = fused.AddLayerNorm((8,), epsilon=0.25), fused.RotaryEmbedding(4, mode="interleaved")
        self.dense = fused.GeluDense(8, 5, ms.Tensor(np.load("w.npy")), "ones", approximate="none")

    def construct(self, x):
        y, total = self.norm(x, x)
        return self.dense(self.rotary(y) + total)

ms.set_device("CPU")  # the import must leave that choice open
assert ms.Tensor(2.0) * ms.Tensor(3.0) == 6  # the first in a process fails in MindSpore alone
ms.set_context(mode=ms.GRAPH_MODE)
ms.export(Model(), ms.Tensor(shape=[2, None, 3, 8], dtype=ms.float32), file_name="model", file_format="MINDIR")
"""

RELOAD = """
import mindspore as ms
import numpy as np
{preparation}
ms.set_context(mode=ms.GRAPH_MODE)
model = ms.nn.GraphCell(ms.load("model.mindir"))
for length in (1, 32, 0):
    np.save(f"y{{length}}.npy", model(ms.Tensor(np.load("x.npy")[:, :length].copy())).asnumpy())
"""

# Other sources give another cache key. Then a third release replaces the library under the running process.
AS_A_LATER_RELEASE = """
from tbe_ops.native import cache
digest = cache.source_digest
cache.source_digest = lambda *folders: digest(*folders) + "later"
import tbe_ops.mindspore

from tbe_ops.core.files import replacing
with replacing(cache.directory() / "mindspore.so") as draft:
    draft.write_bytes(b"another release")
"""


def run(program, folder, **variables):
    script = folder / "script.py"  # the graph compiler reads a cell's source
    script.write_text(program)
    return subprocess.run(
        [sys.executable, script], cwd=folder, env=os.environ | variables, capture_output=True, text=True, timeout=300
    )


@pytest.mark.slow
def test_a_saved_graph_opens_in_a_later_release_after_the_cache_was_emptied(tmp_path, monkeypatch):
    rng = np.random.default_rng(0)
    x, w = (rng.normal(size=shape).astype("float32") for shape in [(2, 32, 3, 8), (5, 8)])
    np.save(tmp_path / "x.npy", x)
    np.save(tmp_path / "w.npy", w)
    y, total = ops.add_layer_norm(x, x, epsilon=0.25)
    rotated = ops.rope(y, *ops.rope_tables(32, 4), mode="interleaved", rotary_dim=4)
    expected = ops.gelu_matmul(rotated + total, w, approximate="none", transpose_w=True) + 1

    monkeypatch.setenv("TBE_OPS_CACHE", str(tmp_path / "cache"))
    library = tmp_path.resolve() / "cache" / f"kernels-{os.geteuid()}" / "mindspore.so"
    library.parent.mkdir(mode=0o700, parents=True)
    library.write_bytes(b"an earlier release")
    exported = run(EXPORT, tmp_path)
    assert exported.returncode == 0, exported.stderr
    saved = (tmp_path / "model.mindir").read_bytes()
    for op_type in ("FusedAddLayerNorm", "FusedRope", "FusedGeluMatMul"):
        assert f"{library}:{op_type}".encode() in saved

    assert "import tbe_ops.mindspore before running" in run(RELOAD.format(preparation=""), tmp_path).stderr

    shutil.rmtree(cache.directory().parent)
    reloaded = run(RELOAD.format(preparation=AS_A_LATER_RELEASE), tmp_path)
    assert reloaded.returncode == 0, reloaded.stderr
    for length in (1, 32, 0):
        np.testing.assert_allclose(np.load(tmp_path / f"y{length}.npy"), expected[:, :length], atol=1e-5, strict=True)


def test_a_missing_mindspore_is_named(tmp_path):
    result = run("import sys; sys.modules['mindspore'] = None; import tbe_ops.mindspore", tmp_path)
    assert "pip install mindspore" in result.stderr
