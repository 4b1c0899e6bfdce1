#include "formats/hub_client.h"

#include <algorithm>
#include <cctype>
#include <nlohmann/json.hpp>
#include <thread>

#include "base/environment.h"
#include "base/error.h"
#include "base/log.h"
#include "base/progress.h"
#include "base/strings.h"
#include "formats/json.h"
#include "formats/untrusted.h"

namespace megalith {
namespace {

constexpr int kAttempts = 4;

std::string read_endpoint() {
  std::string endpoint =
      text_variable(current_environment(), "HF_ENDPOINT").value_or("https://huggingface.co");
  if (!endpoint.starts_with("https://") && !endpoint.starts_with("http://")) {
    refuse("HF_ENDPOINT is {}; it must start with https:// or http://", endpoint);
  }
  return endpoint.erase(endpoint.find_last_not_of('/') + 1);
}

std::string read_token() {
  const fs::path file =
      text_variable(current_environment(), "HF_TOKEN_PATH").value_or(hub_home() / "token");
  auto given = text_variable(current_environment(), "HF_TOKEN");
  if (!given) given = text_variable(current_environment(), "HUGGING_FACE_HUB_TOKEN");
  std::error_code ignored;
  const bool from_file = !given && fs::is_regular_file(file, ignored);
  std::string token(trimmed(from_file ? read_file(file) : given.value_or("")));
  if (!std::ranges::all_of(token, [](uint8_t c) { return std::isgraph(c); })) {
    refuse("{} holds more than a token; copy the token again", given ? "HF_TOKEN" : file.string());
  }
  return token;
}

int64_t read_stall_seconds() {
  const std::string text =
      text_variable(current_environment(), "HF_HUB_DOWNLOAD_TIMEOUT").value_or("30");
  const auto seconds = parse_integer(text);
  if (!seconds || *seconds < 1) {
    refuse("HF_HUB_DOWNLOAD_TIMEOUT is {}; it must be a whole number of seconds, 1 or more", text);
  }
  return std::min<int64_t>(*seconds, 86400);
}

void pause_before_retry(int failures, std::string_view subject, const HttpResponse& response) {
  warn("{}: {}; trying again", subject, response.problem());
  std::this_thread::sleep_for(std::chrono::milliseconds(250 << failures));
}

HttpResponse persist(int attempts, std::string_view subject,
                     const std::function<HttpResponse()>& attempt) {
  for (int failures = 1;; ++failures) {
    HttpResponse response = attempt();
    if (!response.worth_retrying() || failures == attempts) return response;
    pause_before_retry(failures, subject, response);
  }
}

int64_t size_or_zero(const fs::path& path) {
  return fs::exists(path) ? static_cast<int64_t>(fs::file_size(path)) : 0;
}

}  // namespace

HubClient::HubClient(HubName name, std::string not_here)
    : name_(std::move(name)),
      not_here_(std::move(not_here)),
      endpoint_(read_endpoint()),
      has_token_(!read_token().empty()),
      stall_seconds_(read_stall_seconds()),
      http_(endpoint_, read_token()) {}

void HubClient::explain_refusal(const HttpResponse& response) const {
  const std::string code = response.header("x-error-code");
  const std::string_view log_in =
      has_token_ ? "check that your token (HF_TOKEN) may read it" : "set HF_TOKEN";
  if (code == "GatedRepo") {
    refuse("{0} is gated; accept its terms at {1}/{0}, and {2}", name_.repository(), endpoint_,
           log_in);
  }
  if (code == "RevisionNotFound") {
    refuse("{} has no revision \"{}\"; name a branch, a tag or a commit", name_.repository(),
           name_.revision);
  }
  // The hub does not let on whether a model is private or absent.
  if (response.status == 401 || response.status == 403 || response.status == 404) {
    refuse("{}, and {} offers no such model ({}); check the spelling, or if it is private, {}",
           not_here_, endpoint_, response.problem(), log_in);
  }
}

HubClient::Listing HubClient::list(bool briefly) {
  const std::string url = fmt::format("{}/api/models/{}/revision/{}", endpoint_, name_.repository(),
                                      join(split(name_.revision, '/'), "%2F"));
  std::string body;
  const auto receive = [&](const HttpResponse&, std::string_view piece) {
    if (std::ssize(body.append(piece)) > kLargestSmallFile) {
      fail("the answer of {} does not end; check HF_ENDPOINT", url);
    }
  };
  const int64_t stall = briefly ? std::min<int64_t>(stall_seconds_, 10) : stall_seconds_;
  const HttpResponse response = persist(briefly ? 1 : kAttempts, endpoint_, [&] {
    body.clear();
    return http_.send({.url = url, .receive = receive, .stall_seconds = stall});
  });
  explain_refusal(response);
  if (!response.ok()) {
    if (briefly) fail("cannot reach {}: {}", endpoint_, response.problem());
    refuse("{}, and {} cannot be reached ({}); check the path, or the network and HF_ENDPOINT",
           not_here_, endpoint_, response.problem());
  }

  try {
    const Json json = parse_json(body, url);
    const JsonObject model(json, url);
    Listing listing{.commit = model.get<std::string>("sha")};
    for (const Json& file : model.array("siblings")) {
      listing.files.insert(JsonObject(file, url).get<std::string>("rfilename"));
    }
    if (is_hash(listing.commit)) return listing;
  } catch (const Error&) {  // Its advice is for a file that the user can mend.
  }
  fail("{} does not answer as the hub does; check HF_ENDPOINT and any proxy", url);
}

HubClient::RemoteFile HubClient::describe(const std::string& commit, const std::string& file) {
  const std::string url =
      fmt::format("{}/{}/resolve/{}/{}", endpoint_, name_.repository(), commit, file);
  // A large file lies on another host, and the redirect to it says what we need.
  const HttpResponse response = persist(kAttempts, file, [&] {
    return http_.send(
        {.url = url, .stall_seconds = stall_seconds_, .stop_at_header = "x-linked-size"});
  });
  if (response.status != 404) explain_refusal(response);
  if (!response.failure.empty() || response.status >= 400) {
    fail("cannot download {}: {}; check the network, then run again", url, response.problem());
  }

  const auto either = [&](const std::string& first, const std::string& second) {
    return response.header(response.headers.contains(first) ? first : second);
  };
  std::string hash = either("x-linked-etag", "etag");
  if (hash.starts_with("W/")) hash.erase(0, 2);
  std::erase(hash, '"');
  const auto size = parse_integer(either("x-linked-size", "content-length"));
  if (!is_hash(hash) || !size || *size < 0) {
    fail("{} comes without the hash and size that the hub gives; check HF_ENDPOINT and any proxy",
         url);
  }
  return {file, url, hash, *size};
}

void HubClient::download(const RemoteFile& file, const fs::path& blob) {
  // Not the name that Hugging Face's tools use: theirs may have been written out of order.
  const fs::path partial = blob.string() + ".megalith.incomplete";
  if (size_or_zero(partial) > file.size) fs::remove(partial);
  FileWriter writer(partial, FileWriter::Mode::kAppend);
  int64_t done = size_or_zero(partial);

  constexpr int64_t kWorthALine = 16 << 20;
  if (file.size >= kWorthALine) {
    info("downloading {} of {} ({})", file.name, name_.repository(), human_bytes(file.size));
  }
  Progress progress(file.name, file.size, {.bytes = true, .start = done});
  for (int failures = 0; done < file.size;) {
    const int64_t from = done;
    int64_t received = 0;
    const auto receive = [&](const HttpResponse& response, std::string_view piece) {
      // A server that ignores the range sends everything, and we pass over what we have.
      const bool resumed = response.status == 206;
      const int64_t offset = (resumed ? from : 0) + received;
      received += std::ssize(piece);
      if (offset + std::ssize(piece) > file.size ||
          (resumed &&
           !response.header("content-range").starts_with(fmt::format("bytes {}-", from)))) {
        fs::remove(partial);
        fail("{} is not the {} bytes that were announced; check any proxy, then run again",
             file.url, human_count(file.size));
      }
      piece.remove_prefix(std::min<size_t>(done - offset, piece.size()));
      writer.write(piece);
      progress.update(done += std::ssize(piece));
    };
    HttpResponse response = http_.send(
        {.url = file.url, .receive = receive, .from = from, .stall_seconds = stall_seconds_});
    if (done == file.size) break;

    if (response.ok()) response.failure = "the file ends early";
    failures = done > from ? 1 : failures + 1;  // A bad line is borne while it delivers something.
    if (!response.worth_retrying() || failures == kAttempts) {
      fail("cannot download {}: {} after {} of {}; run again to resume", file.url,
           response.problem(), human_bytes(done), human_bytes(file.size));
    }
    pause_before_retry(failures, file.name, response);
  }
  writer.sync();
  std::error_code error;
  fs::rename(partial, blob, error);
  if (error) fail_on_file("write", blob, error.value());
}

void HubClient::fetch(const HubCache& cache, const std::string& commit, const std::string& file) {
  if (fs::exists(cache.snapshot(commit) / file)) return;
  const RemoteFile remote = describe(commit, file);
  // Long enough for the holder to use up its own attempts.
  const auto patience = static_cast<double>(kAttempts * (stall_seconds_ + 1));
  const Descriptor lock = cache.lock_blob(remote.hash, patience);
  const fs::path blob = cache.blob(remote.hash);
  if (!fs::exists(blob) || size_or_zero(blob) != remote.size) download(remote, blob);
  cache.link(commit, file, remote.hash);
}

}  // namespace megalith
