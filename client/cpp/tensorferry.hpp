// tensorferry's wire format, version 1, as libtorch tensors. Needs C++20 and libtorch only.
//
//   std::string request = tensorferry::encode(tensorferry::Dict{{"ids", ids}, {"mask", mask}});
//   at::Tensor logits = tensorferry::decode(std::move(reply))["logits"].tensor();
//
// encode(value, outputs)   the message for a Value or NamedTensors. A tensor may be any view
// decode(message)          the Value, with its structure
// decode_tensors(message)  NamedTensors: pairs of a path, such as hidden_states.0, and a tensor
//
// A Value holds any Python value: at::Tensor, Dict, List, Tuple, std::string, Bytes, nullptr, bool,
// double, int64_t or BigInt. Test it with is<T>(), and read it with as<T>(), tensor() or [].
//
// Pass a message with std::move, and only misaligned tensors are copied. The others are writable
// and share its memory, so clone() a small tensor to keep it without the whole message.
//
// Errors are EncodeError, DecodeError, and ServerError for a reply that is a handler's error.
//
// The types come first and the functions last. docs/wire-format.md is the specification.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>

#include <algorithm>
#include <bit>
#include <charconv>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <map>
#include <memory>
#include <set>
#include <sstream>
#include <stdexcept>
#include <string>
#include <string_view>
#include <utility>
#include <variant>
#include <vector>

namespace tensorferry {

static_assert(std::endian::native == std::endian::little, "the wire format is little-endian");

struct Error : std::runtime_error {
  using runtime_error::runtime_error;
};
struct EncodeError : Error {
  using Error::Error;
};
struct DecodeError : Error {
  using Error::Error;
};
// A handler's reply to a request that failed. what() is the handler's text.
struct ServerError : Error {
  using Error::Error;
  std::string code;        // "InvalidInput", "TooLarge", "InferenceError", ...
  std::string request_id;  // search the server's log for this id
};

class Value;
// Clang takes List{list} for a copy, so write List{Value(list)} to nest just one. Likewise Tuple.
struct List : std::vector<Value> {
  using vector::vector;
};
struct Tuple : std::vector<Value> {
  using vector::vector;
};
struct Dict : std::vector<std::pair<Value, Value>> {
  using vector::vector;
};
struct Bytes {
  std::string data;
};
// An int that does not fit int64_t, such as "-0x10000000000000000".
struct BigInt {
  std::string hex;
};

// Any value that Python can send. nullptr is None, and a std::string is a str in UTF-8.
class Value {
 public:
  using Variant = std::variant<std::nullptr_t, bool, int64_t, BigInt, double, std::string, Bytes,
                               at::Tensor, List, Tuple, Dict>;

  Value() = default;
  template <class T>
  requires(!std::is_same_v<std::remove_cvref_t<T>, Value> && std::is_convertible_v<T, Variant>)
      Value(T&& content)
      : content_(std::forward<T>(content)) {}

  template <class T>
  bool is() const {
    return std::holds_alternative<T>(content_);
  }
  template <class T>
  const T& as() const& {
    if (!is<T>()) throw Error("expected " + Value(T{}).type_name() + ", got " + type_name());
    return std::get<T>(content_);
  }
  at::Tensor tensor() const { return as<at::Tensor>(); }
  const Value& operator[](std::string_view key) const&;  // of a dict
  const Value& operator[](size_t index) const&;          // of a list or tuple
  const Value* find(std::string_view key) const;         // null unless a dict with that key
  std::string type_name() const {
    constexpr const char* kNames[] = {"None",  "bool",   "int",  "big int", "float", "str",
                                      "bytes", "tensor", "list", "tuple",   "dict"};
    return kNames[content_.index()];
  }

  // A temporary gives copies, so that a loop over decode(reply)["boxes"].as<List>() cannot dangle.
  template <class T>
  T as() && {
    return as<T>();
  }
  Value operator[](std::string_view key) && { return (*this)[key]; }
  Value operator[](size_t index) && { return (*this)[index]; }

