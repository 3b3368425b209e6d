"""Writes the sentences that are stored with an incident: its `summary`, its `action`, and `why` in its details."""

import time

from watchdogd import NAME
from watchdogd.base.units import format_duration, format_size
from watchdogd.evidence import facts
from watchdogd.evidence.facts import Reason, Result
from watchdogd.evidence.incidents import Incident
from watchdogd.evidence.leaks import Site

# More names than these would bury the rest of an alert.
_MOST_JOBS = 3
_MOST_PROCESSES = 4
_REASONS = {
    Reason.DRY_RUN: "this is a dry run",
    Reason.PAUSED: "actions are paused",
    Reason.STOPPING_IS_OFF: "stopping is switched off",
    Reason.REAPING_IS_OFF: "reaping is switched off",
    Reason.HOLDS_NO_GPU: "it holds no GPU",
    Reason.PROTECTED: "it is protected",
    Reason.OUT_OF_SCOPE: "it is outside --only-under",
    Reason.HOST_HAS_ROOM: "the host has room",
    Reason.CALL_HAS_GONE: "the call no longer waits",
}
_RESULTS = {
    Result.RECORDED: "",
    Result.REFUSED: "The call was refused with CUDA_ERROR_OUT_OF_MEMORY.",
    Result.FAILED: "The call failed with CUDA_ERROR_OUT_OF_MEMORY.",
    Result.BACKED_OFF: "The call got CUDA_ERROR_OUT_OF_MEMORY, and the program backed off and ran on.",
    Result.ESCAPED: "It may have gone ahead, because it had already left the probe.",
    Result.NOTHING_STOPPED: "Nothing has been stopped.",
    Result.LEFT_ALONE: "It is left alone.",
    Result.TERMINATING: "It is being terminated.",
}
_TRIGGERS = {"request": "on request", "signal": "after a signal", "all": "of every GPU process"}
_PARTS_OF_RAM = {
    "tmpfs": "tmpfs and shared memory",
    "huge_pages": "huge pages",
    "driver_pool": "the driver's pool",
    "kernel": "the kernel",
}


def record_cause(incident: Incident, cause: facts.Cause) -> None:
    """Put a cause into the record, as data and in words."""
    incident.summary = summary(cause)
    incident.details |= cause.details()
    if why := _why(cause):
        incident.details["why"] = why


def record_leak(incident: Incident, site: Site) -> None:
    """Make the site that leaks the record's line."""
    incident.name_leak(site.line, site.growth_bytes_per_s)
    incident.details |= {"leak_memory": site.memory, "leak_pid": site.pid, "leak_bound": site.bound}


def record_outcome(incident: Incident, outcome: facts.Outcome) -> None:
    """Put an outcome into the record, as data and in words."""
    incident.action = action(outcome)
    if isinstance(outcome, facts.Fact):
        incident.details |= outcome.details()
    if outcome is Result.BACKED_OFF:
        incident.details["backed_off"] = True
    else:
        incident.details.pop("backed_off", None)  # it may have run out again since
    if isinstance(outcome, facts.WouldHave | facts.UnsafeForMps):
        incident.details["only_reported"] = True
    else:
        incident.details.pop("only_reported", None)  # a later try may have ended it
    if isinstance(outcome, facts.Paused):
        incident.details.pop("paused_s", None)  # an earlier pause has ended, but this one has not


def summary(cause: facts.Cause) -> str:
    """Tell a cause in sentences that stand alone."""
    match cause:
        case facts.Allocation():
            held = format_size(cause.held_bytes)
            asked = f"{cause.who}, holding {held}, asked for {_request(cause)}, and {_shortfall(cause.shortfall)}."
            return _join(asked, *_remarks_on(cause))
        case facts.GaveWay():
            return _gave_way(cause.who, cause)
        case facts.GaveUp():
            return _gave_up(cause)
        case facts.TouchedPastLimit():
            return _touched(cause.who, cause)
        case facts.Growing():
            return _growing(_in_job(cause.who, cause.job), cause)
        case facts.Unexplained():
            return _unexplained(cause.shortage)
        case facts.Blamed():
            return _blamed(cause)
        case facts.Killed():
            return _killed(cause)
        case facts.Orphaned():
            return _orphaned(cause)
        case facts.Idle():
            return _idle(cause.job, cause)
        case facts.Snapshot():
            held = format_size(cause.gpu_bytes)
            return f"Snapshot {_TRIGGERS[cause.trigger]}: {cause.who} holds {held} of GPU memory."
        case facts.LastDump():
            if cause.reset_is_near:
                return f"Last dump of {cause.who}, since the hardware watchdog is about to reset the host."
            return f"Last dump of {cause.who}, since the host is stalling."
        case facts.LeakWatch():
            return _join(f"Leak watch of {cause.who}.", cause.verdict)
        case facts.UncleanEnd():
            return _unclean_end(cause)


