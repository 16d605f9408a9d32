//! Servers that are asked to stop before their start-up has finished.

use embarcadero::{Log, Result, Settings};
use embarcadero_server::{LifecycleHooks, RunningServer, ServerRole, serve};

use crate::support::committee::CommitteeProcesses;
use crate::support::process::{TestServer, is_empty};
use crate::support::{settings, texts};

/// Asks for a stop once the server has polled `polls_before_stop` times.
struct StopAfterPolls {
    polls_before_stop: usize,
    starts: usize,
}

impl LifecycleHooks for StopAfterPolls {
    fn started(&mut self, _: &RunningServer) -> Result<()> {
        self.starts += 1;
        Ok(())
    }

    fn should_stop(&mut self) -> Result<bool> {
        if self.polls_before_stop == 0 {
            return Ok(true);
        }
        self.polls_before_stop -= 1;
        Ok(false)
    }
}

/// Serves in this process until the stop, and returns how often the server has started.
fn serve_until_stopped(
    role: &ServerRole,
    site: &TestServer,
    settings: &Settings,
    polls_before_stop: usize,
) -> usize {
    let mut hooks = StopAfterPolls {
        polls_before_stop,
        starts: 0,
    };
    serve(role, &site.dir, None, settings, &mut hooks).unwrap();
    hooks.starts
}

#[test]
fn lone_server_that_is_stopped_at_once_still_removes_the_region_of_a_crash() {
    let mut site = TestServer::serving(&[]);
    site.publish(b"kept\n");
    site.server = None;
    assert!(!is_empty(site.memory.path()));

    let region_path = format!("region.path={}", site.memory.path().display());
    serve_until_stopped(&ServerRole::Lone, &site, &settings(&[&region_path]), 0);
    assert!(is_empty(site.memory.path()));
    assert_eq!(texts(&Log::attach(&site.dir).unwrap()), ["kept"]);
}

#[test]
fn member_that_is_stopped_before_or_during_its_recovery_does_not_join() {
    let mut committee = CommitteeProcesses::serving(&[]);
    committee.members[2].stop();
    let mut changes: Vec<_> = committee.settings.iter().map(String::as_str).collect();
    changes.push("committee.member=c");
    let settings = settings(&changes);
    let role = ServerRole::CommitteeMember { peers: None };
    let site = &committee.members[2];

    // The first poll comes before the recovery, and the second comes after it.
    assert_eq!(serve_until_stopped(&role, site, &settings, 0), 0);
    assert_eq!(serve_until_stopped(&role, site, &settings, 1), 0);
}
