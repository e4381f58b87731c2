//! Tidying up after work, without costing an idle daemon anything worth counting.

use std::time::Duration;

use tokio::{runtime::Handle, time::sleep};

const PERIOD: Duration = Duration::from_secs(2);
/// Less work than this leaves nothing worth tidying.
const WORK: Duration = Duration::from_millis(20);

/// Calls `tidy` every two seconds while the daemon works, and once more when it has stopped.
///
/// An allocator returns freed memory to the system only in the course of later allocations, so a daemon
/// that falls idle after a burst would otherwise stay at its peak.
pub fn after_work(tidy: impl Fn() + Send + 'static) {
    let metrics = Handle::current().metrics();
    let worked = move || (0..metrics.num_workers()).map(|it| metrics.worker_total_busy_duration(it)).sum();
    tokio::spawn(repeat(worked, tidy));
}

async fn repeat(worked: impl Fn() -> Duration, tidy: impl Fn()) {
    let mut tidied_at = Duration::ZERO;
    loop {
        sleep(PERIOD).await;
        if worked() >= tidied_at + WORK {
            tidied_at = worked();
            tidy();
        }
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use tokio::time::{Instant, timeout};

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn tidying_ends_with_the_work() {
        let (start, calls) = (Instant::now(), Cell::new(0));
        let worked = || start.elapsed().min(Duration::from_secs(5));
        timeout(Duration::from_secs(60), repeat(worked, || calls.set(calls.get() + 1))).await.unwrap_err();
        assert_eq!(calls.get(), 3);
    }
}