 private:
  Variant content_;
};

using NamedTensors = std::vector<std::pair<std::string, at::Tensor>>;

namespace detail {

inline constexpr int64_t kVersion = 1;
inline constexpr size_t kLengthBytes = 8, kDataAlignment = 64, kMaxHeaderBytes = 16 << 20;
inline constexpr size_t kMaxRank = 32, kMaxNesting = 64, kMaxInlineText = 1024;
inline constexpr size_t kMaxJsonNesting = 4 * kMaxNesting;  // a dict takes three levels of JSON
inline constexpr size_t kMaxIntDigits = 4300;               // as in Python
inline constexpr size_t kMaxErrorReplyBytes = 1 << 16;
inline constexpr int64_t kMaxPlainInt = int64_t{1} << 53;  // past this, some JSON readers round
inline constexpr std::string_view kMetadata = "__metadata__", kHexDigits = "0123456789abcdef";

inline constexpr std::pair<std::string_view, at::ScalarType> kDtypes[] = {
    {"BOOL", at::kBool},
    {"U8", at::kByte},
    {"I8", at::kChar},
    {"U16", at::kUInt16},
    {"I16", at::kShort},
    {"U32", at::kUInt32},
    {"I32", at::kInt},
    {"U64", at::kUInt64},
    {"I64", at::kLong},
    {"F16", at::kHalf},
    {"BF16", at::kBFloat16},
    {"F32", at::kFloat},
    {"F64", at::kDouble},
    {"C64", at::kComplexFloat},
    {"F8_E4M3", at::kFloat8_e4m3fn},
    {"F8_E4M3FNUZ", at::kFloat8_e4m3fnuz},
    {"F8_E5M2", at::kFloat8_e5m2},
#if __has_include(<c10/util/Float8_e8m0fnu.h>)
    {"F8_E8M0", at::kFloat8_e8m0fnu},
#endif
    {"F8_E5M2FNUZ", at::kFloat8_e5m2fnuz}};

// Text and numbers

// Joins the parts in the C locale, as the program's could put separators in a header's numbers.
template <class... Parts>
std::string cat(const Parts&... parts) {
  std::ostringstream text;
  text.imbue(std::locale::classic());
  (text << ... << parts);
  return text.str();
}

inline std::string hex(uint64_t number, size_t digits) {
  std::string text(digits, '0');
  for (; digits; number >>= 4) text[--digits] = kHexDigits[number & 15];
  return text;
}

// A sender's text, short and printable, for an error.
inline std::string shown(std::string_view text) {
  std::string result = "\"";
  for (unsigned char c : text.substr(0, 80)) {
    result += c >= ' ' && c <= '~' ? std::string(1, c) : "\\x" + hex(c, 2);
  }
  return result + (text.size() > 80 ? "...\"" : "\"");
}

inline std::string summary(const Value* value) {
  if (!value) return "nothing";
  if (value->is<int64_t>()) return cat(value->as<int64_t>());
  if (value->is<double>()) return cat("float ", value->as<double>());
  if (value->is<bool>()) return value->as<bool>() ? "bool true" : "bool false";
  return value->is<std::string>() ? shown(value->as<std::string>()) : value->type_name();
}

// A Python str may hold lone surrogates, which take three bytes each and are not strictly UTF-8.
inline bool is_utf8(std::string_view text, bool allow_surrogates = false) {
  constexpr uint32_t kSmallest[] = {0, 0, 0x80, 0x800, 0x10000};
  for (size_t next = 0; next < text.size();) {
    const auto lead = static_cast<unsigned char>(text[next++]);
    const size_t length = std::countl_one(lead);
    if (length == 0) continue;
    if (length == 1 || length > 4 || text.size() - next < length - 1) return false;
    uint32_t code = lead & (0x7f >> length);
    for (size_t i = 1; i < length; ++i, ++next) {
      if ((text[next] & 0xc0) != 0x80) return false;
      code = code << 6 | (text[next] & 0x3f);
    }
    if (code < kSmallest[length] || code > 0x10ffff) return false;
    if (code >= 0xd800 && code <= 0xdfff && !allow_surrogates) return false;
  }
  return true;
}

template <class Number>
bool parse_whole(std::string_view digits, Number& number, int base) {
  const auto [end, error] =
      std::from_chars(digits.data(), digits.data() + digits.size(), number, base);
  return error == std::errc() && end == digits.data() + digits.size();
}

// An int64_t if it fits, or else a BigInt in canonical form. None if the text is not hexadecimal.
inline Value int_from_hex(std::string_view text) {
  const std::string sign = text.starts_with('-') ? "-" : "";
  if (text.starts_with('-') || text.starts_with('+')) text.remove_prefix(1);
  if (text.starts_with("0x") || text.starts_with("0X")) text.remove_prefix(2);
  if (text.empty() || text.find_first_not_of("0123456789abcdefABCDEF") != text.npos) return nullptr;
  std::string digits(text.substr(std::min(text.find_first_not_of('0'), text.size() - 1)));
  for (char& digit : digits) digit |= 0x20;  // lower case
  if (int64_t small; parse_whole(sign + digits, small, 16)) return small;
  return BigInt{sign + "0x" + digits};
}

inline Value int_from_decimal(std::string_view text) {
  if (int64_t small; parse_whole(text, small, 10)) return small;
  const bool negative = text.starts_with('-');
  std::vector<uint32_t> words;  // the lowest first
  for (size_t next = negative; next < text.size();) {
    uint64_t carry = 0, scale = 1;
    for (; next < text.size() && scale < 1'000'000'000; scale *= 10) {
      carry = carry * 10 + (text[next++] - '0');
    }
    for (uint32_t& word : words) {
      carry += word * scale;
      word = static_cast<uint32_t>(carry);
      carry >>= 32;
    }
    if (carry) words.push_back(static_cast<uint32_t>(carry));
  }
  std::string digits = negative ? "-" : "";
  for (size_t i = words.size(); i--;) digits += hex(words[i], 8);
  return int_from_hex(digits);
}

// JSON. This parser exists because a header needs what libraries tend to drop: the order of keys,
// duplicates, ints of any size, lone surrogates and a limit on depth.

class JsonReader {
 public:
  static Value read(std::string_view text, std::string_view what) {
    if (!is_utf8(text)) throw DecodeError(cat(what, " is not valid JSON: it is not UTF-8"));
    JsonReader reader(text, what);
    Value document = reader.value(0);
    if (reader.skip(kSpace); reader.next_ != text.size()) reader.fail("the end");
    return document;
  }

