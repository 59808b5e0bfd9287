// A stand-in for libascendcl with one NPU, whose memory is the host's. It is compiled against the headers in
// torch_npu's wheel. A launch is handed to fake_acl.py in this process's interpreter, as to CANN's compiler.
#include <Python.h>

#include <atomic>
#include <cstdarg>
#include <cstdlib>
#include <cstring>
#include <map>
#include <mutex>
#include <sstream>
#include <string>
#include <vector>

#include "acl/acl.h"
#include "acl/acl_op_compiler.h"

struct aclTensorDesc {
  aclDataType dtype;
  aclFormat ori_format, format;
  std::vector<int64_t> ori_shape, shape;
};
struct aclDataBuffer {
  void *data;
  size_t size;
};
struct aclopAttr {
  std::string json;  // "name": ["type", value],
};

namespace {

std::mutex mutex;
std::map<const char *, size_t> allocations;
std::string last_error;
thread_local int device = -1;

// CANN's platform files have jit_compile_default_value=1 for all but these families.
const char *DefaultJit() {
  const std::string soc = aclrtGetSocName();
  const bool is_910b = soc.rfind("Ascend910B", 0) == 0 && soc != "Ascend910B";
  return is_910b || soc.rfind("Ascend910_93", 0) == 0 ? "disable" : "enable";
}
std::atomic<bool> is_jit_on{true};

aclError Refuse(const std::string &reason) {
  std::lock_guard<std::mutex> lock(mutex);
  last_error = reason;
  return ACL_ERROR_INVALID_PARAM;
}

bool IsOnDevice(const void *address, size_t size) {
  std::lock_guard<std::mutex> lock(mutex);
  auto after = allocations.upper_bound(static_cast<const char *>(address));
  if (after == allocations.begin()) return false;
  --after;
  return static_cast<const char *>(address) + size <= after->first + after->second;
}

template <typename T>
aclError Give(T *place, T value) {
  *place = value;
  return ACL_SUCCESS;
}

aclError NewHandle(void **handle) { return Give<void *>(handle, new char); }

std::string Json(const int64_t *values, size_t count) {
  std::string text = "[";
  for (size_t index = 0; index < count; ++index) text += (index ? "," : "") + std::to_string(values[index]);
  return text + "]";
}

aclError SetAttribute(aclopAttr *attr, const std::string &name, const std::string &type, const std::string &value) {
  attr->json += (attr->json.empty() ? "\"" : ",\"") + name + "\":[\"" + type + "\"," + value + "]";
  return ACL_SUCCESS;
}

// "" if a description or a buffer is missing, or a buffer is not in the NPU's memory.
std::string Json(int count, const aclTensorDesc *const descs[], const aclDataBuffer *const buffers[]) {
  std::ostringstream text;
  text << "[";
  for (int index = 0; index < count; ++index) {
    const aclTensorDesc *desc = descs[index];
    const aclDataBuffer *buffer = buffers[index];
    if (!desc || !buffer || (buffer->size && !IsOnDevice(buffer->data, buffer->size))) return "";
    text << (index ? ",[" : "[") << desc->dtype << "," << desc->ori_format << "," << desc->format << ","
         << Json(desc->ori_shape.data(), desc->ori_shape.size()) << "," << Json(desc->shape.data(), desc->shape.size())
         << "," << reinterpret_cast<uintptr_t>(buffer->data) << "," << buffer->size << "]";
  }
  return text.str() + "]";
}

// The function returns what it has against its argument, or "".
aclError CallPython(const char *function, const std::string &argument) {
  const PyGILState_STATE state = PyGILState_Ensure();
  PyObject *module = PyImport_ImportModule("fake_acl");
  PyObject *result = module ? PyObject_CallMethod(module, function, "s", argument.c_str()) : nullptr;
  const std::string fault = result ? PyUnicode_AsUTF8(result) : (PyErr_Print(), "the stand-in has failed");
  Py_XDECREF(result);
  Py_XDECREF(module);
  PyGILState_Release(state);
  return fault.empty() ? ACL_SUCCESS : Refuse(fault);
}

}  // namespace

