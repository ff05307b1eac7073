// Sends a value to a model over gRPC, and prints the tensors that come back. Made to be copied.
#include <ATen/ops/rand.h>
#include <grpcpp/create_channel.h>

#include <chrono>
#include <fstream>
#include <iostream>

#include "inference.grpc.pb.h"
#include "own_server.hpp"
#include "tensorferry.hpp"

namespace inference = org::pytorch::serve::grpc::inference;

constexpr char kUsage[] = R"(usage: predict MODEL [OPTION VALUE]...
  --address HOST:PORT  the server's grpc_inference_port (localhost:7070)
  --version VERSION    the model's version (its default version)
  --input FILE         a message or any safetensors file (a random image, [1, 3, 320, 256])
  --output FILE        where to save the reply
  --key-file FILE      the server's key file (./key_file.json, if it is that server's)
  --token KEY          the inference key itself
  --timeout SECONDS    (30))";
constexpr int kMaxMessageBytes = 257 << 20;  // config.properties' 256 MiB, and the envelope

struct Options {
  std::string model, address = "localhost:7070", version, input, output, key_file, token;
  double timeout = 30;

  bool is_local() const {
    return address.starts_with("127.0.0.1:") || address.starts_with("[::1]:");
  }
};

std::string advice(const grpc::Status& status) {
  switch (status.error_code()) {
    case grpc::PERMISSION_DENIED:
    case grpc::UNAUTHENTICATED:
      return "the key is missing, wrong or expired; give the server's own with --key-file";
    case grpc::DEADLINE_EXCEEDED:
      return "no answer in time; raise --timeout, or see if the model fails to load";
    case grpc::CANCELLED:  // TorchServe uses this code for both causes
      return "the request is over max_request_size, or --timeout has passed";
    case grpc::UNAVAILABLE:
      return "nothing answers at this address, or a handler that is no TensorHandler raised";
    case grpc::UNIMPLEMENTED:
      return "this is not the server's grpc_inference_port";
    default:
      return "the call failed";
  }
}

// Returns the reply's bytes. To make many calls, keep the stub: it holds the connection.
std::string predict(const Options& options, const std::string& token,
                    const tensorferry::Value& input) {
  grpc::ChannelArguments arguments;
  arguments.SetMaxReceiveMessageSize(kMaxMessageBytes);  // the default is 4 MiB
  arguments.SetMaxSendMessageSize(kMaxMessageBytes);
  if (options.is_local()) arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
  const auto stub = inference::InferenceAPIsService::NewStub(
      grpc::CreateCustomChannel(options.address, grpc::InsecureChannelCredentials(), arguments));

  inference::PredictionsRequest request;
  request.set_model_name(options.model);
  request.set_model_version(options.version);
  (*request.mutable_input())["data"] = tensorferry::encode(input);

  grpc::ClientContext context;
  if (!token.empty()) context.AddMetadata("authorization", "Bearer " + token);
  const std::chrono::milliseconds timeout(std::llround(options.timeout * 1000));
  context.set_deadline(std::chrono::system_clock::now() + timeout);

  inference::PredictionResponse response;
  const grpc::Status status = stub->Predictions(&context, request, &response);
  if (!status.ok()) {
    throw std::runtime_error("model \"" + options.model + "\" at " + options.address + ": " +
                             advice(status) + ". gRPC says: " + status.error_message());
  }
  return std::move(*response.mutable_prediction());
}

std::string read_file(const std::string& path) {
  std::ifstream file(path, std::ios::binary);
  if (!file) throw std::runtime_error("cannot read " + path + ": " + std::strerror(errno));
  return (std::ostringstream() << file.rdbuf()).str();
}

void write_file(const std::string& path, const std::string& data) {
  std::ofstream file(path, std::ios::binary);
  if (!(file << data << std::flush)) {
    throw std::runtime_error("cannot write " + path + ": " + std::strerror(errno));
  }
}

std::string find_token(const Options& options) {
  std::string token = options.token, path = options.key_file;
  // Any user can listen on a loopback address, so check who would get the key.
  if (path.empty() && own_server::wrote("key_file.json", options.address)) path = "key_file.json";
  if (token.empty() && !path.empty()) {
    try {
      token = tensorferry::parse_json(read_file(path))["inference"]["key"].as<std::string>();
    } catch (const tensorferry::Error&) {
      throw std::runtime_error(path + " is not TorchServe's JSON with an \"inference\" key");
    }
  }
  // gRPC would abort on an illegal header.
  if (!std::ranges::all_of(token, [](char c) { return c > ' ' && c <= '~'; })) {
    throw std::runtime_error("expected a token of printable ASCII without spaces");
  }
  return token;
}

Options parse_options(int count, char** words) {
  if (count < 2 || count % 2 || words[1][0] == '-') throw std::runtime_error(kUsage);
  Options options;
  options.model = words[1];
  const std::map<std::string, std::string*> texts = {
      {"--address", &options.address}, {"--version", &options.version},
      {"--input", &options.input},     {"--output", &options.output},
      {"--token", &options.token},     {"--key-file", &options.key_file}};
  for (int i = 2; i < count; i += 2) {
    const std::string name = words[i], text = words[i + 1];
    if (texts.contains(name)) {
      *texts.at(name) = text;
    } else if (name == "--timeout") {
      char* end;
      options.timeout = std::strtod(text.c_str(), &end);
      if (*end || !(options.timeout > 0 && options.timeout <= 1e6)) {
        throw std::runtime_error("expected a --timeout over 0 and up to 1e6 seconds, got " + text);
      }
    } else {
      throw std::runtime_error(kUsage);
    }
  }
  options.address = own_server::without_localhost(options.address);
  return options;
}

int main(int count, char** words) {
  try {
    const Options options = parse_options(count, words);
    const tensorferry::Value input = options.input.empty()
                                         ? at::rand({1, 3, 320, 256})
                                         : tensorferry::decode(read_file(options.input));
    const std::string reply = predict(options, find_token(options), input);
    // tensorferry::decode would give the structure too. Both throw on an error reply.
    for (const auto& [name, tensor] : tensorferry::decode_tensors(reply)) {
      std::cout << name << ": " << tensor.scalar_type() << " " << tensor.sizes() << "\n";
    }
    if (!options.output.empty()) write_file(options.output, reply);
    return 0;
  } catch (const tensorferry::ServerError& error) {
    std::cerr << error.code << ": " << error.what() << " (request " << error.request_id << ")\n";
  } catch (const std::exception& error) {
    std::cerr << error.what() << "\n";
  }
  return 1;
}
