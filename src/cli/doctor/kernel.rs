//! The checks of what the kernel offers, and of the limits that it sets.

use bytesize::ByteSize;
use embarcadero_io::IoBackend;
use embarcadero_io::socket_ring::SocketRing;
use embarcadero_shm::BackingKind;
use embarcadero_storage::journal::UringWriteBackend;

use super::FindingSeverity::{Fail, Note, Warn};
use super::host::leading_number;
use super::{CheckedServer, DoctorFinding, ok};

/// The clock sources that a program reads without a system call.
const FAST_CLOCKS: [&str; 4] = [
    "tsc",
    "kvm-clock",
    "hyperv_clocksource_tsc_page",
    "arch_sys_counter",
];

impl CheckedServer {
    /// The soft and the hard limit of a resource. `None` means unlimited.
    fn limits(&self, name: &str) -> [Option<u64>; 2] {
        let line = self
            .host
            .field(format!("{}/limits", self.proc_dir), name)
            .unwrap_or_default();
        let mut values = line.split_whitespace().map(leading_number);
        [(); 2].map(|()| values.next().flatten())
    }
}

pub fn clock_source(patient: &CheckedServer) -> DoctorFinding {
    match patient
        .host
        .text("sys/devices/system/clocksource/clocksource0/current_clocksource")
    {
        Some(source) if FAST_CLOCKS.contains(&&*source) => ok(source),
        Some(source) => Note.found(
            format!("with {source:?}, each step of the sequencer makes a system call for the time"),
            "boot with clocksource=tsc, if `dmesg` does not call that unstable",
        ),
        None => ok("the kernel does not say"),
    }
}

pub fn io_uring(patient: &CheckedServer) -> DoctorFinding {
    let refusal = UringWriteBackend::new()
        .map(drop)
        .and_then(|()| SocketRing::new(1).map(drop))
        .err();
    let fix = "use Linux 6.1 or later, set kernel.io_uring_disabled=0, and allow io_uring in a container's seccomp profile";
    match (patient.settings.backend, refusal) {
        (Some(IoBackend::Poll), _) => Note.found(
            "io.backend turns it off, which slows bulk writes",
            "set io.backend=auto",
        ),
        (Some(IoBackend::Uring), Some(why)) => Fail.found(
            format!("io.backend demands it, and it is refused: {why}"),
            fix,
        ),
        (None, Some(why)) => Note.found(
            format!("plain system calls are used, since it is refused: {why}"),
            fix,
        ),
        (_, None) => ok("it works for this process"),
    }
}

pub fn open_files(patient: &CheckedServer) -> DoctorFinding {
    // A reader's connection takes two descriptors. The server raises its own soft limit.
    let wanted = 2 * u64::from(patient.settings.sizes().connections) + 128;
    match patient.limits("Max open files") {
        [_, Some(hard)] if hard < wanted => Note.found(
            format!("the limit of {hard} may be reached before broker.max_connections"),
            format!("raise `ulimit -Hn`, or LimitNOFILE, to {wanted}"),
        ),
        _ => ok(format!("the limit allows {wanted}")),
    }
}

pub fn locked_memory(patient: &CheckedServer) -> DoctorFinding {
    let size = patient.region_location().map_or(0, |place| place.size);
    let is_locked = patient
        .host
        .field(format!("{}/status", patient.proc_dir), "VmLck:")
        .and_then(|it| leading_number(&it))
        >= Some(size >> 10);
    let has_swap = patient
        .host
        .field("proc/meminfo", "SwapTotal:")
        .and_then(|it| leading_number(&it))
        > Some(0);
    match patient.limits("Max locked memory") {
        _ if !(patient.is_on(BackingKind::Tmpfs) && has_swap) || is_locked => {
            ok("the region cannot be swapped out")
        }
        _ if !patient.is_dedicated() => Note.found(
            "the region can be swapped out",
            "use huge pages, or profile=dedicated, which locks it",
        ),
        [Some(soft), _] if soft < size => Warn.found(
            format!(
                "the region can be swapped out, since only {} may be locked",
                ByteSize(soft)
            ),
            "sudo tune.sh apply memlock --user USER, or set LimitMEMLOCK",
        ),
        _ => ok("the limit has room for the region"),
    }
}

pub fn address_space(patient: &CheckedServer) -> DoctorFinding {
    let Some(limit) = patient.settings.process.address_space else {
        return ok("it is not limited");
    };
    if patient.status.is_some() {
        return ok("the server has reserved what its tables need");
    }
    match patient.settings.require_address_space_for_new_region() {
        Ok(()) => ok(format!("the server fits the limit of {}", ByteSize(limit))),
        Err(error) => error.into(),
    }
}

pub fn table_sizes(patient: &CheckedServer) -> DoctorFinding {
    let sizes = patient.settings.sizes();
    if !patient.settings.has_reduced_sizes() {
        return ok(sizes.to_string());
    }
    Note.found(
        format!("the process's memory or address space allows only {sizes}"),
        "allow it 14 GiB of each, or set the size that you need",
    )
}
