#include "guard/catalogue.h"

#include <algorithm>

#include "base/error.h"

namespace megalith {
namespace {

using enum Weight;
using namespace fact;
constexpr bool kLikely = true;

// clang-format off
std::vector<Cause> make_catalogue() {
  return {
  // --- Memory and disks
  {"shm-too-small",
   "/dev/shm is too small or full. Containers get 64 MB unless told otherwise, and NCCL and "
   "PyTorch's data loaders need more.",
   "Docker: add `--shm-size=1g` or more. Kubernetes: mount `emptyDir: {medium: Memory}` at "
   "/dev/shm. On a host, delete what dead jobs left there.",
   {{R"(Error while creating shared memory segment|failed to extend /dev/shm|posix_fallocate failed)"},
    {R"(unable to (?:allocate shared memory|write to file </torch_|resize file </torch_))"},
    {R"(Unexpected bus error encountered in worker|DataLoader worker.*signal: Bus error)"},
    {R"((?:/dev/shm|shm_open|SemLock).*No space left|No space left.*/dev/shm)"},
    {R"((?:code =|exitcode ?:|exit code) +(?:-7|135)\b|\bSIGBUS\b|Bus error)", kExit, kLikely}}},

  {"gpu-oom",
   "A GPU ran out of memory: the job does not fit, or another process holds some.",
   "Lower the micro-batch or the sequence length, recompute activations, or shard more (ZeRO, "
   "tensor parallelism). `nvidia-smi` shows other users; `megalith plan` lists layouts that fit.",
   {{R"((?:CUDA|HIP) out of memory|OutOfMemoryError: CUDA|CUDA error: out of memory|CUDA_ERROR_OUT_OF_MEMORY)"},
    {R"(cudaErrorMemoryAllocation|CU(?:BLAS|DNN)_STATUS_ALLOC_FAILED|Failed to CUDA (?:calloc|malloc))"},
    {R"(Cuda failure (?:2 )?'out of memory'|Triton Error \[CUDA\]: out of memory)"}}},

  {"host-oom",
   "The node's memory, or the job's limit on it, ran out. The kernel then kills a process with "
   "SIGKILL.",
   "Ask for more (`--mem=0` in Slurm, `--memory` in Docker), offload less, or use fewer ranks or "
   "loader workers on a node. `dmesg -T | grep -i 'killed process'` confirms it.",
   {{R"(Detected \d+ oom.kill event|[Oo]ut of memory: Kill|oom-kill:|\bOOMKilled\b(?:[^"]|$|"[^:]|": ?true)|task.*: Out Of Memory)"},
    {R"(Exceeded (?:job|step) memory limit|running low on memory|DefaultCPUAllocator: (?:can't|not enough))"},
    {R"(\bMemoryError\b|std::bad_alloc|\[Errno 12\] Cannot allocate memory)", kSecondary},
    {R"((?:code =|exitcode ?:|exit code|exit status) +(?:-9|137)\b|\d+ Killed +\S|^Killed\s*$|: Killed\b)"
     R"(|signal 9 \(Killed\)|(?:with signal|killed by) SIGKILL|Signal 9 \(SIGKILL\))", kExit, kLikely,
     {}, {}, nullptr, "and not the kernel"}}},

  {"disk-full",
   "A disk or a quota is full. A checkpoint that was being written is damaged.",
   "Free some space or write elsewhere, and keep fewer checkpoints (`--keep-last N`). `df -h` and "
   "`df -i` show what is left.",
   {{.pattern = R"(No space left on device|Disk quota exceeded)",
     .except = R"(/dev/shm|shared memory|</torch_|shm_open|SemLock|posix_fallocate failed|inotify)"},
    {R"(low on resource: ephemeral-storage|ephemeral local storage usage exceeds)"},
    {R"(PytorchStreamWriter failed writing|inline_container.*unexpected pos \d+ vs)", kSecondary, kLikely}}},

