//! The checks of what the kernel offers, and of the limits that it sets.

use bytesize::ByteSize;
use embarcadero_io::IoBackend;
use embarcadero_io::socket_ring::SocketUring;
use embarcadero_shm::RegionBackingKind;
use embarcadero_storage::journal::UringWriteBackend;

use super::finding::DoctorFindingSeverity::{Fail, Note, Warn};
use super::finding::{DoctorFinding, ok};
use super::server::DoctorTargetServer;

/// The clock sources that a program reads without a system call.
const FAST_CLOCKS: [&str; 4] = [
    "tsc",
    "kvm-clock",
    "hyperv_clocksource_tsc_page",
    "arch_sys_counter",
];

pub fn clock_source(server: &DoctorTargetServer) -> DoctorFinding {
    match server
        .host
        .text("sys/devices/system/clocksource/clocksource0/current_clocksource")
    {
        Some(source) if FAST_CLOCKS.contains(&&*source) => ok(source),
        Some(source) => Note.found(
            format!("with {source:?}, each step of the sequencer makes a system call for the time"),
            "boot with clocksource=tsc, unless `dmesg` reports that the TSC is unstable",
        ),
        None => ok("the kernel does not report its clock source"),
    }
}

pub fn io_uring(server: &DoctorTargetServer) -> DoctorFinding {
    let refusal = UringWriteBackend::new()
        .map(drop)
        .and_then(|()| SocketUring::new(1).map(drop))
        .err();
    let fix = "use Linux 6.1 or later, set kernel.io_uring_disabled=0, and allow io_uring in a \
               container's seccomp profile";
    match (server.settings.io_backend, refusal) {
        (Some(IoBackend::Poll), _) => Note.found(
            "io.backend turns io_uring off, which slows bulk writes",
            "set io.backend=auto",
        ),
        (Some(IoBackend::Uring), Some(why)) => Fail.found(
            format!("io.backend requires io_uring, which the kernel refuses: {why}"),
            fix,
        ),
        (None, Some(why)) => Note.found(
            format!("plain system calls are used, since the kernel refuses io_uring: {why}"),
            fix,
        ),
        (_, None) => ok("io_uring works for this process"),
    }
}

pub fn open_files(server: &DoctorTargetServer) -> DoctorFinding {
    // A reader's connection takes two descriptors. The server raises its own soft limit.
    let wanted = 2 * u64::from(server.settings.sizes().connections) + 128;
    match server.limit("Max open files").hard {
        Some(hard) if hard < wanted => Note.found(
            format!("the limit of {hard} may be reached before broker.max_connections"),
            format!("raise `ulimit -Hn`, or LimitNOFILE, to {wanted}"),
        ),
        _ => ok(format!("the limit allows {wanted} open files")),
    }
}

pub fn locked_memory(server: &DoctorTargetServer) -> DoctorFinding {
    let size = server.region().map_or(0, |region| region.size);
    let locked_kib = server
        .host
        .number(format!("{}/status", server.proc_dir), "VmLck:");
    let is_locked = locked_kib.is_some_and(|locked| locked >= size >> 10);
    let swap = server
        .host
        .number("proc/meminfo", "SwapTotal:")
        .unwrap_or(0);
    if !server.is_on(RegionBackingKind::Tmpfs) || swap == 0 || is_locked {
        return ok("the region cannot be swapped out");
    }
    if !server.is_dedicated() {
        return Note.found(
            "the region can be swapped out",
            "use huge pages, or profile=dedicated, which locks the region in memory",
        );
    }
    match server.limit("Max locked memory").soft {
        Some(soft) if soft < size => Warn.found(
            format!(
                "the region can be swapped out, since only {} may be locked",
                ByteSize(soft)
            ),
            "sudo tune.sh apply memlock --user USER, or set LimitMEMLOCK",
        ),
        _ => ok("the limit on locked memory has room for the region"),
    }
}

pub fn address_space(server: &DoctorTargetServer) -> DoctorFinding {
    let Some(limit) = server.settings.process.address_space else {
        return ok("the address space is not limited");
    };
    if server.status.is_some() {
        return ok("the server has reserved what its tables need");
    }
    match server.settings.require_address_space_for_new_region() {
        Ok(()) => ok(format!("the server fits the limit of {}", ByteSize(limit))),
        Err(error) => error.into(),
    }
}

pub fn table_sizes(server: &DoctorTargetServer) -> DoctorFinding {
    let sizes = server.settings.sizes();
    if !server.settings.has_reduced_sizes() {
        return ok(sizes.to_string());
    }
    Note.found(
        format!("the process's memory or address space allows only {sizes}"),
        "allow the process 14 GiB of each, or set the table size that you need",
    )
}
