//! The checks of the cores on which the sequencer runs.

use super::finding::DoctorFindingSeverity::{Note, Warn};
use super::finding::{DoctorFinding, ok};
use super::server::DoctorTargetServer;

pub fn cpuset(server: &DoctorTargetServer) -> DoctorFinding {
    let topology = match server.topology() {
        Ok(topology) => topology,
        Err(error) => return error.into(),
    };
    let allowed = server.allowed_cores();
    let pinned = server.pinned_cores();
    let severity = if server.is_dedicated() { Warn } else { Note };
    if let Some(quota) = server.settings.process.cpu_quota
        && quota < allowed.len() as f64
    {
        return severity.found(
            format!(
                "the cgroup's quota covers {quota:.1} of its {} cores, and the server is paused \
                 when it uses more",
                allowed.len()
            ),
            "limit the server with a cpuset (--cpuset-cpus, AllowedCPUs), and not with a quota",
        );
    }
    if allowed.iter().all(|core| pinned.contains(core)) {
        return severity.found(
            format!(
                "the sequencer takes all of the cores {allowed:?}, and shares them with the journal"
            ),
            "allow the server another core, or name fewer in sequencer.cores",
        );
    }
    ok(format!("{topology}; {} cores are allowed", allowed.len()))
}

pub fn isolation(server: &DoctorTargetServer) -> DoctorFinding {
    let isolated = server.host.cores("sys/devices/system/cpu/isolated");
    let mut shared = server.pinned_cores();
    shared.retain(|core| !isolated.contains(core));
    if shared.is_empty() {
        return ok("the sequencer shares no core");
    }
    if !server.is_dedicated() {
        return ok("the shared profile's timers allow for other work on the sequencer's cores");
    }
    Warn.found(
        format!(
            "other work may run on the cores {shared:?}, and the dedicated profile's timers do not \
             allow for pauses"
        ),
        "isolate cores with the kernel parameters that `tune.sh check isolation` prints, and name \
         them in sequencer.cores; or set profile=shared",
    )
}

pub fn governor(server: &DoctorTargetServer) -> DoctorFinding {
    let governor_of = |core: &usize| {
        server.host.text(format!(
            "sys/devices/system/cpu/cpu{core}/cpufreq/scaling_governor"
        ))
    };
    let governors: Vec<_> = server
        .pinned_cores()
        .iter()
        .filter_map(governor_of)
        .collect();
    match governors.iter().find(|governor| *governor != "performance") {
        Some(slow) => Note.found(
            format!("{slow:?} lowers the clock of a core that waits"),
            "sudo tune.sh apply cpu",
        ),
        None if governors.is_empty() => ok("this kernel does not set the cores' clock"),
        None => ok("performance"),
    }
}
