#!/bin/sh
# Compiles tensorflow/libtbe_ops_npu.so, which declares the operators to the TensorFlow that runs Huawei's adapter.
# Run `sh build_tensorflow.sh`, then load it with tf.load_op_library. PYTHON and CXX name the programs to use.
set -eu

exec "${PYTHON:-python3}" - "$(dirname -- "$0")" <<'END'
import os
import subprocess
import sys

sys.path = [folder for folder in sys.path if folder]  # our own tensorflow/ is no module
try:
    import tensorflow as tf
except ImportError as error:
    sys.exit("build_tensorflow.sh: {} has no TensorFlow ({}); name another in PYTHON".format(sys.executable, error))

os.chdir(sys.argv[1])
os.makedirs("tensorflow", exist_ok=True)
library = "tensorflow/libtbe_ops_npu.so"
draft = "{}.{}".format(library, os.getpid())
# A TensorFlow that needs a newer standard says so in its own flags, which come later.
command = [os.environ.get("CXX", "g++"), "-std=c++14", "-shared", "-fPIC", "-s", "-w", "-DNDEBUG"]
command += ["src/tensorflow_npu.cc", "-o", draft] + tf.sysconfig.get_compile_flags() + tf.sysconfig.get_link_flags()
if subprocess.call(command):
    sys.exit("build_tensorflow.sh: the compiler failed")
os.replace(draft, library)
print(os.path.abspath(library))
END
