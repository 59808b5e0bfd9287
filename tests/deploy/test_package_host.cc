// Runs the package's CANN-free C++ for test_package_host.py: a JSON request on each line in, a JSON answer on each out.
#include <iomanip>
#include <iostream>

#include "onnx_attributes.h"
#include "rules.h"
#include "tiling.h"

using namespace tbe_ops;

template <typename T>
void Print(const T &value) {
  std::cout << std::setprecision(9) << value;
}

void Print(const std::string &text) { std::cout << '"' << text << '"'; }
void Print(const Size &size) { std::cout << '[' << size.value << ',' << size.least << ',' << size.most << ']'; }

template <typename T>
void Print(const std::vector<T> &values) {
  std::cout << '[';
  for (size_t index = 0; index < values.size(); ++index) {
    std::cout << (index ? "," : "");
    Print(values[index]);
  }
  std::cout << ']';
}

// Each answers, or returns a fault.
std::string Tile(const Json &request, const std::string &compile_info) {
  HostTiling tiling;
  std::vector<Integers> shapes;
  Launch launch{};
  request["shapes"].Get(&shapes);
  std::string fault = tiling.Parse(compile_info.c_str());
  if (fault.empty()) fault = tiling.LookUp(shapes, &launch);
  if (fault.empty()) Print(std::vector<Integers>{launch.flowtable, {launch.block_dim}, tiling.workspaces()});
  return fault;
}

struct JsonNode {
  const Json &attributes;

  template <typename T>
  bool Get(const Rule::Attribute &attribute, T *value) { return attributes[attribute.name].Get(value); }
  bool Get(const Rule::Attribute &attribute, bool *value) { return *value = attributes[attribute.name].text() == "true", true; }
};

std::string Infer(const Json &request) {
  for (const Rule &rule : {ALL_RULES}) {
    if (rule.op_type != request["op_type"].text()) continue;
    Call call(/*on_chip=*/false);
    for (const Rule::Input &input : rule.inputs) {
      const Json &given = request["inputs"][input.name];
      if (given.kind() == Json::kAbsent) continue;
      Shape &shape = call.inputs[input.name];
      shape.has_rank = given.kind() == Json::kArray;
      for (const Json &item : given.items()) {
        int64_t value = 0;
        Integers range;
        if (item.Get(&value)) shape.sizes.push_back(SizeOf(value));
        if (item.Get(&range)) shape.sizes.push_back(Size{kUnknown, range[0], range[1]});
      }
    }
    ReadAttributes(rule, JsonNode{request["attributes"]}, &call);
    std::vector<Shape> shapes;
    const std::string fault = InferShapes(rule, call, &shapes);
    if (!fault.empty()) return fault;
    for (size_t index = 0; index < shapes.size(); ++index) {
      std::cout << (index ? ",[" : "[[");
      Print(OutputDtype(rule.outputs[index], call));
      std::cout << ',';
      shapes[index].has_rank ? Print(shapes[index].sizes) : Print("null");
      std::cout << ']';
    }
    std::cout << ']';
  }
  return "";
}

template <typename T>
std::string ReadAttribute(const Json &request, const std::string &json) {
  OnnxAttributes attributes(json.empty() ? nullptr : json.c_str());
  T value{};
  const bool is_read = attributes.Read(request["name"].text().c_str(), &value);
  if (attributes.fault().empty()) is_read ? Print(value) : Print("null");
  return attributes.fault();
}

// A second line holds the text that CANN would pass.
int main() {
  for (std::string line, text; std::getline(std::cin, line) && std::getline(std::cin, text);) {
    const Json request = Json::Parse(line.c_str());
    const std::string job = request["job"].text();
    std::string fault;
    if (job == "tile") fault = Tile(request, text);
    if (job == "infer") fault = Infer(request);
    if (job == "int") fault = ReadAttribute<int64_t>(request, text);
    if (job == "float") fault = ReadAttribute<float>(request, text);
    if (job == "bool") fault = ReadAttribute<bool>(request, text);
    if (job == "str") fault = ReadAttribute<std::string>(request, text);
    if (job == "listInt") fault = ReadAttribute<Integers>(request, text);
    std::cout << (fault.empty() ? "" : "fault: " + fault) << '\n';
  }
}
