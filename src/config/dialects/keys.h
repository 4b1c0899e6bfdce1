// A config file's settings, as text under dotted keys. Types are the business of whoever reads one.
#pragma once

#include "base/file.h"
#include "config/flags/table.h"

namespace megalith {

// It gives the same text each time, also for a pipe.
std::string read_config_text(const fs::path& path);

struct Entry {
  std::string key;  // "optimizer.params.lr"
  Values values;    // One, or a list's, flattened. Truth is spelt "true" and "false".
  std::string file;
  int line = 0;

  std::string where() const;  // "FILE:LINE: KEY"
  const std::string& text() const;
  double number() const;
  int64_t count() const;  // At least 1.
  bool is_on() const;
  bool is_idle() const;  // False, zero or empty: a feature that is switched off.
};

class Keys {
 public:
  // YAML. Within a file the last repeat wins, and dashes in top-level keys are underscores.
  static Keys read_neox(const fs::path& path);
  // JSON with comments and trailing commas, or the URL-safe base64 of that. A repeat is refused.
  static Keys read_deepspeed(const std::string& path_or_base64);

  // Refuses a top-level key that both have.
  void merge(const Keys& other);
  // Makes the keys of that block top-level ones.
  void lift(const std::string& block);

  // Null for a key that is absent, null or "auto", which leaves it to the flags.
  const Entry* find(std::string_view key) const;
  bool is_auto(std::string_view key) const;
  bool is_on(std::string_view key) const { return find(key) && find(key)->is_on(); }
  const std::vector<Entry>& entries() const { return entries_; }

 private:
  std::vector<Entry> entries_;
};

}  // namespace megalith
