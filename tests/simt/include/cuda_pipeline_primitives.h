// Asynchronous copies. A copy arrives only when its thread waits for it, the latest that it may.
#pragma once

#include <cstddef>

void __pipeline_memcpy_async(void* shared, const void* global, size_t bytes);
void __pipeline_commit();
void __pipeline_wait_prior(size_t newest_batches);
