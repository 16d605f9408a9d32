//! The region on real memory: backings, ownership and wrap-around.

use std::fs;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::Path;
use std::time::Duration;

use embarcadero_protocol::{LaneId, PayloadRef, RawHeader, RegionIdentity};
use embarcadero_shm::{
    Coherence, HeaderAnswer, Region, RegionBackingKind, RegionError, RegionGeometry,
    RegionLocationCandidate, RegionPlacementOptions,
};
use embarcadero_test_skip::skip;

const SIZE: u64 = 4 << 20;
const IDENTITY: RegionIdentity = RegionIdentity {
    log: 7,
    incarnation: 1,
};

fn placement(path: Option<&Path>) -> RegionPlacementOptions {
    RegionPlacementOptions {
        path: path.map(Into::into),
        size: Some(SIZE),
        ..RegionPlacementOptions::default()
    }
}

fn create(location: &RegionLocationCandidate, coherence: Coherence) -> Result<Region, RegionError> {
    Region::create(
        location,
        RegionGeometry::fit(location.size(), 2, None)?,
        coherence,
        IDENTITY,
    )
}

fn create_in(path: &Path, coherence: Coherence) -> Result<Region, RegionError> {
    create(
        &placement(Some(path)).locations("region").remove(0)?,
        coherence,
    )
}

/// Sends payloads of random lengths through a second mapping until every ring has wrapped.
fn wrap_every_ring(region: &Region) {
    let mut random = fastrand::Rng::with_seed(1);
    let client = Region::open(region.path()).unwrap();
    let mut sequencer = region.claim_lone_slot(None).unwrap().sequencer;
    let mut lane = client.claim_lane().unwrap().unwrap();
    let id = lane.id();
    let view = client.active_slot();
    for number in 0..3 * u64::from(region.geometry().goi_slots) {
        let longest = if number % 100 == 0 {
            region.geometry().max_payload()
        } else {
            200
        };
        let payload = vec![number as u8; random.u32(..=longest) as usize];
        assert!(lane.reserve(payload.len()));
        lane.payload().copy_from_slice(&payload);
        lane.push([number; 6]);
        lane.publish();

        let collector = &mut sequencer.lanes[id.index()];
        let mut slots = [None];
        collector.refresh();
        collector.take(&mut slots, |slot| Some(Some(slot)));
        let slot = slots[0].unwrap();
        sequencer.writer.append_with_verdicts(
            id,
            &[slot],
            |it| [it.words[0]; 8],
            |it| (it.position, 1, number),
        );
        sequencer.writer.commit();

        let mut verdicts = vec![];
        let mut entry = [[0; 8]];
        let mut copy = vec![0; slot.len as usize];
        lane.poll(view.committed(), |at, verdict| {
            verdicts.push((at, verdict.detail))
        });
        view.goi().copy(number, &mut entry).unwrap();
        region.lane(id).copy(slot.payload_at, &mut copy).unwrap();
        assert!(verdicts == [(number, number)] && entry == [[number; 8]] && copy == payload);
    }
    assert!(
        view.goi().copy(0, &mut [[0; 8]]).is_err() && region.lane(id).copy(0, &mut [0]).is_err()
    );
}

#[test]
fn rings_wrap_on_tmpfs_in_both_coherence_modes() {
    for coherence in [Coherence::Coherent, Coherence::Flush] {
        let dir = tempfile::tempdir_in("/dev/shm").unwrap();
        match create_in(dir.path(), coherence) {
            Err(error @ RegionError::NoFlush) => skip("cache-flush", error),
            region => wrap_every_ring(&region.unwrap()),
        }
    }
}

#[test]
fn rings_wrap_on_huge_pages() {
    let placement = placement(None);
    let location = placement
        .locations(&format!("embarcadero-test-{}", std::process::id()))
        .remove(0);
    let region = create(&location.unwrap(), Coherence::Coherent).unwrap();
    match region.backing() {
        RegionBackingKind::HugePages => wrap_every_ring(&region),
        _ => skip("huge-pages", "no hugetlbfs mount has free pages"),
    }
    region.remove().unwrap();
}

#[test]
fn device_with_foreign_bytes_is_overwritten_only_when_asked() {
    let device = tempfile::NamedTempFile::new().unwrap();
    let mut foreign = vec![0; SIZE as usize];
    foreign[SIZE as usize - 1] = 1;
    fs::write(&device, &foreign).unwrap();
    let format = |overwrite| {
        create(
            &RegionLocationCandidate::emulated_device(device.path(), SIZE, overwrite),
            Coherence::Coherent,
        )
    };
    assert!(matches!(
        format(false),
        Err(RegionError::ForeignBytes { .. })
    ));
    assert!(fs::read(&device).unwrap() == foreign);

    fs::write(&device, vec![0xA5; SIZE as usize]).unwrap();
    let region = format(true).unwrap();
    wrap_every_ring(&region);
    assert!(matches!(format(true), Err(RegionError::InUse { .. })));
    region.remove().unwrap();
    drop(region);
    wrap_every_ring(&format(false).unwrap());
}