 private:
  static constexpr std::string_view kSpace = " \t\n\r", kDigits = "0123456789";

  JsonReader(std::string_view text, std::string_view what) : text_(text), what_(what) {}

  [[noreturn]] void fail(std::string_view expected) const {
    throw DecodeError(cat(what_, " is not valid JSON: expected ", expected, " at byte ", next_));
  }
  size_t skip(std::string_view characters) {
    const size_t start = next_;
    next_ = std::min(text_.find_first_not_of(characters, next_), text_.size());
    return next_ - start;
  }
  bool take(std::string_view word) {
    const bool found = text_.substr(next_).starts_with(word);
    if (found) next_ += word.size();
    return found;
  }
  bool take_token(std::string_view token) {
    skip(kSpace);
    return take(token);
  }

  Value value(size_t depth) {
    if (depth > kMaxJsonNesting) {
      throw DecodeError(cat(what_, " is nested past the limit of ", kMaxNesting, " levels"));
    }
    if (take_token("{")) return object(depth + 1);
    if (take("[")) return array(depth + 1);
    if (take("\"")) return string();
    if (take("null")) return nullptr;
    if (take("true")) return true;
    if (take("false")) return false;
    return number();
  }

  Dict object(size_t depth) {
    Dict members;
    if (take_token("}")) return members;
    std::set<std::string> keys;
    do {
      if (!take_token("\"")) fail("a key");
      std::string key = string();
      if (!keys.insert(key).second) {
        throw DecodeError(cat(what_, " has the key ", shown(key), " more than once"));
      }
      if (!take_token(":")) fail("':'");
      members.emplace_back(std::move(key), value(depth));
    } while (take_token(","));
    if (!take("}")) fail("',' or '}'");
    return members;
  }

  List array(size_t depth) {
    List items;
    if (take_token("]")) return items;
    do {
      items.push_back(value(depth));
    } while (take_token(","));
    if (!take("]")) fail("',' or ']'");
    return items;
  }

  std::string string() {
    std::string result;
    while (!take("\"")) {
      if (next_ == text_.size() || static_cast<unsigned char>(text_[next_]) < ' ') fail("'\"'");
      if (take("\\u")) {
        append_utf8(result, code_point());
      } else if (take("\\")) {
        const size_t which = std::string_view("\"\\/bfnrt").find(text_.substr(next_, 1));
        if (next_ == text_.size() || which == text_.npos) fail("an escape");
        result += "\"\\/\b\f\n\r\t"[which];
        ++next_;
      } else {
        result += text_[next_++];
      }
    }
    return result;
  }

  uint32_t code_unit() {
    uint32_t unit;
    const std::string_view digits = text_.substr(next_, 4);
    if (digits.size() < 4 || !parse_whole(digits, unit, 16)) fail("four hexadecimal digits");
    next_ += 4;
    return unit;
  }
  uint32_t code_point() {
    const uint32_t first = code_unit();
    if ((first & 0xfc00) != 0xd800 || !take("\\u")) return first;
    const uint32_t second = code_unit();
    if ((second & 0xfc00) == 0xdc00) return 0x10000 + ((first & 0x3ff) << 10 | (second & 0x3ff));
    next_ -= 6;  // a lone surrogate, and then another escape
    return first;
  }
  static void append_utf8(std::string& text, uint32_t code) {
    int trailing = (code >= 0x80) + (code >= 0x800) + (code >= 0x10000);
    text += static_cast<char>("\x00\xc0\xe0\xf0"[trailing] | code >> 6 * trailing);
    while (trailing--) text += static_cast<char>(0x80 | (code >> 6 * trailing & 0x3f));
  }

  Value number() {
    const size_t start = next_;
    take("-");
    const size_t digits = take("0") ? 1 : skip(kDigits), end_of_int = next_;
    if (!digits) fail("a value");
    if (take(".") && !skip(kDigits)) fail("a digit");
    if (take("e") || take("E")) {
      if (!take("+")) take("-");
      if (!skip(kDigits)) fail("a digit");
    }
    const std::string_view written = text_.substr(start, next_ - start);
    if (next_ == end_of_int) {
      if (digits > kMaxIntDigits) fail(cat("an int of at most ", kMaxIntDigits, " digits"));
      return int_from_decimal(written);
    }
    std::istringstream stream{std::string(written)};
    stream.imbue(std::locale::classic());
    double real = 0;
    const bool overflowed = !(stream >> real) && std::abs(real) > 1;
    return overflowed ? std::copysign(HUGE_VAL, real) : real;
  }

