// Buffers, and the checks on every access to them.
#include "runtime.h"

namespace emu {
namespace {

// Each buffer sits in the middle of a wide slot, so a stray address still names its buffer.
constexpr size_t kSlots = 48, kSlotBytes = size_t(1) << 29, kThreadgroupBytes = 32768;
constexpr int kThreadgroupSpace = 3, kArgument = -1;

struct History {
  Moment write, read;
};

struct Buffer {
  char name[48];
  size_t size;
  History* bytes;  // null for an input
  int variable;    // which threadgroup variable, or kArgument
};

char* arena;
Buffer buffers[kSlots];
size_t addresses[kSlots];
size_t buffer_count, threadgroup_bytes;

// A write that races with another is harmless if both store the same value.
struct {
  const char* address;
  const char* name;
  int size, line;
  char before[32];
} contested;

bool ordered(const Moment& earlier, const Moment& later) {
  if (earlier.group == 0) return true;
  if (earlier.group != later.group) return false;
  return earlier.thread == later.thread || earlier.group_barriers != later.group_barriers ||
         (earlier.simd == later.simd && earlier.simd_barriers != later.simd_barriers);
}

struct Target {
  const Buffer& buffer;
  long offset;
};

Target locate(const char* address, int size, int align, int line, const char* verb) {
  const size_t slot = size_t(address - arena) / kSlotBytes;
  if (slot >= buffer_count) emu_fail(line, "%s far out of bounds", verb);
  const Buffer& buffer = buffers[slot];
  const long offset = long(size_t(address) - addresses[slot]);
  if (offset < 0 || size_t(offset + size) > buffer.size) {
    emu_fail(line, "%s out of bounds: byte %ld of %s, which has %zu", verb, offset, buffer.name,
             buffer.size);
  }
  if (offset & (align - 1)) emu_fail(line, "misaligned %s of %s", verb, buffer.name);
  return {buffer, offset};
}

Moment now_in(int space) { return now(space == kThreadgroupSpace ? kThreadgroup : kDevice); }

}  // namespace

const size_t* buffer_addresses() { return addresses; }

void forget_threadgroup_memory() {
  for (size_t slot = 0; slot < buffer_count; slot++) {
    const Buffer& buffer = buffers[slot];
    if (buffer.variable == kArgument) continue;
    __builtin_memset(buffer.bytes, 0, buffer.size * sizeof(History));
  }
}

extern "C" {

void emu_reset() {
  if (!arena) arena = reserve(kSlots * kSlotBytes);
  while (buffer_count) free(buffers[--buffer_count].bytes);
  threadgroup_bytes = 0;
  contested.address = nullptr;
}

size_t emu_add_buffer(const char* name, size_t size, bool writable) {
  const size_t slot = buffer_count++;
  Buffer& buffer = buffers[slot];
  snprintf(buffer.name, sizeof buffer.name, "%s", name);
  buffer.size = size;
  buffer.bytes = writable ? static_cast<History*>(calloc(size + 1, sizeof(History))) : nullptr;
  buffer.variable = kArgument;
  return addresses[slot] = size_t(arena) + slot * kSlotBytes + kSlotBytes / 2;
}

size_t emu_threadgroup_variable(int id, const char* name, size_t size) {
  for (size_t slot = 0; slot < buffer_count; slot++) {
    if (buffers[slot].variable == id) return addresses[slot];
  }
  threadgroup_bytes += size;
  if (threadgroup_bytes > kThreadgroupBytes) emu_fail(0, "more than 32 KiB of threadgroup memory");
  if (buffer_count == kSlots) emu_fail(0, "too many threadgroup variables to emulate");
  const size_t address = emu_add_buffer(name, size, true);
  buffers[buffer_count - 1].variable = id;
  return address;
}

void emu_read(const char* address, int size, int align, int space, int line) {
  const auto [buffer, offset] = locate(address, size, align, line, "read");
  if (!buffer.bytes) return;
  const Moment moment = now_in(space);
  for (int i = 0; i < size; i++) {
    History& byte = buffer.bytes[offset + i];
    if (!byte.write.group) emu_fail(line, "race, or read of %s before any write", buffer.name);
    if (!ordered(byte.write, moment)) emu_fail(line, "race: read of %s after a write", buffer.name);
    if (ordered(byte.read, moment)) {
      byte.read = moment;
    } else {
      byte.read.thread = kSeveral;
      if (byte.read.simd != moment.simd) byte.read.simd = kSeveral;
      byte.read.simd_barriers = moment.simd_barriers;
    }
  }
}

void emu_write(const char* address, int size, int align, int space, int line) {
  const auto [buffer, offset] = locate(address, size, align, line, "write");
  if (!buffer.bytes) emu_fail(line, "write to the input %s", buffer.name);
  const Moment moment = now_in(space);
  for (int i = 0; i < size; i++) {
    History& byte = buffer.bytes[offset + i];
    if (!ordered(byte.read, moment)) emu_fail(line, "race: write of %s after a read", buffer.name);
    if (!ordered(byte.write, moment)) {
      contested = {address, buffer.name, size, line, {}};
      __builtin_memcpy(contested.before, address, size);
    }
    byte = {moment, {}};
  }
}

void emu_wrote() {
  if (contested.address && __builtin_memcmp(contested.before, contested.address, contested.size)) {
    emu_fail(contested.line, "race: two threads write different values to %s", contested.name);
  }
  contested.address = nullptr;
}

long emu_first_unwritten(int slot) {
  for (size_t i = 0; i < buffers[slot].size; i++) {
    if (!buffers[slot].bytes[i].write.group) return long(i);
  }
  return -1;
}

// Clang calls this for each conversion to bfloat. It rounds to the nearest, and ties to even.
__bf16 __truncsfbf2(float x) {
  const uint bits = __builtin_bit_cast(uint, x);
  const uint rounded = x != x ? bits | 0x400000 : bits + 0x7FFF + (bits >> 16 & 1);
  return __builtin_bit_cast(__bf16, static_cast<unsigned short>(rounded >> 16));
}

void __ubsan_handle_out_of_bounds_minimal() { emu_fail(0, "array index out of bounds"); }
void __ubsan_handle_divrem_overflow_minimal() { emu_fail(0, "integer division by zero"); }
void __ubsan_handle_add_overflow_minimal() { emu_fail(0, "signed overflow"); }
void __ubsan_handle_sub_overflow_minimal() { emu_fail(0, "signed overflow"); }
void __ubsan_handle_mul_overflow_minimal() { emu_fail(0, "signed overflow"); }
void __ubsan_handle_negate_overflow_minimal() { emu_fail(0, "signed overflow"); }

}  // extern "C"
}  // namespace emu
