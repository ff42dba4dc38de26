// An allocator for torch's CPU tensors that counts their bytes, on every thread, at next to no cost.
#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/alloc_cpu.h>

#include <atomic>

namespace {

constexpr size_t kHeader = 64;  // holds the block's size, and keeps torch's alignment
std::atomic<int64_t> live{0}, peak{0};

void release(void* data) {
  if (!data) return;
  char* block = static_cast<char*>(data) - kHeader;
  live -= *reinterpret_cast<int64_t*>(block);
  c10::free_cpu(block);
}

struct CountingAllocator final : c10::Allocator {
  c10::DataPtr allocate(size_t size) override {
    char* data = nullptr;
    if (size) {
      char* block = static_cast<char*>(c10::alloc_cpu(size + kHeader));
      *reinterpret_cast<int64_t*>(block) = size;
      data = block + kHeader;
      int64_t now = live += size, highest = peak;
      while (now > highest && !peak.compare_exchange_weak(highest, now)) {
      }
    }
    return {data, data, &release, c10::Device(c10::DeviceType::CPU)};
  }
  c10::DeleterFnPtr raw_deleter() const override { return &release; }
  void copy_data(void* to, const void* from, size_t size) const override { default_copy_data(to, from, size); }
};

}  // namespace

extern "C" {
void install() { c10::SetCPUAllocator(new CountingAllocator, /*priority=*/1); }
int64_t live_bytes() { return live; }
int64_t take_peak() { return peak.exchange(live); }
}