def _why(cause: facts.Cause) -> str:
    """Tell a cause below a headline that has named the process. Return "" where the summary serves as well."""
    match cause:
        case facts.Allocation():
            shortfall = f"{_shortfall(cause.shortfall)}."
            asked = f"The process holds {format_size(cause.held_bytes)} and asked for {_request(cause)}."
            return _join(shortfall, asked, *_remarks_on(cause))
        case facts.GaveWay():
            return _gave_way("The job", cause)
        case facts.TouchedPastLimit():
            return _touched("The process", cause)
        case facts.Growing() if not cause.job:
            return _growing("The process", cause)
        case facts.Orphaned() if cause.is_certain:
            return _join(f"{cause.reason}.", f"The process holds {_orphans_memory(cause)}.", *_orphans_end(cause))
        case facts.Idle():
            return _idle("Its job", cause)
    return ""


def action(outcome: facts.Outcome) -> str:
    """Tell what the daemon did."""
    match outcome:
        case Result():
            return _RESULTS[outcome]
        case facts.WouldHave():
            return f"It would have been {outcome.action}, but {_REASONS[outcome.reason]}."
        case facts.WentAhead(reason=Reason.PROTECTED):
            return "It goes ahead, because the process is protected."
        case facts.WentAhead():
            return f"It goes ahead, because {_REASONS[outcome.reason]}."
        case facts.NotStopped():
            return f"It is not stopped, because {_REASONS[outcome.reason]}."
        case facts.Thawed():
            why = f"{format_size(outcome.available_bytes)} became available"
            if outcome.reason:
                why = _REASONS[outcome.reason]
            return f"It was frozen for a moment and runs on, because {why}."
        case facts.NotKilled():
            start = "It was asked to end, but is" if outcome.was_signalled else "It is"
            return f"{start} not killed, because {_REASONS[outcome.reason]}."
        case facts.Ended():
            return _ended(outcome)
        case facts.Unkillable():
            names = ", ".join(outcome.labels[:_MOST_PROCESSES])
            return (
                f"{names} is unkillable: still there {outcome.waited_s:g} s after SIGKILL. "
                f"Its kernel stack is in {outcome.stack_file}, and nobody else is stopped in its place."
            )
        case facts.UnsafeForMps():
            return (
                "It is left running, since a signal could break other MPS clients. "
                f"The next try is in {format_duration(outcome.retry_in_s)}."
            )
        case facts.StacksKept():
            return f"The stacks of {', '.join(outcome.labels)} are kept." if outcome.labels else ""
        case facts.Paused():
            return _paused(outcome)
        case facts.PauseEnded():
            available = format_size(outcome.available_bytes)
            return f"Jobs were paused for {format_duration(outcome.paused_s)}, and let go with {available} available."
        case facts.Superseded():
            return f"Incident {outcome.incident_id} tells what followed."


def _join(*sentences: str) -> str:
    return " ".join(filter(None, sentences))


def _in_job(who: str, job: str) -> str:
    return f"{who} in job {job}" if job else who


def _request(allocation: facts.Allocation) -> str:
    text = format_size(allocation.size_bytes)
    if not allocation.size_is_exact:
        text = f"at least {text}"
    if allocation.size_bytes != allocation.call_bytes:
        text += f" in pieces of {format_size(allocation.call_bytes)}"
    return text


