//! The allocator of the programs that handle many objects. A write makes and drops thousands of small values,
//! on which glibc's allocator spends a third of the time.

use std::time::Duration;

/// For a program's `#[global_allocator]`. This crate does not declare one, since every program that links it,
/// other people's controllers included, would then get it.
pub use mimalloc::MiMalloc as Allocator;
use tokio::{runtime::Handle, time::sleep};

const TRIM_PERIOD: Duration = Duration::from_secs(2);
/// Less work than this frees too little memory to be worth a trim.
const MIN_BUSY_TIME: Duration = Duration::from_millis(20);

/// Returns freed memory to the system every two seconds while the daemon is busy, and once more when it is idle.
///
/// The allocator does so by itself only during later allocations, so a daemon that goes idle after a burst
/// would stay at its peak.
pub fn spawn_trimming() {
    let metrics = Handle::current().metrics();
    let busy_time = move || (0..metrics.num_workers()).map(|it| metrics.worker_total_busy_duration(it)).sum();
    tokio::spawn(trim_after_work(busy_time, || mimalloc::collect(true)));
}

async fn trim_after_work(busy_time: impl Fn() -> Duration, trim: impl Fn()) {
    let mut trimmed_at = Duration::ZERO;
    loop {
        sleep(TRIM_PERIOD).await;
        if busy_time() >= trimmed_at + MIN_BUSY_TIME {
            trimmed_at = busy_time();
            trim();
        }
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use tokio::time::{Instant, timeout};

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn trimming_ends_with_the_work() {
        let (start, calls) = (Instant::now(), Cell::new(0));
        let busy_time = || start.elapsed().min(Duration::from_secs(5));
        timeout(Duration::from_secs(60), trim_after_work(busy_time, || calls.set(calls.get() + 1)))
            .await
            .unwrap_err();
        assert_eq!(calls.get(), 3);
    }
}
