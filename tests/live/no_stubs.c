/* With no_stubs.S, a libcuda of another shape. What it does not define comes from NVIDIA's, which it links to. */
#define _GNU_SOURCE
#include <dlfcn.h>

/* NVIDIA's would give its own allocators. */
int cuGetProcAddress(const char *name, void **function, int version, unsigned long flags)
{
    __typeof__(cuGetProcAddress) *nvidias = dlsym(RTLD_NEXT, "cuGetProcAddress");
    int result = nvidias(name, function, version, flags);
    Dl_info found;
    if (!result && dladdr(*function, &found) && found.dli_sname)
        *function = dlsym(RTLD_DEFAULT, found.dli_sname);
    return result;
}
