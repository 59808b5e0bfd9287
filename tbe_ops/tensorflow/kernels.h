// TensorFlow kernels that hand a node to the bridge. They use the C API, in which an output can keep the bridge's
// recycled memory.
#pragma once

#include <algorithm>
#include <locale>
#include <memory>
#include <sstream>
#include <string>
#include <vector>

#include "tbe_bridge.h"
#include "tensorflow/c/kernels.h"

namespace tbe_ops {

enum class Kind { kInt, kFloat, kBool, kStr, kListInt };

struct Operator {
  struct Attribute {
    const char *name;
    Kind kind;
  };
  const char *op_type;
  std::vector<Attribute> attributes;
  bool may_have_gaps;  // then a node lists the places of its absent inputs
};

struct Node {
  const char *op_type;
  std::string attributes;  // as JSON
  std::vector<int64_t> absent;
};

using Status = std::unique_ptr<TF_Status, decltype(&TF_DeleteStatus)>;
using Tensor = std::unique_ptr<TF_Tensor, decltype(&TF_DeleteTensor)>;

inline Status NewStatus() { return Status(TF_NewStatus(), TF_DeleteStatus); }

inline const char *NumpyName(TF_DataType dtype) {
  switch (dtype) {
    case TF_HALF: return "float16";
    case TF_BFLOAT16: return "bfloat16";
    case TF_FLOAT: return "float32";
    case TF_DOUBLE: return "float64";
    case TF_INT32: return "int32";
    case TF_INT64: return "int64";
    default: return "unsupported";
  }
}

inline std::vector<int64_t> ReadIntegers(TF_OpKernelConstruction *node, const char *name, TF_Status *status) {
  int32_t items = 0, bytes = 0;
  TF_OpKernelConstruction_GetAttrSize(node, name, &items, &bytes, status);
  std::vector<int64_t> values(items > 0 ? items : 0);
  if (!values.empty()) TF_OpKernelConstruction_GetAttrInt64List(node, name, values.data(), values.size(), status);
  return values;
}

inline void WriteValue(std::ostream &json, TF_OpKernelConstruction *node, const Operator::Attribute &attribute,
                       TF_Status *status) {
  int32_t items = 0, bytes = 0;
  TF_OpKernelConstruction_GetAttrSize(node, attribute.name, &items, &bytes, status);
  if (TF_GetCode(status) != TF_OK) return;
  if (attribute.kind == Kind::kInt) {
    int64_t value = 0;
    TF_OpKernelConstruction_GetAttrInt64(node, attribute.name, &value, status);
    json << value;
  } else if (attribute.kind == Kind::kFloat) {
    float value = 0;
    TF_OpKernelConstruction_GetAttrFloat(node, attribute.name, &value, status);
    json << value;
  } else if (attribute.kind == Kind::kBool) {
    TF_Bool value = 0;
    TF_OpKernelConstruction_GetAttrBool(node, attribute.name, &value, status);
    json << (value ? "true" : "false");
  } else if (attribute.kind == Kind::kStr) {  // one of the declared choices, so it needs no escapes
    std::string value(bytes, '\0');
    TF_OpKernelConstruction_GetAttrString(node, attribute.name, value.data(), bytes, status);
    json << '"' << value << '"';
  } else {
    const std::vector<int64_t> values = ReadIntegers(node, attribute.name, status);
    json << '[';
    for (size_t index = 0; index < values.size(); ++index) json << (index ? "," : "") << values[index];
    json << ']';
  }
}

inline Node *ReadNode(const Operator &op, TF_OpKernelConstruction *node) {
  const Status status = NewStatus();
  std::ostringstream json;
  json.imbue(std::locale::classic());
  json.precision(9);  // enough to restore any float
  for (const Operator::Attribute &attribute : op.attributes) {
    json << (&attribute == op.attributes.data() ? "\"" : ",\"") << attribute.name << "\":";
    WriteValue(json, node, attribute, status.get());
    if (TF_GetCode(status.get()) != TF_OK) {
      TF_OpKernelConstruction_Failure(node, status.get());
      return nullptr;
    }
  }
  const auto absent = op.may_have_gaps ? ReadIntegers(node, "absent", status.get()) : std::vector<int64_t>();
  return new Node{op.op_type, "{" + json.str() + "}", absent};
}

struct Launch {
  TF_OpKernelContext *context;
  TF_Status *status;
};

inline void *AllocateOutput(void *opaque, int index, const tbe_tensor *output) {
  const auto [context, status] = *static_cast<Launch *>(opaque);
  if (TF_GetCode(status) != TF_OK) return nullptr;
  const TF_DataType dtype = TF_ExpectedOutputDataType(context, index);
  if (std::string(output->dtype) != NumpyName(dtype)) {
    const std::string fault = "the node declares output " + std::to_string(index) + " as " + NumpyName(dtype) +
                              ", but its inputs and attributes make it " + output->dtype;
    TF_SetStatus(status, TF_INVALID_ARGUMENT, fault.c_str());
    return nullptr;
  }
  size_t bytes = TF_DataTypeSize(dtype);
  for (int axis = 0; axis < output->rank; ++axis) bytes *= output->shape[axis];
  // TensorFlow would copy memory that is less aligned than its own, before the kernel had written it.
  static_assert(EIGEN_MAX_ALIGN_BYTES <= 64);
  void *data = tbe_output_allocate(bytes);
  if (!data) {
    TF_SetStatus(status, TF_RESOURCE_EXHAUSTED, ("no memory for " + std::to_string(bytes) + " bytes").c_str());
    return nullptr;
  }
  const auto release = [](void *memory, size_t, void *) { tbe_output_release(memory); };
  const Tensor tensor(TF_NewTensor(dtype, output->shape, output->rank, data, bytes, release, nullptr), TF_DeleteTensor);
  TF_SetOutput(context, index, tensor.get(), status);
  return TF_GetCode(status) == TF_OK ? data : nullptr;
}

inline void Run(const Node &node, TF_OpKernelContext *context, TF_Status *status) {
  const int count = TF_NumInputs(context);
  std::vector<Tensor> held;
  std::vector<std::vector<int64_t>> shapes(count);
  std::vector<tbe_tensor> inputs;
  for (int index = 0; index < count; ++index) {
    while (std::count(node.absent.begin(), node.absent.end(), inputs.size())) inputs.push_back({});
    TF_Tensor *input = nullptr;
    TF_GetInput(context, index, &input, status);
    if (TF_GetCode(status) != TF_OK) return;
    held.emplace_back(input, TF_DeleteTensor);
    const int rank = TF_NumDims(input);
    for (int axis = 0; axis < rank; ++axis) shapes[index].push_back(TF_Dim(input, axis));
    inputs.push_back({NumpyName(TF_TensorType(input)), rank, shapes[index].data(), TF_TensorData(input)});
  }
  Launch launch{context, status};
  const char *fault =
      tbe_call(node.op_type, node.attributes.c_str(), inputs.data(), inputs.size(), AllocateOutput, &launch);
  if (fault && TF_GetCode(status) == TF_OK) TF_SetStatus(status, TF_INVALID_ARGUMENT, fault);
}

inline void Compute(void *node, TF_OpKernelContext *context) {
  const Status status = NewStatus();
  Run(*static_cast<const Node *>(node), context, status.get());
  if (TF_GetCode(status.get()) != TF_OK) TF_OpKernelContext_Failure(context, status.get());
}

// Without a GPU kernel, TensorFlow would quietly copy every input to the host and every output back.
inline void RefuseDevice(void *, TF_OpKernelContext *context) {
  const Status status = NewStatus();
  TF_SetStatus(status.get(), TF_UNIMPLEMENTED, "tbe-ops has no GPU kernels; run the model under tf.device('CPU')");
  TF_OpKernelContext_Failure(context, status.get());
}

template <const Operator &kOperator>
bool RegisterKernels() {
  const auto create = [](TF_OpKernelConstruction *node) -> void * { return ReadNode(kOperator, node); };
  const auto destroy = [](void *node) { delete static_cast<Node *>(node); };
  const char *name = kOperator.op_type;
  const Status status = NewStatus();
  TF_RegisterKernelBuilder(name, TF_NewKernelBuilder(name, "CPU", create, Compute, destroy), status.get());
  TF_RegisterKernelBuilder(name, TF_NewKernelBuilder(name, "GPU", nullptr, RefuseDevice, nullptr), status.get());
  return TF_GetCode(status.get()) == TF_OK;
}

}  // namespace tbe_ops
