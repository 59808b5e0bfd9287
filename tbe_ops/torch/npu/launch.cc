// torch.ops.tbe_ops_npu.launch: any operator that CANN knows, by its type. A TBE operator has no aclnn entry, so it
// goes through torch_npu's OpCommand, which ends in aclopCompileAndExecute.
#include <c10/core/DeviceGuard.h>
#include <torch/library.h>

#include "torch_npu/csrc/framework/OpCommand.h"

namespace {

void SetAttribute(at_npu::native::OpCommand &command, const std::string &name, const c10::IValue &value) {
  if (value.isBool()) {
    command.Attr(name, value.toBool());
  } else if (value.isInt()) {
    command.Attr(name, value.toInt());
  } else if (value.isDouble()) {
    command.Attr(name, static_cast<float>(value.toDouble()));
  } else if (value.isString()) {
    command.Attr(name, value.toStringRef());
  } else {
    std::vector<int64_t> members;
    for (const c10::IValue &member : value.toTupleRef().elements()) members.push_back(member.toInt());
    command.Attr(name, c10::IntArrayRef(members));
  }
}

void Launch(const c10::OperatorHandle &, c10::Stack *stack) {
  const c10::impl::GenericDict attributes = torch::jit::pop(*stack).toGenericDict();
  std::vector<at::Tensor> outputs = torch::jit::pop(*stack).toTensorVector();
  const c10::IValue inputs = torch::jit::pop(*stack);
  const std::string op_type = torch::jit::pop(*stack).toStringRef();

  const c10::DeviceGuard on_their_device(outputs.front().device());
  at_npu::native::OpCommand command;
  command.Name(op_type);
  for (const c10::IValue &input : inputs.toListRef()) {
    // The first makes a dense copy of a view that needs one. An absent input keeps its place.
    input.isTensor() ? command.Input(input.toTensor()) : command.Input();
  }
  for (at::Tensor &output : outputs) command.Output(output);
  for (const auto &attribute : attributes) SetAttribute(command, attribute.key().toStringRef(), attribute.value());
  command.Run();
  // Run only queues the launch for another thread. JIT compilation is one switch for the whole process, and the next
  // Run would turn it off under that thread's compilation. This waits until the queue is empty, but not for the NPU.
  c10_npu::getCurrentNPUStream().stream();
}

}  // namespace

TORCH_LIBRARY(tbe_ops_npu, library) {
  library.def("launch(str op_type, Tensor?[] inputs, Tensor(a!)[] outputs, Dict(str, Any) attributes) -> ()");
  library.impl("launch", c10::DispatchKey::PrivateUse1, torch::CppFunction::makeFromBoxedFunction<&Launch>());
}
