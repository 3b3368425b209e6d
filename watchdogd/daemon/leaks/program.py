"""What a watch learns of a process's program before it gives up root: its Python, and where its probes go."""

from dataclasses import dataclass, replace

from watchdogd.daemon.incidents.collect.native import OpenImage
from watchdogd.daemon.leaks.layer_rules import Layer
from watchdogd.daemon.leaks.points import FILES, points_in
from watchdogd.daemon.leaks.probes import ProbedFile
from watchdogd.daemon.leaks.python import Interpreter, Unsupported, find_interpreter
from watchdogd.host.sensors.image import Image

_MAX_COPIES = 2  # of each library


@dataclass(frozen=True)
class Program:
    image: Image
    interpreter: Interpreter | None
    libraries: dict[Layer, list[ProbedFile]]
    notes: list[str]

    def in_fork(self, memory_fd: int) -> "Program":
        """Return the same program in a fork, which has everything at the same addresses."""
        image = self.image.in_fork(memory_fd)
        interpreter = self.interpreter.in_fork(image) if self.interpreter else None
        return replace(self, image=image, interpreter=interpreter)

    def is_rewritten(self, layer: Layer) -> bool:
        """Tell whether the process has patched a function that this allocator's probes go on, as UCX does mmap().

        The kernel would put its breakpoint there all the same, and run the file's instruction in its place.
        """
        for library in self.libraries[layer]:
            for point in library.points:
                if not point.is_intact(self.image.read(library.base + point.entry, len(point.code))):
                    return True
        return False


def read_program(image: OpenImage, has_return_probes: bool) -> Program:
    notes = []
    interpreter = None
    try:
        interpreter = find_interpreter(image)
    except Unsupported as reason:
        notes.append(str(reason))

    libraries: dict[Layer, list[ProbedFile]] = {layer: [] for layer in Layer}
    for layer, pattern in FILES.items():
        for code in image.files(pattern)[:_MAX_COPIES]:
            try:
                with image.opened(code) as fd:
                    points = points_in(fd, layer)
            except (OSError, ValueError) as error:
                notes.append(f"{code.path} is not followed: {error}.")
                continue
            if any(point.needs_return_probe for point in points) and not has_return_probes:
                notes.append("Calls to CUDA and malloc are not followed: on this kernel that could crash the job.")
            elif points:
                libraries[layer].append(ProbedFile(fd, code.start - code.offset, points))
    return Program(image, interpreter, libraries, notes)
