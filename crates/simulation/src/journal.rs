//! Collects a run's trace, its counts and its digest.

use std::{
    fmt::Display,
    hash::{DefaultHasher, Hash, Hasher},
    mem,
    sync::Arc,
};

use parking_lot::Mutex;
use tokio::time::Instant;

use crate::{Commit, Report, Tally, Trace, faults::Fault, situations::Situation, trace::Step};

/// Where all parts of a run record what happens. Clones share the record.
#[derive(Clone)]
pub(crate) struct Journal(Arc<Mutex<Record>>);

struct Record {
    start: Instant,
    trace: Trace,
    tally: Tally,
    digest: DefaultHasher,
}

impl Journal {
    pub fn new() -> Self {
        let (trace, tally, digest) = Default::default();
        Self(Arc::new(Mutex::new(Record { start: Instant::now(), trace, tally, digest })))
    }

    pub fn note(&self, note: impl Display) {
        let (mut record, note) = (self.0.lock(), note.to_string());
        let time = record.start.elapsed();
        (time, &note).hash(&mut record.digest);
        record.trace.push(time, Step::Note(note));
    }

    pub fn fault(&self, fault: Fault, details: impl Display) {
        *self.0.lock().tally.faults.entry(fault).or_default() += 1;
        self.note(format_args!("!! {}: {details}", fault.name()));
    }

    pub fn count(&self, situation: Situation) {
        *self.0.lock().tally.situations.entry(situation).or_default() += 1;
    }

    pub fn commit(&self, stored: &flyball_store::Commit, commit: Commit) {
        let mut record = self.0.lock();
        let time = record.start.elapsed();
        stored.writes.iter().for_each(|write| (time, write.key(), write.value()).hash(&mut record.digest));
        if !commit.is_heartbeat() && !commit.changes.is_empty() {
            record.trace.push(time, Step::Commit(commit));
        }
    }

    pub fn close(&self) -> Report {
        let Record { trace, tally, digest, .. } = &mut *self.0.lock();
        Report { tally: mem::take(tally), digest: digest.finish(), trace: mem::take(trace) }
    }
}
