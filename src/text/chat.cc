#include "text/chat.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/log.h"
#include "base/strings.h"
#include "text/chat_source.h"
#include "text/jinja/template.h"

namespace megalith {
namespace {

using jinja::Collection;
using jinja::Text;
using jinja::Value;

constexpr int64_t kNoMessage = -1;
// What a template may write, since all of it is encoded, and some again for each answer.
constexpr size_t kMostOwnBytes = 1 << 20, kMostRepeats = 16;
const std::string kSettings = "tokenizer_config.json";

// Templates make marks such as <|user|> of a role. Any other role is text, as content is.
bool is_usual_role(std::string_view role) {
  constexpr std::string_view kRoles[] = {"system", "user",    "assistant", "developer",
                                         "tool",   "ipython", "function",  "observation"};
  return std::ranges::count(kRoles, role) > 0;
}

Text given(const std::string& bytes, int64_t source) {
  return {bytes, {{0, bytes.size(), source}}};
}

// A rendered chat and its ids.
class Encoding {
 public:
  Encoding(const Tokenizer& tokenizer, const Text& text) : tokenizer_(tokenizer), text_(text) {
    marks_ = tokenizer.encode_marked(text.bytes, plain_ranges(text), ids);
  }

  // How many ids lie wholly before `offset`. With `round_up`, one that straddles it counts too.
  size_t ids_before(size_t offset, bool round_up = false) const {
    if (offset == text_.bytes.size()) return ids.size();
    const auto next = std::ranges::upper_bound(marks_, offset, {}, &FoundMark::offset);
    const FoundMark from = next == marks_.begin() ? FoundMark{0, 0} : next[-1];
    if (from.offset == offset) return from.index;
    const Text part = text_.slice(from.offset, offset);
    std::vector<int32_t> alone;
    tokenizer_.encode_marked(part.bytes, plain_ranges(part), alone);
    const auto [rest, end] = std::ranges::mismatch(alone, std::span(ids).subspan(from.index));
    const size_t count = from.index + (rest - alone.begin());
    return std::min(ids.size(), count + (round_up && rest != alone.end()));
  }

  // The place of the first special token that the template wrote between two offsets.
  std::optional<size_t> first_mark(size_t begin, size_t end) const {
    for (size_t i = ids_before(begin, /*round_up=*/true), last = ids_before(end); i < last; ++i) {
      if (tokenizer_.is_special(ids[i])) return i;
    }
    return std::nullopt;
  }

  std::vector<int32_t> ids;

 private:
  static std::vector<TextRange> plain_ranges(const Text& text) {
    std::vector<TextRange> ranges;
    for (const jinja::Span& span : text.spans) {
      if (span.begin < span.end) ranges.push_back({span.begin, span.end});
    }
    return ranges;
  }

  const Tokenizer& tokenizer_;
  const Text& text_;
  std::vector<FoundMark> marks_;
};

std::string family_of(const std::string& source) {
  constexpr std::pair<const char*, const char*> kSigns[] = {{"<|im_start|>", "ChatML"},
                                                            {"<|start_header_id|>", "Llama 3"},
                                                            {"<<SYS>>", "Llama 2"},
                                                            {"[INST]", "Mistral"}};
  for (const auto& [sign, family] : kSigns) {
    if (source.find(sign) != source.npos) return family;
  }
  return "a format of its own";
}

// Edits one of the JSON files, if it is there.
void edit(Files& files, const std::string& name, const std::function<void(Json&)>& change) {
  if (!files.contains(name)) return;
  Json json = parse_json(files[name], name);
  change(json);
  files[name] = dump_json(json, 2) + "\n";
}

}  // namespace

struct ChatFormat::State {
  State(const Tokenizer& given, const ChatSource& chosen)
      : tokenizer(&given), source(chosen), program(chosen.text, chosen.origin) {}

  Text render(std::span<const ChatMessage> messages, bool add_generation_prompt) const {
    if (messages.empty()) refuse("a chat has no messages; give it at least one");
    Collection list;
    try {
      for (const ChatMessage& message : messages) {
        Collection entry{Collection::kDict};
        entry.set("role", is_usual_role(message.role) ? Text{message.role}
                                                      : given(message.role, kNoMessage));
        entry.set("content", given(message.content, &message - messages.data()));
        list.add(std::move(entry));
      }
    } catch (const jinja::Stop&) {
      refuse("a chat is larger than 64 MiB; shorten it");
    }
    jinja::Variables variables = {{"tools", Value::None{}}, {"documents", Value::None{}}};
    for (const auto& [name, text] : roles) variables.emplace_back(name, Value::borrowing(text));
    variables.emplace_back("add_generation_prompt", add_generation_prompt);
    const size_t most_bytes = kMostOwnBytes + kMostRepeats * list.weight;
    variables.emplace_back("messages", std::move(list));
    Text text = program.render(std::move(variables));
    size_t turns = 0;
    for (size_t i = 1; i < text.spans.size(); ++i)
      turns += text.spans[i].source != text.spans[i - 1].source;
    if (text.bytes.size() > most_bytes || turns > kMostRepeats * messages.size()) {
      refuse("{} writes far more than the messages hold; name another with --chat-template",
             source.origin);
    }
    return text;
  }

  // Learns from a short chat how the template begins and ends an answer.
  void probe(std::span<const ChatMessage> chat) {
    const auto end_of = [&](const Text& text, size_t message) {
      const auto span = std::ranges::find(text.spans.rbegin(), text.spans.rend(),
                                          std::ssize(chat.first(message)), &jinja::Span::source);
      if (span != text.spans.rend()) return span->end;
      refuse("{} does not write the messages out; name another with --chat-template",
             source.origin);
    };
    const auto question = chat.first(chat.size() - 1);
    const Text asking = render(question, true), whole = render(chat, false);
    header = asking.bytes.substr(end_of(asking, question.size() - 1));
    header_is_whole = asking.bytes != render(question, false).bytes;

    const Encoding encoding(*tokenizer, whole);
    if (const auto mark = encoding.first_mark(end_of(whole, question.size()), whole.bytes.size())) {
      answer_end = encoding.ids[*mark];
    }
  }

