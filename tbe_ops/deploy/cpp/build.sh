#!/bin/sh
# Compiles this package's libraries in place: source CANN's set_env.sh, then run `sh build.sh`. CXX names the compiler.
set -eu

fail() {
    printf 'build.sh: %s\n' "$1" >&2
    exit 1
}

[ -d "${ASCEND_HOME_PATH:-}" ] || fail "ASCEND_HOME_PATH names no directory; source CANN's set_env.sh first"
home=$(CDPATH='' cd -- "$ASCEND_HOME_PATH" && pwd)
compiler=${CXX:-g++}
command -v "$compiler" >/dev/null || fail "there is no C++ compiler $compiler; install g++, or name one in CXX"

machine=$(uname -m)
toolkit=
for folder in "$home" "$home/$machine-linux"; do
    if [ -f "$folder/include/register/op_impl_registry.h" ]; then
        toolkit=$folder
        break
    fi
done
[ -n "$toolkit" ] || fail "$home has no include/register/op_impl_registry.h for $machine; it needs CANN's toolkit"
for library in libgraph.so libregister.so libexe_graph.so librt2_registry.a; do
    [ -f "$toolkit/lib64/$library" ] || fail "$toolkit/lib64 has no $library; it needs CANN's toolkit"
done

CDPATH='' cd -- "$(dirname -- "$0")"
draft=$(mktemp -d .build.XXXXXX)
trap 'rm -rf "$draft"' EXIT
trap 'exit 130' INT TERM

# build SOURCE LIBRARY [LINKER ARGUMENT...]
# CANN's libraries have the old string ABI, and protobuf under another name. CANN looks for functions of libregister
# through our handle, so that must stay a dependency even where nothing calls it.
# From 8.5, CANN closes a library that has no GetRegisteredOpNum, yet goes on calling what it registered: nodelete.
build() {
    source=$1 library=$2
    shift 2
    echo "$library"
    mkdir -p "$draft/${library%/*}"
    "$compiler" -std=c++11 -O2 -shared -fPIC -s -fvisibility=hidden -fvisibility-inlines-hidden \
        -fstack-protector-strong -D_GLIBCXX_USE_CXX11_ABI=0 -Dgoogle=ascend_private -isystem "$toolkit/include" \
        "src/$source" -o "$draft/$library" -Wl,-z,relro,-z,now,-z,noexecstack,-z,nodelete \
        -L"$toolkit/lib64" "$@" -Wl,--no-as-needed -lgraph -lregister -lexe_graph
}

host=lib/linux/$machine
tiling=op_impl/ai_core/tbe/op_tiling
registry=-Wl,--whole-archive,-lrt2_registry,--no-whole-archive  # how CANN reads what IMPL_OP has registered
build op_proto.cc "op_proto/$host/libcust_op_proto.so"
build infer_shape.cc "op_proto/$host/libcust_opsproto_rt2.0.so" "$registry"
build tiling.cc "$tiling/$host/libcust_opmaster_rt2.0.so" "$registry"
build onnx_parsers.cc framework/onnx/libcust_onnx_parsers.so
build tf_parsers.cc framework/tensorflow/libcust_tf_parsers.so
ln -s "$host/libcust_opmaster_rt2.0.so" "$draft/$tiling/liboptiling.so"
if [ -f "$home/compiler/version.info" ]; then
    sed -n 's/^Version=/custom_opp_compiler_version=/p' "$home/compiler/version.info" >"$draft/version.info"
fi

# Only now, so that a failed build changes nothing.
(cd "$draft" && find . ! -type d) | while read -r file; do
    mkdir -p "${file%/*}"
    mv -f "$draft/$file" "$file"
done