  std::string_view text_, what_;
  size_t next_ = 0;
};

inline std::string json_string(std::string_view text) {
  std::string result = "\"";
  for (unsigned char c : text) {
    if (c == '"' || c == '\\') result += '\\';
    if (c < ' ') {
      result += "\\u" + hex(c, 4);
    } else {
      result += static_cast<char>(c);
    }
  }
  return result + '"';
}

// Rules that hold in both directions

// The bytes that a shape takes, or -1 if its strides would overflow, as even an empty one's can.
inline int64_t byte_count(at::IntArrayRef shape, at::ScalarType dtype) {
  int64_t bytes = c10::elementSize(dtype);
  for (int64_t size : shape) {
    if (size > INT64_MAX / bytes) return -1;
    bytes *= std::max<int64_t>(size, 1);
  }
  return std::ranges::count(shape, 0) ? 0 : bytes;
}

// The keys of one dict, compared as Python does: 1, 1.0 and true are one key, and every NaN is
// a different key.
class Keys {
 public:
  // What is wrong with this key, if anything.
  std::string add(const Value& key) {
    if (key.is<double>() && std::isnan(key.as<double>())) return "";
    const std::string name = identity(key);
    if (name.empty()) return "a key of type " + key.type_name() + ", not str, a number or None";
    return seen_.insert(name).second ? "" : "the key " + summary(&key) + " more than once";
  }

 private:
  static std::string identity(const Value& key) {
    if (key.is<std::string>()) return '"' + key.as<std::string>();
    if (key.is<std::nullptr_t>()) return "None";
    if (key.is<bool>()) return key.as<bool>() ? "1" : "0";
    if (key.is<int64_t>()) return std::to_string(key.as<int64_t>());
    if (key.is<BigInt>()) {
      const Value number = int_from_hex(key.as<BigInt>().hex);
      return number.is<BigInt>() ? number.as<BigInt>().hex : identity(number);
    }
    if (!key.is<double>()) return "";
    const double real = key.as<double>();
    if (std::isinf(real) || real != std::trunc(real)) return cat(std::hexfloat, real);
    char digits[320];
    char* end = std::to_chars(digits, std::end(digits), real, std::chars_format::fixed, 0).ptr;
    return identity(int_from_decimal({digits, end}));
  }

  std::set<std::string> seen_;
};

// Reading

// Checks the whole layout, and only then makes tensors, which share the message's memory.
class Reader {
 public:
  explicit Reader(std::string message)
      : message_(std::make_shared<std::string>(std::move(message))) {
    throw_if_error_reply();
    const std::string_view text = header_text();
    const Value header = JsonReader::read(text, "the header");
    if (!header.is<Dict>()) throw DecodeError("expected the header to be a JSON object");
    const Value fields = our_fields(header.find(kMetadata));
    std::vector<Entry> entries;
    for (const auto& [name, entry] : header.as<Dict>()) {
      if (name.as<std::string>() == kMetadata) continue;
      entries.push_back(parse_entry(name.as<std::string>(), entry));
    }
    const size_t data_start = kLengthBytes + text.size();
    check_coverage(entries, data_start);
    for (const Entry& entry : entries) tensors.emplace_back(entry.name, tensor(entry, data_start));

    if (const Value* tree = fields.find("value")) {
      unused_.insert(tensors.begin(), tensors.end());
      value = rebuild(*tree, 0);
      if (unused_.empty()) return;
      throw DecodeError("tensor " + shown(unused_.begin()->first) + " has no place in the value");
    }
    value = Dict(tensors.begin(), tensors.end());
  }

  NamedTensors tensors;
  Value value;

 private:
  struct Entry {
    std::string name;
    at::ScalarType dtype;
    std::vector<int64_t> shape;
    int64_t start, stop;
  };

  void throw_if_error_reply() const {
    // A message's length ends in zero bytes, which JSON never holds.
    const std::string& reply = *message_;
    if (!reply.starts_with('{') || reply.size() > kMaxErrorReplyBytes) return;
    if (reply.size() < kLengthBytes || reply[kLengthBytes - 1] == '\0') return;
    const Value fields = JsonReader::read(reply, "what seems to be an error reply");
    const auto text_of = [&](const char* key, const char* otherwise) -> std::string {
      const Value* field = fields.find(key);
      return field && field->is<std::string>() ? field->as<std::string>() : otherwise;
    };
    if (const Value* text = fields.find("error"); !text || !text->is<std::string>()) return;
    ServerError error(text_of("error", ""));
    error.code = text_of("code", "InferenceError");
    error.request_id = text_of("request_id", "");
    throw error;
  }

