/* The interface of the kernel module that stands in for the driver in the test guest. */
#pragma once
#include <linux/ioctl.h>

#define GPUSIM_NAME "gpusim"
/* Makes the open file hold this many bytes, passed by value. On ENOMEM nothing has changed. */
#define GPUSIM_RESIZE _IO('G', 1)
