// Reads a size from each line: cudaMalloc that much, or for 0 cudaFree the last block. Prints each result.
#include <cstdio>
#include <cuda_runtime.h>

int main()
{
	void *block = nullptr;
	size_t size;

	setvbuf(stdout, nullptr, _IOLBF, 0);
	while (scanf("%zu", &size) == 1)
		printf("%d\n", size ? cudaMalloc(&block, size) : cudaFree(block));
}
