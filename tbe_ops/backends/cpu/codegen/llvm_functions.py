"""What TIR cannot say, as LLVM functions that are always inlined: non-temporal stores, and bfloat16 instructions."""

from collections.abc import Iterable

_STREAM = """
define i32 @stream{words}(ptr %address, <{words} x i32> %bits) alwaysinline {{
    %number = ptrtoint ptr %address to i64
    %excess = urem i64 %number, {size}
    %is_aligned = icmp eq i64 %excess, 0
    br i1 %is_aligned, label %whole, label %in_pieces
whole:
    store <{words} x i32> %bits, ptr %address, align {size}, !nontemporal !0
    ret i32 0
in_pieces:
    call void asm sideeffect "", ""() ; or LLVM merges the two stores
    store <{words} x i32> %bits, ptr %address, align 16, !nontemporal !0
    call void asm sideeffect "", ""()
    ret i32 0
}}"""

_FUNCTIONS = {
    **{f"stream{words}": _STREAM.format(words=words, size=4 * words) for words in (4, 8, 16, 32)},
    "round_to_bfloat16": """
declare <16 x bfloat> @llvm.x86.avx512bf16.cvtneps2bf16.512(<16 x float>)
define <16 x i16> @round_to_bfloat16(<16 x float> %values) alwaysinline {
    %rounded = call <16 x bfloat> @llvm.x86.avx512bf16.cvtneps2bf16.512(<16 x float> %values)
    %bits = bitcast <16 x bfloat> %rounded to <16 x i16>
    ret <16 x i16> %bits
}""",
    "add_pair_products": """
declare <16 x float> @llvm.x86.avx512bf16.dpbf16ps.512(<16 x float>, <32 x bfloat>, <32 x bfloat>)
define <16 x float> @add_pair_products(<16 x float> %left, <16 x float> %right, <16 x float> %total) alwaysinline {
    %a = bitcast <16 x float> %left to <32 x bfloat>
    %b = bitcast <16 x float> %right to <32 x bfloat>
    %sum = call <16 x float> @llvm.x86.avx512bf16.dpbf16ps.512(<16 x float> %total, <32 x bfloat> %a, <32 x bfloat> %b)
    ret <16 x float> %sum
}""",
}


def source(names: Iterable[str]) -> str:
    return "!0 = !{i32 1}" + "".join(_FUNCTIONS[name] for name in sorted(names))
