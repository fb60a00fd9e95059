// Counts global memory traffic as a GPU's load and store units see it: whole 32-byte sectors per
// warp access. Caches are not modelled.
//
// Lanes run one after another, so their accesses are collected per instruction and put together
// afterwards: the lanes' first accesses are one warp access, their second the next, and so on.
#include <algorithm>
#include <unordered_map>

#include "machine.h"

namespace simt {
namespace {

constexpr int kSectorBytes = 32;

struct Touch {
  uintptr_t address;
  Buffer* buffer;
};

struct Instruction {
  bool write = false;
  bool pending = false;
  std::vector<Touch> lanes[kWarp];
};

std::unordered_map<const void*, Instruction> instructions;
std::vector<Instruction*> pending;

void count(Instruction& instruction) {
  auto& lanes = instruction.lanes;
  size_t left = 0, most = 0, next[kWarp] = {};
  for (const auto& lane : lanes) {
    left += lane.size();
    most = std::max(most, lane.size());
  }
  const bool in_step = std::all_of(
      lanes, lanes + kWarp, [&](const auto& lane) { return lane.empty() || lane.size() == most; });

  while (left > 0) {
    // If some lanes sat turns out, nothing says which. A lane is then taken to sit this one out if
    // it is already past where another lane goes next.
    uintptr_t horizon = UINTPTR_MAX;
    for (int i = 0; i < kWarp && !in_step; ++i) {
      if (next[i] + 1 >= lanes[i].size()) continue;
      const uintptr_t after = lanes[i][next[i] + 1].address;
      if (after > lanes[i][next[i]].address) horizon = std::min(horizon, after);
    }
    uintptr_t sectors[kWarp], *end = sectors;
    for (int i = 0; i < kWarp; ++i) {
      if (next[i] == lanes[i].size() || lanes[i][next[i]].address >= horizon) continue;
      const Touch& touch = lanes[i][next[i]++];
      --left;
      if (std::find(sectors, end, touch.address / kSectorBytes) != end) continue;
      *end++ = touch.address / kSectorBytes;
      (instruction.write ? touch.buffer->bytes_written : touch.buffer->bytes_read) +=
          kSectorBytes * machine.traffic_scale;
    }
  }
  for (auto& lane : lanes) lane.clear();
  instruction.pending = false;
}

}  // namespace

void record_access(const void* address_of_instruction, Buffer& buffer, int lane, uintptr_t address,
                   bool write) {
  Instruction& instruction = instructions[address_of_instruction];
  if (!instruction.pending) pending.push_back(&instruction);
  instruction.pending = true;
  instruction.write = write;
  instruction.lanes[lane].push_back({address, &buffer});
}

void count_warp_accesses() {
  for (Instruction* instruction : pending) count(*instruction);
  pending.clear();
}

}  // namespace simt
