// The host tiling of every TIK kernel: HostTiling of impl/idioms/program.py, over the compile info's "tiling".
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "json.h"

namespace tbe_ops {

using Integers = std::vector<int64_t>;

struct Launch {
  Integers flowtable;  // padded with zeros to whole 32-byte blocks, which is how the kernel reads it
  uint32_t block_dim;
};

// The functions return what is wrong, or "".
class HostTiling {
 public:
  std::string Parse(const char *compile_info) {
    const Json document = Json::Parse(compile_info);
    const Json &tiling = document["tiling"];
    bool is_sound = tiling["sizes"].Get(&sizes_) && tiling["table"].Get(&table_) &&
                    tiling["workspaces"].Get(&workspaces_) && !sizes_.empty();
    for (const auto &factors : sizes_) {
      for (const Integers &factor : factors) is_sound = is_sound && factor.size() == 2;
    }
    for (const Integers &row : table_) is_sound = is_sound && row.size() >= 2 && row[1] > 0 && row[1] <= kMaxBlockDim;
    for (int64_t bytes : workspaces_) is_sound = is_sound && bytes >= 0;
    if (!is_sound) table_.clear();
    return is_sound ? "" : "the compile info has no usable \"tiling\"; convert the model again with this package";
  }

  // `shapes` are the inputs' storage shapes, empty where an input is absent.
  std::string LookUp(const std::vector<Integers> &shapes, Launch *launch) const {
    if (table_.empty()) return "the tiling table is empty";
    Integers values;
    for (const auto &factors : sizes_) {
      int64_t size = 1;
      for (const Integers &factor : factors) {
        const size_t input = factor[0], axis = factor[1];
        if (input >= shapes.size() || axis >= shapes[input].size() || shapes[input][axis] < 0) {
          return "the kernel needs the size of axis " + std::to_string(axis) + " of input " + std::to_string(input);
        }
        if (__builtin_mul_overflow(size, shapes[input][axis], &size)) return "the sizes overflow 64 bits";
      }
      values.push_back(size);
    }
    for (const Integers &row : table_) {
      if (values.front() > row.front()) continue;
      values.insert(values.end(), row.begin() + 1, row.end());
      values.resize((values.size() + kPerBlock - 1) / kPerBlock * kPerBlock);
      *launch = Launch{values, static_cast<uint32_t>(row[1])};
      return "";
    }
    return "the tiling table has no row for the size " + std::to_string(values.front());
  }

  const Integers &workspaces() const { return workspaces_; }  // in bytes

 private:
  static constexpr int64_t kMaxBlockDim = 65535;
  static constexpr size_t kPerBlock = 4;

  std::vector<std::vector<Integers>> sizes_;  // each a product of dimensions, given as {input, axis}
  std::vector<Integers> table_;               // {largest first size, cores, further choices...}
  Integers workspaces_;
};

}  // namespace tbe_ops
