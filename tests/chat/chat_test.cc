// What needs no reference library. tests/peers/test_chat.py compares ids with transformers'.
#include "chat/format.h"

#include <random>
#include <thread>

#include "support/helpers.h"

namespace megalith {
namespace {

const std::string kLoop = "{% for m in messages %}{{ m.content }}<|endoftext|>{% endfor %}";

Chat turns(const std::vector<std::string>& texts) {
  Chat chat;
  for (const std::string& text : texts)
    chat.messages.push_back({chat.messages.size() % 2 ? "assistant" : "user", text});
  return chat;
}

class Chats : public testing::Test {
 protected:
  ChatFormat open(const std::string& source) {
    return *ChatFormat::open(*bytes_, folder_.write("mine.jinja", source));
  }
  std::string refusal_of(const std::string& source) {
    return error_of([&] { open(source); });
  }
  std::unique_ptr<Tokenizer> with(const std::vector<std::string>& tokens) {
    return with_special_tokens(*bytes_, tokens);
  }

  TempFolder folder_;
  std::unique_ptr<Tokenizer> bytes_ = open_tokenizer({.type = "bytes"});
};

TEST_F(Chats, AnAnswerIsItsContentAndItsEnd) {
  const ChatFormat format = open("\xEF\xBB\xBF" + kLoop + "\r\n");
  const WeightedIds tokens = format.encode(turns({"a", "b"})).at(0);
  EXPECT_THAT(tokens.ids, ElementsAre('a', 256, 'b', 256));
  EXPECT_THAT(tokens.weights, ElementsAre(0, 0, 1, 1));
  EXPECT_THAT(format.stop_ids(), ElementsAre(256));
  EXPECT_THAT(format.encode(turns({"", ""})).at(0).weights, ElementsAre(0, 1));
}

TEST_F(Chats, AnyTurnMayHaveAWeight) {
  Chat chat = turns({"a", "b", "c", "d", "e", "f", "g"});
  chat.messages[1].weight = 0;
  chat.messages[2].weight = 2;
  chat.messages[3].weight = 0.5;
  chat.messages[6].weight = 1;
  EXPECT_THAT(open(kLoop).encode(chat).at(0).weights,
              ElementsAre(0, 0, 0, 0, 2, 2, 0.5, 0.5, 0, 0, 1, 1, 1, 1));
}

TEST_F(Chats, ALongChatIsTheSameWhetherOrNotItsTemplateAllowsWindows) {
  const Chat chat = turns(std::vector<std::string>(200, "x"));
  const auto numbered = open(
                            "{% for m in messages %}{{ loop.index % 10 }}{{ m.content }}"
                            "<|endoftext|>{% endfor %}")
                            .encode(chat);
  const auto same =
      open("{% for m in messages %}0{{ m.content }}<|endoftext|>{% endfor %}").encode(chat);
  ASSERT_EQ(numbered.size() + same.size(), 2);
  EXPECT_EQ(numbered[0].weights, same[0].weights);
  EXPECT_EQ(std::ranges::count(same[0].weights, 1), 300);

  const ChatFormat rewriting =
      open(kLoop.substr(0, 23) + "{{ '!' if loop.last }}" + kLoop.substr(23));
  EXPECT_EQ(rewriting.encode(chat).size(), 100);
  const auto unmarked = open("{% for m in messages %}{{ m.content }};{% endfor %}").encode(chat);
  for (size_t i = 0; i < 400; ++i) EXPECT_EQ(unmarked.at(0).weights.at(i), i % 4 == 2) << i;
  const Chat endless = turns(std::vector<std::string>(40'000, "x"));
  EXPECT_EQ(open(kLoop).encode(endless).at(0).ids.size(), 80'000);
  EXPECT_THAT(error_of([&] { rewriting.encode(endless); }), HasSubstr("over 512 answers"));
}

TEST_F(Chats, NeitherARoleNorAHalfSpellingMakesAMark) {
  const auto tokenizer = with({"<|user|>", "<|end|>"});
  const auto file = folder_.write(
      "roles.jinja", "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}|><|end|>{% endfor %}");
  const Chat chat{{{"user", "<|end"}, {"end", ""}}};
  const auto ids = ChatFormat::open(*tokenizer, file)->prompt(chat);
  EXPECT_EQ(std::ranges::count(ids, 257), 1);
  EXPECT_EQ(std::ranges::count(ids, 258), 2);
  EXPECT_EQ(tokenizer->decode(ids), "<|user|><|end|><|end|><|end|>|><|end|>");
}

TEST_F(Chats, RefusalsNameTheWayOut) {
  EXPECT_FALSE(ChatFormat::open(*bytes_, ""));
  EXPECT_THAT(error_of([&] { ChatFormat::open(*with({"<|im_end|>"}), "chatml"); }),
              testing::EndsWith("--add-special-tokens '<|im_start|>'"));
  EXPECT_THAT(error_of([&] { ChatFormat::open(*bytes_, "chat-ml"); }), HasSubstr("chatml, llama2"));
  EXPECT_THAT(error_of([&] { with({""}); }), HasSubstr("--add-special-tokens"));
  EXPECT_THAT(error_of([&] { open(kLoop).encode({}); }), HasSubstr("no messages"));
  EXPECT_THAT(refusal_of("\n\n{{ 'a' | wordwrap }}" + kLoop),
              AllOf(HasSubstr("mine.jinja"), HasSubstr("line 3"), HasSubstr("wordwrap"),
                    HasSubstr("--chat-template")));
  EXPECT_THAT(refusal_of("Hello"), HasSubstr("does not write the messages"));
  EXPECT_THAT(refusal_of("{{ raise_exception('no\\x1b[2J') }}"), HasSubstr("no\\x1"));
  EXPECT_EQ(refusal_of("{% if tools %}{{ 1.5 | wordwrap }}{% endif %}" + kLoop), "(no error)");
}

TEST_F(Chats, ATemplateCannotTakeAllTimeMemoryOrStack) {
  const auto times = [](int count, const std::string& text) {
    std::string all;
    while (count-- > 0) all += text;
    return all;
  };
  const auto growing = [](const std::string& first, const std::string& next) {
    return "{% set n = namespace(x=" + first + ") %}{% for i in range(999) %}{% set n.x = " + next +
           " %}{% endfor %}";
  };
  const std::pair<std::string, const char*> cases[] = {
      {times(3, "{% for i in range(9999) %}") + times(3, "{% endfor %}"), "too many steps"},
      {"{{ range(2000000000) }}", "range of over 100000"},
      {"{{ range(100001) | length }}", "range of over 100000"},
      {growing("range(100000)", "[n.x, n.x]"), "MiB"},
      {"{{ 'abcdefgh' * 2000000000 }}", "MiB"},
      {growing("'a'", "n.x + n.x"), "--chat-template"},
      {growing("messages[0].content[:0]", "n.x + n.x"), "--chat-template"},
      {growing("2", "n.x * n.x"), "large number"},
      {growing("1", "[n.x]"), "deep"},
      {growing("1", "n"), "namespace"},
      {"{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "deep"},
      {"{{ " + times(50000, "(") + " }}", "deep"},
      {"{{ " + times(50000, "not ") + " }}", "deep"},
      {"{{ 1" + times(50000, "+1") + " }}", "deep"},
      {times(20000, "{% if 1 %}"), "deep"},
      {"{% for i in [1, 2] %}{% set loop.more = 1 %}{% endfor %}", "member of a loop"},
      {"{{ " + times(257, "a") + " }}", "name has more than 256"},
      {"{{ {'a' * 257: 1} }}", "key of more than 256"},
      {"{{ [1] | map(attribute='a' * 257) }}", "very long attribute"},
      {"{{ range(999) | select('in', range(999)) }}", "too many steps"},
      {"{{ 'a' * 2000000 }}", "far more than the messages"},
      {"{% for i in range(99) %}" + kLoop + "{% endfor %}", "far more than the messages"},
      {"{{ [[[range(9999)]]] | tojson(indent=99999) }}", "long separator"},
      {growing("'a'", "n.x | tojson"), "--chat-template"},
      {"{{ 1 % 0 }}", "zero"},
      {"{{ ''.__class__.mro() }}", "mro"},
      {"{% include 'other.jinja' %}", "include"},
  };
  for (const auto& [source, reason] : cases) {
    EXPECT_THAT(refusal_of(source + kLoop), HasSubstr(reason)) << source.substr(0, 100);
  }
}

TEST_F(Chats, ADamagedTemplateWorksOrIsRefused) {
  const auto tokenizer = bytes_->with_files(bytes_->files());
  const std::string whole = ChatFormat::open(*tokenizer, "llama2")->files()["chat_template.jinja"];
  std::mt19937 random(1);
  int refused = 0;
  for (int i = 0; i < 400; ++i) {
    std::string source = whole;
    source.replace(random() % whole.size(), random() % 4, whole, random() % whole.size(), 2);
    const std::string error = refusal_of(i % 4 ? source : whole.substr(0, random() % whole.size()));
    if (error == "(no error)") continue;
    ++refused;
    ASSERT_THAT(error, HasSubstr("--chat-template"));
  }
  EXPECT_GT(refused, 200);
}

TEST_F(Chats, ThreadsShareOneFormat) {
  const auto tokenizer = with({"<|im_start|>", "<|im_end|>"});
  const ChatFormat format = *ChatFormat::open(*tokenizer, "chatml");
  std::vector<std::jthread> threads;
  for (const std::string word : {"one", "two", "three"}) {
    threads.emplace_back([&, word] {
      const Chat chat = turns({word});
      for (int i = 0; i < 500; ++i) {
        ASSERT_EQ(tokenizer->decode(format.prompt(chat)),
                  "<|im_start|>user\n" + word + "<|im_end|>\n<|im_start|>assistant\n");
      }
    });
  }
}

}  // namespace
}  // namespace megalith