  std::string_view header_text() const {
    const std::string_view all = *message_;
    if (all.size() < kLengthBytes) {
      throw DecodeError(cat("expected at least ", kLengthBytes, " bytes, got ", all.size()));
    }
    uint64_t length;
    std::memcpy(&length, all.data(), kLengthBytes);
    if (length == 0 || length > UINT32_MAX) {
      const char* hint =
          all.starts_with("PK\3\4") ? ", a zip archive such as torch.save writes" : "";
      throw DecodeError(cat("expected a tensorferry message, got ", all.size(),
                            " bytes with no header", hint, ": ", shown(all)));
    }
    if (length > kMaxHeaderBytes) {
      throw DecodeError(
          cat("the header claims ", length, " bytes, over the limit of ", kMaxHeaderBytes));
    }
    if (length > all.size() - kLengthBytes) {
      throw DecodeError(cat("the message is cut short: expected ", kLengthBytes + length,
                            " bytes for the header alone, got ", all.size()));
    }
    return all.substr(kLengthBytes, length);
  }

  static Value our_fields(const Value* metadata) {
    if (!metadata || metadata->is<std::nullptr_t>()) return nullptr;
    const auto holds_text = [](const auto& member) {
      return member.second.template is<std::string>();
    };
    if (!metadata->is<Dict>() || !std::ranges::all_of(metadata->as<Dict>(), holds_text)) {
      throw DecodeError(cat("expected ", kMetadata, " to be an object of strings"));
    }
    const Value* ours = metadata->find("tensorferry");
    if (!ours) return nullptr;
    Value fields = JsonReader::read(ours->as<std::string>(), "the metadata");
    if (!fields.is<Dict>()) throw DecodeError("expected the metadata to be a JSON object");
    const Value* version = fields.find("version");
    if (!version || !version->is<int64_t>() || version->as<int64_t>() < 1) {
      throw DecodeError("expected a format version of 1 or more, got " + summary(version));
    }
    if (version->as<int64_t>() > kVersion) {
      throw DecodeError(cat("the message is in format version ", summary(version),
                            ", and this tensorferry.hpp reads up to version ", kVersion,
                            "; upgrade it"));
    }
    return fields;
  }

  static Entry parse_entry(const std::string& name, const Value& entry) {
    const auto refusal = [&](const auto&... parts) {
      return DecodeError(cat("tensor ", shown(name), ": ", parts...));
    };
    const auto sizes = [&](const char* key) {
      const Value* list = entry.find(key);
      if (!list || !list->is<List>())
        throw refusal("expected a list as ", key, ", got ", summary(list));
      std::vector<int64_t> numbers;
      for (const Value& size : list->as<List>()) {
        if (!size.is<int64_t>() || size.as<int64_t>() < 0) {
          throw refusal("expected sizes from 0 up in ", key, ", got ", summary(&size));
        }
        numbers.push_back(size.as<int64_t>());
      }
      return numbers;
    };
    if (!entry.is<Dict>()) throw refusal("expected an object, got ", summary(&entry));
    const Value* code = entry.find("dtype");
    const auto* row = std::ranges::find_if(kDtypes, [&](const auto& known) {
      return code && code->is<std::string>() && code->as<std::string>() == known.first;
    });
    if (row == std::end(kDtypes))
      throw refusal("expected a dtype such as F32, got ", summary(code));
    const std::vector<int64_t> shape = sizes("shape"), offsets = sizes("data_offsets");
    if (shape.size() > kMaxRank)
      throw refusal("rank ", shape.size(), " is over the limit of ", kMaxRank);
    if (offsets.size() != 2) throw refusal("expected two data_offsets, got ", offsets.size());
    const int64_t expected = byte_count(shape, row->second), got = offsets[1] - offsets[0];
    if (expected < 0)
      throw refusal("shape ", at::IntArrayRef(shape), " is too large for any tensor");
    if (got != expected) {
      throw refusal("expected ", expected, " bytes for ", row->first, " ", at::IntArrayRef(shape),
                    ", got ", got);
    }
    return {name, row->second, shape, offsets[0], offsets[1]};
  }

  void check_coverage(const std::vector<Entry>& entries, size_t data_start) const {
    std::multimap<std::pair<int64_t, int64_t>, std::string_view> ranges;
    for (const Entry& entry : entries) ranges.insert({{entry.start, entry.stop}, entry.name});
    int64_t covered = 0;
    for (const auto& [range, name] : ranges) {
      if (range.first != covered) {
        throw DecodeError(cat("tensor ", shown(name), ": expected it to start at byte ", covered,
                              ", got ", range.first,
                              "; tensors may neither overlap nor leave holes"));
      }
      covered = range.second;
    }
    const uint64_t expected = data_start + static_cast<uint64_t>(covered), got = message_->size();
    if (got != expected) {
      throw DecodeError(cat("the message ",
                            got < expected ? "is cut short" : "has bytes after its end",
                            ": expected ", expected, " bytes, got ", got));
    }
  }

