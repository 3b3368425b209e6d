/* The library that the native scenes call from Python. */
#include <cuda.h>
#include <cuda_runtime_api.h>
#include <stdbool.h>
#include <stdlib.h>

struct pinned_buffer {
    void *pixels;
};

void decode_frame(void *rgb, int rgb_bytes, bool leaks)
{
    CUdeviceptr decoded;
    CUdeviceptr converted;

    cudaSetDevice(0);
    cuMemAlloc(&decoded, rgb_bytes / 2);
    cuMemAlloc(&converted, rgb_bytes);
    cudaMemcpy(rgb, (void *)converted, rgb_bytes, cudaMemcpyDeviceToHost);
    cuMemFree(converted);
    if (!leaks)
        cuMemFree(decoded);
}

void *new_image(int bytes) { return calloc(bytes, 1); }
void free_image(void *image) { free(image); }

void detect(void *image, int bytes)
{
    static void *input;

    if (!input)
        cudaMalloc(&input, bytes);
    cudaMemcpy(input, image, bytes, cudaMemcpyHostToDevice);
}

struct pinned_buffer *new_pinned_buffer(int bytes)
{
    struct pinned_buffer *buffer = malloc(sizeof *buffer);

    cudaMallocHost(&buffer->pixels, bytes);
    return buffer;
}

void destroy_pinned_buffer(struct pinned_buffer *buffer, bool leaks)
{
    if (!leaks)
        cudaFreeHost(buffer->pixels);
    free(buffer);
}
