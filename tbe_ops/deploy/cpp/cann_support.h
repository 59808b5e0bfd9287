// What the libraries share in talking to CANN.
#pragma once

#include <cstdio>
#include <string>
#include <vector>

// ge::graphStatus comes with the first of these. Its own header has another name from CANN 9.2.
#include "exe_graph/runtime/runtime_attrs.h"
#include "exe_graph/runtime/shape.h"
#include "rules.h"

namespace tbe_ops {

// CANN shows users only that a plugin failed, so the reason goes to standard error.
inline ge::graphStatus Report(const std::string &op_type, const std::string &fault) {
  if (fault.empty()) return ge::GRAPH_SUCCESS;
  std::fprintf(stderr, "tbe-ops: %s: %s\n", op_type.c_str(), fault.c_str());
  return ge::GRAPH_FAILED;
}

inline std::vector<int64_t> Dimensions(const gert::Shape &shape) {
  std::vector<int64_t> values(shape.GetDimNum());
  for (size_t axis = 0; axis < values.size(); ++axis) values[axis] = shape.GetDim(axis);
  return values;
}

constexpr int64_t kUnknownRank = -2;  // as a shape's only dimension

inline Shape FromCann(const std::vector<int64_t> &values) {
  return values.size() == 1 && values[0] == kUnknownRank ? Shape{false, {}} : ShapeOf(values);
}

inline std::vector<int64_t> ToCann(const Shape &shape) {
  return shape.has_rank ? Values(shape) : std::vector<int64_t>{kUnknownRank};
}

// At run time, attributes are found by their place in the prototype.
struct RuntimeNode {
  const gert::RuntimeAttrs *attributes;

  bool Get(const Rule::Attribute &attribute, bool *value) {
    return attributes && Copy(attributes->GetBool(attribute.index), value);
  }

  bool Get(const Rule::Attribute &attribute, int64_t *value) {
    return attributes && Copy(attributes->GetInt(attribute.index), value);
  }

  bool Get(const Rule::Attribute &attribute, std::string *value) {
    const char *text = attributes ? attributes->GetStr(attribute.index) : nullptr;
    if (text) *value = text;
    return text;
  }

  bool Get(const Rule::Attribute &attribute, std::vector<int64_t> *value) {
    const auto *list = attributes ? attributes->GetListInt(attribute.index) : nullptr;
    if (list) value->assign(list->GetData(), list->GetData() + list->GetSize());
    return list;
  }

  template <typename T>
  static bool Copy(const T *found, T *value) {
    if (found) *value = *found;
    return found;
  }
};

}  // namespace tbe_ops