  at::Tensor tensor(const Entry& entry, size_t data_start) const {
    char* data = message_->data() + data_start + entry.start;
    const size_t size = entry.stop - entry.start;
    if (entry.dtype == at::kBool) {  // torch's kernels misbehave on any byte but 0 and 1
      for (size_t i = 0; i < size; ++i) data[i] = data[i] != 0;
    }
    const at::TensorOptions options(entry.dtype);
    if (size && reinterpret_cast<uintptr_t>(data) % c10::elementSize(entry.dtype) == 0) {
      return at::from_blob(
          data, entry.shape, [owner = message_](void*) {}, options);
    }
    at::Tensor aligned = at::empty(entry.shape, options);
    if (size) std::memcpy(aligned.data_ptr(), data, size);
    return aligned;
  }

  static DecodeError malformed(std::string_view expected, const Value& got) {
    return DecodeError(
        cat("the value's structure is malformed: expected ", expected, ", got ", summary(&got)));
  }

  Value rebuild(const Value& node, size_t depth) {
    if (node.is<List>()) return container("list", node.as<List>(), depth);
    if (!node.is<Dict>()) return node;
    const Dict& members = node.as<Dict>();
    if (members.size() != 1) throw malformed("1 key in an object", std::ssize(members));
    const std::string& kind = members[0].first.as<std::string>();
    const Value& content = members[0].second;
    if (kind == "list" || kind == "tuple" || kind == "dict") {
      if (!content.is<List>()) throw malformed("a list under " + shown(kind), content);
      return container(kind, content.as<List>(), depth);
    }
    if (kind != "tensor" && kind != "bytes" && kind != "str" && kind != "int" && kind != "float") {
      throw malformed("tensor, bytes, str, int, float, tuple or dict", kind);
    }
    if (!content.is<std::string>()) throw malformed("a string under " + shown(kind), content);
    const std::string& text = content.as<std::string>();
    if (kind == "int") {
      if (Value number = int_from_hex(text); !number.is<std::nullptr_t>()) return number;
      throw malformed("an int in hexadecimal", content);
    }
    if (kind == "float") {
      uint64_t bits;
      if (text.size() == 16 && parse_whole(text, bits, 16)) return std::bit_cast<double>(bits);
      throw malformed("a float as 16 digits in hexadecimal", content);
    }
    return leaf(kind, text);
  }

  Value container(std::string_view kind, const List& nodes, size_t depth) {
    if (depth++ == kMaxNesting) {
      throw DecodeError(cat("the value is nested past the limit of ", kMaxNesting, " levels"));
    }
    const auto filled = [&](auto items) -> Value {
      for (const Value& node : nodes) items.push_back(rebuild(node, depth));
      return items;
    };
    if (kind != "dict") return kind == "list" ? filled(List()) : filled(Tuple());
    Dict dict;
    Keys keys;
    for (const Value& pair : nodes) {
      if (!pair.is<List>() || pair.as<List>().size() != 2) throw malformed("[key, value]", pair);
      Value key = rebuild(pair.as<List>()[0], depth);
      if (std::string fault = keys.add(key); !fault.empty())
        throw DecodeError("a dict has " + fault);
      dict.emplace_back(std::move(key), rebuild(pair.as<List>()[1], depth));
    }
    return dict;
  }

  Value leaf(std::string_view kind, const std::string& name) {
    // Each tensor must be used exactly once, or a small message could decode to a huge value.
    const auto taken = unused_.extract(name);
    if (!taken) {
      const bool known = std::ranges::count(tensors, name, &NamedTensors::value_type::first);
      throw DecodeError("the value's structure names tensor " + shown(name) +
                        (known ? " more than once" : " but the header lacks it"));
    }
    const at::Tensor& held = taken.mapped();
    if (kind == "tensor") return held;
    if (held.scalar_type() != at::kByte || held.dim() != 1) {
      throw DecodeError(cat(shown(name), " holds ", kind,
                            ", so it has to be U8 with one axis, got ", held.scalar_type(), " ",
                            held.sizes()));
    }
    const auto* start = static_cast<const char*>(held.const_data_ptr());
    std::string data(start, start + held.numel());
    if (kind == "bytes") return Bytes{std::move(data)};
    if (!is_utf8(data, true)) throw DecodeError(shown(name) + " holds text that is not UTF-8");
    return data;
  }

  std::shared_ptr<std::string> message_;
  std::map<std::string, at::Tensor> unused_;
};

// Writing

// Takes a value apart into a JSON tree and the tensors that it names, then lays those out.
class Writer {
 public:
  static std::string write(const Value& value, const std::vector<std::string>& outputs) {
    Writer writer;
    std::string fields = cat("{\"version\":", kVersion, ",\"value\":", writer.node(value, "", 0));
    if (!outputs.empty()) {
      std::string paths;
      for (const std::string& path : outputs)
        paths.append(paths.empty() ? "" : ",").append(json_string(path));
      if (!is_utf8(paths)) throw EncodeError("expected outputs in UTF-8, got " + shown(paths));
      fields += ",\"call\":{\"outputs\":[" + paths + "]}";
    }
    return writer.message(fields + "}");
  }

 private:
  struct Entry {
    std::string name;
    std::string_view code;
    at::Tensor tensor;
    size_t start = 0;
  };

