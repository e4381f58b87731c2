//! The CPU time that a poll takes.

use std::{
    cell::Cell,
    time::{Duration, Instant},
};

use rustix::time::{ClockId, clock_gettime};

use super::LONG_POLL_NANOS;

/// A poll that the kernel has preempted must not count as long: each change of threads spreads the heap
/// over one more thread. The thread's CPU clock tells, but takes a system call, so it is read only now and then.
#[derive(Clone, Copy)]
pub struct Stopwatch {
    start: Instant,
    /// From up to `MAX_READING_AGE` before the start.
    cpu_nanos: u64,
}

impl Stopwatch {
    const MAX_READING_AGE: Duration = Duration::from_micros(250);

    pub fn start() -> Self {
        thread_local!(static READING: Cell<Option<Stopwatch>> = const { Cell::new(None) });
        let start = Instant::now();
        let recent = READING.get().filter(|reading| start - reading.start < Self::MAX_READING_AGE);
        let reading = recent.unwrap_or_else(|| Self { start, cpu_nanos: thread_cpu_nanos() });
        READING.set(Some(reading));
        Self { start, ..reading }
    }

    pub fn nanos(self) -> u64 {
        let elapsed = self.start.elapsed().as_nanos() as u64;
        if elapsed > LONG_POLL_NANOS { elapsed.min(thread_cpu_nanos() - self.cpu_nanos) } else { elapsed }
    }
}

pub fn thread_cpu_nanos() -> u64 {
    Duration::try_from(clock_gettime(ClockId::ThreadCPUTime)).unwrap_or_default().as_nanos() as u64
}
