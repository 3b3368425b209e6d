"""Render each picture into a pinned buffer of a C library."""

import ctypes

from pace import play, wait_for_gpu

PICTURE_BYTES = 800 * 600 * 4


def scene(leaks):
    vision = ctypes.CDLL("libvision.so")
    vision.new_pinned_buffer.restype = ctypes.c_void_p
    while True:
        buffer = ctypes.c_void_p(vision.new_pinned_buffer(PICTURE_BYTES))  # true line
        wait_for_gpu(0.4)
        vision.destroy_pinned_buffer(buffer, leaks)


play(scene)
