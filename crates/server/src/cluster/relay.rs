//! Relays a publisher's connection from this member's admin socket to the leader's broker.
//!
//! The publisher is a program that is attached to the member's directory, or a client that one of
//! the member's brokers forwards. The relay copies bytes, and ends when the leader changes. The
//! publisher then reconnects and resends, as it does when a broker fails.

use std::future::poll_fn;
use std::task::Poll;
use std::time::Duration;

use embarcadero_io::net::{AsyncSocket, FramedSocket, handshake};
use embarcadero_protocol::wire::{self, ClientFrame};
use embarcadero_protocol::{Error, Result, TokenHash};
use tokio::time::timeout;

use super::member::{KnownLeader, MemberProcess, RunningMember};
use super::messages::within;

/// How long a publisher waits for a leader, before it is told to try again.
const LEADER_TIMEOUT: Duration = Duration::from_secs(3);
/// The most bytes that are read at once, and that wait to be written, in each direction.
const BUFFER_BYTES: usize = 256 << 10;

/// Returns when the relay ends.
pub async fn relay_publisher(
    process: &MemberProcess,
    mut publisher: AsyncSocket,
    actor: &str,
    token: Option<TokenHash>,
) -> Result<()> {
    within(
        LEADER_TIMEOUT,
        publisher.receive_frame(wire::MAX_CONTROL_FRAME),
    )
    .await?;
    let hello = publisher.socket.unread().to_vec();
    publisher.socket.discard_unread();
    if let Err(error) = relay(process, &mut publisher, &hello, actor, token).await {
        handshake::send_error(&mut publisher.socket, &error);
    }
    within(LEADER_TIMEOUT, publisher.flush()).await
}

/// Tells a publisher to try another member, since this one has no file descriptors for a relay.
pub async fn refuse_publisher(mut publisher: AsyncSocket) -> Result<()> {
    let error = Error::unavailable("the member has used the file descriptors that it can spare")
        .with_help("raise its `ulimit -n`");
    // The publisher must not find the socket closed when it writes its hello.
    within(
        LEADER_TIMEOUT,
        publisher.receive_frame(wire::MAX_CONTROL_FRAME),
    )
    .await?;
    handshake::send_error(&mut publisher.socket, &error);
    within(LEADER_TIMEOUT, publisher.flush()).await
}

/// Fails only if no leader's broker has answered.
async fn relay(
    process: &MemberProcess,
    publisher: &mut AsyncSocket,
    hello: &[u8],
    actor: &str,
    token: Option<TokenHash>,
) -> Result<()> {
    let member = process.member()?;
    let member = &*member;
    let connect = member.with_leader(|leader| async move {
        let broker = connect(member, &leader, hello, actor, token).await.ok()?;
        Some((broker, leader.vote))
    });
    let connected = timeout(LEADER_TIMEOUT, connect).await;
    let (mut broker, vote) = connected.map_err(|_| member.no_leader_error())?;
    let mut leaders = member.leader.subscribe();
    tokio::select! {
        biased;
        () = copy_both_ways(publisher, &mut broker) => {}
        _ = leaders.wait_for(|leader| leader.as_ref().is_none_or(|leader| leader.vote != vote)) => {}
    }
    Ok(())
}

/// Sends the publisher's hello to the leader's broker, and waits for its answer.
async fn connect(
    member: &RunningMember,
    leader: &KnownLeader,
    hello: &[u8],
    actor: &str,
    token: Option<TokenHash>,
) -> Result<AsyncSocket> {
    let peers = &member.peers;
    let key = if leader.node == member.node() {
        peers.relay_key
    } else {
        peers.description(&leader.name)?.relay_key
    };
    let mut broker = peers.dial(&peers.address_of(&leader.name)?).await?;
    broker.socket.send(ClientFrame::Relay {
        magic: wire::MAGIC,
        key,
        actor,
        token_hash: token.as_ref().map_or(&[], |hash| &hash.0),
    });
    broker.socket.write_buffer().extend_from_slice(hello);
    broker.receive_frame(wire::MAX_CONTROL_FRAME).await?;
    Ok(broker)
}

/// Returns once the broker has closed the connection, or the publisher is gone.
async fn copy_both_ways(publisher: &mut AsyncSocket, broker: &mut AsyncSocket) {
    let mut has_passed_on_end = false;
    poll_fn(|context| {
        publisher.poll_events(context);
        broker.poll_events(context);
        let has_more_batches = copy_some(&mut publisher.socket, &mut broker.socket);
        let has_more_verdicts = copy_some(&mut broker.socket, &mut publisher.socket);
        if broker.socket.failure().is_some() || publisher.socket.has_write_failed() {
            return Poll::Ready(());
        }
        // A publisher that has only shut down its writing still gets its verdicts.
        if publisher.socket.failure().is_some()
            && broker.socket.unsent_bytes() == 0
            && !has_passed_on_end
        {
            has_passed_on_end = true;
            broker.socket.shutdown_write();
        }
        // Raft shares this thread, so the rest waits for the task's next turn.
        if has_more_batches || has_more_verdicts {
            context.waker().wake_by_ref();
        }
        Poll::Pending
    })
    .await;
}

/// Returns true if there is more to copy at once.
fn copy_some(from: &mut FramedSocket, to: &mut FramedSocket) -> bool {
    if to.unsent_bytes() < BUFFER_BYTES {
        // The buffer grows only for a connection that uses it.
        from.receive((2 * from.total_received() as usize).clamp(1 << 10, BUFFER_BYTES));
    }
    if !from.unread().is_empty() {
        to.write_buffer().extend_from_slice(from.unread());
        from.discard_unread();
        to.flush();
    }
    from.is_readable() && to.unsent_bytes() < BUFFER_BYTES
}
