"""An environment in which Python has the real torch_npu, and stand-ins for the CANN below it.

    torch_npu's C++ ─► fake_acl.cc ─► fake_acl.py ─┐
    torchair's Python ─────────────► fake_ge.py ──┴─► fake_npu.py: the vendor package, compiled and simulated

The wheel stays out of the main environment, since PyTorch would load it on import, and fail without CANN.
"""

import os
import re
import subprocess
import sys
import sysconfig
from importlib.metadata import version
from pathlib import Path

HERE = Path(__file__).parent
ROOT = HERE.parents[2]

_NEEDED = ("hccl", "acl_op_compiler", "acl_tdt_channel", "ge_runner", "graph")  # beside libascendcl
# What has nothing to do where all work is done at once. Any other function that fake_acl.cc lacks ends the process.
_IDLE = """
aclAppLog aclFinalize aclrtResetDevice aclrtDestroyStream aclrtDestroyStreamForce aclrtDestroyEvent aclrtRecordEvent
aclrtResetEvent aclrtStreamWaitEvent aclrtSynchronizeEvent aclrtSynchronizeStream aclrtSynchronizeDevice
aclrtSetDeviceSatMode aclrtSetOpExecuteTimeOut aclrtSetOpWaitTimeout aclrtSetStreamFailureMode aclrtCtxSetSysParamOpt
aclrtSetSysParamOpt aclrtSetStreamOverflowSwitch aclrtPeekAtLastError MsprofRegisterCallback
""".split()  # noqa: SIM905


def install_wheel(folder):
    """The release for the PyTorch that the tests have, which it then shares. An earlier download is kept."""
    release = version("torch").partition("+")[0]
    site = folder / f"{release}-{sys.implementation.cache_tag}"
    if not any(site.glob("torch_npu-*.dist-info")):
        command = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-compile"]
        subprocess.run([*command, "--target", site, f"torch-npu=={release}"], check=True)
    return site


def build_toolkit(home, site):
    """What torch_npu looks for in CANN's folder."""
    for folder in ("opp", "runtime", "compiler", "lib64"):
        (home / folder).mkdir(parents=True, exist_ok=True)
    wheel, libraries = site / "torch_npu", home / "lib64"
    listing = subprocess.check_output(["nm", "-Du", wheel / "lib/libtorch_npu.so"], text=True)
    lacking = set(re.findall(r" U ((?:acl|rt|Msprof)\w+)$", listing, re.MULTILINE)).difference(_IDLE)
    stubs = ["#include <stdio.h>", "#include <stdlib.h>", *(f"int {name}() {{ return 0; }}" for name in _IDLE)]
    stubs += [f'__attribute__((weak)) int {name}() {{ perror("no {name} here"); abort(); }}' for name in lacking]
    (home / "stubs.c").write_text("\n".join(stubs))
    link = ["g++", "-shared", "-fPIC"]
    headers = ["-isystem", wheel / "include/third_party/acl/inc", "-isystem", sysconfig.get_path("include")]
    sources = [HERE / "fake_acl.cc", "-xc", home / "stubs.c"]
    subprocess.run([*link, *headers, *sources, "-o", libraries / "libascendcl.so"], check=True)
    for name in _NEEDED:
        empty = ["-xc", os.devnull, f"-L{libraries}", "-Wl,--no-as-needed", "-lascendcl"]
        subprocess.run([*link, *empty, "-o", libraries / f"lib{name}.so"], check=True)
    (home / "sitecustomize.py").write_text("import fake_ge\n\nfake_ge.install()\n")


def variables(site, home, soc):
    path = [home, site, HERE, ROOT / "tests/deploy/fake_tools", ROOT]
    return {
        "PYTHONPATH": os.pathsep.join(map(str, path)),
        "LD_LIBRARY_PATH": str(home / "lib64"),
        "ASCEND_HOME_PATH": str(home),
        "ASCEND_OPP_PATH": str(home / "opp"),
        "FAKE_NPU": soc,
    }
