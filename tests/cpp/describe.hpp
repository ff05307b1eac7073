// What C++ sees in a value, as a Python literal. It shares no code with the encoder, and reads
// each element through libtorch, so a wrong dtype, shape or offset shows.
#pragma once

#include "tensorferry.hpp"

inline void describe_text(std::ostream& out, std::string_view text) {
  out << "b'";
  for (unsigned char c : text) {
    out << "\\x"
        << "0123456789abcdef"[c >> 4] << "0123456789abcdef"[c & 15];
  }
  out << "'";
}

inline void describe_element(std::ostream& out, const at::Tensor& element) {
  const at::Scalar number = element.item();
  if (number.isBoolean()) {  // item() would hide a byte over 1
    out << int{*static_cast<const uint8_t*>(element.const_data_ptr())};
  } else if (number.isComplex()) {
    out << "'" << number.toComplexDouble().real() << " " << number.toComplexDouble().imag() << "'";
  } else if (number.isFloatingPoint()) {
    out << "'" << number.toDouble() << "'";
  } else if (element.scalar_type() == at::kUInt64) {
    out << number.toUInt64();
  } else {
    out << number.toLong();
  }
}

inline void describe(std::ostream& out, const tensorferry::Value& value) {
  using namespace tensorferry;
  const auto describe_all = [&](const std::vector<Value>& items) {
    for (const Value& item : items) describe(out, item);
  };
  out << std::hexfloat << "('" << value.type_name() << "',";
  if (value.is<bool>()) out << value.as<bool>();
  if (value.is<int64_t>()) out << value.as<int64_t>();
  if (value.is<BigInt>()) out << value.as<BigInt>().hex;
  if (value.is<double>()) out << std::bit_cast<uint64_t>(value.as<double>());
  if (value.is<std::string>()) describe_text(out, value.as<std::string>());
  if (value.is<Bytes>()) describe_text(out, value.as<Bytes>().data);
  if (value.is<List>()) describe_all(value.as<List>());
  if (value.is<Tuple>()) describe_all(value.as<Tuple>());
  if (value.is<Dict>()) {
    for (const auto& [key, item] : value.as<Dict>()) describe_all({key, item});
  }
  if (value.is<at::Tensor>()) {
    const at::Tensor tensor = value.tensor(), flat = tensor.flatten();
    if (reinterpret_cast<uintptr_t>(tensor.data_ptr()) % tensor.element_size()) {
      throw std::logic_error("a tensor is misaligned");
    }
    out << "'" << c10::getDtypeNames(tensor.scalar_type()).first << "'," << tensor.sizes() << ",";
    for (int64_t i = 0; i < flat.numel(); ++i) {
      describe_element(out, flat[i]);
      out << ",";
    }
  }
  out << "),";
}
