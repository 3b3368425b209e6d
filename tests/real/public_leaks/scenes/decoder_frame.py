"""Decode a video stream with a C library."""

import ctypes

from pace import play, wait_for_gpu

FRAME_BYTES = 640 * 360 * 3


def scene(leaks):
    vision = ctypes.CDLL("libvision.so")
    while True:
        frame = ctypes.create_string_buffer(FRAME_BYTES)
        vision.decode_frame(frame, FRAME_BYTES, leaks)  # true line
        wait_for_gpu(1 / 15)


play(scene)
