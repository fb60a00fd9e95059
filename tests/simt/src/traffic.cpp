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
  uintptr_t sector;
  Buffer* buffer;
};

struct Instruction {
  bool write = false;
  bool pending = false;
  std::vector<Touch> lanes[kWarp];
};

struct WarpAccess {
  uintptr_t sectors[kWarp];
  int count;

  bool has(uintptr_t sector) const {
    return std::find(sectors, sectors + count, sector) != sectors + count;
  }
};

std::unordered_map<const void*, Instruction> instructions;
std::vector<Instruction*> pending;

void count(Instruction& instruction) {
  static std::vector<WarpAccess> accesses;
  size_t most = 0;
  for (const auto& lane : instruction.lanes) most = std::max(most, lane.size());
  accesses.resize(most);
  for (WarpAccess& access : accesses) access.count = 0;

  // A lane with fewer accesses sat some out. It is placed after the others, and may skip as many
  // turns as it missed to join the lanes that share its sector.
  for (const bool complete : {true, false}) {
    for (const auto& lane : instruction.lanes) {
      if ((lane.size() == most) != complete) continue;
      size_t turn = 0, missed = most - lane.size();
      for (const Touch& touch : lane) {
        size_t skip = 0;
        while (skip <= missed && !accesses[turn + skip].has(touch.sector)) ++skip;
        if (skip <= missed) {
          turn += skip;
          missed -= skip;
        } else {
          accesses[turn].sectors[accesses[turn].count++] = touch.sector;
          (instruction.write ? touch.buffer->bytes_written : touch.buffer->bytes_read) +=
              kSectorBytes * machine.traffic_scale;
        }
        ++turn;
      }
    }
  }
  for (auto& lane : instruction.lanes) lane.clear();
  instruction.pending = false;
}

}  // namespace

void record_access(const void* address_of_instruction, Buffer& buffer, int lane, uintptr_t address,
                   bool write) {
  Instruction& instruction = instructions[address_of_instruction];
  if (!instruction.pending) pending.push_back(&instruction);
  instruction.pending = true;
  instruction.write = write;
  instruction.lanes[lane].push_back({address / kSectorBytes, &buffer});
}

void count_warp_accesses() {
  for (Instruction* instruction : pending) count(*instruction);
  pending.clear();
}

}  // namespace simt
