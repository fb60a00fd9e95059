// What the torch-free backends need from torch. The bindings implement it, once per call.
#pragma once

#include <cstdint>
#include <functional>

namespace fastnorm {

class Runtime {
 public:
  // Uninitialized memory on the call's device that lives until the work of the call is done.
  template <class T>
  T* workspace(int64_t count) {
    return static_cast<T*>(allocate(count * static_cast<int64_t>(sizeof(T))));
  }

  // CUDA: the device is current, and all work goes to this stream.
  virtual int device() const = 0;
  virtual void* stream() const = 0;

  // CPU: calls `body` with each of 0 to `workers - 1` on torch's thread pool.
  virtual int threads() const = 0;
  virtual void parallel(int64_t workers, const std::function<void(int64_t)>& body) const = 0;

 protected:
  ~Runtime() = default;
  virtual void* allocate(int64_t bytes) = 0;
};

}  // namespace fastnorm