  template <class... Parts>
  static EncodeError refusal(const std::string& path, const Parts&... parts) {
    return EncodeError(cat(path.empty() ? "the value" : shown(path.substr(1)), " ", parts...));
  }
  static std::string tagged(std::string_view kind, const std::string& json) {
    return cat("{\"", kind, "\":", json, "}");
  }

  // Each step of a path starts with a dot, so that only the root's is empty.
  std::string node(const Value& value, const std::string& path, size_t depth) {
    if (value.is<at::Tensor>()) return tagged("tensor", add(value.tensor(), path));
    if (value.is<Bytes>()) return tagged("bytes", add_bytes(value.as<Bytes>().data, path));
    if (value.is<std::nullptr_t>()) return "null";
    if (value.is<bool>()) return value.as<bool>() ? "true" : "false";
    if (value.is<double>()) return real(value.as<double>());
    if (value.is<int64_t>()) {
      const int64_t number = value.as<int64_t>();
      if (-kMaxPlainInt <= number && number <= kMaxPlainInt) return std::to_string(number);
      const uint64_t size = number < 0 ? -static_cast<uint64_t>(number) : number;
      return tagged("int", json_string(cat(number < 0 ? "-0x" : "0x", std::hex, size)));
    }
    if (value.is<BigInt>()) {
      const std::string& digits = value.as<BigInt>().hex;
      if (!int_from_hex(digits).is<std::nullptr_t>()) return tagged("int", json_string(digits));
      throw refusal(path, "is a BigInt, so expected hexadecimal, got ", shown(digits));
    }
    if (value.is<std::string>()) {
      const std::string& text = value.as<std::string>();
      const size_t length = std::ranges::count_if(text, [](char c) { return (c & 0xc0) != 0x80; });
      if (length <= kMaxInlineText && is_utf8(text)) return json_string(text);
      if (!is_utf8(text, true)) throw refusal(path, "is a string that is not UTF-8; send Bytes");
      return tagged("str", add_bytes(text, path));
    }
    if (depth++ == kMaxNesting)
      throw refusal(path, "is nested past the limit of ", kMaxNesting, " levels");
    if (value.is<Dict>()) return tagged("dict", pairs(value.as<Dict>(), path, depth));
    if (value.is<Tuple>()) return tagged("tuple", items(value.as<Tuple>(), path, depth));
    return items(value.as<List>(), path, depth);
  }

  static std::string real(double number) {
    if (!std::isfinite(number))
      return tagged("float", json_string(hex(std::bit_cast<uint64_t>(number), 16)));
    char digits[32];
    const std::string text(digits, std::to_chars(digits, std::end(digits), number).ptr);
    return text.find_first_of(".e") == text.npos ? text + ".0" : text;
  }

  std::string items(const std::vector<Value>& values, const std::string& path, size_t depth) {
    std::string json;
    for (size_t i = 0; i < values.size(); ++i) {
      json.append(i ? "," : "").append(node(values[i], path + "." + std::to_string(i), depth));
    }
    return "[" + json + "]";
  }

  std::string pairs(const Dict& dict, const std::string& path, size_t depth) {
    std::string json;
    Keys keys;
    for (const auto& [key, item] : dict) {
      if (std::string fault = keys.add(key); !fault.empty()) throw refusal(path, "has ", fault);
      const std::string child = path + "." + step(key), item_json = node(item, child, depth);
      json +=
          (json.empty() ? "[" : ",[") + node(key, child + ".key", depth) + "," + item_json + "]";
    }
    return "[" + json + "]";
  }

  // A name only has to be readable, since the tree holds the real key.
  static std::string step(const Value& key) {
    if (key.is<std::string>() && is_utf8(key.as<std::string>())) return key.as<std::string>();
    if (key.is<bool>()) return key.as<bool>() ? "True" : "False";
    if (key.is<double>() && std::isfinite(key.as<double>())) return real(key.as<double>());
    return key.is<int64_t>() ? std::to_string(key.as<int64_t>()) : key.type_name();
  }

  std::string add_bytes(const std::string& data, const std::string& path) {
    return add(at::from_blob(const_cast<char*>(data.data()), {std::ssize(data)}, at::kByte), path);
  }

  std::string add(const at::Tensor& tensor, const std::string& path) {
    if (!tensor.defined()) throw refusal(path, "is an undefined tensor; send nullptr for None");
    if (tensor.is_nested()) throw refusal(path, "is a nested tensor; send its unbind() as a List");
    if (tensor.layout() != at::kStrided)
      throw refusal(path, "has layout ", tensor.layout(), "; send its to_dense()");
    if (tensor.is_quantized()) throw refusal(path, "is quantized; send its dequantize()");
    if (tensor.is_meta()) throw refusal(path, "is on the meta device, so it has no data");
    if (tensor.sizes().size() > kMaxRank)
      throw refusal(path, "has rank ", tensor.dim(), ", over the limit of ", kMaxRank);
    const at::ScalarType dtype = tensor.scalar_type();
    const auto* row =
        std::ranges::find(kDtypes, dtype, [](const auto& known) { return known.second; });
    if (row == std::end(kDtypes))
      throw refusal(path, "has dtype ", dtype, ", which cannot be sent; convert it");
    const int64_t bytes = byte_count(tensor.sizes(), dtype);
    if (bytes < 0 || bytes > kMaxDataBytes - data_size_) {
      throw refusal(path, "has shape ", tensor.sizes(), ", which is too large for a message");
    }
    data_size_ += bytes;

    std::string name = path.empty() ? "tensor" : path.substr(1);
    while (name == kMetadata || !names_.insert(name).second) name += cat("~", entries_.size());
    entries_.push_back({name, row->first, tensor});
    return json_string(name);
  }