  void study() {
    const ChatMessage chat[] = {{"system", "Be brief."}, {"user", "Hello"}, {"assistant", "Hi"}};
    try {
      probe(std::span(chat).subspan(1));
    } catch (const Error&) {
      // Some insist on a system message. If that is not the trouble, the first error is the one.
      const std::exception_ptr first = std::current_exception();
      try {
        probe(chat);
      } catch (const Error&) {
        std::rethrow_exception(first);
      }
    }
    for (const auto id : {answer_end, tokenizer->end_of_document()}) {
      if (id && std::ranges::count(stop_ids, *id) == 0) stop_ids.push_back(*id);
    }
    if (answer_end) return;
    warn(
        "{} ends an answer with no special token, so a model cannot learn to stop; if the "
        "tokenizer lacks its marks, name them with --add-special-tokens",
        source.origin);
  }

  // An answer begins where generation would: what the template writes after the header, such as a
  // space or an empty <think>, is the model's to write. `gap` is its text before the content.
  size_t lead_in(std::string_view gap) const {
    const size_t at = header.empty() ? gap.npos : gap.rfind(header);
    if (at == gap.npos) return 0;
    const std::string_view lead = gap.substr(at + header.size());
    return header_is_whole || lead == " " ? lead.size() : 0;
  }

  const Tokenizer* tokenizer;
  std::unique_ptr<Tokenizer> reopened;
  ChatSource source;
  jinja::Template program;
  std::map<std::string, Text> roles;  // bos_token and the like.
  bool chosen = false;

  std::string header;            // What follows the question in a prompt.
  bool header_is_whole = false;  // The template heeds add_generation_prompt.
  std::optional<int32_t> answer_end;
  std::vector<int32_t> stop_ids;
};

std::optional<ChatFormat> ChatFormat::open(const Tokenizer& tokenizer, const std::string& choice) {
  Files files = tokenizer.files();
  const SideFiles side = SideFiles({}).replaced(files);
  std::unique_ptr<Tokenizer> reopened;
  if (!choice.empty() && side.settings().get("split_special_tokens", false)) {
    // With that setting, even the template's marks would be text.
    edit(files, kSettings, [](Json& settings) { settings.erase("split_special_tokens"); });
    reopened = tokenizer.with_files(files);
  }
  const Tokenizer& used = reopened ? *reopened : tokenizer;
  const auto source = choice.empty() ? own_chat_source(files) : chosen_chat_source(choice, used);
  if (!source) return std::nullopt;

  const auto state = std::make_shared<State>(used, *source);
  state->reopened = std::move(reopened);
  state->chosen = !choice.empty();
  for (const auto& [name, text] : side.roles()) state->roles[name] = {text};
  state->study();
  return ChatFormat(state);
}

MarkedTokens ChatFormat::encode(std::span<const ChatMessage> messages) const {
  const Text text = state_->render(messages, /*add_generation_prompt=*/false);
  Encoding encoding(*state_->tokenizer, text);
  std::vector<bool> is_answer(encoding.ids.size());
  const std::vector<jinja::Span>& spans = text.spans;
  // A template may cut a message into several spans.
  for (size_t first = 0, next = 0; first < spans.size(); first = next) {
    const int64_t source = spans[first].source;
    while (next < spans.size() && spans[next].source == source) ++next;
    if (source == kNoMessage || messages[source].role != "assistant") continue;

    const size_t previous = first > 0 ? spans[first - 1].end : 0;
    const auto gap = std::string_view(text.bytes).substr(previous, spans[first].begin - previous);
    const size_t content_end = spans[next - 1].end;
    const size_t following = next < spans.size() ? spans[next].begin : text.bytes.size();
    const auto mark =
        state_->answer_end ? encoding.first_mark(content_end, following) : std::nullopt;
    const size_t end = mark ? *mark + 1 : encoding.ids_before(content_end, /*round_up=*/true);
    for (size_t i = encoding.ids_before(spans[first].begin - state_->lead_in(gap)); i < end; ++i) {
      is_answer[i] = true;
    }
  }
  return {std::move(encoding.ids), std::move(is_answer)};
}

std::vector<int32_t> ChatFormat::prompt(std::span<const ChatMessage> messages) const {
  const Text text = state_->render(messages, /*add_generation_prompt=*/true);
  return Encoding(*state_->tokenizer, text).ids;
}

const std::vector<int32_t>& ChatFormat::stop_ids() const { return state_->stop_ids; }

std::string ChatFormat::describe() const {
  return fmt::format("{}, from {}", family_of(state_->source.text), state_->source.origin);
}

Files ChatFormat::files() const {
  Files files = state_->tokenizer->files();
  if (!state_->chosen) return files;
  const std::string& text = state_->source.text;
  files["chat_template.jinja"] = text;
  files.erase("chat_template.json");
  edit(files, kSettings, [](Json& settings) { settings.erase("chat_template"); });
  // A template that writes eos_token would write another text if that changed.
  if (state_->answer_end && text.find("eos_token") == text.npos) {
    const std::string end = state_->tokenizer->decode(std::span(&*state_->answer_end, 1));
    for (const std::string name : {kSettings.c_str(), "special_tokens_map.json"}) {
      edit(files, name, [&](Json& settings) { settings["eos_token"] = end; });
    }
  }
  return files;
}

}  // namespace megalith
