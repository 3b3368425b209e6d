"""The self-test's worker: for each line in, a size to allocate or `free`, it prints CUDA's result."""

import sys

from watchdogd.demo.cuda import Cuda, CudaError


def main() -> None:
    cuda = Cuda()
    cuda.init()
    print(0, flush=True)
    blocks: list[int] = []
    for line in sys.stdin:
        try:
            if line.strip() == "free":
                cuda.free(blocks.pop())
            else:
                blocks.append(cuda.alloc(int(line)))
            print(0, flush=True)
        except CudaError as error:
            print(error.code, flush=True)


if __name__ == "__main__":
    main()
