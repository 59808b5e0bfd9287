// Shape and type inference over the rules in rules.h. It needs only the C++11 library.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

namespace tbe_ops {

constexpr int64_t kUnknown = -1;

// One dimension. If `value` is unknown it lies from `least` to `most`, which may be unknown too.
struct Size {
  int64_t value, least, most;
};

inline Size SizeOf(int64_t value) {
  return value < 0 ? Size{kUnknown, 1, kUnknown} : Size{value, value, value};
}

// A logical shape, whatever the storage format.
struct Shape {
  bool has_rank;
  std::vector<Size> sizes;
};

inline Shape ShapeOf(const std::vector<int64_t> &values) {
  Shape shape{true, {}};
  for (int64_t value : values) shape.sizes.push_back(SizeOf(value));
  return shape;
}

inline std::vector<int64_t> Values(const Shape &shape) {
  std::vector<int64_t> values;
  for (const Size &size : shape.sizes) values.push_back(size.value);
  return values;
}

inline std::string Bracket(const std::vector<std::string> &items) {
  std::string text;
  for (const std::string &item : items) text += (text.empty() ? "" : ", ") + item;
  return "[" + text + "]";
}

inline std::string Describe(const Shape &shape) {
  std::vector<std::string> items;
  for (const Size &size : shape.sizes) items.push_back(std::to_string(size.value));
  return shape.has_rank ? Bracket(items) : "[...]";
}

// A shape that a tensor may have: that of the input `like`, or `sizes`. It counts if `fact` is empty or is `value`.
struct Form {
  std::string tensor, like;
  std::vector<std::string> sizes;
  std::string fact, value;
};

struct Rule {
  struct Input {
    std::string name;
    bool is_optional;
  };
  struct Output {
    std::string name, dtype_attribute;
  };
  struct Attribute {  // only strings and bools bear on shapes and types
    std::string name;
    size_t index;  // among all the operator's attributes
    bool is_bool;
  };

