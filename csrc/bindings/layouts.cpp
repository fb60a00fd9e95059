#include "bindings/layouts.h"

namespace fastnorm::bindings {

bool has_strides(const Tensor& tensor, Sizes strides) {
  const Sizes sizes = tensor.sizes(), actual = tensor.strides();
  for (size_t i = 0; i < sizes.size(); ++i) {
    if (sizes[i] != 1 && actual[i] != strides[i]) return false;
  }
  return true;
}

std::vector<int64_t> contiguous_strides(Sizes sizes) {
  std::vector<int64_t> strides(sizes.size());
  uint64_t stride = 1;  // unsigned: the other sizes of an empty tensor may overflow
  for (size_t i = sizes.size(); i-- > 0;) {
    strides[i] = static_cast<int64_t>(stride);
    stride *= std::max<int64_t>(sizes[i], 1);
  }
  return strides;
}

static std::vector<int64_t> channels_last_strides(Sizes sizes) {
  std::vector<int64_t> moved(sizes.begin(), sizes.end());
  std::rotate(moved.begin() + 1, moved.begin() + 2, moved.end());
  std::vector<int64_t> strides = contiguous_strides(moved);
  std::rotate(strides.begin() + 1, strides.end() - 1, strides.end());
  return strides;
}

bool channels_innermost(const Tensor& x) {
  const Sizes sizes = x.sizes(), strides = x.strides();
  if (sizes[1] == 1 || strides[1] == 0) return false;
  for (size_t i = 2; i < sizes.size(); ++i) {
    if (sizes[i] != 1 && strides[i] <= strides[1]) return false;
  }
  return true;
}

std::vector<int64_t> dense_channel_strides(const Tensor& x) {
  auto dense =
      channels_innermost(x) ? channels_last_strides(x.sizes()) : contiguous_strides(x.sizes());
  if (has_strides(x, dense)) dense.assign(x.strides().begin(), x.strides().end());
  return dense;
}

}  // namespace fastnorm::bindings
