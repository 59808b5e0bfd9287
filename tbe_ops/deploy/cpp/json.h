// A JSON reader, since CANN hands its plugins JSON and ships no library for it.
#pragma once

#include <cstdint>
#include <cstring>
#include <locale>
#include <sstream>
#include <string>
#include <vector>

namespace tbe_ops {

class Json {
 public:
  enum Kind { kAbsent, kWord, kString, kArray, kObject };  // a word is a number, true, false or null

  // Absent if the text is not JSON.
  static Json Parse(const char *text) {
    Json value;
    return text != nullptr && value.Read(&text, 0) && *SkipSpace(&text) == '\0' ? value : Json();
  }

  Kind kind() const { return kind_; }
  const std::string &text() const { return text_; }
  const std::vector<Json> &items() const { return items_; }

  const Json &operator[](const std::string &key) const {
    static const Json absent;
    for (const Json &item : items_) {
      if (kind_ == kObject && item.key_ == key) return item;
    }
    return absent;
  }

  // Each returns whether the value is of that type.
  bool Get(int64_t *value) const { return kind_ == kWord && GetNumber(value); }
  bool Get(float *value) const { return GetNumber(value); }  // CANN writes floats as strings
  bool Get(std::string *value) const {
    *value = text_;
    return kind_ == kString;
  }
  template <typename T>
  bool Get(std::vector<T> *values) const {
    values->assign(items_.size(), T());
    for (size_t index = 0; index < items_.size(); ++index) {
      if (!items_[index].Get(&(*values)[index])) return false;
    }
    return kind_ == kArray;
  }

 private:
  template <typename T>
  bool GetNumber(T *value) const {
    std::istringstream stream(text_);
    stream.imbue(std::locale::classic());
    return (stream >> *value) && stream.eof();
  }

  static const char *SkipSpace(const char **at) { return *at += std::strspn(*at, " \t\r\n"); }

  static bool Take(const char **at, char mark) {
    if (*SkipSpace(at) != mark) return false;
    ++*at;
    return true;
  }

  // From after the opening quote. Escapes stay as they are written: no name or value that is read has any.
  static bool ReadString(const char **at, std::string *text) {
    const char *end = *at;
    for (; *end != '"'; ++end) {
      if (*end == '\\') ++end;
      if (*end == '\0') return false;
    }
    text->assign(*at, end);
    *at = end + 1;
    return true;
  }

  bool ReadItems(const char **at, Kind kind, char closing, int depth) {
    kind_ = kind;
    if (Take(at, closing)) return true;
    do {
      items_.emplace_back();
      Json &item = items_.back();
      if (kind == kObject && !(Take(at, '"') && ReadString(at, &item.key_) && Take(at, ':'))) return false;
      if (!item.Read(at, depth + 1)) return false;
    } while (Take(at, ','));
    return Take(at, closing);
  }

  bool Read(const char **at, int depth) {
    if (depth > 64) return false;  // spares the stack
    if (Take(at, '[')) return ReadItems(at, kArray, ']', depth);
    if (Take(at, '{')) return ReadItems(at, kObject, '}', depth);
    kind_ = Take(at, '"') ? kString : kWord;
    if (kind_ == kString) return ReadString(at, &text_);
    text_.assign(*at, std::strcspn(*at, " \t\r\n,:\"[]{}"));
    *at += text_.size();
    return !text_.empty();
  }

  Kind kind_ = kAbsent;
  std::string key_, text_;
  std::vector<Json> items_;
};

}  // namespace tbe_ops
