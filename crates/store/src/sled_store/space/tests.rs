use Priority::{Critical, High, Normal};

use super::*;
use crate::Transaction;

const MIB: u64 = 1 << 20;
const ADDITION: Demand = Demand { journal_bytes: MIB, adds_data: true };
const UPDATE: Demand = Demand { journal_bytes: MIB, adds_data: false };

fn fits(available: u64, demand: &Demand, priority: Priority) -> bool {
    Space::new(available, &Usage::default(), None).take(demand, priority).is_ok()
}

#[test]
fn additions_are_refused_before_deletions_and_updates() {
    let (mut table, value) = (Table::default(), |length| vec![0; length]);
    let existing = Transaction::new().put("small", value(100)).put("large", value(1 << 20));
    table.apply(&table.prepare(existing).unwrap().unwrap());
    for (what, transaction, fits_in_reserve) in [
        ("create", Transaction::new().put("new", ""), false),
        ("enlarge", Transaction::new().put("small", value(10_000)), false),
        ("update", Transaction::new().put("small", value(5000)), true),
        ("delete", Transaction::new().delete("large"), true),
        ("delete and update another key", Transaction::new().delete("large").put("small", value(200)), true),
    ] {
        let demand = Demand::of(&table.prepare(transaction).unwrap().unwrap(), &table);
        assert_eq!(
            [2 * RESERVE_BYTES, RESERVE_BYTES, MIN_FREE_BYTES].map(|free| fits(free, &demand, Normal)),
            [true, fits_in_reserve, false],
            "{what}"
        );
    }
}

#[test]
fn a_higher_priority_is_refused_later() {
    let fitting = |available| [Normal, High, Critical].map(|priority| fits(available, &ADDITION, priority));
    assert_eq!(fitting(RESERVE_BYTES), [false, true, true]);
    assert_eq!(fitting(MIN_FREE_BYTES), [false, false, true]);
    assert_eq!(fitting(CRITICAL_MIN_FREE_BYTES), [false, false, false]);
}

#[test]
fn the_commits_of_a_flush_share_its_room() {
    let mut space = Space::new(MIN_FREE_BYTES + 3 * MIB, &Usage::default(), None);
    let demands = [2, 2, 1, 1].map(|mib| Demand { journal_bytes: mib * MIB, ..UPDATE });
    assert_eq!(demands.map(|demand| space.take(&demand, Normal).is_ok()), [true, false, true, false]);
}

#[test]
fn deleting_makes_room_before_any_compaction() {
    let fits = |live| {
        let usage = Usage { live, database: 1024 * MIB, journal: 0 };
        Space::new(1000 * MIB, &usage, None).take(&ADDITION, Normal).is_ok()
    };
    assert_eq!([500 * MIB, 20 * MIB].map(fits), [false, true]);
}

#[test]
fn data_that_compresses_needs_less_room_for_its_copy() {
    let usage = Usage { live: 1000 * MIB, database: 200 * MIB, journal: 10 * MIB };
    assert!(Space::new(600 * MIB, &usage, None).take(&ADDITION, Normal).is_ok());
}

#[test]
fn updates_leave_a_compaction_the_room_that_it_still_needs() {
    let usage = Usage { live: 100 * MIB, database: 170 * MIB, journal: 200 * MIB };
    let fits = |written: Option<u64>, priority| {
        let under_way =
            written.map(|written| Copying { size: usage.copy(), written, replaces: usage.on_disk() });
        Space::new(100 * MIB, &usage, under_way).take(&UPDATE, priority).is_ok()
    };
    assert_eq!([None, Some(0), Some(150 * MIB)].map(|written| fits(written, Normal)), [true, false, true]);
    assert!(fits(Some(0), High));
}

/// Each copy is as large as it can be, and the writer adds whenever it may.
#[test]
fn a_store_that_has_filled_its_disk_takes_updates_for_ever() {
    for disk in [100 * MIB, 384 * MIB, 5000 * MIB] {
        for copied_for_each_commit in [MIB / 20, MIB, 1000 * MIB] {
            let (mut usage, mut under_way, mut copy) = (Usage::default(), None::<Copying>, 0);
            for _ in 0..100 * disk / MIB {
                let available = disk - usage.on_disk() - under_way.map_or(0, |copying| copying.written);
                if under_way.is_none() && usage.is_compaction_due(available) {
                    assert!(usage.copy_if_sure_to_fit(available).is_some(), "no room on a disk of {disk}");
                    (under_way, copy) = (
                        Some(Copying { size: usage.copy(), written: 0, replaces: usage.on_disk() }),
                        usage.copy(),
                    );
                }
                let mut space = Space::new(available, &usage, under_way);
                if space.take(&ADDITION, Normal).is_ok() {
                    (usage.live, usage.journal) = (usage.live + MIB, usage.journal + MIB);
                } else if space.take(&UPDATE, Normal).is_ok() {
                    usage.journal += MIB;
                } else {
                    assert!(under_way.is_some(), "stuck on a disk of {disk}, at {copied_for_each_commit}");
                }
                under_way
                    .iter_mut()
                    .for_each(|it| it.written = copy.min(it.written + copied_for_each_commit));
                if let Some(ended) = under_way.take_if(|copying| copying.written == copy) {
                    (usage.database, usage.journal) = (copy, usage.on_disk() - ended.replaces);
                }
            }
            assert!(usage.live > (disk - 100 * MIB) / 6, "{} bytes on a disk of {disk}", usage.live);
        }
    }
}
