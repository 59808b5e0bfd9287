// What MindSpore asks of an `aot` operator: its outputs' shapes, their types, and a run. A fault is an exception, whose
// text MindSpore shows. operators.cc declares AotExtra and DtypeIds before it includes this.
#pragma once

#include <dlfcn.h>
#include <sys/mman.h>

#include <algorithm>
#include <cstring>
#include <sstream>
#include <stdexcept>

#include "shapes.h"
#include "tbe_bridge.h"

namespace tbe_ops {

using Sizes = std::vector<int64_t>;
constexpr int64_t kUnknownRank = -2;

// A node's attributes, as the bridge takes them.
class Json {
public:
    Json() {
        text_.imbue(std::locale::classic());
        text_.precision(9);  // enough for any float
        text_ << std::boolalpha;
    }

    template <typename Value>
    Json &Add(const char *name, const Value &value) {
        text_ << (text_.tellp() > 0 ? ",\"" : "\"") << name << "\":";
        Write(value);
        return *this;
    }

    std::string Text() const { return "{" + text_.str() + "}"; }

private:
    template <typename Number>
    void Write(Number value) { text_ << value; }
    void Write(const std::string &value) { text_ << '"' << value << '"'; }
    void Write(const Sizes &values) {
        text_ << '[';
        for (size_t index = 0; index < values.size(); index++) text_ << (index ? "," : "") << values[index];
        text_ << ']';
    }

    std::ostringstream text_;
};

struct MindSporeNode {
    AotExtra *node;

    bool Get(const Rule::Attribute &attribute, bool *value) { return *value = node->GetAttrBool(attribute.name), true; }
    bool Get(const Rule::Attribute &attribute, int64_t *value) { return *value = node->GetAttrInt(attribute.name), true; }
    bool Get(const Rule::Attribute &attribute, std::string *value) { return *value = node->GetAttrStr(attribute.name), true; }
    bool Get(const Rule::Attribute &attribute, Sizes *value) { return *value = node->GetAttrIntVec(attribute.name), true; }
};

inline Call CallOf(const Rule &rule, AotExtra *node) {
    Call call(/*on_chip=*/false);
    ReadAttributes(rule, MindSporeNode{node}, &call);
    return call;
}

// `absent` has a bit for each input that is left out before a later one.
inline std::vector<Sizes> OutputShapes(const Rule &rule, int64_t absent, int *ranks, int64_t **shapes, AotExtra *node) {
    Call call = CallOf(rule, node);
    // MindSpore does not tell shape inference how many inputs there are, so the node does.
    for (int index = 0, place = 0, count = node->GetAttrInt("input_count"); index < count; index++, place++) {
        while (absent >> place & 1) place++;
        const Sizes sizes(shapes[index], shapes[index] + ranks[index]);
        call.inputs[rule.inputs.at(place).name] = sizes == Sizes{kUnknownRank} ? Shape{false, {}} : ShapeOf(sizes);
    }
    std::vector<Shape> outputs;
    const std::string fault = InferShapes(rule, call, &outputs);
    if (!fault.empty()) throw std::invalid_argument(rule.op_type + ": " + fault);
    std::vector<Sizes> result;
    for (const Shape &shape : outputs) result.push_back(shape.has_rank ? Values(shape) : Sizes{kUnknownRank});
    return result;
}

inline std::vector<int> OutputTypes(const Rule &rule, const std::vector<int> &inputs, AotExtra *node) {
    const Call call = CallOf(rule, node);
    std::vector<int> result;
    std::map<std::string, int> ids = DtypeIds();
    for (size_t place = 0; place < rule.inputs.size() && !rule.inputs[place].is_optional; place++) {
        ids[rule.inputs[place].name] = inputs.at(place);
    }
    for (const Rule::Output &output : rule.outputs) result.push_back(ids.at(OutputDtype(output, call)));
    return result;
}

// MindSpore's pool has small pages. A large output is written faster in huge ones, which NumPy asks for too.
inline void PreferHugePages(const tbe_tensor &output) {
    constexpr uintptr_t kHugePage = 2 << 20;
    uintptr_t bytes = std::strcmp(output.dtype, "float32") ? 2 : 4;
    for (int axis = 0; axis < output.rank; axis++) bytes *= output.shape[axis];
    const uintptr_t start = reinterpret_cast<uintptr_t>(output.data);
    const uintptr_t first = (start + kHugePage - 1) / kHugePage * kHugePage, end = (start + bytes) / kHugePage * kHugePage;
    if (first < end) madvise(reinterpret_cast<void *>(first), end - first, MADV_HUGEPAGE);
}

// `data`, `ranks`, `shapes` and `dtypes` list the inputs and then the outputs, which MindSpore has allocated.
inline int Run(const Rule &rule, const Json &attributes, int64_t absent, int count, void **data, int *ranks,
               int64_t **shapes, const char **dtypes) {
    // Looked up, because a saved graph can open this library in a process that has no bridge.
    const auto call = reinterpret_cast<decltype(&tbe_call)>(dlsym(RTLD_DEFAULT, "tbe_call"));
    if (!call) throw std::runtime_error(rule.op_type + ": import tbe_ops.mindspore before running this graph");

    std::vector<tbe_tensor> tensors;
    for (int index = 0; index < count; index++) {
        while (absent >> tensors.size() & 1) tensors.push_back({});
        tensors.push_back({dtypes[index], ranks[index], shapes[index], data[index]});
    }
    const int input_count = static_cast<int>(tensors.size() - rule.outputs.size());
    std::for_each(tensors.begin() + input_count, tensors.end(), PreferHugePages);
    const tbe_output_fn allocated = [](void *outputs, int index, const tbe_tensor *wanted) -> void * {
        const tbe_tensor &output = static_cast<const tbe_tensor *>(outputs)[index];
        const bool fits = !std::strcmp(output.dtype, wanted->dtype) &&
                          std::equal(output.shape, output.shape + output.rank, wanted->shape, wanted->shape + wanted->rank);
        return fits ? const_cast<void *>(output.data) : nullptr;
    };
    const char *fault =
        call(rule.op_type.c_str(), attributes.Text().c_str(), tensors.data(), input_count, allocated, &tensors[input_count]);
    if (fault) throw std::runtime_error(fault);
    return 0;
}

}  // namespace tbe_ops
