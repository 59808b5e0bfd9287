// Shape and type inference over the declarations in rules.h, as impl/common/shapes.py does it. It needs only C++11.
#pragma once

#include <algorithm>
#include <cctype>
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

// impl/common/forms.py says what terms and forms mean.
using Formula = std::vector<std::string>;  // in postfix order

struct Term {
  std::string text;
  std::vector<Formula> choices;
  bool is_minimum;
};

struct Form {
  struct Condition {
    std::string fact, value;
  };
  std::string tensor;
  std::vector<Term> terms;
  std::string source, axes;            // an input to copy the shape from, and an attribute that names axes of it
  std::string named_axes, other_axes;  // "keep", "one" or "drop"
  std::vector<Condition> conditions;
};

struct Rule {
  struct Input {
    std::string name;
    bool is_optional;
  };
  struct Output {
    std::string name, dtype, dtype_attribute;  // `dtype` may name an input
  };
  struct Attribute {  // floats have no bearing on shapes and types
    std::string name;
    size_t index;      // among all the operator's attributes
    std::string type;  // as in op info
  };

  std::string op_type;
  std::vector<Input> inputs;
  std::vector<Output> outputs;
  std::vector<Attribute> attributes;
  std::vector<Form> forms;
};

// One use of an operator.
struct Call {
  explicit Call(bool on_chip) : words{{"on_chip", on_chip ? "true" : "false"}} {}

  std::map<std::string, Shape> inputs;                   // those that are given
  std::map<std::string, std::string> words;              // string attributes, and bools as "true" or "false"
  std::map<std::string, std::vector<int64_t>> integers;  // lists, and integers as lists of one
};

// Fills in a call's attributes. `node->Get(attribute, &value)` reads a bool, string, integer or list, if it can.
template <typename Node>
void ReadAttributes(const Rule &rule, Node node, Call *call) {
  for (const Rule::Attribute &attribute : rule.attributes) {
    bool flag = false;
    std::string word;
    int64_t integer = 0;
    std::vector<int64_t> list;
    if (attribute.type == "bool" && node.Get(attribute, &flag)) call->words[attribute.name] = flag ? "true" : "false";
    if (attribute.type == "str" && node.Get(attribute, &word)) call->words[attribute.name] = word;
    if (attribute.type == "int" && node.Get(attribute, &integer)) call->integers[attribute.name] = {integer};
    if (attribute.type == "listInt" && node.Get(attribute, &list)) call->integers[attribute.name] = list;
  }
}

namespace detail {

using Terms = std::vector<Term>;

inline Term Plain(const std::string &token) { return Term{token, {Formula{token}}, false}; }

inline bool IsNumber(const std::string &token) { return std::isdigit(static_cast<unsigned char>(token[0])); }

inline bool IsSymbol(const Term &term) { return term.choices == Plain(term.text).choices && !IsNumber(term.text); }

// What the symbols stand for, so far. A copy is tried on each form.
class Sizes {
 public:
  explicit Sizes(const Call &call) : call_(&call) {
    for (const auto &each : call.integers) {
      if (each.second.size() == 1) values_[each.first] = Size{each.second[0], each.second[0], each.second[0]};
    }
  }

  std::string fault;  // of the attributes, or of arithmetic

  bool Counts(const Form &form, const std::string &tensor) const {
    for (const Form::Condition &condition : form.conditions) {
      const auto word = call_->words.find(condition.fact);
      const std::string presence = call_->inputs.count(condition.fact) ? "given" : "absent";
      if (condition.value != (word == call_->words.end() ? presence : word->second)) return false;
    }
    return form.tensor == tensor;
  }

  bool Fit(const Form &form, const Shape &shape) {
    if (!shape.has_rank) return true;
    const size_t rank = shape.sizes.size();
    for (const Term &term : form.terms) {
      if (term.text != "..." || axes_.count("...")) continue;
      Terms &any = axes_["..."];
      while (any.size() + form.terms.size() <= rank) any.push_back(Plain("..." + std::to_string(any.size())));
    }
    Terms terms;
    if (!Expand(form, &terms)) return fault.empty();
    if (terms.size() != rank) return false;
    for (size_t axis = 0; axis < rank; ++axis) {
      if (!Fit(&terms[axis], shape.sizes[axis], form.tensor + "." + std::to_string(axis))) return false;
    }
    axes_[form.tensor] = terms;
    return true;
  }

  Shape Fill(const Form &form) {
    Terms terms;
    Shape shape{Expand(form, &terms), {}};
    if (!shape.has_rank) return shape;
    for (const Term &term : terms) shape.sizes.push_back(IsSymbol(term) ? Find(term.text) : Value(term.choices[0]));
    return shape;
  }

  // Such as "[>=S, width] with S = 128".
  std::string Expected(const Form &form) {
    if (!form.source.empty()) return Describe(Fill(form));
    std::vector<std::string> texts;
    std::string known;
    for (const Term &term : form.terms) {
      texts.push_back(term.text);
      for (const Formula &choice : term.choices) {
        for (const std::string &name : choice) {
          if (Find(name).value == kUnknown) continue;
          known += (known.empty() ? " with " : ", ") + name + " = " + std::to_string(Find(name).value);
        }
      }
    }
    return Bracket(texts) + known;
  }

