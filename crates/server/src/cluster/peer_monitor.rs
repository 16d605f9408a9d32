//! Asks each other member to describe itself, several times a second.
//!
//! Raft finds a failed leader by its silence. A leader whose process has died is found much sooner
//! here, because its host refuses connections, and an election then begins at once.

use std::collections::BTreeMap;
use std::error::Error as _;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use embarcadero_protocol::Result;
use openraft::raft::TransferLeaderRequest;
use tokio::task::AbortHandle;
use tokio::time::{sleep, timeout};

use super::member::{MemberProcess, RunningMember};
use super::messages::{PeerReply, PeerRequest, unexpected_message};

const DESCRIBE_INTERVAL: Duration = Duration::from_millis(100);
/// A dying process may close its connections before its listener, so after a connection has ended
/// the member is dialled again this often, and this quickly.
const QUICK_REDIALS: u32 = 10;
const QUICK_REDIAL_INTERVAL: Duration = Duration::from_millis(2);
/// After the leader has died, the members stand for election this far apart, in the order of their
/// ids, and each of them this often.
const ELECTION_STAGGER: Duration = Duration::from_millis(25);
const ELECTION_ATTEMPTS: usize = 4;

/// Keeps a task running for each other member. Never returns.
pub async fn watch_members(process: Arc<MemberProcess>) {
    let peers = &process.peers;
    let mut tasks = BTreeMap::<(String, String), AbortHandle>::new();
    loop {
        peers.record(peers.own_name(), Ok(process.describe()));
        let wanted = peers.addresses_to_watch();
        tasks.retain(|(name, address), task| {
            let is_wanted = wanted.get(name) == Some(address);
            if !is_wanted {
                task.abort();
                peers.forget(name);
            }
            is_wanted
        });
        for (name, address) in wanted {
            tasks
                .entry((name.clone(), address.clone()))
                .or_insert_with(|| {
                    tokio::spawn(watch_member(process.clone(), name, address)).abort_handle()
                });
        }
        sleep(DESCRIBE_INTERVAL).await;
    }
}

async fn watch_member(process: Arc<MemberProcess>, name: String, address: String) {
    let mut quick_redials = 0;
    loop {
        let mut has_answered = false;
        let Err(error) = describe_repeatedly(&process, &name, &address, &mut has_answered).await;
        let cause = error.source().and_then(|it| it.downcast_ref::<io::Error>());
        let is_refused = cause.is_some_and(|it| it.kind() == io::ErrorKind::ConnectionRefused);
        process.peers.record(&name, Err(error));
        if is_refused {
            quick_redials = 0;
            if let Ok(member) = process.member() {
                replace_if_leader(&member, &name).await;
            }
        } else if has_answered {
            quick_redials = QUICK_REDIALS;
        }
        if quick_redials > 0 {
            quick_redials -= 1;
            sleep(QUICK_REDIAL_INTERVAL).await;
        } else {
            sleep(DESCRIBE_INTERVAL).await;
        }
    }
}

async fn describe_repeatedly(
    process: &MemberProcess,
    name: &str,
    address: &str,
    has_answered: &mut bool,
) -> Result<std::convert::Infallible> {
    let peers = &process.peers;
    let mut connection = peers.connect_at(name, address).await?;
    loop {
        match connection
            .call(&PeerRequest::Describe, peers.silence_timeout())
            .await?
        {
            PeerReply::Description(description) => peers.record(name, Ok(description)),
            _ => return Err(unexpected_message()),
        }
        *has_answered = true;
        // Nothing is due on the connection, so this wait ends early only if the connection does.
        if let Ok(ended) = timeout(DESCRIBE_INTERVAL, connection.receive::<PeerReply>()).await {
            return Err(ended.err().unwrap_or_else(unexpected_message));
        }
    }
}

/// Starts an election if the member `dead` is the leader. With pre-vote, a member that is wrong
/// about the death disturbs nobody.
async fn replace_if_leader(member: &RunningMember, dead: &str) {
    let mut leaders = member.leader.subscribe();
    let Some(leader) = leaders
        .borrow_and_update()
        .clone()
        .filter(|it| it.name == dead)
    else {
        return;
    };
    // A member grants no vote while its leader's lease lasts, and a transfer request ends the
    // lease. So this member gives its own Raft a request that names the dead leader as the target.
    let end_lease = TransferLeaderRequest::new(leader.vote, leader.node, None);
    let _ = member.raft.handle_transfer_leader(end_lease).await;

    let survivors: Vec<_> = member
        .raft
        .voter_ids()
        .filter(|&id| id != leader.node)
        .collect();
    let Some(rank) = survivors.iter().position(|&id| id == member.node()) else {
        return;
    };
    let stand_for_election = async {
        sleep(QUICK_REDIAL_INTERVAL + ELECTION_STAGGER * rank as u32).await;
        for _ in 0..ELECTION_ATTEMPTS {
            if member.describe().unfit_to_lead().is_none() {
                let _ = member.raft.trigger().elect(true).await;
            }
            sleep(ELECTION_STAGGER * survivors.len() as u32).await;
        }
    };
    tokio::select! {
        () = stand_for_election => {}
        _ = leaders.changed() => {}
    }
}
