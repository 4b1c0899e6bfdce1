#include "backend/amx_emulation.h"

#ifdef __x86_64__
#include <ucontext.h>

#include <csignal>
#include <cstdlib>
#include <cstring>

#include "tensor/dtype.h"

namespace emulation {
namespace {

// Only whole tiles are emulated: 16 rows of 64 bytes.
union Tile {
  float singles[16][16];
  uint16_t halves[16][32];
};
thread_local Tile tiles[8];
thread_local bool configured = false;

void require(bool holds) {
  if (!holds) std::abort();
}

// An instruction with a three-byte VEX prefix.
struct Instruction {
  int prefix, opcode;
  int reg, rm, vvvv;                // Tile numbers.
  int64_t address = 0, stride = 0;  // Of a memory operand, where the index gives the stride.
  int64_t length = 5;
};

Instruction decode(const greg_t* registers) {
  constexpr int kNumbered[] = {REG_RAX, REG_RCX, REG_RDX, REG_RBX, REG_RSP, REG_RBP,
                               REG_RSI, REG_RDI, REG_R8,  REG_R9,  REG_R10, REG_R11,
                               REG_R12, REG_R13, REG_R14, REG_R15};
  const auto* code = reinterpret_cast<const uint8_t*>(registers[REG_RIP]);
  require(code[0] == 0xC4 && (code[1] & 31) == 2);
  Instruction x{code[2] & 3, code[3], code[4] >> 3 & 7, code[4] & 7, ~code[2] >> 3 & 15};
  const int mod = code[4] >> 6;
  if (mod == 3) return x;

  int base = x.rm;
  if (x.rm == 4) {
    const int sib = code[x.length++], index = (sib >> 3 & 7) + (code[1] & 0x40 ? 0 : 8);
    base = sib & 7;
    if (index != 4) x.stride = registers[kNumbered[index]] << (sib >> 6);
  }
  const bool relative = mod == 0 && x.rm == 5;
  int32_t displacement = 0;
  if (mod == 1) displacement = int8_t(code[x.length++]);  // NOLINT(bugprone-signed-char-misuse)
  if (mod == 2 || relative) {
    std::memcpy(&displacement, code + x.length, 4);
    x.length += 4;
  }
  x.address = displacement + (relative ? registers[REG_RIP] + x.length
                                       : registers[kNumbered[base + (code[1] & 0x20 ? 0 : 8)]]);
  return x;
}

void configure(const uint8_t* shapes) {
  require(shapes[0] == 1);
  for (int i = 0; i < 8; ++i) require(shapes[16 + 2 * i] == 64 && shapes[48 + i] == 16);
  std::memset(tiles, 0, sizeof tiles);
  configured = true;
}

void add_products(Tile& c, const Tile& a, const Tile& b) {
  for (int m = 0; m < 16; ++m) {
    for (int k = 0; k < 32; ++k) {
      const float left = megalith::from_bf16(a.halves[m][k]);
      for (int n = 0; n < 16; ++n) {
        c.singles[m][n] += left * megalith::from_bf16(b.halves[k / 2][2 * n + k % 2]);
      }
    }
  }
}

void on_illegal_instruction(int, siginfo_t*, void* context) {
  constexpr int kF3 = 2, kF2 = 3;
  greg_t* registers = static_cast<ucontext_t*>(context)->uc_mcontext.gregs;
  const Instruction x = decode(registers);
  const auto row = [&](int i) { return reinterpret_cast<uint8_t*>(x.address + i * x.stride); };
  registers[REG_RIP] += x.length;

  if (x.opcode == 0x49 && x.prefix == 0 && x.address) return configure(row(0));  // LDTILECFG
  require(configured);
  if (x.opcode == 0x49 && x.prefix == 0) {  // TILERELEASE
    configured = false;
  } else if (x.opcode == 0x49 && x.prefix == kF2) {  // TILEZERO
    tiles[x.reg] = {};
  } else if (x.opcode == 0x4B && x.prefix == kF2) {  // TILELOADD
    for (int i = 0; i < 16; ++i) std::memcpy(tiles[x.reg].singles[i], row(i), 64);
  } else if (x.opcode == 0x4B && x.prefix == kF3) {  // TILESTORED
    for (int i = 0; i < 16; ++i) std::memcpy(row(i), tiles[x.reg].singles[i], 64);
  } else {  // TDPBF16PS
    require(x.opcode == 0x5C && x.prefix == kF3);
    add_products(tiles[x.reg], tiles[x.rm], tiles[x.vvvv]);
  }
}

}  // namespace

void trap_amx_instructions() {
  struct sigaction action {};
  action.sa_sigaction = on_illegal_instruction;
  action.sa_flags = SA_SIGINFO;
  sigaction(SIGILL, &action, nullptr);
}

}  // namespace emulation
#else
void emulation::trap_amx_instructions() {}
#endif