#[test]
fn configured_path_is_used_or_refused_and_never_followed() {
    let dir = tempfile::tempdir().unwrap();
    let file = dir.path().join("file");
    let link = dir.path().join("region");
    fs::write(&file, "precious").unwrap();
    symlink(dir.path().join("elsewhere"), &link).unwrap();
    for path in [&file, dir.path()] {
        assert!(matches!(
            create_in(path, Coherence::Coherent),
            Err(RegionError::Occupied { .. })
        ));
    }
    assert!(matches!(
        create_in("/dev/null".as_ref(), Coherence::Coherent),
        Err(RegionError::NotARegion { .. })
    ));
    assert!(matches!(
        Region::open(&file),
        Err(RegionError::NotARegion { .. })
    ));
    assert_eq!(fs::read_to_string(&file).unwrap(), "precious");
}

#[test]
fn lane_has_one_owner_and_the_next_inherits_its_cursors() {
    let dir = tempfile::tempdir_in("/dev/shm").unwrap();
    let region = create_in(dir.path(), Coherence::Coherent).unwrap();
    assert_eq!(
        fs::metadata(region.path()).unwrap().permissions().mode() & 0o777,
        0o600
    );
    let [mut first, _second] = [(); 2].map(|()| region.claim_lane().unwrap().unwrap());
    assert!(region.claim_lane().unwrap().is_none());
    assert!(first.reserve(10));
    first.push([0; 6]);
    first.publish();
    drop(first);
    assert!(!region.is_lane_owned(LaneId(0)) && region.is_lane_owned(LaneId(1)));
    let mut successor = region.claim_lane().unwrap().unwrap();
    assert!(successor.reserve(1));
    assert_eq!(
        (successor.push([0; 6]), successor.generation()),
        ((1, 10), 2)
    );
}

/// One pass writes verdicts before it publishes how far it has collected.
#[test]
fn verdict_of_a_pass_that_a_crash_cuts_short_is_revoked() {
    let dir = tempfile::tempdir_in("/dev/shm").unwrap();
    let region = create_in(dir.path(), Coherence::Coherent).unwrap();
    let mut sequencer = region.claim_lone_slot(None).unwrap().sequencer;
    let mut lane = region.claim_lane().unwrap().unwrap();
    for number in 0..2 {
        assert!(lane.reserve(0));
        lane.push([number; 6]);
    }
    lane.publish();
    let collector = &mut sequencer.lanes[lane.id().index()];
    collector.refresh();
    let crash_at_second = |header: RawHeader| {
        assert_eq!(header.position, 0, "this panic stands for the crash");
        HeaderAnswer::Decided([7; 8], 7)
    };
    let writer = &mut sequencer.writer;
    let pass = || writer.answer_in_one_pass(collector, 2, 1, |_| {}, crash_at_second);
    assert!(catch_unwind(AssertUnwindSafe(pass)).is_err());
    drop(sequencer);
    assert!(lane.peek_verdict(1).is_some());

    let _next_server = region.claim_lone_slot(None).unwrap();
    assert!(lane.peek_verdict(1).is_none());
}

#[test]
fn pin_lends_a_payload_only_while_nothing_can_overwrite_it() {
    let dir = tempfile::tempdir_in("/dev/shm").unwrap();
    let region = create_in(dir.path(), Coherence::Coherent).unwrap();
    let mut sequencer = region.claim_lone_slot(None).unwrap().sequencer;
    let mut lane = region.claim_lane().unwrap().unwrap();
    let id = lane.id();
    assert!(lane.reserve(3));
    lane.payload().copy_from_slice(b"abc");
    let (_, offset) = lane.push([0; 6]);
    let payload = PayloadRef {
        offset,
        len: 3,
        crc: 0,
    };

    let mut pin = region.claim_pin().unwrap().unwrap();
    assert_eq!(pin.hold_payload(1, id, payload), None, "it is not in force");
    sequencer.writer.commit();
    assert_eq!(pin.hold_payload(1, id, payload), Some(&b"abc"[..]));
    let beyond_the_ring = PayloadRef {
        len: u32::MAX,
        ..payload
    };
    assert_eq!(pin.hold_payload(1, id, beyond_the_ring), None);

    assert!(pin.hold_payload(1, id, payload).is_some());
    pin.advance(1);
    assert_eq!(pin.held_payload(), None);
    assert_eq!(pin.hold_payload(1, id, payload), None, "it is released");

    assert!(pin.hold_payload(2, id, payload).is_some());
    let _lease = pin.lease(Duration::from_secs(1));
    assert_eq!(pin.hold_payload(2, id, payload), None, "it can expire");
}

#[test]
fn geometry_fits_any_size_that_it_accepts() {
    let mut random = fastrand::Rng::with_seed(1);
    for _ in 0..10_000 {
        let size = random.u64(..1 << 36) >> random.u8(..18);
        let lanes = random.u16(1..=1024);
        match RegionGeometry::fit(size, lanes, Some(random.u16(..=3)).filter(|&it| it > 0)) {
            Ok(geometry) => assert!(geometry.bytes() <= size, "{geometry:?} in {size}"),
            Err(error) => {
                assert!(matches!(error, RegionError::TooSmall { least, .. } if least > size))
            }
        }
    }
}