def _shortfall(shortfall: facts.HostFull | facts.OverLimit | facts.DriverFull) -> str:
    if isinstance(shortfall, facts.DriverFull):
        if not shortfall.gpu:
            return "the driver had no memory for it"
        if shortfall.gpu_is_a_guess:
            return f"the driver had no memory for it, probably on GPU {shortfall.gpu.index}"
        return f"the driver had no memory for it on GPU {shortfall.gpu.index}"
    left = format_size(shortfall.left_bytes)
    if isinstance(shortfall, facts.OverLimit):
        return f"{shortfall.title} has {left} left of its {format_size(shortfall.limit_bytes)} limit"
    text = f"the host has {left} to give above its {format_size(shortfall.reserve_bytes)} reserve"
    if shortfall.kept_for:
        kept = [f"{format_size(size)} for {name}" for name, size in shortfall.kept_for.items()]
        text += f" and what is guaranteed ({', '.join(kept[:_MOST_JOBS])})"
    if shortfall.cma_bytes:
        text += f" ({format_size(shortfall.cma_bytes)} of MemAvailable is CMA, which the GPU cannot use)"
    if shortfall.unevicted_bytes:
        more = format_size(shortfall.unevicted_bytes)
        text += f" (another {more} in ZFS's ARC or for swap could not, or may not, be had)"
    return text


def _remarks_on(allocation: facts.Allocation) -> list[str]:
    remarks = _unheld(allocation.unheld)
    if allocation.obstacle:
        remarks.append(f"The call cannot be refused, because {allocation.obstacle}.")
    return remarks


def _unheld(unheld: facts.UnheldRam | facts.UnheldOnGpu | None) -> list[str]:
    sentences = []
    if isinstance(unheld, facts.UnheldOnGpu):
        size = format_size(unheld.size_bytes)
        sentences.append(f"{size} of GPU {unheld.gpu} is in use by no process that can be seen.")
        if unheld.dead_pids:
            pids = ", ".join(map(str, unheld.dead_pids))
            sentences.append(f"The driver lists PID {pids}, dead or of another PID namespace.")
    elif unheld:
        parts = unheld.parts
        places = [f"{format_size(parts[name])} in {_PARTS_OF_RAM[name]}" for name in parts if name in _PARTS_OF_RAM]
        if places:
            sentences.append(f"RAM that no GPU job holds: {', '.join(places)}.")
        files = [f"{name} ({format_size(size)})" for name, size in unheld.largest_files.items()]
        if files:
            sentences.append(f"The largest there: {', '.join(files)}.")
        if "unexplained" in parts:
            # Not said to be nobody's: it may be a job's that neither the probes nor NVML can see.
            sentences.append(f"A driver has {format_size(parts['unexplained'])} of RAM that is counted for no process.")
    return sentences


def _gave_way(subject: str, cause: facts.GaveWay) -> str:
    rank = f"within the guarantee of {cause.guarantee}" if cause.guarantee else f"and has {cause.to_level} priority"
    return (
        f"{cause.to} needs {format_size(cause.needed_bytes)} {rank}. "
        f"{subject} holds {format_size(cause.held_bytes)}, and has {cause.level} priority."
    )


def _gave_up(cause: facts.GaveUp) -> str:
    waited = f"{cause.program} waited {format_duration(cause.waited_s)} for {format_size(cause.needed_bytes)}"
    if cause.short_bytes:
        return f"{waited}, and was still {format_size(cause.short_bytes)} short."
    return f"{waited}, behind other jobs."


def _touched(subject: str, cause: facts.TouchedPastLimit) -> str:
    return (
        f"{subject} has touched {format_size(cause.touched_bytes)} of managed memory, which takes "
        f"{cause.limit_title} to {format_size(cause.used_bytes)}, past its {format_size(cause.limit_bytes)} limit."
    )


def _growing(subject: str, cause: facts.Growing) -> str:
    return _join(_growth(subject, cause), _wall(cause), *_unheld(cause.unheld))


