//! The checks of the cores that the sequencer has.

use embarcadero_io::cores;
use embarcadero_server::Topology;
use embarcadero_server::settings::TuningProfile;

use super::FindingSeverity::{Note, Warn};
use super::{CheckedServer, DoctorFinding, ok};
use crate::Result;

impl CheckedServer {
    /// The union of the cores of all the process's threads, since a server pins some threads.
    fn allowed_cores(&self) -> Vec<usize> {
        let threads = self
            .host
            .list(format!("{}/task", self.proc_dir))
            .into_iter();
        let lists: Vec<_> = threads
            .filter_map(|it| self.host.field(it.join("status"), "Cpus_allowed_list:"))
            .collect();
        cores::parse_list(&lists.join(",")).unwrap_or_else(cores::allowed)
    }

    fn topology(&self) -> Result<Topology> {
        Topology::plan(&self.settings, &self.allowed_cores())
    }

    pub fn pinned_cores(&self) -> Vec<usize> {
        self.topology()
            .map(|it| it.threads.iter().map(|thread| thread.core).collect())
            .unwrap_or_default()
    }

    pub fn is_dedicated(&self) -> bool {
        self.settings.profile == TuningProfile::Dedicated
    }
}

pub fn cpuset(patient: &CheckedServer) -> DoctorFinding {
    let (topology, allowed) = match patient.topology() {
        Ok(topology) => (topology, patient.allowed_cores()),
        Err(error) => return error.into(),
    };
    let pinned = patient.pinned_cores();
    let grade = if patient.is_dedicated() { Warn } else { Note };
    match patient.settings.process.cpu_quota {
        Some(quota) if quota < allowed.len() as f64 => grade.found(
            format!(
                "its cgroup has the time of {quota:.1} of its {} cores, and pauses it beyond that",
                allowed.len()
            ),
            "limit it with a cpuset (--cpuset-cpus, AllowedCPUs), and not with a quota",
        ),
        _ if allowed.iter().all(|core| pinned.contains(core)) => grade.found(
            format!(
                "the sequencer takes all of the cores {allowed:?}, and shares them with the journal"
            ),
            "allow it another core, or name fewer in sequencer.cores",
        ),
        _ => ok(format!("{topology}; {} cores are allowed", allowed.len())),
    }
}

pub fn isolation(patient: &CheckedServer) -> DoctorFinding {
    let isolated = patient.host.cores("sys/devices/system/cpu/isolated");
    let mut shared = patient.pinned_cores();
    shared.retain(|core| !isolated.contains(core));
    match patient.is_dedicated() {
        _ if shared.is_empty() => ok("the sequencer shares no core"),
        false => ok("the shared profile's timers allow for other work on its cores"),
        true => Warn.found(
            format!("other work may run on the cores {shared:?}, and the dedicated profile's timers do not allow for pauses"),
            "`tune.sh check isolation` prints the kernel parameters, and sequencer.cores must name those cores; or set profile=shared",
        ),
    }
}

pub fn governor(patient: &CheckedServer) -> DoctorFinding {
    let governor = |core: &usize| {
        patient.host.text(format!(
            "sys/devices/system/cpu/cpu{core}/cpufreq/scaling_governor"
        ))
    };
    let governors: Vec<_> = patient.pinned_cores().iter().filter_map(governor).collect();
    match governors.iter().find(|it| *it != "performance") {
        Some(slow) => Note.found(
            format!("{slow:?} lowers the clock of a core that waits"),
            "sudo tune.sh apply cpu",
        ),
        None if governors.is_empty() => ok("this kernel does not set the cores' clock"),
        None => ok("performance"),
    }
}
