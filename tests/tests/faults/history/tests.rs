//! Tests the checker on histories that are known to be good or bad. All are about key 0, unless they say otherwise.

use super::Outcome::{Acknowledged, Refused, Unknown};
use super::*;

fn change(value: Value, revision: Revision) -> Change {
    Change { key: 0, value: Some(value), revision }
}

fn put(value: Value, replaces: Option<Revision>, outcome: Outcome) -> Event {
    Event::Wrote { key: 0, value: Some(value), replaces, outcome }
}

fn delete(replaces: Revision, outcome: Outcome) -> Event {
    Event::Wrote { key: 0, value: None, replaces: Some(replaces), outcome }
}

fn got(found: Option<Change>) -> Event {
    Event::Got { key: 0, found }
}

fn heard(after: Revision, change: Change) -> Event {
    Event::Watched { after, change }
}

fn listed(revision: Revision, found: Change) -> Event {
    Event::Listed { revision, found: vec![found] }
}

/// Value 1 is acknowledged at revision 10 and value 2 at 20. Then come `events`, one after another.
fn history(events: Vec<Event>) -> Vec<Record> {
    let all = [put(1, None, Acknowledged(10)), put(2, Some(10), Acknowledged(20))].into_iter().chain(events);
    let record = |(event, began)| Record { client: String::new(), began, ended: began + 1, event };
    all.zip((0..).step_by(2)).map(record).collect()
}

fn first_fault(history: &[Record]) -> Option<Fault> {
    check(history).first().map(|(fault, _)| *fault)
}

#[test]
fn what_a_correct_store_may_do_passes() {
    for events in [
        vec![got(Some(change(2, 20))), listed(25, change(2, 20))],
        vec![heard(5, change(1, 10)), heard(10, change(2, 20))],
        vec![put(3, Some(20), Unknown), got(Some(change(2, 20))), got(Some(change(3, 30)))],
        vec![delete(20, Unknown), got(None), put(3, None, Acknowledged(40))],
        vec![put(3, Some(10), Refused), put(4, Some(20), Acknowledged(21))],
    ] {
        let history = history(events);
        assert_eq!(first_fault(&history), None, "{history:#?}");
    }
}

#[test]
fn a_read_may_miss_a_write_that_it_overlaps() {
    let mut history = history(vec![got(Some(change(1, 10)))]);
    history[2].began = history[1].began;
    assert_eq!(first_fault(&history), None);
}

#[test]
fn each_fault_is_caught() {
    let other_key =
        |revision| Event::Wrote { key: 1, value: Some(9), replaces: None, outcome: Acknowledged(revision) };
    for (fault, events) in [
        (Fault::StaleRead, vec![got(Some(change(1, 10)))]),
        (Fault::StaleRead, vec![got(None)]),
        (Fault::StaleRead, vec![delete(10, Unknown), got(None)]),
        (Fault::StaleRead, vec![got(None), delete(20, Acknowledged(30))]),
        (Fault::StaleRead, vec![delete(20, Acknowledged(30)), got(Some(change(2, 20)))]),
        (
            Fault::StaleRead,
            vec![put(3, Some(20), Unknown), heard(20, change(3, 30)), got(Some(change(2, 20)))],
        ),
        (Fault::StaleRead, vec![listed(15, change(1, 10))]),
        (Fault::StaleRead, vec![listed(25, change(1, 10))]),
        (Fault::StaleRead, vec![other_key(30), listed(30, change(2, 20))]),
        (Fault::LostWrite, vec![put(3, Some(10), Acknowledged(30))]),
        (Fault::LostWrite, vec![put(3, None, Acknowledged(30))]),
        (Fault::LostWrite, vec![other_key(15)]),
        (Fault::Contradiction, vec![other_key(20)]),
        (Fault::Contradiction, vec![got(Some(change(2, 30)))]),
        (Fault::Phantom, vec![got(Some(change(7, 30)))]),
        (Fault::Phantom, vec![put(3, Some(20), Refused), got(Some(change(3, 30)))]),
        (Fault::Phantom, vec![heard(20, Change { key: 0, value: None, revision: 30 })]),
        (Fault::WatchGap, vec![heard(5, change(2, 20))]),
        (Fault::WatchOrder, vec![heard(20, change(2, 20))]),
        (Fault::WatchOrder, vec![heard(20, change(1, 10))]),
    ] {
        let history = history(events);
        assert_eq!(first_fault(&history), Some(fault), "{history:#?}");
    }
}
