//! `loom` runs the code of the rings, watermarks, pins and doorbells through every interleaving
//! with up to three preemptions, and through the reordered loads that the memory model allows.
//!
//! The cursors, orderings and fences that `loom` checks are the production code. **The copies of
//! data are not.** `loom` sees only its own atomics, so these tests put word-by-word relaxed
//! atomic accesses in place of the plain, racy copies that production uses:
//!
//! | production code | stand-in under `loom` |
//! | --- | --- |
//! | `SlotRing::fill`, which writes a header or an entry | `SlotRing::store` |
//! | `SlotRing::copy`, which reads entries | `SlotRing::load` |
//! | `SharedWords::read_bytes`, which reads a payload | a loop of `SharedWords::load` |
//! | writes to a payload through `LaneWriter::payload` | `LaneWriter::fill` |
//!
//! So the tests show that the protocol is right if a racing copy behaves like relaxed atomics, as
//! every seqlock assumes. They do not show that the compiler and the processor treat the plain
//! copies that way.
//!
//! These tests do not run the checksumming and non-temporal copies of `crc`, flush mode, the futex
//! calls, locks, leases, lane repair, notices or a committee's takeover. `tests/ballot.rs` checks
//! the takeover protocol, and the simulator runs flush mode on a model of incoherent caches.

use embarcadero_protocol::{LaneId, RawHeader};
use loom::thread;

use crate::areas::RegionAreas;
use crate::broadcast::RingOverwrittenError;
use crate::lane::{LanePayloadView, LaneReader, LaneWriter};
use crate::layout::{RegionGeometry, RegionLayout};
use crate::member_slot::{MemberSlotView, MemberSlotWriter, distance_past};
use crate::memory::SharedWords;
use crate::pin::{ReaderPin, ReaderPinTable};

const LANE: LaneId = LaneId(0);

/// Two header slots, four 8-byte payloads and two entries: small enough to wrap at once.
struct ModelCheckRegion {
    areas: RegionAreas,
    slot: MemberSlotView,
    sequencer: MemberSlotWriter,
    collector: LaneReader,
}

impl ModelCheckRegion {
    fn new() -> Self {
        let geometry = RegionGeometry {
            lanes: 1,
            member_slots: 1,
            is_committee: false,
            lane_slots: 2,
            lane_bytes: 32,
            goi_slots: 2,
            notice_slots: 2,
        };
        let areas = RegionAreas::new(
            SharedWords::private(RegionLayout::of(&geometry).words),
            geometry,
            false,
        );
        let view = MemberSlotView::new(&areas, 0, None);
        let sequencer =
            MemberSlotWriter::new(&view, 0, false, ReaderPinTable::new(&areas), None, None);
        Self {
            collector: LaneReader::new(&areas, 0, LANE),
            areas,
            slot: view,
            sequencer,
        }
    }

    fn producer(&self) -> LaneWriter {
        LaneWriter::inherit(&self.areas, 0, LANE, None).expect("the lane's cursors are valid")
    }

    fn lane(&self) -> LanePayloadView {
        LanePayloadView(self.areas.lane(LANE))
    }

    fn collect(&mut self) -> Vec<RawHeader> {
        let mut slots = [None; 2];
        self.collector.refresh();
        self.collector.take(&mut slots, |slot| Some(Some(slot)));
        assert_eq!(
            self.collector.backlog(),
            0,
            "a published header is out of place"
        );
        slots.into_iter().flatten().collect()
    }

    /// Gives each published header an entry and a verdict that repeat its first word.
    fn order(&mut self) -> Vec<[u64; 6]> {
        let mut seen = Vec::new();
        for slot in self.collect() {
            let position = slot.position;
            let value = slot.words[0];
            self.sequencer.append_with_verdicts(
                LANE,
                &[slot],
                |_| [value; 8],
                |_| (position, 1, value),
            );
            seen.push(slot.words);
        }
        assert!(!self.collector.is_quarantined());
        self.sequencer.commit();
        seen
    }

    /// A producer whose payload ring is full of the values 1 to 4, all of them released.
    fn producer_about_to_wrap(&mut self) -> LaneWriter {
        let mut producer = self.producer();
        for value in 1..=4 {
            assert!(send(&mut producer, value));
            self.order();
            producer.poll(self.slot.committed(), |_, _| {});
        }
        producer
    }
}

fn send(producer: &mut LaneWriter, value: u64) -> bool {
    let room = producer.reserve(8);
    if room {
        producer.fill(value);
        producer.push([value; 6]);
        producer.publish();
    }
    room
}

fn payload(lane: &LanePayloadView, at: u64) -> Result<u64, RingOverwrittenError> {
    let mut bytes = [0; 8];
    lane.copy(at, &mut bytes)
        .map(|()| u64::from_le_bytes(bytes))
}

