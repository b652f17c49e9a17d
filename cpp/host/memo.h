// A bounded cache that keeps what was used lately.
#pragma once

#include <memory>
#include <string>
#include <unordered_map>

namespace mxops {

template <class Value>
class Memo {
 public:
  // Nothing is kept if make() throws.
  template <class Make>
  std::shared_ptr<const Value> get(const std::string& key, Make make) {
    if (const auto found = recent_.find(key); found != recent_.end()) return found->second;
    const auto aged = older_.find(key);
    auto value = aged != older_.end() ? aged->second : std::make_shared<const Value>(make());
    if (recent_.size() == kGeneration) {
      older_ = std::move(recent_);
      recent_.clear();
    }
    recent_.emplace(key, value);
    return value;
  }

 private:
  static constexpr size_t kGeneration = 512;

  std::unordered_map<std::string, std::shared_ptr<const Value>> recent_, older_;
};

}  // namespace mxops
