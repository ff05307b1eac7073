// embeddings tensorferry|torch-load: reads an EmbeddingTable from stdin, and writes it to stdout
// with each vector's sign flipped. stderr gets each vector's name, dtype, shape and sum.
#include <torch/serialize.h>

#include <iostream>

#include "embeddings.pb.h"
#include "tensorferry.hpp"

int main(int count, char** words) try {
  shop::EmbeddingTable table;
  if (count != 2 || !table.ParseFromIstream(&std::cin)) return 2;

  tensorferry::NamedTensors vectors;
  if (std::string_view(words[1]) == "torch-load") {
    at::Tensor vector;
    torch::load(vector, table.vectors().data(), table.vectors().size());
    vectors.emplace_back("loaded", vector);
  } else {
    vectors = tensorferry::decode_tensors(std::move(*table.mutable_vectors()));
  }
  table.clear_vectors();

  for (auto& [name, vector] : vectors) {
    std::cerr << name << " " << vector.scalar_type() << " " << vector.sizes() << " "
              << vector.sum().item<double>() << "\n";
    vector.neg_();
  }
  table.set_vectors(tensorferry::encode(vectors));
  return table.SerializeToOstream(&std::cout) ? 0 : 2;
} catch (const std::exception& error) {
  std::cerr << error.what() << "\n";
  return 1;
}