def _growth(subject: str, cause: facts.Growing) -> str:
    rate = f"{format_size(cause.bytes_per_s)}/s"
    if cause.is_a_guess:
        return (
            f"{subject} may be touching managed memory: RAM that no figure explains is growing by {rate}, "
            "while the job works and has managed memory left to touch."
        )
    own = format_size(cause.held_bytes)
    whole = format_size(cause.job_bytes)
    text = f"{subject} holds {own}"
    if cause.in_gpu_memory:
        text += " of GPU memory"
    if whole != own:
        text += f". Its job holds {whole}"
    text += f" and is growing by {rate}"
    if cause.gpu:
        text += f" on GPU {cause.gpu.index}"
    return f"{text}."


def _wall(cause: facts.Growing) -> str:
    free = format_size(cause.free_bytes)
    when = f"in about {format_duration(cause.seconds_left)}" if cause.seconds_left else "already"
    if cause.gpu:
        return f"{free} is free there, so it is full {when}."
    if cause.limit:
        return f"It is at a limit {when}: {_shortfall(cause.limit)}."
    return f"{free} is available, so the host is at its reserve {when}."


def _state_of_host(shortage: facts.Shortage) -> str:
    if shortage.stalled:
        return f"The host is stalling in reclaim with {format_size(shortage.available_bytes)} available"
    return f"The host is down to {format_size(shortage.available_bytes)} available"


def _unexplained(shortage: facts.Shortage) -> str:
    sentences = [f"{_state_of_host(shortage)}, and no one job explains it.", *_unheld(shortage.unheld)]
    sentences.append(f"The last fall was of {format_size(shortage.fall_bytes)}.")
    for job in shortage.candidates[:_MOST_JOBS]:
        if grown_bytes := job.recent_bytes or job.grown_bytes:
            sentences.append(f"{job.label} grew by {format_size(grown_bytes)}.")
    return _join(*sentences)


def _blamed(blamed: facts.Blamed) -> str:
    cause = blamed.cause
    victim = _in_job(blamed.who, blamed.job)
    sentences = [f"{_state_of_host(blamed.shortage)}."]
    if blamed.grounds == "guess":
        sentences.append(
            f"{victim} may be the cause. That is a guess: neither figures nor pauses show whose the memory is, but "
            "this job was at work and has managed memory that a GPU kernel could be filling."
        )
    elif blamed.grounds == "untried":
        sentences.append(
            f"{cause.label if blamed.is_outranked else victim} may be the cause. That is a guess: no figure shows "
            "whose the memory is, the fall stopped while it was paused, and room or time ran out for a full test."
        )
    elif blamed.grounds == "crowded":
        needing = cause.label if blamed.is_outranked else victim
        sentences.append(f"The likeliest cause may not be ended, and {needing} needs more than is left.")
    elif blamed.is_for_a_load:
        sentences.append(
            f"{cause.label if blamed.is_outranked else victim} took the room: it has loaded "
            f"{format_size(cause.past_peak_bytes)} within the last {format_duration(cause.past_peak_s)}. "
            "That need not be a leak."
        )
    else:
        role = "the cause" if blamed.grounds == "clear" else "the likeliest cause"
        sentences.append(f"{cause.label if blamed.is_outranked else victim} is {role}: {_proof(cause)}.")
    if blamed.is_outranked:
        rank = "is within its guarantee" if cause.standing == "guaranteed" else f"has {cause.standing} priority"
        sentences.append(f"That job {rank}, so {victim}, which ranks lower, goes in its place.")
    if blamed.grounds in ("time_is_up", "crowded", "untried"):
        sentences.append(f"Jobs were paused for {format_duration(blamed.waited_s)}, and could wait no longer.")
    takers = [job for job in blamed.shortage.candidates if job.grown_bytes and job.job != cause.job]
    sentences += [f"{job.label} took the last of the room." for job in takers[:_MOST_JOBS]]
    sentences += _unheld(blamed.shortage.unheld)
    if blamed.fell_while_frozen:
        sentences.append("Memory kept falling while it was frozen.")
    return _join(*sentences)


