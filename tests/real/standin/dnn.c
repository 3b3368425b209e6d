/* The cuDNN calls without which XLA compiles nothing. It has no convolutions. */
#include <stddef.h>

enum property { MAJOR, MINOR, PATCH };

int cudnnCreate(void **handle)
{
    static char context[4096];
    *handle = context;
    return 0;
}

int cudnnDestroy(void *handle) { return 0; }
int cudnnSetStream(void *handle, void *stream) { return 0; }
size_t cudnnGetVersion(void) { return 92400; }

int cudnnGetProperty(enum property property, int *value)
{
    *value = (int[]){[MAJOR] = 9, [MINOR] = 24, [PATCH] = 0}[property];
    return 0;
}
