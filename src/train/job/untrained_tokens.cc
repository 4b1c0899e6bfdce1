#include "train/job/untrained_tokens.h"

#include "base/log.h"
#include "base/strings.h"
#include "checkpoint/peft/untrained_rows.h"

namespace megalith {
namespace {

using Ids = std::vector<int32_t>;

const std::string kFlag = "--lora-trainable-tokens";

struct TokenRequest {
  bool automatic = false, none = false, all = false;
  std::set<int32_t> named;
};

int32_t id_named(const Job& job, const std::string& word) {
  const int64_t vocab = job.model.spec.vocab;
  if (!word.empty() && word.find_first_not_of("0123456789") == std::string::npos)
    return int32_t(integer_value(kFlag, word, {0, double(vocab - 1)}));
  const std::optional<int32_t> id = job.tokenizer ? job.tokenizer->find(word) : std::nullopt;
  if (!id || *id >= vocab) {
    refuse(
        "{} {} is no token of this model; spell it as the vocabulary does, give its id, or add it "
        "with --add-special-tokens",
        kFlag, shell_quoted(word));
  }
  return *id;
}

TokenRequest read_request(const Job& job, bool loaded) {
  const Values& words = job.config.lora.tokens;
  TokenRequest request{.automatic = words.empty() && !loaded};
  for (const std::string& word : words) {
    if (word == "auto") {
      request.automatic = !job.resumes();
    } else if (word == "none" || word == "all") {
      if (words.size() > 1) refuse("{} {} stands alone; leave out the rest", kFlag, word);
      (word == "all" ? request.all : request.none) = true;
    } else if (job.tokenizer || job.needs_weights() || std::isdigit(word[0])) {
      request.named.insert(id_named(job, word));
    } else {
      info("the plan has no tokenizer, so it leaves out the rows of {}", word);
    }
  }
  return request;
}

// Without a tokenizer, `plan` assumes that each new token adds a row to the vocabulary.
Span new_ids(const Job& job, int64_t count) {
  if (count == 0 || !job.source) return {};
  const int64_t end = job.tokenizer ? job.tokenizer->vocab_size() : job.model.spec.vocab;
  return {std::min(end - count, job.source->config().spec.vocab), end};
}

// The base model's embedding and head, as they will be loaded. `plan` may not have them.
struct Matrices {
  LazyTensor embedding, head;
};

std::optional<Matrices> matrices_of(const Job& job) {
  if (!job.source) return std::nullopt;
  const ParamTable table = table_of(job.source->config().spec);
  try {
    const Weights weights = job.source->unchecked_weights(table);
    const Param embedding = table.find("tokens.weight"), head = table.find("head.weight");
    return Matrices{weights[embedding.index], weights[(head ? head : embedding).index]};
  } catch (const Error&) {
    if (job.needs_weights()) throw;
    info("the weights are not here, so the run may train a few more rows, of untrained tokens");
    return std::nullopt;
  }
}

// Returns those of `ids` whose rows are untrained. An id past the end of the matrix is new.
std::map<int32_t, RowState> untrained_among(const LazyTensor& matrix, Ids ids) {
  std::map<int32_t, RowState> found;
  for (; !ids.empty() && ids.back() >= matrix.shape().rows(); ids.pop_back())
    found[ids.back()] = RowState::kBlank;
  const std::vector<RowState> states = states_of_rows(matrix, ids);
  for (size_t i = 0; i < ids.size(); ++i) {
    if (states[i] != RowState::kTrained) found[ids[i]] = states[i];
  }
  return found;
}

// The ordinary tokens that encode the text of an added token.
Ids spelling_of(const Tokenizer& tokenizer, int32_t id) {
  std::string text = tokenizer.decode({&id, 1});
  Ids pieces;
  // An added token that is not special matches in any text, so its first character is dropped.
  for (tokenizer.encode_plain(text, pieces); std::ranges::count(pieces, id) > 0 && !text.empty();) {
    const auto continues = [](char byte) { return (byte & 0xC0) == 0x80; };
    text.erase(text.begin(), std::find_if_not(text.begin() + 1, text.end(), continues));
    pieces.clear();
    tokenizer.encode_plain(text, pieces);
  }
  return pieces;
}

// A short run at a usual learning rate does not separate a blank row from its identical copies. So
// the head's row for the end of a turn starts from the end-of-document token, which the base model
// can produce, and any other row starts from the tokens that make up its text.
Ids head_start(const Job& job, const LazyTensor& head, const TokenUse& use, int32_t id) {
  Ids ends = job.model.end_tokens;
  if (const auto end = job.tokenizer->end_of_document()) ends.push_back(*end);
  for (const int32_t end : id == use.end_of_turn ? ends : Ids()) {
    if (end >= 0 && untrained_among(head, {end}).empty()) return {end};
  }
  Ids pieces = spelling_of(*job.tokenizer, id);
  std::erase_if(pieces, [&](int32_t piece) { return piece >= head.shape().rows(); });
  return pieces.empty() ? Ids{id} : pieces;
}

// If `automatic`, adds to `chosen` the added tokens that the data uses and the base model never
// trained. A row of the head matters only if its token is a label: a chat model never generates the
// token that starts its own turn.
Ids examine(Job& job, const TokenUse& use, bool automatic, std::set<int32_t>& chosen) {
  const auto marks_among = [&](Ids ids) {
    std::erase_if(ids, [&](int32_t id) {
      return !chosen.contains(id) && !(automatic && job.tokenizer->is_added(id));
    });
    return ids;
  };
  if (!job.tokenizer) return {};
  const Ids inputs = marks_among(use.used), answers = marks_among(use.counted);
  const std::optional<Matrices> base = inputs.empty() ? std::nullopt : matrices_of(job);
  if (!base) return {};
  std::set<int32_t> untrained;
  for (const auto& [id, state] : untrained_among(base->embedding, inputs)) untrained.insert(id);
  for (const auto& [id, state] : untrained_among(base->head, answers)) {
    untrained.insert(id);
    if (state == RowState::kBlank)
      job.model.spec.lora.tokens.head_starts[id] = head_start(job, base->head, use, id);
  }
  chosen.insert(untrained.begin(), untrained.end());
  return {untrained.begin(), untrained.end()};
}

std::string name_tokens(const Tokenizer* tokenizer, const Ids& ids) {
  constexpr size_t kMaxNamed = 12;
  Values names;
  for (const int32_t id : std::span(ids).first(std::min(ids.size(), kMaxNamed))) {
    const std::string text = tokenizer ? tokenizer->decode({&id, 1}) : "";
    names.push_back(text.empty() ? std::to_string(id) : fmt::format("{:?} ({})", text, id));
  }
  if (ids.size() > kMaxNamed) names.push_back(fmt::format("and {} more", ids.size() - kMaxNamed));
  return join(names, ", ");
}

// The rows that an adapter was loaded with stay first.
void append(const std::set<int32_t>& chosen, Ids& ids) {
  const std::set<int32_t> known(ids.begin(), ids.end());
  std::ranges::set_difference(chosen, known, std::back_inserter(ids));
}

}  // namespace

void choose_trainable_tokens(Job& job, int64_t new_tokens, const TokenUse& use) {
  ModelSpec& spec = job.model.spec;
  LoraSpec& lora = spec.lora;
  const LoraSpec before = lora;
  const TokenRequest request = read_request(job, job.source && job.source->config().spec.lora);
  const Span added = new_ids(job, new_tokens);
  if (request.none && !added.empty()) {
    refuse("{} none would leave the tokens of --add-special-tokens untrained; leave out one flag",
           kFlag);
  }

  lora.trains_vocabulary |= request.all;
  Ids untrained;
  if (!lora.trains_vocabulary) {
    std::set<int32_t> chosen = request.named;
    for (int64_t id = added.first; id < added.end; ++id) chosen.insert(int32_t(id));
    if (!job.resumes()) untrained = examine(job, use, request.automatic, chosen);
    append(chosen, lora.tokens.embedding);
    if (!spec.tied_head) append(chosen, lora.tokens.head);
  }
  if ((job.resumes() && lora != before) || (request.all && before.tokens) ||
      (request.none && (before.tokens || before.trains_vocabulary))) {
    refuse(
        "{} differs from the loaded adapter's; leave the flag out, or start a new adapter with "
        "--load {}",
        kFlag, shell_quoted(job.model.base));
  }

  const Tokenizer* tokenizer = job.tokenizer.get();
  if (!untrained.empty()) info("the base never trained {}", name_tokens(tokenizer, untrained));
  if (!lora.tokens) return;
  Ids all = lora.tokens.embedding;
  append({lora.tokens.head.begin(), lora.tokens.head.end()}, all);
  info("rows of the embedding and the head that are trained too: {}", name_tokens(tokenizer, all));
}

}  // namespace megalith