def _proof(cause: facts.Candidate) -> str:
    if cause.found_by_pausing:
        return "no figure shows its growth, but memory fell while it ran, and not while it was paused"
    if not cause.past_peak_bytes:
        return f"the job took the last {format_size(cause.grown_bytes)}, and holds {format_size(cause.host_bytes)}"
    grown = f"{format_size(cause.past_peak_bytes)} in {format_duration(cause.past_peak_s)}"
    proof = f"the job grew past its earlier peak by {grown}, to {format_size(cause.host_bytes)}"
    return f"{proof}, until it was refused" if cause.was_refused else proof


def _paused(outcome: facts.Paused) -> str:
    names = list(outcome.labels.values())
    if len(names) > _MOST_PROCESSES:
        names[_MOST_PROCESSES:] = [f"{len(names) - _MOST_PROCESSES} more"]
    return (
        f"Paused until the cause is clear, memory comes back or root runs `{NAME} resume`: {', '.join(names)}. "
        f"After {format_duration(outcome.longest_s)}, the likeliest cause is ended."
    )


def _killed(cause: facts.Killed) -> str:
    killer = f"{cause.killer} (PID {cause.killer_pid})" if cause.killer_pid else cause.killer
    return (
        f"{cause.who}, holding {format_size(cause.gpu_bytes)} of GPU memory and {format_size(cause.own_bytes)} of "
        f"its own, was killed by {killer} with {cause.signal}. {format_size(cause.available_bytes)} was available."
    )


def _orphaned(orphan: facts.Orphaned) -> str:
    memory = _orphans_memory(orphan)
    if not orphan.is_certain:
        return f"{orphan.who} holds {memory} and may be an orphan: {orphan.reason}."
    return _join(f"{orphan.who} is an orphan that holds {memory}: {orphan.reason}.", *_orphans_end(orphan))


def _orphans_memory(orphan: facts.Orphaned) -> str:
    if not orphan.held_bytes:
        return "the GPU open"
    text = f"{format_size(orphan.held_bytes)} of GPU memory"
    if orphan.children_bytes:
        text += f" ({format_size(orphan.children_bytes)} of it in its children)"
    return text


def _orphans_end(orphan: facts.Orphaned) -> list[str]:
    if orphan.memory_is_needed:
        sentences = ["The host needs the memory."]
    else:
        sentences = [f"It has had {format_duration(orphan.waited_s)} to leave."]
    if orphan.mps_problems:
        sentences.append(f"{'; '.join(orphan.mps_problems[:_MOST_PROCESSES])}.")
    return sentences


def _idle(subject: str, cause: facts.Idle) -> str:
    held = f"{format_size(cause.gpu_bytes)} of GPU memory"
    if cause.cache_bytes:
        held += f" ({format_size(cause.cache_bytes)} of it only torch's cache)"
    return (
        f"{subject} holds {held} and has been idle for "
        f"{format_duration(cause.idle_s)}. It started {format_duration(cause.age_s)} ago."
    )


def _unclean_end(cause: facts.UncleanEnd) -> str:
    ending = "The hardware watchdog reset the host." if cause.by_watchdog else "The host did not shut down cleanly."
    moment = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(cause.last_record_time))
    sentences = [ending, f"The last record is from {moment}.", cause.diagnosis]
    if cause.stack_age_s:
        sentences.append(f"Its last stack is from {format_duration(cause.stack_age_s)} before the end.")
    return _join(*sentences)


def _ended(outcome: facts.Ended) -> str:
    if not outcome.pids:
        return "It had already ended."
    count = "1 process" if len(outcome.pids) == 1 else f"{len(outcome.pids)} processes"
    if outcome.other_ranks:
        ranks = "1 other rank" if outcome.other_ranks == 1 else f"{outcome.other_ranks} other ranks"
        count += f", with {ranks} of the same run among them,"
    ended = f"{count} ended on {outcome.last_signal} in {format_duration(outcome.took_s)}"
    ram = format_size(outcome.ram_bytes)
    if not outcome.gpu_held_bytes:
        return f"{ended}, and {ram} came back."
    if outcome.gpu_bytes is None:
        held = format_size(outcome.gpu_held_bytes)
        return f"{ended}, and {ram} of RAM came back. NVML does not say whether the {held} of GPU memory did."
    return f"{ended}, and {format_size(outcome.gpu_bytes)} of GPU memory and {ram} of RAM came back."
