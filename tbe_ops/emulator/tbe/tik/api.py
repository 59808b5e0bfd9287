"""`tbe.tik`."""

from tbe_ops.emulator.tbe.common import platform
from tbe_ops.emulator.tbe.common.platform import scope_ca, scope_cb, scope_cbuf, scope_cc, scope_gm, scope_ubuf
from tbe_ops.emulator.tbe.tik.expression import Expr, Scalar, negate
from tbe_ops.emulator.tbe.tik.expression import all_of as all
from tbe_ops.emulator.tbe.tik.expression import any_of as any
from tbe_ops.emulator.tbe.tik.instance import Tik
from tbe_ops.emulator.tbe.tik.tensor import Tensor, scope_cbuf_out

__all__ = [
    "Dprofile",
    "Expr",
    "Scalar",
    "Tensor",
    "Tik",
    "all",
    "any",
    "negate",
    "scope_ca",
    "scope_cb",
    "scope_cbuf",
    "scope_cbuf_out",
    "scope_cc",
    "scope_gm",
    "scope_ubuf",
]


class Dprofile:
    """The current chip. CANN's arguments, which choose another, are not offered."""

    def get_aicore_num(self) -> int:
        return platform.get_soc_spec(platform.CORE_NUM)

    def get_unified_buffer_size(self) -> int:
        return platform.get_soc_spec(platform.UB_SIZE)

    def get_l1_buffer_size(self) -> int:
        return platform.get_soc_spec(platform.L1_SIZE)
