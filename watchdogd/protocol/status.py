"""The daemon's answer to `status`, which is also what `status --json` prints."""

from typing import TypedDict


class Identity(TypedDict):
    """Who a process is, and where it runs."""

    name: str  # the kernel's name for it, as in `ps`
    title: str  # a name for people, such as the script and its container
    public_title: str  # what other users get as `title`
    command: str | None  # with secrets masked, and None for other users
    notebook: str | None
    user: str
    unit: str | None
    container: str | None  # the id
    container_name: str | None
    slurm_job: str | None
    pod: str | None
    cgroup: str | None


class GpuShare(TypedDict):
    """What a process or a job holds on one GPU."""

    index: int
    bytes: int


class ProcessStatus(Identity):
    """A process that uses a GPU or has armed the shim."""

    pid: int
    uid: int
    job: int  # the PID of its job's root
    gpu_bytes: int
    kinds: dict[str, int]  # GPU bytes by kind of allocation: device, pinned, managed and so on
    in_flight_bytes: int  # asked for by calls that have not returned
    managed_resident_bytes: int  # managed memory that has been touched
    managed_measured_bytes: int  # the part of that which is measured rather than estimated
    nvml_bytes: int | None
    devices: tuple[str, ...]
    gpus: list[GpuShare]
    anonymous_bytes: int
    shared_bytes: int
    host_bytes: int  # all the RAM that it takes, including GPU memory that lies in RAM
    growth_bytes_per_s: int
    age_s: int
    idle_s: int | None  # of its whole job
    calls: dict[str, int]  # counts of its calls to the driver
    exact: bool  # false if the ledger has lost one of its updates
    protected: bool
    shim: bool  # whether its shim is connected
    torch: dict[str, int] | None  # `tensors_bytes`, `cache_bytes` and `outside_bytes`, from the shim


class MemberStatus(TypedDict):
    """One process of a job, whether or not it uses a GPU."""

    pid: int
    name: str
    title: str
    gpu_bytes: int
    host_bytes: int


class JobStatus(MemberStatus):
    """A job. `pid`, `uid` and `user` are those of its root, and the sizes are sums."""

    public_title: str
    uid: int
    user: str
    gpus: list[GpuShare]
    growth_bytes_per_s: int
    seconds_to_exhaustion: float | None  # until its growth takes the host to the reserve
    age_s: int
    idle_s: int | None  # 0 while it works, and None until measured or with no GPU
    members: list[MemberStatus]


class UserStatus(TypedDict):
    uid: int
    user: str
    jobs: int
    gpu_bytes: int
    host_bytes: int


class HostStatus(TypedDict):
    memory_model: str  # unified or discrete
    total_bytes: int
    available_bytes: int
    cma_free_bytes: int  # free in the CMA area, which the GPU cannot use, and so not counted as available
    arc_bytes: int  # what ZFS's cache could give back, also not counted as available
    swap_free_bytes: int
    swap_room_bytes: int  # what could really go to swap
    driver_accounting: str | None  # where the driver's memory shows in a process's RSS: none, shared or anonymous
    warn_bytes: int  # with less available, the daemon warns
    reserve_bytes: int  # an allocation that would leave less is refused
    floor_bytes: int  # with less available, a growing job is stopped
    stall_share: float | None  # PSI's "full" share of the last 10 s
    breakdown: dict[str, int]  # all of RAM, by what holds it


class DeviceStatus(TypedDict):
    index: int
    uuid: str
    name: str
    total_bytes: int | None
    used_bytes: int | None
    seconds_to_exhaustion: float | None  # until `growing_job` fills this GPU
    growing_job: int | None  # the PID of that job's root


class NvmlStatus(TypedDict):
    available: bool
    stale: bool  # NVML has not answered lately
    age_s: float | None  # of its latest answer
    driver: str | None  # the version
    devices: list[DeviceStatus]


class ProbesStatus(TypedDict):
    loader: str | None
    libraries: list[str]  # the copies of libcuda that are probed
    lost: int  # updates that a full map dropped


class LimitUse(TypedDict):
    name: str
    limit_bytes: int
    used_bytes: int


class LimitStatus(LimitUse):
    title: str  # like `name`, but with a user's name in place of the id


class GuaranteeStatus(TypedDict):
    name: str  # its selector, such as "unit vllm.service"
    size_bytes: int
    used_bytes: int  # by the jobs that it matches, which may have more than its size


class WaiterStatus(TypedDict):
    """An `exec --need` that waits for room."""

    pid: int
    uid: int
    program: str
    size_bytes: int
    short_bytes: int  # 0 if it waits only for its turn
    waited_s: int


class RoomStatus(TypedDict):
    """How much the client that asked could allocate now."""

    uid: int
    bytes: int
    free_bytes: int  # before any limit, and after others' guarantees
    limit: str | None  # the name of the limit that sets `bytes`
    limits: list[LimitUse]  # all that apply to the client
    process_limit_bytes: int | None
    others_guarantees_bytes: int  # the size of all guarantees but the client's own


class GateStatus(TypedDict):
    armed: bool
    method: str | None  # how a call is made to fail: registers or ptrace
    headroom_bytes: int | None  # what may still be allocated before the reserve
    held: int  # calls since the start, as are the next two
    refused: int
    recovered: int  # refused calls whose retry got the memory
    limits: list[LimitStatus]
    guarantees: list[GuaranteeStatus]


class RecorderStatus(TypedDict):
    enabled: bool
    danger: bool  # whether it records at the fast rate
    synced_time: float | None  # when the history last reached the disk
    temperature_c: float | None
    watchdog: dict[str, object] | None  # the hardware watchdog
    dump_deadline_s: float


class Status(TypedDict):
    version: str
    pid: int
    time: float
    started: int  # Unix time
    dry_run: bool
    paused: bool
    resumes_in_s: float | None
    paused_jobs: list[int]  # the jobs that wait for the cause of a shortage to become clear
    recorder: RecorderStatus
    host: HostStatus
    processes: list[ProcessStatus]
    jobs: list[JobStatus]
    users: list[UserStatus]
    waiting: list[WaiterStatus]  # in the order of the queue
    nvml: NvmlStatus
    probes: ProbesStatus
    gate: GateStatus
    helpers: dict[str, int | None]  # the PID of each helper process
    orphans: int
    incident_counts: dict[str, int]  # by kind, since the start
    dry_run_counts: dict[str, int]  # those that were only reported
    missing: dict[str, str]  # for each feature that does not work, why not and the remedy
    room: RoomStatus | None  # for the client that asked, and None while a discrete GPU's memory is unknown
