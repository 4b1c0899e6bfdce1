#include "data/examples/forms/preferences.h"

#include "base/error.h"
#include "base/strings.h"
#include "data/examples/forms/messages.h"
#include "data/examples/forms/pairs.h"
#include "data/examples/forms/unread_fields.h"

namespace megalith {
namespace {

using BothKeys = std::array<std::string, 2>;

BothKeys keys_of_answers(const Fields& row) {
  for (const BothKeys& keys :
       {BothKeys{"chosen", "rejected"}, BothKeys{"chosen_response", "rejected_response"}}) {
    if (!row.peek(keys[0]).is_null() && !row.peek(keys[1]).is_null()) return keys;
  }
  refuse(
      "--objective dpo needs a \"chosen\" and a \"rejected\" answer, and this row has [{:.300}]; "
      "mend or remove the row",
      join(row.names(), ", "));
}

// Two whole texts, whose prompt is what they have in common. As in TRL, that has no final space.
std::array<WrittenExample, 2> read_whole_texts(Fields& row, const BothKeys& keys) {
  const std::string chosen = text_in(keys[0], row.take(keys[0])),
                    rejected = text_in(keys[1], row.take(keys[1]));
  const size_t common = std::ranges::mismatch(chosen, rejected).in1 - chosen.begin();
  size_t prompt = whole_characters(std::string_view(chosen).substr(0, common));
  if (prompt > 0 && chosen[prompt - 1] == ' ') --prompt;
  if (prompt == 0)
    refuse(
        "the row has no prompt, and its answers begin differently; name the prompt's field with "
        "--prompt-key");
  return {{{Form::kText, chosen, prompt}, {Form::kText, rejected, prompt}}};
}

WrittenExample read_answer(Fields& row, const std::string& prompt_key, const std::string& key) {
  WrittenExample example{.form = prompt_key.empty() ? Form::kChat : Form::kPair};
  std::vector<ChatMessage>& messages = example.chat.messages;
  if (prompt_key.empty()) {
    add_messages(row, key, Turns::kCounted, example.chat);
  } else {
    const bool is_chat = holds_messages(row.peek(prompt_key));
    add_prompt(row, prompt_key, key, example.chat);
    if (!messages.empty() && messages.back().is_answer())
      refuse("the prompt in \"{}\" ends with an answer; end it with the turn that \"{}\" answers",
             prompt_key, key);
    add_completion(row, key, is_chat, example.chat);
    example.has_text_prompt = !is_chat;
  }
  // The row's own reasoning or calls would have gone to whichever answer was read first.
  for (const std::string& name : {messages.empty() ? "" : messages.back().reasoning_key,
                                  std::string("tool_calls"), std::string("function_call")}) {
    if (row.has_value(name) && row.is_taken(name))
      refuse_unusable(name, "belongs to neither of the two answers");
  }
  add_chat_fields(row, example.chat);
  return example;
}

bool is_whole_chat(Fields& row, const std::string& key) {
  if (!holds_messages(row.peek(key))) return false;
  Chat chat;
  add_messages(row, key, Turns::kCounted, chat);
  return !chat.messages.empty() && !chat.messages[0].is_answer();
}

bool is_same_turn(const ChatMessage& a, const ChatMessage& b) {
  return a.role == b.role && a.content == b.content && a.reasoning == b.reasoning &&
         a.tool_calls.truthy() == b.tool_calls.truthy() &&
         (!a.tool_calls.truthy() || a.tool_calls == b.tool_calls);
}

void leave_out_shared_turns(std::vector<ChatMessage>& chosen, std::vector<ChatMessage>& rejected) {
  size_t shared = 0;
  for (; shared + 1 < std::min(chosen.size(), rejected.size()) &&
         is_same_turn(chosen[shared], rejected[shared]);
       ++shared)
    chosen[shared].weight = rejected[shared].weight = 0;
  if (shared == 0 || !chosen[shared].is_answer() || !rejected[shared].is_answer())
    refuse(
        "the chosen and the rejected chat do not answer the same prompt; mend or remove the row");
  for (const std::vector<ChatMessage>* chat : {&chosen, &rejected}) {
    for (const ChatMessage& turn : std::span(*chat).subspan(shared)) {
      if (turn.weight != (turn.is_answer() ? 1 : 0))
        refuse_unusable("weight", "would weight a turn, which --objective dpo cannot");
    }
  }
}

}  // namespace

std::array<WrittenExample, 2> read_preference(Fields& row, const ExampleRules& rules) try {
  const BothKeys keys = keys_of_answers(row);
  std::string prompt_key = prompt_key_of(row, rules);
  // Beside two whole chats, data sets repeat the prompt as text, or the chosen chat as "messages".
  if (!prompt_key.empty() && is_whole_chat(row, keys[0]) &&
      (!holds_messages(row.peek(prompt_key)) ||
       is_one_of(prompt_key, {"messages", "conversations"}))) {
    prompt_key.clear();
  }
  std::array<WrittenExample, 2> pair;
  if (prompt_key.empty() && !holds_messages(row.peek(keys[0]))) {
    for (const char* name : {"system", "context", "passage", "history", "tools"}) {
      if (row.has_value(name))
        refuse("the row has \"{}\" and no prompt; name the prompt's field with --prompt-key", name);
    }
    pair = read_whole_texts(row, keys);
  } else {
    pair = {read_answer(row, prompt_key, keys[0]), read_answer(row, prompt_key, keys[1])};
    leave_out_shared_turns(pair[0].chat.messages, pair[1].chat.messages);
  }
  if (take_weight(row, /*of_row=*/true).value_or(1) != 1)
    refuse_unusable("weight", "would weight this pair, which --objective dpo cannot");
  refuse_unread_fields(row, pair[0]);
  return pair;
} catch (const jinja::Stop&) {
  refuse("a field is too large for a chat template; shorten it");
}

}  // namespace megalith