  std::string message(const std::string& fields) {
    // The format allows no padding, so the widest dtypes go first to keep every tensor aligned.
    std::multimap<size_t, Entry*, std::greater<>> widest_first;
    for (Entry& entry : entries_) widest_first.emplace(entry.tensor.element_size(), &entry);
    std::string header = cat("{\"", kMetadata, "\":", tagged("tensorferry", json_string(fields)));
    size_t covered = 0;
    for (const auto& [width, entry] : widest_first) {
      entry->start = std::exchange(covered, covered + width * entry->tensor.numel());
      std::string shape;
      for (int64_t size : entry->tensor.sizes())
        shape.append(shape.empty() ? "" : ",").append(std::to_string(size));
      header += cat(",", json_string(entry->name), ":{\"dtype\":\"", entry->code, "\",\"shape\":[",
                    shape, "],\"data_offsets\":[", entry->start, ",", covered, "]}");
    }
    header += '}';
    header.append(-(kLengthBytes + header.size()) % kDataAlignment, ' ');
    const uint64_t length = header.size();
    if (length > kMaxHeaderBytes) {
      throw EncodeError(cat("the header would take ", length, " bytes, over the limit of ",
                            kMaxHeaderBytes, "; put long lists of numbers in a tensor"));
    }

    std::string result(kLengthBytes + length + covered, '\0');
    std::memcpy(result.data(), &length, kLengthBytes);
    header.copy(result.data() + kLengthBytes, length);
    for (const Entry& entry : entries_) {
      if (!entry.tensor.numel()) continue;
      // copy_ resolves strides, lazy conjugation and negation, and the device.
      char* place = result.data() + kLengthBytes + length + entry.start;
      at::from_blob(place, entry.tensor.sizes(), entry.tensor.scalar_type())
          .copy_(entry.tensor.detach());
    }
    return result;
  }

  static constexpr int64_t kMaxDataBytes = INT64_MAX / 4;  // under what a std::string can hold
  std::vector<Entry> entries_;
  std::set<std::string> names_;
  int64_t data_size_ = 0;
};

}  // namespace detail

inline const Value* Value::find(std::string_view key) const {
  if (!is<Dict>()) return nullptr;
  for (const auto& [name, item] : as<Dict>()) {
    if (name.is<std::string>() && name.as<std::string>() == key) return &item;
  }
  return nullptr;
}

inline const Value& Value::operator[](std::string_view key) const& {
  if (const Value* item = find(key)) return *item;
  std::string keys;
  for (const auto& [name, item] : as<Dict>()) {
    keys.append(keys.empty() ? "" : ", ").append(detail::summary(&name));
  }
  throw Error("expected the key " + detail::shown(key) + ", got the keys [" + keys + "]");
}

inline const Value& Value::operator[](size_t index) const& {
  using Items = const std::vector<Value>&;
  Items items = is<Tuple>() ? static_cast<Items>(as<Tuple>()) : as<List>();
  if (index < items.size()) return items[index];
  throw Error(detail::cat("expected an index under ", items.size(), ", got ", index));
}

// The value as a message. A request may list the paths of the `outputs` that it wants.
// Throws EncodeError.
inline std::string encode(const Value& value, const std::vector<std::string>& outputs = {}) {
  return detail::Writer::write(value, outputs);
}

// The tensors as a message that Python reads as a dict.
inline std::string encode(const NamedTensors& tensors,
                          const std::vector<std::string>& outputs = {}) {
  return encode(Dict(tensors.begin(), tensors.end()), outputs);
}

// The value in a message, or the flat dict in any other safetensors buffer. Its tensors share the
// string and keep it alive, so pass it with std::move to copy nothing.
// Throws ServerError on an error reply, and DecodeError on anything else but a valid message.
inline Value decode(std::string message) { return detail::Reader(std::move(message)).value; }

// Like decode, but gives the tensors in header order, named by their paths.
inline NamedTensors decode_tensors(std::string message) {
  return detail::Reader(std::move(message)).tensors;
}

// Plain JSON, such as TorchServe's key file, with objects as Dicts. Throws DecodeError.
inline Value parse_json(std::string_view text) {
  return detail::JsonReader::read(text, "the text");
}

}  // namespace tensorferry