extern "C" {

aclError aclInit(const char *) { return CallPython("initialise", ""); }
const char *aclrtGetSocName() { return getenv("FAKE_NPU"); }
const char *aclGetRecentErrMsg() { return last_error.c_str(); }
aclError aclrtGetDeviceCount(uint32_t *count) { return Give(count, 1u); }
aclError aclrtSetDevice(int32_t id) { return id ? Refuse("there is one NPU") : Give(&device, 0); }
aclError aclrtGetDevice(int32_t *id) { return device < 0 ? ACL_ERROR_RT_CONTEXT_NULL : Give(id, device); }
aclError aclrtGetCurrentContext(aclrtContext *context) { return Give<void *>(context, &mutex); }
aclError aclrtSetCurrentContext(aclrtContext) { return Give(&device, 0); }
aclError aclrtGetSysParamOpt(aclSysParamOpt, int64_t *value) { return Give<int64_t>(value, 0); }
aclError aclrtGetMemInfo(aclrtMemAttr, size_t *free, size_t *total) { return Give(free, *total = size_t{1} << 32); }

// All work is done before the call that asks for it returns.
aclError aclrtCreateStream(aclrtStream *stream) { return NewHandle(stream); }
aclError aclrtCreateStreamWithConfig(aclrtStream *stream, uint32_t, uint32_t) { return NewHandle(stream); }
aclError aclrtCreateEventWithFlag(aclrtEvent *event, uint32_t) { return NewHandle(event); }
aclError aclrtCreateEventExWithFlag(aclrtEvent *event, uint32_t) { return NewHandle(event); }
aclError aclrtStreamQuery(aclrtStream, aclrtStreamStatus *status) { return Give(status, ACL_STREAM_STATUS_COMPLETE); }
aclError aclrtQueryEventStatus(aclrtEvent, aclrtEventRecordedStatus *status) {
  return Give(status, ACL_EVENT_RECORDED_STATUS_COMPLETE);
}

// A test sets the variable in the place of a capture.
aclError aclmdlRICaptureGetInfo(aclrtStream, aclmdlRICaptureStatus *status, aclmdlRI *) {
  return Give(status, getenv("FAKE_CAPTURE") ? ACL_MODEL_RI_CAPTURE_STATUS_ACTIVE : ACL_MODEL_RI_CAPTURE_STATUS_NONE);
}

aclError aclrtMalloc(void **address, size_t size, aclrtMemMallocPolicy) {
  if (!size || posix_memalign(address, 512, size)) return Refuse("cannot allocate that size");
  memset(*address, 0xff, size);  // NaN
  std::lock_guard<std::mutex> lock(mutex);
  return Give(&allocations[static_cast<char *>(*address)], size);
}
aclError aclrtMallocAlign32(void **address, size_t size, aclrtMemMallocPolicy policy) {
  return aclrtMalloc(address, size, policy);
}
aclError aclrtFree(void *address) {
  std::lock_guard<std::mutex> lock(mutex);
  if (!allocations.erase(static_cast<char *>(address))) return ACL_ERROR_INVALID_PARAM;
  return free(address), ACL_SUCCESS;
}
aclError aclrtMallocHost(void **address, size_t size) { return Give(address, malloc(size)); }
aclError aclrtFreeHost(void *address) { return free(address), ACL_SUCCESS; }
aclError aclrtMemcpy(void *to, size_t room, const void *from, size_t size, aclrtMemcpyKind kind) {
  const bool to_device = kind != ACL_MEMCPY_DEVICE_TO_HOST, from_device = kind != ACL_MEMCPY_HOST_TO_DEVICE;
  if (size > room || IsOnDevice(to, size) != to_device || IsOnDevice(from, size) != from_device) {
    return Refuse("a copy does not fit, or is not of its kind");
  }
  return memmove(to, from, size), ACL_SUCCESS;
}
aclError aclrtMemcpyAsync(void *to, size_t room, const void *from, size_t size, aclrtMemcpyKind kind, aclrtStream) {
  return aclrtMemcpy(to, room, from, size, kind);
}

aclTensorDesc *aclCreateTensorDesc(aclDataType dtype, int rank, const int64_t *sizes, aclFormat format) {
  return new aclTensorDesc{dtype, format, format, {sizes, sizes + rank}, {sizes, sizes + rank}};
}
void aclDestroyTensorDesc(const aclTensorDesc *desc) { delete desc; }
aclError aclSetTensorFormat(aclTensorDesc *desc, aclFormat format) { return Give(&desc->format, format); }
aclError aclSetTensorShape(aclTensorDesc *desc, int rank, const int64_t *sizes) {
  return Give(&desc->shape, std::vector<int64_t>(sizes, sizes + rank));
}
aclDataType aclGetTensorDescType(const aclTensorDesc *desc) { return desc->dtype; }
aclFormat aclGetTensorDescFormat(const aclTensorDesc *desc) { return desc->ori_format; }
size_t aclGetTensorDescNumDims(const aclTensorDesc *desc) { return desc->ori_shape.size(); }
aclError aclGetTensorDescDimV2(const aclTensorDesc *desc, size_t axis, int64_t *size) {
  return Give(size, desc->ori_shape.at(axis));
}
aclDataBuffer *aclCreateDataBuffer(void *data, size_t size) { return new aclDataBuffer{data, size}; }
aclError aclDestroyDataBuffer(const aclDataBuffer *buffer) { return delete buffer, ACL_SUCCESS; }

aclopAttr *aclopCreateAttr() { return new aclopAttr; }
void aclopDestroyAttr(const aclopAttr *attr) { delete attr; }
aclError aclopSetAttrBool(aclopAttr *attr, const char *name, uint8_t value) {
  return SetAttribute(attr, name, "bool", value ? "true" : "false");
}
aclError aclopSetAttrInt(aclopAttr *attr, const char *name, int64_t value) {
  return SetAttribute(attr, name, "int", std::to_string(value));
}
aclError aclopSetAttrFloat(aclopAttr *attr, const char *name, float value) {
  char text[32];
  snprintf(text, sizeof(text), "%.17e", value);
  return SetAttribute(attr, name, "float", text);
}
aclError aclopSetAttrString(aclopAttr *attr, const char *name, const char *value) {
  return SetAttribute(attr, name, "str", '"' + std::string(value) + '"');
}
aclError aclopSetAttrListInt(aclopAttr *attr, const char *name, int count, const int64_t *values) {
  return SetAttribute(attr, name, "listInt", Json(values, count));
}

// As in the graph engine's acl_op_compiler/single_op/op_compiler.cpp, reading the option gives the chip's default.
aclError aclSetCompileopt(aclCompileOpt option, const char *value) {
  if (!value) return Refuse("an option has no value");
  if (option == ACL_OP_JIT_COMPILE) is_jit_on = !strcmp(value, "enable");
  return ACL_SUCCESS;
}
size_t aclGetCompileoptSize(aclCompileOpt option) { return option == ACL_OP_JIT_COMPILE ? 256 : 0; }
aclError aclGetCompileopt(aclCompileOpt option, char *value, size_t room) {
  if (option != ACL_OP_JIT_COMPILE) return ACL_ERROR_API_NOT_SUPPORT;
  return snprintf(value, room, "%s", DefaultJit()), ACL_SUCCESS;
}

aclError aclopCompileAndExecute(const char *op_type, int input_count, const aclTensorDesc *const input_descs[],
                                const aclDataBuffer *const inputs[], int output_count,
                                const aclTensorDesc *const output_descs[], aclDataBuffer *const outputs[],
                                const aclopAttr *attr, aclopEngineType, aclopCompileType kind, const char *,
                                aclrtStream) {
  if (device < 0) return ACL_ERROR_RT_CONTEXT_NULL;
  const std::string read = Json(input_count, input_descs, inputs), written = Json(output_count, output_descs, outputs);
  if (!op_type || kind != ACL_COMPILE_SYS || read.empty() || written.empty()) {
    return Refuse("a launch lacks a tensor, or has one outside the NPU's memory");
  }
  // The option is one for all threads, and CANN reads it at several points on the way to a kernel.
  const bool was_jit_on = is_jit_on;
  const aclError status = CallPython("launch", "[\"" + std::string(op_type) + "\"," + read + "," + written + ",{" +
                                                   (attr ? attr->json : "") + "}," + (was_jit_on ? "true]" : "false]"));
  return status || is_jit_on == was_jit_on ? status : Refuse("JIT compilation was switched during a compilation");
}

// Huawei's libc_sec.
int snprintf_s(char *text, size_t room, size_t count, const char *format, ...) {
  va_list values;
  va_start(values, format);
  const int length = vsnprintf(text, std::min(room, count + 1), format, values);
  va_end(values);
  return length;
}

}  // extern "C"
