#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/strings.h"
#include "formats/json.h"
#include "formats/text_stream.h"
#include "trace/file_names.h"
#include "trace/trace_file.h"

namespace megalith {
namespace {

// dyana writes null for what it lacks.
template <typename T>
T member(const Json& object, const std::string& key) {
  return object.contains(key) && !object[key].is_null() ? object[key].get<T>() : T();
}

std::string text_at(const Json& object, const std::string& key) {
  return member<std::string>(object, key);
}

Trace::Texts texts_at(const Json& object, const std::string& key) {
  Trace::Texts texts;
  const Json members = member<Json>(object, key);
  for (const auto& item : members.items()) texts[item.key()] = text_at(members, item.key());
  return texts;
}

Address address_from(const Json& json) {
  const std::string port = text_at(json, "sin_port") + text_at(json, "sin6_port");
  return {text_at(json, "sa_family"),
          text_at(json, "sun_path") + text_at(json, "sin_addr") + text_at(json, "sin6_addr"),
          int(parse_integer(port).value_or(0))};
}

void read_event(const Json& event, Trace& trace) {
  Act act{.call = text_at(event, "syscall"),
          .time = member<int64_t>(event, "timestamp"),
          .result = member<int64_t>(event, "returnValue"),
          .who = {.process = member<int>(event, "processId"),
                  .parent = member<int>(event, "parentProcessId"),
                  .name = text_at(event, "processName")},
          .stage = text_at(event, "stage")};
  const std::string name = event.at("eventName");
  if (const Json about = member<Json>(member<Json>(event, "metadata"), "Properties");
      !about.is_null()) {
    return trace.alerts.push_back({name, text_at(about, "signatureName"),
                                   text_at(about, "Category"),
                                   Severity(std::clamp(member<int>(about, "Severity"), 0, 3)),
                                   text_at(event["metadata"], "Description"), act});
  }
  const auto known =
      std::ranges::find_if(kEvents, [&](const auto& each) { return each.name == name; });
  if (known == std::end(kEvents) && name != kFailedExecution) return;
  act.kind = name == kFailedExecution ? Act::Kind::kExecute : Act::Kind(known - kEvents);
  Json values = Json::object();
  for (const Json& argument : member<Json>(event, "args"))
    values[text_at(argument, "name")] = argument.at("value");
  act.path = text_at(values, "pathname");
  act.other = text_at(values, "target");
  act.given = text_at(values, "syscall_pathname");
  act.words = member<std::vector<std::string>>(values, "argv");
  act.flags = member<int64_t>(values, "value");
  for (const auto& [bit, flag] : kOpenFlags)
    act.flags |= values["flags"].is_string() && contains(text_at(values, "flags"), flag) ? bit : 0;
  act.address =
      address_from(values[act.kind == Act::Kind::kConnect ? "remote_addr" : "local_addr"]);
  for (const Json& question : member<Json>(values["proto_dns"], "questions"))
    act.words.push_back(text_at(question, "name"));
  trace.acts.push_back(std::move(act));
}

TraceStage stage_from(const Json& json) {
  TraceStage stage{text_at(json, "name"), member<int64_t>(json, "timestamp"),
                   member<int64_t>(json, "ram"), member<int64_t>(json, "ram_peak"),
                   member<int64_t>(json, "disk")};
  for (const Json& card : member<Json>(json, "gpu")) {
    stage.gpus.push_back({.name = text_at(card, "device_name"),
                          .total_bytes = member<int64_t>(card, "total_memory"),
                          .free_bytes = member<int64_t>(card, "free_memory")});
  }
  const Json network = member<Json>(json, "network");
  for (const auto& item : network.items())
    stage.network[item.key()] = {member<int64_t>(item.value(), "rx"),
                                 member<int64_t>(item.value(), "tx")};
  stage.imports = texts_at(json, "imports");
  return stage;
}

void read_run(const Json& run, Trace& trace) {
  trace.loader = text_at(run, "loader_name");
  trace.engine = text_at(run, "engine");
  trace.arguments = member<std::vector<std::string>>(run, "arguments");
  trace.volumes = texts_at(run, "volumes");
  trace.errors = texts_at(run, "errors");
  trace.warnings = texts_at(run, "warnings");
  trace.output = text_at(run, "stdout");
  trace.error_output = text_at(run, "stderr");
  trace.exit_code = member<int>(run, "exit_code");
  const Json extra = member<Json>(run, "extra");
  for (const auto& item : extra.items()) trace.extra[item.key()] = dump_json(item.value());
  for (const Json& stage : member<Json>(run, "stages")) trace.stages.push_back(stage_from(stage));
  if (!run.contains("stages"))
    trace.warnings["trace"] = "it is of dyana's oldest form, whose measurements are not shown";
}

Alert alert_from(const Json& json) {
  const auto level = std::ranges::find(kSeverityNames, text_at(json, "severity")) - kSeverityNames;
  return {text_at(json, "name"),
          text_at(json, "title"),
          text_at(json, "category"),
          Severity(std::min<int64_t>(level, 3)),
          text_at(json, "evidence"),
          {.who = {.process = member<int>(json, "pid"), .name = text_at(json, "process")},
           .stage = text_at(json, "stage")},
          member<int64_t>(json, "count")};
}

}  // namespace

Trace read_trace(const fs::path& path) {
  constexpr int kDeepest = 256;
  std::string text, section;
  for (TextStream stream(path); stream.read(text);) continue;
  Trace trace;
  // Each event is taken and dropped as it is parsed.
  const auto on_parse = [&](int depth, Json::parse_event_t step, Json& value) {
    if (depth > kDeepest)
      refuse("{} is nested too deeply to be a trace; check the path", path.string());
    if (depth == 1 && step == Json::parse_event_t::key) section = value.get<std::string>();
    if (depth != 2 || step != Json::parse_event_t::object_end || section != "events") return true;
    read_event(value, trace);
    return false;
  };
  try {
    const Json json = Json::parse(text, on_parse);
    if (member<int64_t>(json, "format_version") > kTraceVersion)
      refuse("{} is of a later format; upgrade Megalith", path.string());
    trace.started_at = text_at(json, "started_at");
    trace.ended_at = text_at(json, "ended_at");
    trace.platform = text_at(json, "platform");
    read_run(json.at("run"), trace);
    if (json.contains("findings")) trace.alerts.clear();
    for (const Json& finding : member<Json>(json, "findings"))
      trace.alerts.push_back(alert_from(finding));
  } catch (const Json::exception& error) {
    refuse("{} is not a whole trace ({:.200}); name a file that `megalith trace` or dyana wrote",
           path.string(), error.what());
  }
  std::ranges::stable_sort(trace.alerts, std::greater(), &Alert::severity);
  return trace;
}

}  // namespace megalith