  std::string op_type;
  std::vector<Input> inputs;
  std::vector<Output> outputs;
  std::vector<Attribute> attributes;
  std::vector<Form> forms;
};

// One use of an operator.
struct Call {
  std::map<std::string, Shape> inputs;            // those that are given
  std::map<std::string, std::string> attributes;  // the rule's; a bool is "true" or "false"
};

namespace detail {

// What the names in the forms stand for, so far.
struct Symbols {
  std::map<std::string, Size> sizes;
  Shape leading;  // "..."
};

inline bool Counts(const Form &form, const std::string &tensor, const Call &call) {
  if (form.tensor != tensor) return false;
  if (form.fact.empty()) return true;
  const auto attribute = call.attributes.find(form.fact);
  if (attribute != call.attributes.end()) return attribute->second == form.value;
  return form.value == (call.inputs.count(form.fact) ? "given" : "absent");
}

inline bool MayEqual(const Size &a, const Size &b) {
  return a.value == b.value || a.value == kUnknown || b.value == kUnknown;
}

inline bool MayEqual(const Shape &a, const Shape &b) {
  if (!a.has_rank || !b.has_rank) return true;
  if (a.sizes.size() != b.sizes.size()) return false;
  for (size_t axis = 0; axis < a.sizes.size(); ++axis) {
    if (!MayEqual(a.sizes[axis], b.sizes[axis])) return false;
  }
  return true;
}

inline Size Find(const Symbols &symbols, const std::string &name) {
  const auto found = symbols.sizes.find(name);
  return found == symbols.sizes.end() ? SizeOf(kUnknown) : found->second;
}

inline bool Match(const std::string &term, const Size &size, Symbols *symbols) {
  if (term.compare(0, 2, ">=") == 0) {
    return size.value == kUnknown || size.value >= Find(*symbols, term.substr(2)).value;
  }
  Size &bound = symbols->sizes.insert({term, size}).first->second;
  if (bound.value == kUnknown && size.value != kUnknown) bound = size;
  return MayEqual(bound, size);
}

// Changes `symbols` only if the shape fits.
inline bool Match(const Form &form, const Shape &shape, const Call &call, Symbols *symbols) {
  if (!form.like.empty()) return !call.inputs.count(form.like) || MayEqual(shape, call.inputs.at(form.like));
  if (!shape.has_rank) return true;
  const bool is_open = form.sizes.front() == "...";
  const size_t named = form.sizes.size() - is_open, rank = shape.sizes.size();
  if (is_open ? rank < named : rank != named) return false;
  Symbols trial = *symbols;
  if (is_open) trial.leading = Shape{true, {shape.sizes.begin(), shape.sizes.end() - named}};
  for (size_t index = 0; index < named; ++index) {
    if (!Match(form.sizes[is_open + index], shape.sizes[rank - named + index], &trial)) return false;
  }
  *symbols = trial;
  return true;
}

inline Shape Fill(const Form &form, const Call &call, const Symbols &symbols) {
  if (!form.like.empty()) return call.inputs.at(form.like);
  const bool is_open = form.sizes.front() == "...";
  Shape shape = is_open ? symbols.leading : Shape{true, {}};
  for (size_t index = is_open; shape.has_rank && index < form.sizes.size(); ++index) {
    shape.sizes.push_back(Find(symbols, form.sizes[index]));
  }
  return shape;
}

// Such as "[>=S, width] with S = 128".
inline std::string Expected(const Form &form, const Call &call, const Symbols &symbols) {
  if (!form.like.empty()) return "like " + form.like + ", " + Describe(call.inputs.at(form.like));
  std::string known;
  for (const std::string &term : form.sizes) {
    const std::string name = term.substr(term.find_first_not_of(">="));
    const int64_t value = Find(symbols, name).value;
    if (name == "1" || value == kUnknown) continue;
    known += (known.empty() ? " with " : ", ") + name + " = " + std::to_string(value);
  }
  return Bracket(form.sizes) + known;
}

inline std::string CheckInput(const Rule &rule, const Rule::Input &input, const Call &call, Symbols *symbols) {
  const auto given = call.inputs.find(input.name);
  if (given == call.inputs.end()) return input.is_optional ? "" : input.name + " is missing";
  bool has_forms = false;
  std::string fitting;
  for (const Form &form : rule.forms) {
    has_forms = has_forms || form.tensor == input.name;
    if (!Counts(form, input.name, call)) continue;
    if (Match(form, given->second, call, symbols)) return "";
    fitting += (fitting.empty() ? "" : ", or ") + Expected(form, call, *symbols);
  }
  if (!has_forms) return "";
  if (fitting.empty()) return "no shape of " + input.name + " suits these attributes";
  return input.name + " has shape " + Describe(given->second) + "; it must be " + fitting;
}

}  // namespace detail

// Checks the inputs against each other and gives the outputs' shapes. Returns what is wrong, or "".
inline std::string InferShapes(const Rule &rule, const Call &call, std::vector<Shape> *outputs) {
  detail::Symbols symbols{{{"1", SizeOf(1)}}, Shape{false, {}}};
  for (const Rule::Input &input : rule.inputs) {
    const std::string fault = detail::CheckInput(rule, input, call, &symbols);
    if (!fault.empty()) return fault;
  }
  outputs->assign(rule.outputs.size(), Shape{false, {}});
  for (size_t index = 0; index < outputs->size(); ++index) {
    for (const Form &form : rule.forms) {
      if (!detail::Counts(form, rule.outputs[index].name, call)) continue;
      (*outputs)[index] = detail::Fill(form, call, symbols);
      break;
    }
  }
  return "";
}

// A name such as "float32", or "same" for the dtype of the first input.
inline std::string OutputDtype(const Rule::Output &output, const Call &call) {
  const auto attribute = call.attributes.find(output.dtype_attribute);
  return attribute == call.attributes.end() ? "same" : attribute->second;
}

}  // namespace tbe_ops
