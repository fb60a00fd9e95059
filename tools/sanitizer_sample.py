"""What compute-sanitizer watches: the self-check, with one allocation per tensor.

Inside the caching allocator's large blocks, an access past a tensor's end would go unnoticed.
"""

import os
import sys

os.environ["PYTORCH_NO_CUDA_MEMORY_CACHING"] = "1"

import torch

from fastnorm._selfcheck import check

if __name__ == "__main__":
    sys.exit(0 if check(torch.device(sys.argv[1])) else 1)
