#include <set>

#include "base/strings.h"
#include "guard/catalogue.h"
#include "guard/diagnosis.h"
#include "support/helpers.h"

namespace megalith {
namespace {

using namespace std::string_literals;

// The line that shows the cause starts with '*'; if it is only likely, with '?'.
struct Story {
  std::string cause;
  std::vector<std::string> lines;
};

const std::string kStep = " iteration 40/ 900 | lm loss: 3.1E+00 |";
const std::string kTimedOut = "[Rank 2] Watchdog caught collective operation timeout: WorkNCCL(";
const std::string kLostPeer = "RuntimeError: Connection closed by peer [10.1.0.7]:4410";
const std::string kLauncher = "torch.distributed.elastic.multiprocessing.errors.ChildFailedError:";

// clang-format off
const std::vector<Story> kStories = {
  {"shm-too-small", {"*RuntimeError: unable to write to file </torch_77_1_0>: No space left on device (28)", kLostPeer}},
  {"shm-too-small", {"Killing subprocess 81", "?['python', 'a.py'] exits with return code = -7"}},
  {"gpu-oom", {kStep, kLostPeer, "*torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 1.50 GiB", kLauncher}},
  {"host-oom", {"failed (exitcode: -9) local_rank: 3", "*slurmstepd: error: Detected 2 oom_kill events in StepId=9.0"}},
  {"host-oom", {kLostPeer, "?failed (exitcode: -9) local_rank: 3", kLauncher}},
  {"disk-full", {"RuntimeError: PytorchStreamWriter failed writing file data/9", "*OSError: [Errno 122] Disk quota exceeded"}},
  {"read-only-fs", {"*ld: cannot open output file x.so: Read-only file system", "ninja: build stopped: subcommand failed."}},
  {"path-not-shared", {"*FileNotFoundError: [Errno 2] No such file or directory: '/l/c_1234s_doc_idx.npy'", kLostPeer}},
  {"memlock-too-low", {"*n1:7:9 [0] NCCL WARN Call to ibv_reg_mr_iova2 failed with error Cannot allocate memory", "ncclSystemError: System call failed"}},
  {"too-few-files", {"*OSError: [Errno 24] Too many open files"}},
  {"dependency-mismatch", {"*ImportError: flash.so: undefined symbol: _ZN3c104cuda9SetDeviceEi", kLauncher}},
  {"jit-build-failed", {"*nvcc fatal   : Unsupported gpu architecture 'compute_90'", "ImportError: fused_adam.so: cannot open shared object file"}},
  {"stale-build-lock", {"?Using /home/a/.cache/torch_extensions/py311 as PyTorch extensions root...", "slurmstepd: error: *** JOB 5 ON n1 CANCELLED AT 2024-01-01T00:00:00 DUE TO TIME LIMIT ***"}},
  {"driver-too-old", {"*NCCL WARN Cuda failure 'CUDA driver version is insufficient for CUDA runtime version'"}},
  {"mpi-bootstrap-missing", {"**** An error occurred in MPI_Init_thread", "failed (exitcode: 1) local_rank: 0"}},
  {"misspelt-variable", {"*error [misspelt-variable]: CUDA_VISBLE_DEVICES is set"}},
  {"slow-setting", {"*n1:7:7 [0] NCCL INFO NCCL_P2P_DISABLE set by environment to 1.", kStep}},
  {"bad-parallel-config", {"*AssertionError: world size (6) is not divisible by total_model_size (4)"}},
  {"duplicate-gpu", {"ncclInvalidUsage: This usually reflects invalid usage", "*Duplicate GPU detected : rank 1 and rank 0 both on CUDA device 4000"}},
  {"collective-mismatch", {kStep, "?" + kTimedOut + "SeqNum=91, OpType=ALLREDUCE, NumelIn=8,", kTimedOut + "SeqNum=91, OpType=BROADCAST, NumelIn=2,"}},
  {"slow-rank-timeout", {"* > WARNING: could not find index map files, building the indices on rank 0 ...", kTimedOut + "SeqNum=4, OpType=ALLREDUCE, NumelIn=1,"}},
  {"non-finite-loss", {kStep, "*Exception: Current loss scale already at minimum - cannot decrease scale anymore.", kLostPeer}},
  {"non-finite-loss", {"{'loss': 1.9, 'epoch': 0.1}", "*{'loss': nan, 'epoch': 0.2}", "{'train_runtime': 80.1}"}},
  {"checkpoint-corrupt", {"*RuntimeError: PytorchStreamReader failed reading zip archive: failed finding central directory"}},
  {"checkpoint-layout-mismatch", {"RuntimeError: Error(s) in loading state_dict for Embedding:", "*\tsize mismatch for weight: copying a param with shape [50304, 8]"}},
  {"checkpoint-not-loaded", {"  load ........ /ckpt/base", "  save ........ /ckpt/new", "*    will not load any checkpoints and will start from random", kStep}},
  {"port-in-use", {"*DistNetworkError: The server socket has failed to listen on any local network address. name: EADDRINUSE"}},
  {"rendezvous-timeout", {"*DistNetworkError: The client socket has timed out after 900s while trying to connect to (n0, 29500)."}},
  {"wrong-interface", {"NCCL INFO NET/Socket : Using [0]br-1a:172.18.0.1<0>", "*NCCL WARN socketStartConnect: Connect to 172.18.0.1<4411> failed : Software caused connection abort"}},
  {"transport-fallback", {"*NCCL WARN NET/OFI aws-ofi-nccl initialization failed", "NCCL INFO Using network Socket", kStep}},
  {"gdr-disabled", {"NCCL INFO Using network IB", "*NCCL INFO NET/IB : GPU Direct RDMA Disabled for HCA 0 'mlx5_0'", kStep}},
  {"fabric-error", {kStep, "*NCCL WARN NET/IB : Got completion from peer 10.1.0.7<5> with error 12, opcode 0, len 0, vendor err 129", "ncclRemoteError: A call failed"}},
  {"gpu-hardware-fault", {"NCCL WARN NET/IB : Got completion from peer 10.1.0.7<5> with error 12", "*RuntimeError: CUDA error: uncorrectable ECC error encountered"}},
  {"fabric-manager-down", {"*RuntimeError: Unexpected error from cudaGetDeviceCount(). Error 802: system not yet initialized"}},
  {"p2p-broken", {"NCCL INFO Channel 00/0 : 0[0] -> 1[1] via P2P/CUMEM", "?" + kTimedOut + "SeqNum=1, OpType=ALLREDUCE, NumelIn=9,"}},
  {"external-signal", {kStep, "*W0101 api.py:688] Received 1 death signal, shutting down workers", kLostPeer}},
};
// clang-format on

Diagnosis diagnosis_of(const std::string& text, size_t piece = 1 << 20) {
  LogReader reader;
  Log& log = reader.open("job.log");
  for (size_t at = 0; at < text.size(); at += piece)
    reader.feed(log, std::string_view(text).substr(at, piece));
  reader.finish(log);
  return diagnose(reader);
}

void expect_cause(const Story& story, const std::string& before, const std::string& after,
                  size_t piece) {
  std::string text;
  int64_t number = 0;
  bool likely = false;
  for (int64_t at = 1; const std::string& line : story.lines) {
    const bool marked = number == 0 && (line[0] == '*' || line[0] == '?');
    if (marked) number = at, likely = line[0] == '?';
    text += fmt::format("{}{}{}", before, line.substr(marked), after);
    ++at;
  }
  const Diagnosis diagnosis = diagnosis_of(text, piece);
  SCOPED_TRACE(text + diagnosis.text());
  ASSERT_FALSE(diagnosis.findings.empty() || diagnosis.unknown);
  const Finding& root = diagnosis.findings[0];
  EXPECT_EQ(root.cause, story.cause);
  EXPECT_EQ(root.likely, likely);
  EXPECT_EQ(root.line.value_or(LogLine()).number, number);
  EXPECT_THAT(root.evidence, testing::Not(testing::AnyOf(HasSubstr("[rank3]"), HasSubstr("36m"))));
}

TEST(Logs, EveryCauseIsFoundAtItsLineHoweverTheLogIsDressed) {
  std::set<std::string_view> told;
  for (const Story& story : kStories) {
    told.insert(story.cause);
    expect_cause(story, "", "\n", 1 << 20);
    expect_cause(story,
                 "\x1b[36m(Worker pid=5, ip=10.0.0.1)\x1b[0m 12: [default3]:[rank3]: ", "\r\n", 7);
  }
  for (const Cause& cause : catalogue()) EXPECT_TRUE(told.contains(cause.id)) << cause.id;
}

TEST(Logs, AWebPagesSpellingIsUndone) {
  expect_cause({"gpu-oom", {"*Cuda\u00a0failure 2 &#39;out of memory&#39;"}}, "&gt; ", "\n", 5);
}

TEST(Logs, WhatTerminalsAndWindowsAddIsUndone) {
  for (const std::string& before :
       {"\x1b(B\x1b[m"s, "\x1b]0;title\a"s, "\x1b]8;;file:///a.py\x1b\\"s, "\ufeff"s, "\0\0\0"s})
    expect_cause({"host-oom", {"?Killed"}}, before, "\r\n", 3);

  const auto wide = [](std::string_view text) {
    std::string bytes;
    for (const char c : text) bytes += {c, '\0'};
    return bytes;
  };
  const std::string log = "ok\r\nCUDA out of memory\r\n", earlier(5000, '.');
  const TempFolder folder;
  for (const std::string& bytes : {"\ufeff" + log, "\xFF\xFE" + wide(log), earlier + wide(log)}) {
    LogReader reader;
    reader.read(folder.write("job.log", bytes));
    EXPECT_THAT(diagnose(reader).text(), HasSubstr("job.log:2: CUDA out of memory\n"));
  }
}

TEST(Logs, AnUnknownErrorIsShownAndNotTheEchoesBeforeIt) {
  const Diagnosis diagnosis = diagnosis_of(join(
      std::vector<std::string>{
          kStep, kLostPeer, "Traceback (most recent call last):", "    raise KeyError(name)",
          "KeyError: 'labels'",
          "NCCL WARN NET/IB : Got completion from peer 10.1.0.7<5> with error 12",
          "failed (exitcode: -9)", kLauncher},
      "\n"));
  EXPECT_TRUE(diagnosis.findings.empty()) << diagnosis.text();
  EXPECT_THAT(diagnosis.text(),
              testing::StartsWith("no known cause\n  the first error: job.log:5: KeyError"));
}

TEST(Logs, NeitherAWarningNorAnEchoHidesTheFirstError) {
  for (const char* noise :
       {"Ignored error while caching: [Errno 30] Read-only file system: '/models'",
        "[W socket.cpp:426] failed to bind to [::]:29400 (errno: 98 - Address already in use).",
        R"("OOMKilled": false,)", "RuntimeError: Connection reset by peer"}) {
    for (const char* error : {"ValueError: channels must be divisible by groups",
                              "failed (exitcode: -11) local_rank: 1"}) {
      const Diagnosis diagnosis = diagnosis_of(fmt::format("{}\n{}\n", noise, error));
      EXPECT_TRUE(diagnosis.findings.empty() && diagnosis.unknown && diagnosis.unknown->number == 2)
          << diagnosis.text();
    }
  }
}

TEST(Logs, ATimeoutAloneIsNoCause) {
  const Diagnosis diagnosis =
      diagnosis_of(kStep + "\n" + kTimedOut + "SeqNum=91, OpType=ALLREDUCE, NumelIn=8,");
  EXPECT_TRUE(diagnosis.findings.empty() && diagnosis.only_echoes) << diagnosis.text();
}

TEST(Logs, WhatAJobSurvivesOrExpectsIsNoFinding) {
  std::string steps;
  for (int i = 0; i < 12; ++i) steps += kStep + "\n";
  for (const char* start :
       {"CUDA out of memory. Tried to allocate 2 GiB; halving the batch",
        "NCCL INFO NET/Plugin : No plugin found (libnccl-net.so)\nNCCL INFO Using network Socket",
        "  load ..... /a\n  save ..... /a/\n will start from random",
        "> compiling and loading fused kernels ...\n>>> done with compiling",
        "fatal: detected dubious ownership in repository\nOVERFLOW! Rank 0 Skipping step",
        "{'loss': nan}\n{'loss': 2.5}"}) {
    const Diagnosis diagnosis = diagnosis_of(start + ("\n" + steps));
    EXPECT_TRUE(diagnosis.healthy()) << diagnosis.text();
  }
}

TEST(Logs, AnEndlessLineIsSearchedAndShownInPart) {
  const Diagnosis diagnosis = diagnosis_of(
      std::string(3 << 20, '.') + " CUDA out of memory \a" + std::string(9000, '.'), 1 << 16);
  ASSERT_EQ(diagnosis.findings.size(), 1);
  EXPECT_THAT(diagnosis.findings[0].evidence,
              AllOf(HasSubstr("out of memory \\x07"), testing::SizeIs(testing::Lt(500))));
}

TEST(Logs, AMatchLongerThanWhatIsKeptIsShownFromItsStart) {
  const std::string filler(5000, '.');
  const Diagnosis diagnosis = diagnosis_of(filler + "No such file " + filler + "c_doc_idx.npy");
  EXPECT_THAT(diagnosis.text(), AllOf(HasSubstr("path-not-shared"), HasSubstr("No such file")));
}

}  // namespace
}  // namespace megalith