 private:
  Size Find(const std::string &name) const {
    const auto found = values_.find(name);
    return found == values_.end() ? SizeOf(kUnknown) : found->second;
  }

  // A term for each axis, unless that needs a rank or an attribute that is unknown.
  bool Expand(const Form &form, Terms *terms) {
    for (const Term &term : form.terms) {
      if (term.text == "..." && !axes_.count("...")) return false;
      const Terms expanded = term.text == "..." ? axes_.at("...") : Terms{term};
      terms->insert(terms->end(), expanded.begin(), expanded.end());
    }
    if (form.source.empty()) return true;
    if (!axes_.count(form.source) || (!form.axes.empty() && !call_->integers.count(form.axes))) return false;
    const Terms &source = axes_.at(form.source);
    const int64_t rank = source.size();
    std::vector<std::string> fates(rank, form.other_axes);
    for (int64_t axis : form.axes.empty() ? std::vector<int64_t>() : call_->integers.at(form.axes)) {
      if (axis < -rank || axis >= rank) {
        fault = form.axes + " has " + std::to_string(axis) + "; it must be an axis of " + form.source;
        return false;
      }
      fates[(axis + rank) % rank] = form.named_axes;
    }
    for (int64_t axis = 0; axis < rank; ++axis) {
      if (fates[axis] != "drop") terms->push_back(fates[axis] == "keep" ? source[axis] : Plain("1"));
    }
    return true;
  }

  // Leaves the axis's symbol in `term`.
  bool Fit(Term *term, const Size &size, const std::string &own) {
    if (IsSymbol(*term)) {
      Size &bound = values_.insert({term->text, size}).first->second;
      if (bound.value == kUnknown && size.value != kUnknown) bound = size;
      return size.value == kUnknown || size.value == bound.value;
    }
    bool fits = size.value == kUnknown;
    values_[own] = size;
    for (const Formula &choice : term->choices) {
      const int64_t allowed = Value(choice).value;
      if (size.value == kUnknown && term->choices.size() == 1 && !term->is_minimum) values_[own] = SizeOf(allowed);
      fits = fits || allowed == kUnknown || size.value == allowed || (term->is_minimum && size.value > allowed);
    }
    *term = Plain(own);
    return fits && fault.empty();
  }

  Size Value(const Formula &formula) {
    std::vector<int64_t> stack;
    for (const std::string &token : formula) {
      if (token.find_first_of("+-*/") == std::string::npos) {
        stack.push_back(IsNumber(token) ? std::stoll(token) : Find(token).value);
        if (stack.back() == kUnknown && !call_->integers.count(token)) return SizeOf(kUnknown);
        continue;
      }
      const int64_t b = stack.back();
      stack.pop_back();
      int64_t &a = stack.back();
      if (token == "/" && (b == 0 || a % b != 0)) {
        fault = std::to_string(a) + " is not divisible by " + std::to_string(b);
        return SizeOf(kUnknown);
      }
      a = token == "+" ? a + b : token == "-" ? a - b : token == "*" ? a * b : a / b;
    }
    if (stack[0] < 0) fault = "a size would be " + std::to_string(stack[0]);
    return SizeOf(stack[0]);
  }

  const Call *call_;
  std::map<std::string, Size> values_;  // by symbol
  std::map<std::string, Terms> axes_;   // the symbols of each input with a known rank, and of "..."
};

inline std::string CheckInput(const Rule &rule, const Rule::Input &input, const Call &call, Sizes *sizes) {
  const auto given = call.inputs.find(input.name);
  if (given == call.inputs.end()) return input.is_optional ? "" : input.name + " is missing";
  std::string fitting;
  for (const Form &form : rule.forms) {
    if (!sizes->Counts(form, input.name)) continue;
    Sizes trial = *sizes;
    if (trial.Fit(form, given->second)) {
      *sizes = trial;
      return "";
    }
    if (!trial.fault.empty()) return trial.fault;
    fitting += (fitting.empty() ? "" : ", or ") + sizes->Expected(form);
  }
  if (fitting.empty()) return "no shape of " + input.name + " suits these attributes";
  return input.name + " has shape " + Describe(given->second) + "; it must be " + fitting;
}

}  // namespace detail

// Checks the inputs against each other and gives the outputs' shapes. Returns what is wrong, or "".
inline std::string InferShapes(const Rule &rule, const Call &call, std::vector<Shape> *outputs) {
  detail::Sizes sizes(call);
  for (const Rule::Input &input : rule.inputs) {
    const std::string fault = detail::CheckInput(rule, input, call, &sizes);
    if (!fault.empty()) return fault;
  }
  outputs->clear();
  for (const Rule::Output &output : rule.outputs) {
    const auto counts = [&](const Form &form) { return sizes.Counts(form, output.name); };
    const auto form = std::find_if(rule.forms.begin(), rule.forms.end(), counts);
    if (form == rule.forms.end()) return "no shape of " + output.name + " suits these attributes";
    outputs->push_back(sizes.Fill(*form));
  }
  return sizes.fault;
}

// A name such as "float32", or that of the input whose dtype the output has.
inline std::string OutputDtype(const Rule::Output &output, const Call &call) {
  const auto chosen = call.words.find(output.dtype_attribute);
  return chosen == call.words.end() || chosen->second == "same" ? output.dtype : chosen->second;
}

}  // namespace tbe_ops
