// The header under sanitizers, driven by codec.py. A request is a command and its input, and an
// answer is "ok" or an exception's name, and its output. Each of the four follows its u64 length.
#include <sanitizer/asan_interface.h>

#include <iostream>

#include "describe.hpp"
#include "samples.hpp"

using namespace tensorferry;

std::string described(const Value& value) {
  std::ostringstream text;
  describe(text, value);
  return text.str();
}

// Follows the memory of a list's last tensor, as the things that hold it go away.
Value lifetime(std::string message) {
  const char *start = message.data(), *end = start + message.size();
  at::Tensor view = decode(std::move(message)).as<List>().back().tensor().flatten();
  const auto* data = static_cast<const char*>(view.const_data_ptr());
  Dict facts{{"borrowed", start <= data && data < end},
             {"alive while held", !__asan_address_is_poisoned(data)},
             {"doubled in place", view.mul_(2).clone()}};
  view.reset();
  facts.emplace_back("freed afterwards", __asan_address_is_poisoned(data) != 0);
  return facts;
}

struct GroupedDigits : std::numpunct<char> {
  char do_decimal_point() const override { return ','; }
  char do_thousands_sep() const override { return '.'; }
  std::string do_grouping() const override { return "\3"; }
};

std::string run(const std::string& command, std::string input) {
  if (command == "echo") return encode(decode(std::move(input)));
  if (command == "describe") return described(decode(std::move(input)));
  if (command == "named") return encode(decode_tensors(std::move(input)));
  if (command == "sample") return encode(sample(input));
  if (command == "views") return encode(views_of(decode(std::move(input)).tensor()));
  if (command == "lifetime") return encode(lifetime(std::move(input)));
  if (command == "outputs") return encode(decode(std::move(input)), {"b", "c.0"});
  if (command == "look up") return encode(decode(std::move(input))["states"][1].tensor());
  if (command == "loop") {
    List items;
    for (const Value& item : decode(std::move(input))["states"][0].as<List>())
      items.push_back(item);
    return encode(items);
  }
  if (command == "echo in another locale") {
    std::locale::global(std::locale(std::locale::classic(), new GroupedDigits));
    std::string output = run("echo", std::move(input));
    std::locale::global(std::locale::classic());
    return output;
  }
  throw std::logic_error("there is no such command");
}

// Any other exception ends the program, which fails the test.
std::pair<std::string, std::string> answer(const std::string& command, std::string input) try {
  return {"ok", run(command, std::move(input))};
} catch (const ServerError& error) {
  return {"ServerError", error.code + "|" + error.request_id + "|" + error.what()};
} catch (const DecodeError& error) {
  return {"DecodeError", error.what()};
} catch (const EncodeError& error) {
  return {"EncodeError", error.what()};
} catch (const Error& error) {
  return {"Error", error.what()};
}

bool read_part(std::string& part) {
  uint64_t size;
  if (!std::cin.read(reinterpret_cast<char*>(&size), sizeof size)) return false;
  part = std::string(size, '\0');  // a fresh one has no spare room to hide an overrun
  return static_cast<bool>(std::cin.read(part.data(), size));
}

void write_part(const std::string& part) {
  const uint64_t size = part.size();
  std::cout.write(reinterpret_cast<const char*>(&size), sizeof size) << part << std::flush;
}

int main() {
  while (true) {
    std::string command, input;
    if (!read_part(command) || !read_part(input)) return 0;
    const auto [outcome, output] = answer(command, std::move(input));
    write_part(outcome);
    write_part(output);
  }
}
