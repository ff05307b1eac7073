// Values made in C++, for the tests to ask for by name.
#pragma once

#include <ATen/ops/arange.h>
#include <ATen/ops/quantize_per_tensor.h>

#include "tensorferry.hpp"

inline tensorferry::Value nested_lists(int depth) {
  tensorferry::Value value;
  while (depth--) value = tensorferry::List(1, value);
  return value;
}

inline tensorferry::Value sample(std::string_view name) {
  using namespace tensorferry;
  const at::Tensor x = at::arange(6, at::kFloat).reshape({2, 3});

  if (name == "bare") return x.add(1);
  if (name == "structure") {
    return Dict{{"x", x},
                {"pair", Tuple{"text", List{1, 2.0, true, nullptr}}},
                {7, Bytes{std::string("\0\xff", 2)}},
                {nullptr, List{INT64_MIN, BigInt{"0x10000000000000000"}, -HUGE_VAL}}};
  }
  if (name == "deepest") return nested_lists(64);

  if (name == "too deep") return nested_lists(65);
  if (name == "undefined") return Dict{{"a", List{at::Tensor()}}};
  if (name == "complex128") return x.to(at::kComplexDouble);
  if (name == "sparse") return x.to_sparse();
  if (name == "quantized") return at::quantize_per_tensor(x, 1.0, 0, at::kQInt8);
  if (name == "meta") return x.to(at::kMeta);
  if (name == "rank 33") return at::empty(std::vector<int64_t>(33, 1));
  if (name == "huge") return x[0][0].expand({int64_t{1} << 62});
  if (name == "huge together") return List(3, x[0][0].expand({int64_t{1} << 58}));
  if (name == "equal keys") return Dict{{1, x}, {1.0, x}};
  if (name == "tensor key") return Dict{{x, 1}};
  if (name == "binary string") return "\xff";
  if (name == "bad big int") return BigInt{"twelve"};
  if (name == "long header") return Dict{{std::string(6 << 20, 'k'), x}};
  throw std::logic_error("there is no such sample");
}

// Views of a tensor with four axes.
inline tensorferry::Dict views_of(const at::Tensor& x) {
  tensorferry::Dict views{{"permuted", x.permute({3, 1, 0, 2})},
                          {"transposed", x.flatten(0, 2).t()},
                          {"sliced", x.slice(3, 1, std::nullopt, 2)},
                          {"row", x[1]},
                          {"element", x[1][1][1][1]},
                          {"expanded", x[0][0][0].expand({3, -1})},
                          {"channels last", x.contiguous(at::MemoryFormat::ChannelsLast)}};
  if (x.is_complex()) {
    views.emplace_back("conjugated", x.conj());
    views.emplace_back("negated", x._neg_view());
    views.emplace_back("requiring grad", x.clone().requires_grad_());
  }
  return views;
}