  {"read-only-fs",
   "The job writes to a place that is read-only, often a build or a cache inside the image.",
   "Build ahead of time, or send the output to a folder that can be written (`TORCH_EXTENSIONS_DIR`, "
   "`TRITON_CACHE_DIR`, `HF_HOME`). With pyxis, add `--container-writable`.",
   {{.pattern = R"(Read-only file system)",
     .except = R"([Ii]gnor(?:ed|ing)|Warning\b|WARNING|matplotlib|[Ff]alling back|[Cc]ould not cache|history)"},
    {R"(cannot open output file .*Permission denied)"},
    {R"(\[Errno 13\] Permission denied: .*(?:\.cache|\.triton|torch_extensions))", kSecondary, kLikely}}},

  {"path-not-shared",
   "A file that one node has, such as an index that rank 0 built, is missing on another.",
   "Put the data, its cache (`--data-cache-path`) and the checkpoints on storage that every node "
   "mounts, or copy them to each.",
   {{R"((?:FileNotFoundError|No such file).*(?:(?:doc|sample|shuffle)_idx|(?:document|sample|shuffle|dataset)_index)\.npy)",
     kSecondary},
    {R"((?:FileNotFoundError|No such file).*(?:mp_rank_\d+|zero_pp_rank_\d+|\.distcp|rng_state_\d+))",
     kSecondary, kLikely, {&kSeveralNodes}}}},

  {"memlock-too-low",
   "RDMA cannot pin its buffers, because the limit on locked memory is low inside the job.",
   "Run `ulimit -l unlimited` in the job. Docker: `--ulimit memlock=-1`. Slurm: "
   "`srun --propagate=NONE`, with `LimitMEMLOCK=infinity` for slurmd.",
   {{R"(ibv_(?:reg_\w*mr\w*|create_(?:cq|qp))\b.*Cannot allocate memory)"},
    {R"(Unable to register memory.*(?:-12|Cannot allocate)|RLIMIT_MEMLOCK is \d+|set max locked memory)",
     kSecondary, kLikely}}},

  {"too-few-files",
   "A process reached its limit on open files. Every connection between ranks is one.",
   "Run `ulimit -n 65536` in the job. Docker: `--ulimit nofile=65536`.",
   {{R"(Too many open files|received 0 items of ancdata)"}}},

  // --- Software
  {"dependency-mismatch",
   "Packages or libraries do not fit each other, or differ between nodes.",
   "Pin every package and submodule to versions that are known to work together, rebuild the "
   "extensions against the PyTorch that runs, and keep one copy of each library on the path.",
   {{.pattern = R"(undefined symbol|version .(?:GLIBC|GLIBCXX|CXXABI)_[\d.]+' not found)",
     .weight = kSecondary, .except = R"(Warning|WARNING|NCCL INFO|[Ff]alling back|[Ss]kipping)"},
    {R"(Driver/library version mismatch|unsupported display driver / cuda driver|numpy\.dtype size changed)"
     R"(|cuDNN version incompatibility|compiled with different CUDA (?:major )?versions)", kSecondary},
    {R"(AttributeError: module '[\w.]+' has no attribute|ImportError: cannot import name)"
     R"(|cuDNN Error: .*strides not set|operator \w+::\w+ does not exist|no kernel image is available)"
     R"(|ImportError: lib\S+\.so\S*: cannot open shared|error while loading shared libraries)",
     kSecondary, kLikely}}},

  {"jit-build-failed",
   "Kernels that are compiled at the start did not build: the CUDA toolkit or the compiler does not "
   "fit the GPU or PyTorch.",
   "Install the toolkit that `torch.version.cuda` names, with a compiler that it supports, and set "
   "`CUDA_HOME`; or install the kernels prebuilt (`DS_BUILD_OPS=1`).",
   {{R"(nvcc fatal|unsupported GNU version|CUDAMismatchException|Ninja is required to load)"
     R"(|Error building extension|ninja: build stopped|Making C\+\+ dataset helpers module failed)"
     R"(|Error compiling objects for extension|(?:Error|Exception): CUDA_HOME|Python\.h: No such file)"
     R"(|unable to compile CUDA op|Unable to JIT load)", kSecondary}}},

