// The attributes of an ONNX node, which ATC hands over as the JSON form of their AttributeProtos.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "json.h"

namespace tbe_ops {

class OnnxAttributes {
 public:
  // `json` is null for a node without attributes.
  explicit OnnxAttributes(const char *json) : document_(Json::Parse(json)) {
    if (json != nullptr && document_.kind() != Json::kObject) fault_ = "the node's attributes are not JSON";
  }

  // Each returns whether it has read a value.
  bool Read(const char *name, float *value) { return Read(name, 1, "f", "a float", value); }
  bool Read(const char *name, int64_t *value) { return Read(name, 2, "i", "an int", value); }
  bool Read(const char *name, std::string *value) { return Read(name, 3, "s", "a string", value); }
  bool Read(const char *name, std::vector<int64_t> *value) { return Read(name, 7, "ints", "a list of ints", value); }
  bool Read(const char *name, bool *value) {
    int64_t number = 0;
    if (!Read(name, &number)) return false;
    *value = number != 0;
    return true;
  }

  // What was wrong with anything read so far, or "".
  const std::string &fault() const { return fault_; }

 private:
  template <typename T>
  bool Read(const char *name, int64_t onnx_type, const char *field, const char *expected, T *value) {
    for (const Json &item : document_["attribute"].items()) {
      if (item["name"].text() != name) continue;
      int64_t type = 0;
      *value = T();  // protobuf leaves out a field that is zero or empty
      const bool is_left_out = item[field].kind() == Json::kAbsent;
      if (item["type"].Get(&type) && type == onnx_type && (is_left_out || item[field].Get(value))) return true;
      fault_ = std::string("the attribute ") + name + " must be " + expected;
    }
    return false;
  }

  Json document_;
  std::string fault_;
};

}  // namespace tbe_ops
