// Whether a loopback address leads to this user's own server. Any user of a host can listen on a
// free one, such as [::1]:7070 beside a server on 127.0.0.1:7070.
#pragma once

#include <arpa/inet.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <set>
#include <sstream>
#include <string>

namespace own_server {

namespace fs = std::filesystem;

// Empty if the file cannot be read.
inline std::string contents(const fs::path& path) {
  return (std::ostringstream() << std::ifstream(path, std::ios::binary).rdbuf()).str();
}

inline std::string port_of(const std::string& address) {
  return address.substr(address.rfind(':') + 1);
}

// Whether a server that has bound one address gets the connections to a loopback address.
inline bool takes_calls(const std::string& bound, const std::string& called) {
  const std::string port = port_of(called);
  const bool is_v4 = called == "127.0.0.1:" + port;
  if (!is_v4 && called != "[::1]:" + port) return false;
  return bound == called || bound == "[::]:" + port || (is_v4 && bound == "0.0.0.0:" + port);
}

// An address in /proc/net/tcp or tcp6: 32-bit words in hexadecimal, a colon, and the port.
inline std::string from_table(const std::string& text) {
  uint32_t words[4] = {};
  const size_t count = text.find(':') / 8;
  for (size_t i = 0; i < count; ++i) words[i] = std::stoul(text.substr(8 * i, 8), nullptr, 16);
  char name[INET6_ADDRSTRLEN];
  std::string ip = inet_ntop(count == 1 ? AF_INET : AF_INET6, words, name, sizeof name);
  if (ip.starts_with("::ffff:")) ip.erase(0, 7);  // Java opens an IPv6 socket for IPv4 too
  if (ip.find(':') != std::string::npos) ip = "[" + ip + "]";
  return ip + ":" + std::to_string(std::stoul(port_of(text), nullptr, 16));
}

// This user's sockets that listen on the address, named as a descriptor's link names them.
inline std::set<fs::path> listeners(const std::string& address) {
  std::set<fs::path> found;
  std::istringstream rows(contents("/proc/net/tcp") + contents("/proc/net/tcp6"));
  for (std::string row; std::getline(rows, row);) {
    std::string skip, local, state, user, inode;
    std::istringstream(row) >> skip >> local >> skip >> state >> skip >> skip >> skip >> user >>
        skip >> inode;
    const bool is_own = state == "0A" && user == std::to_string(geteuid());
    if (is_own && takes_calls(from_table(local), address)) found.insert("socket:[" + inode + "]");
  }
  return found;
}

// This process's network namespace. In another one, the same port is someone else's.
inline std::string network() {
  struct stat status;
  return std::to_string(stat("/proc/self/ns/net", &status) == 0 ? status.st_ino : 0);
}

// The key file of this user's `tensorferry serve` or TorchServe at the address. Empty if none.
inline fs::path key_file(const std::string& address) {
  std::error_code error;
  const char *cache = std::getenv("XDG_CACHE_HOME"), *home = std::getenv("HOME");
  const fs::path top = cache && *cache ? cache : fs::path(home ? home : "/") / ".cache";
  const fs::path link = top / "tensorferry/keys" / (port_of(address) + ".json");
  const fs::path linked = fs::canonical(link, error);
  const bool is_here = !error && contents(linked.parent_path() / "network") == network();
  if (is_here && takes_calls(contents(linked.parent_path() / "address"), address)) return linked;

  const std::set<fs::path> sockets = listeners(address);
  for (const fs::path& process : fs::directory_iterator("/proc", error)) {
    const std::string command = contents(process / "cmdline");
    const auto names = [&](const char* part) { return command.find(part) != std::string::npos; };
    if (!names("org.pytorch.serve.ModelServer") && !names("tensorferry.engines.native")) continue;
    for (const fs::path& descriptor : fs::directory_iterator(process / "fd", error)) {
      if (sockets.contains(fs::read_symlink(descriptor, error))) {
        return process / "cwd/key_file.json";
      }
    }
  }
  return {};
}

// Whether the file holds the keys of this user's server at the address.
inline bool wrote(const fs::path& path, const std::string& address) {
  const std::string keys = contents(path);
  return !keys.empty() && keys == contents(key_file(address));
}

// Given the name, gRPC would try both 127.0.0.1 and ::1, whoever listens there.
inline std::string without_localhost(const std::string& address) {
  if (!address.starts_with("localhost:")) return address;
  const std::string v4 = "127.0.0.1:" + port_of(address), v6 = "[::1]:" + port_of(address);
  return key_file(v4).empty() && !key_file(v6).empty() ? v6 : v4;
}

}  // namespace own_server