  {"stale-build-lock",
   "A build that was killed left its lock file, and PyTorch waits for ever for that to go. Recent "
   "versions of `cpp_extension` no longer do.",
   "With no job running, delete the file named `lock` in the build folder: look under "
   "~/.cache/torch_extensions and megatron/fused_kernels/build.",
   {{R"(file_baton\.py(?:", line |:)\d+|\bbaton\.wait\(\)|Waited on lock file)", kSecondary, !kLikely, {}, {&kBuildFailed}},
    {R"(> compiling and loading fused kernels|as PyTorch extensions root)", kSymptom, kLikely, {}, {&kFinished}, &kPastBuild}}},

  {"driver-too-old",
   "The NVIDIA driver is older than the CUDA that the program was built for.",
   "Install a newer driver (525 for CUDA 12, 580 for CUDA 13), or use a build for an older CUDA.",
   {{R"(driver version is insufficient|driver on your system is too old|cudaErrorInsufficientDriver)"
     R"(|unsatisfied condition: cuda>=|PTX was compiled with an unsupported toolchain)"
     R"(|API call is not supported in the installed CUDA driver|forward compatibility was attempted)"}}},

  {"mpi-bootstrap-missing",
   "Communication overlap starts through MPI, and the job was not started by an MPI launcher.",
   "Start it with `srun --mpi=pmix` or `mpirun`, or add `--tp-comm-bootstrap-backend nccl` "
   "(Transformer Engine 1.9 and later). Turning the overlap off works too, and is slower.",
   {{R"(An error occurred in MPI_Init|not built with SLURM's PMI|ompi_mpi_init: ompi_rte_init failed)"},
    {R"(libmpi\.so|createProcessGroupMPI)", kSecondary, !kLikely, {&kCrash, &kUsesMpi}},
    {R"(Distributed package doesn't have MPI built in)", kSecondary, kLikely}}},

  {"misspelt-variable",
   "An environment variable is a letter or two from one that matters, and so has no effect.",
   "Correct its name.", {}},

  {"slow-setting",
   "A variable that is meant for debugging, or as a workaround, is slowing the job down.",
   "Unset it, unless the fault that it hides is still there.",
   {{R"(NCCL_(?:P2P|SHM)_DISABLE set by environment to 1)", kQuiet}}},

  // --- The job's own settings
  {"bad-parallel-config",
   "The ranks, layers, heads or batch do not divide as the layout needs.",
   "Make the world size a multiple of tensor x pipeline, and the global batch a multiple of the "
   "micro-batch x the data ranks. `megalith plan` takes the same flags and names the nearest layout.",
   {{R"((?i:batch|world|parallel|layers|heads|query.groups|[tpde]p.size|gpus).*(?:be|not) (?:evenly )?(?:divisible by|a multiple of))"
     R"(|(?:be|not) (?:evenly )?(?:divisible by|a multiple of).*(?i:batch|world|parallel|[tpde]p.size|gpus))"
     R"(|Error: \d+ is not divisible by \d+|train_batch_size is not equal to|Check batch related parameters)", kSecondary,
     !kLikely, {}, {}, nullptr, R"(Warning|WARNING|INFO)"}}},

  {"duplicate-gpu",
   "Two ranks were given the same GPU, or there are more ranks than GPUs.",
   "Start one rank for each visible GPU, check `CUDA_VISIBLE_DEVICES`, and have each call "
   "`torch.cuda.set_device(LOCAL_RANK)` first.",
   {{R"(Duplicate GPU detected|Multiple Ranks are using the same GPU)"},
    {R"(invalid device ordinal)", kSecondary, kLikely}}},

  {"collective-mismatch",
   "The ranks disagree on which collective comes next: they took different branches, or have "
   "different flags or numbers of batches.",
   "Give every rank the same flags and the same number of batches, and call no collective under "
   "`if rank == 0`. `TORCH_DISTRIBUTED_DEBUG=DETAIL` names the first call that differs.",
   {{R"(Detected mismatch between collectives|DDP expects same model across all ranks)"
     R"(|disagreement (?:on list length )?between rank|op\.preamble\.length <= op\.nbytes)"
     R"(|Message truncated : received \d+ bytes)", kSecondary},
    {R"(collective operation timeout: WorkNCCL)", kSymptom, kLikely, {&kOtherCollectives}, {&kPipelineTimeout}}}},

