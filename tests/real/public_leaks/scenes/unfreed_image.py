"""Detect objects in each frame with a C library."""

import ctypes

from pace import play, wait_for_gpu

IMAGE_BYTES = 416 * 416 * 3


def scene(leaks):
    vision = ctypes.CDLL("libvision.so")
    vision.new_image.restype = ctypes.c_void_p
    while True:
        frame = b"\x80" * IMAGE_BYTES
        image = ctypes.c_void_p(vision.new_image(IMAGE_BYTES))  # true line
        ctypes.memmove(image, frame, IMAGE_BYTES)
        vision.detect(image, IMAGE_BYTES)
        if not leaks:
            vision.free_image(image)
        wait_for_gpu(0.1)


play(scene)