fn model(scenario: fn()) {
    let mut builder = loom::model::Builder::new();
    builder.max_branches = 100_000;
    builder.preemption_bound = Some(3);
    builder.check(scenario);
}

#[test]
fn collector_sees_a_header_and_its_payload_whole_or_not_at_all() {
    model(|| {
        let mut region = ModelCheckRegion::new();
        let mut producer = region.producer();
        let producer = thread::spawn(move || assert!(send(&mut producer, 7)));
        for slot in region.collect() {
            assert_eq!((slot.words, slot.len), ([7; 6], 8));
            assert_eq!(payload(&region.lane(), slot.payload_at), Ok(7));
        }
        assert!(!region.collector.is_quarantined());
        producer.join().unwrap();
    });
}

#[test]
fn watermark_covers_only_whole_entries_and_their_verdicts() {
    model(|| {
        let mut region = ModelCheckRegion::new();
        let mut producer = region.producer();
        let view = region.slot.clone();
        assert!(send(&mut producer, 7));
        let sequencer = thread::spawn(move || (region.order(), region));
        let committed = view.committed();
        let mut verdicts = Vec::new();
        producer.poll(committed, |position, verdict| {
            verdicts.push((position, verdict.detail))
        });
        if committed == 1 {
            let mut entry = [[0; 8]];
            assert_eq!((view.goi().copy(0, &mut entry), entry), (Ok(()), [[7; 8]]));
            assert_eq!(verdicts, [(0, 7)]);
        } else {
            assert_eq!(verdicts, []);
        }
        sequencer.join().unwrap();
    });
}

#[test]
fn header_slot_is_not_reused_before_it_is_collected() {
    model(|| {
        let mut region = ModelCheckRegion::new();
        let mut producer = region.producer();
        let view = region.slot.clone();
        assert!(send(&mut producer, 1) && send(&mut producer, 2));
        let producer = thread::spawn(move || {
            producer.poll(view.committed(), |_, _| {});
            send(&mut producer, 3)
        });
        assert_eq!(region.order(), [[1; 6], [2; 6]]);
        let sent = producer.join().unwrap();
        assert_eq!(region.order().len(), usize::from(sent));
    });
}

#[test]
fn goi_reader_gets_an_intact_entry_or_is_told_that_it_was_overwritten() {
    model(|| {
        let ModelCheckRegion {
            slot: view,
            mut sequencer,
            ..
        } = ModelCheckRegion::new();
        sequencer.append([1; 8]);
        sequencer.append([2; 8]);
        sequencer.commit();
        let sequencer = thread::spawn(move || (sequencer.append([3; 8]), sequencer));
        let mut entry = [[0; 8]];
        if view.goi().copy(0, &mut entry).is_ok() {
            assert_eq!(entry, [[1; 8]]);
        }
        sequencer.join().unwrap();
    });
}

#[test]
fn payload_reader_gets_intact_bytes_or_is_told_that_it_was_overwritten() {
    model(|| {
        let mut region = ModelCheckRegion::new();
        let mut producer = region.producer_about_to_wrap();
        let producer = thread::spawn(move || assert!(send(&mut producer, 5)));
        assert!(matches!(
            payload(&region.lane(), 0),
            Ok(1) | Err(RingOverwrittenError)
        ));
        producer.join().unwrap();
    });
}

#[test]
fn payload_that_a_new_pin_finds_intact_stays_intact() {
    model(|| {
        let mut region = ModelCheckRegion::new();
        let mut producer = region.producer_about_to_wrap();
        let pin = ReaderPin::new(&region.areas, 0, 0, None);
        let producer = thread::spawn(move || send(&mut producer, 5));
        region.sequencer.commit();
        assert!(pin.is_in_force());
        let kept = region.lane().is_retained(0);
        producer.join().unwrap();
        if kept {
            assert_eq!(payload(&region.lane(), 0), Ok(1));
        }
    });
}

#[test]
fn sleeper_either_sees_the_change_or_is_woken() {
    model(|| {
        let doorbell = ModelCheckRegion::new().areas.work_doorbell();
        let flag = SharedWords::private(1);
        let ringer = thread::spawn({
            let doorbell = doorbell.clone();
            let flag = flag.clone();
            move || {
                flag.publish(0, 1);
                doorbell.take_sleepers()
            }
        });
        let _alarm = doorbell.arm();
        let seen = flag.observe(0) == 1;
        assert!(ringer.join().unwrap() || seen);
    });
}

#[test]
fn answered_cursor_follows_positions_through_their_32_bit_wrap() {
    let wrap = 1 << 32;
    assert_eq!(distance_past(wrap - 2, u32::MAX), 2);
    assert_eq!(distance_past(wrap - 2, 5), 8);
    assert_eq!(distance_past(wrap + 6, u32::MAX - 1), -7);
}