  {"slow-rank-timeout",
   "One rank did long work alone, and the others gave up waiting for it.",
   "Build indices and tokenise beforehand, with one rank, or raise the deadline "
   "(`--distributed-timeout-minutes`; `ddp_timeout` in transformers).",
   {{R"(building (?:the )?indices on rank 0|Build and save the \w+ indices)", kSecondary, !kLikely, {&kTimeout}, {}, &kPastIndexing},
    {R"(Running tokenizer on|Tokenizing\b|Generating \w+ split|\bMap(?: \(num_proc=\d+\))?: +\d+%)"
     R"(|Downloading shards|Loading checkpoint shards: +\d\d?%)", kSecondary, kLikely, {&kBarrierTimeout}, {}, &kPastIndexing}}},

  {"non-finite-loss",
   "The loss or the gradients became NaN or infinite: the range of fp16, too high a rate, bad data "
   "or a faulty GPU.",
   "Use bf16, lower the rate or lengthen the warm-up, and resume from before the loss rose. If the "
   "same step fails on other nodes too, it is not the hardware.",
   {{R"([Ff]ound (?:NaN|Inf|nan) in|loss scale already at minimum|Minimum loss scale reached)"
     R"(|Unexpected result (?:nan|inf)|[Ll]oss (?:is|became) (?:NaN|nan|inf)|returned nan values)", kSecondary},
    {R"((?i)\bloss['"]?[:= ] ?(?:nan|inf)\b|'loss': 0\.0, 'grad_norm': nan)", kQuiet, !kLikely, {}, {}, &kFiniteLoss,
     R"((?i)\b(?:val\w*|eval|test) loss)"}}},

  // --- Checkpoints
  {"checkpoint-corrupt",
   "A checkpoint's file is damaged, usually because a save or a copy was cut short.",
   "Go back to the checkpoint before it, or copy it again, and check that the disk has room.",
   {{R"(PytorchStreamReader failed|pickle data was truncated|invalid load key|unexpected EOF, expected \d+ more)"
     R"(|[Ee]rror while deserializing header|MetadataIncompleteBuffer|Invalid magic number; corrupt)", kSecondary},
    {R"(EOFError: Ran out of input|BadZipFile)", kSecondary, kLikely}}},

  {"checkpoint-layout-mismatch",
   "The checkpoint was saved with another parallel layout, or another padding of the vocabulary.",
   "Resume with the layout that saved it, or convert it: `megalith convert` joins the shards of any "
   "layout, and DeepSpeed has `ds_to_universal.py`.",
   {{R"(checkpoint being loaded used a DP world size|Global shape mismatch for)"
     R"(|value from checkpoint \(.*\) is not equal to the input|mismatch after resume.*(?:Error|not supported))", kSecondary},
    {R"(size mismatch for \S+: copying)", kSecondary, !kLikely, {}, {}, nullptr, R"(classifier|score\.|\bfc\.|newly initialized)"}}},

  {"checkpoint-not-loaded",
   "The job was meant to start from a checkpoint, and started from random weights.",
   "Check the path and its latest_checkpointed_iteration.txt, and add `--exit-on-missing-checkpoint`. "
   "After `bash -c '...'` the first word becomes $0, so put `_` before the flags.",
   {{R"(will start from random)", kQuiet, !kLikely, {&kOtherFolders}, {&kLoaded}},
    {R"(will start from random)", kQuiet, !kLikely, {&kFineTunes}, {&kLoaded}},
    {R"(will start from random|Unable to find latest file at)", kQuiet, kLikely, {}, {&kSaveIsShown, &kLoaded}},
    {R"(\bload \.{3,} None)", kQuiet, kLikely, {&kLoadWasTyped}, {&kLoaded}},
    {R"(\bload \.{3,} None)", kQuiet, kLikely, {&kFineTunes, &kProgress}, {&kLoaded}}}},

  // --- Meeting, and the network
  {"port-in-use",
   "Another job, or a rank left over from one, listens on the master's port.",
   "Choose another `--master-port`, or end the owner, which `ss -ltnp` shows.",
   {{.pattern = R"(EADDRINUSE|errno: 98\b|Address already in use)", .except = R"([Tt]ensor[Bb]oard|dashboard|[Rr]etrying|\[W[ \d].*socket\.cpp)"}}},

  {"rendezvous-timeout",
   "The nodes did not all meet: the master's address is wrong or blocked, or a node never started.",
   "Check that every node started, with the same master address, port and node count, and that the "
   "address is not loopback. From another node, `nc -z HOST PORT` tests the firewall.",
   {{R"(client socket has (?:timed out|failed to connect to any)|Rendezvous(?:Connection|Timeout)Error)"
     R"(|Timed out (?:after \d+ seconds waiting for clients|initializing process group)|connect\(\) timed out)",
     kSymptom, !kLikely, {}, {&kProgress}}}},

  {"wrong-interface",
   "NCCL or Gloo chose a network interface by which the nodes cannot reach each other, such as a "
   "container's bridge.",
   "Name the real one on every node: `export NCCL_SOCKET_IFNAME=eth0 GLOO_SOCKET_IFNAME=eth0`. "
   "`ip route get MASTER_IP` shows which it is.",
   {{R"(no socket interface found|Unable to find (?:address|interface) for)"},
    {R"(NCCL WARN.*(?:[Cc]onnect to \S+ (?:failed|returned)|socketPollConnect|No route to host))", kSecondary, !kLikely, {&kBridgeInUse}},
    {R"([Cc]onnect(?: to)? \[?(?:172\.(?:1[7-9]|2\d|3[01])\.0\.1|192\.168\.122\.1|127\.0\.1\.1|169\.254\.\S+|fe80::\S+)[<\]])"
     R"(|(?:socket\w*Connect|[Cc]onnect to).*(?:No route to host|Network is unreachable))", kSecondary, kLikely, {}, {&kProgress}},
    {R"(Gloo connectFullMesh failed)", kSymptom, kLikely},
    {R"(NET/Socket : Using .*\b(?:br-|veth|virbr))", kSymptom, kLikely, {&kGivenUp}, {&kProgress, &kOneNode}}}},

  {"transport-fallback",
   "The nodes have RDMA hardware, and the job sends its data through TCP sockets, many times slower. "
   "Devices, a library or the plugin are missing from the container.",
   "Pass in every device (Docker: `--device /dev/infiniband`; Kubernetes: request all of the node's "
   "`vpc.amazonaws.com/efa`), install libibverbs or aws-ofi-nccl, and set `NCCL_NET` so that NCCL "
   "stops where it would fall back.",
   {{R"(Wrong number of NICs|Unexpected number of remote rails)", kQuiet},
    {R"(aws-ofi-nccl initialization failed|NET/OFI.*(?:No eligible providers|Only EFA provider is supported))",
     kQuiet, !kLikely, {&kSockets}, {&kOneNode}},
    {R"(Failed to open libibverbs|NET/IB : Unable to open device|NCCL_IB_DISABLE set by environment to 1)",
     kQuiet, kLikely, {&kSockets, &kSeveralNodes}},
    {R"(Failed to open libibverbs|NET/IB : Unable to open device|NCCL_IB_DISABLE set by environment to 1)",
     kQuiet, kLikely, {&kSockets, &kSeveralHosts}},
    {R"(Using network Socket)", kQuiet, kLikely, {&kRdma}},
    {R"(Failed to initialize any NET plugin|Error: network \w+ not found)", kSecondary}}},

  {"gdr-disabled",
   "RDMA traffic is copied through host memory, because GPUDirect is off.",
   "Run `sudo modprobe nvidia_peermem` on each host, or use the open kernel driver, which has "
   "DMA-BUF. NCCL must be newer than 2.22.3.",
   {{R"(GDR disabled on GDR-supported)", kQuiet},
    {R"(GPU Direct RDMA Disabled for HCA)", kQuiet, !kLikely, {}, {&kGpuDirect, &kOneNode, &kSockets}},
    {R"(via NET/(?:IB\w*|AWS Libfabric|Libfabric)/\d+)", kQuiet, kLikely, {}, {&kGpuDirect}}}},

  {"fabric-error",
   "Data between nodes did not get through. At the start that is routing, the RoCE GID index or "
   "EFA's security group; later, a bad link or a peer that died first.",
   "Look for an earlier error in the peer's log. Then check `ibstat`, try `NCCL_IB_GID_INDEX=3` on "
   "RoCE, and let EFA's security group pass all traffic to itself. `megalith bench collectives "
   "--pairs` tests each pair of hosts.",
   {{R"(Got (?:NCCL )?completion.*(?:error 12|status=12|RETRY_EXC_ERR|vendor err 129)|NET/OFI.*completed with error)"
     R"(|ibv_modify_qp failed|async (?:fatal |error )?event.*(?:port error|catastrophic))", kSymptom}}},

  // --- GPUs
  {"gpu-hardware-fault",
   "A GPU's memory, link or board is failing.",
   "Drain the node, reset the GPU (`sudo nvidia-smi --gpu-reset`) or have it replaced, and resume "
   "elsewhere. `dmesg | grep Xid` has the details.",
   {{R"([Uu]ncorrectable (?:ECC|NVLink) error|ECC_UNCORRECTABLE|cudaErrorECCUncorrectable|fallen off the bus)"
     R"(|GPU is lost|Unable to determine the device handle|Xid \([^)]*\): (?:48|6[24]|74|79|9[45]|119|120|140)\b)"},
    {R"(over nvlink or a hardware error)", kSecondary, kLikely}}},

  {"fabric-manager-down",
   "This machine has NVSwitches, and their fabric manager is not running or was restarted without a "
   "reset of the GPUs.",
   "On the host: `sudo systemctl restart nvidia-fabricmanager`, whose version must be the driver's. "
   "If it ran before, reset the GPUs first or reboot.",
   {{R"(system not yet initialized|cudaErrorSystemNotReady|CUDA_ERROR_SYSTEM_NOT_READY|[Ee]rror 802\b)"},
    {R"(nvls\.cc:\d+.*Cuda failure (?:1 |401 )?'(?:invalid argument|the operation cannot)|Failed to bind NVLink SHARP)",
     kSecondary, kLikely}}},

  {"p2p-broken",
   "Transfers between the GPUs of a node never arrive, because PCIe ACS or the IOMMU diverts them.",
   "Boot with `iommu=pt` and turn ACS off in the BIOS. `NCCL_P2P_DISABLE=1` confirms the cause, at a "
   "cost in speed.",
   {{R"(IO_PAGE_FAULT|DMAR: \[DMA (?:Read|Write))", kSecondary, kLikely},
    {R"(collective operation timeout: WorkNCCL\(SeqNum=1,)", kSymptom, kLikely, {&kPeerToPeer},
     {&kNotOnlyPcie, &kProgress, &kOtherCollectives}}}},

  {"external-signal",
   "Something outside the job ended it: the scheduler, a closed terminal or a person.",
   "For a time limit, save beforehand (`#SBATCH --signal TERM@300`) and resume. For a terminal, use "
   "tmux or `setsid`: torchrun ends on SIGHUP even under nohup.",
   {{R"(DUE TO (?:TIME LIMIT|PREEMPTION|JOB REQUEUE)|TERM_RUNLIMIT|job killed: walltime|Reason: +Evicted)"
     R"(|Received (?:Signals\.)?(?:1|2|15|SIG\w+) death signal|SignalException: Process \d+ got signal)"
     R"(|Main process received SIG|stopped by SIG\w+ to rank|\*\*\* JOB \d+ ON \S+ CANCELLED AT \S+ \*\*\*)", kStop}}},
  };
}
// clang-format on

}  // namespace

std::span<const Cause> catalogue() {
  static const std::vector<Cause> causes = make_catalogue();
  return causes;
}

const Cause& cause_named(std::string_view id) {
  const auto found = std::ranges::find(catalogue(), id, &Cause::id);
  MEGALITH_CHECK(found != catalogue().end());
  return *found;
}

}  // namespace megalith
