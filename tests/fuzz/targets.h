// Each parser behind one signature, for libFuzzer (scripts/fuzz) and for mutations_test.cc.
// A target may return or refuse. Anything else is a fault.
#pragma once

#include <string_view>
#include <vector>

#include "base/file.h"

namespace megalith::fuzz {

void pickle(std::string_view input);
void safetensors(std::string_view input);
void model_folder(std::string_view input);
void side_files(std::string_view input);
void model_config(std::string_view input);
void token_files(std::string_view input);
void tokenizer(std::string_view input);
void chat_template(std::string_view input);
void dialects(std::string_view input);
void expert_layers(std::string_view input);
void examples(std::string_view input);
void cached_examples(std::string_view input);
void columns(std::string_view input);
void python_literal(std::string_view input);
void data_layout(std::string_view input);
void rewards(std::string_view input);
void api_request(std::string_view input);
void tool_calls(std::string_view input);
void gguf(std::string_view input);
void curves(std::string_view input);
void job_file(std::string_view input);
void questions(std::string_view input);
void logs(std::string_view input);
void rendezvous(std::string_view input);
void tracer(std::string_view input);
void saved_trace(std::string_view input);

struct Target {
  std::string_view name;  // Its seeds are in tests/goldens/seeds/NAME.
  void (*read)(std::string_view input);
};

inline constexpr Target kTargets[] = {{"pickle", pickle},
                                      {"safetensors", safetensors},
                                      {"idx", token_files},
                                      {"tokenizer", tokenizer},
                                      {"template", chat_template},
                                      {"dialects", dialects},
                                      {"examples", examples},
                                      {"cached", cached_examples},
                                      {"logs", logs},
                                      {"rendezvous", rendezvous},
                                      {"tracer", tracer},
                                      {"trace", saved_trace},
                                      {"sides", side_files},
                                      {"folders", model_folder},
                                      {"columns", columns},
                                      {"literals", python_literal},
                                      {"layouts", data_layout},
                                      {"configs", model_config},
                                      {"rewards", rewards},
                                      {"requests", api_request},
                                      {"calls", tool_calls},
                                      {"gguf", gguf},
                                      {"curves", curves},
                                      {"jobs", job_file},
                                      {"experts", expert_layers},
                                      {"questions", questions}};

// False if the input was refused.
bool accepts(const Target& target, std::string_view input);

// One input may hold several files or calls, with a line of five '=' between them.
std::vector<std::string_view> parts_of(std::string_view input);

// A folder that holds only the input's parts, under these names. Empty parts are left out.
fs::path folder_of(std::string_view input, const std::vector<std::string>& names);

}  // namespace megalith::fuzz
