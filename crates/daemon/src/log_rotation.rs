//! Bounds the logs of `flyball up`, which leaves no supervisor behind to do so.
//!
//! It names their folder to every daemon, and each rotates all the logs there, since etcd and containerd
//! do not rotate their own. A log is copied and emptied, because its writer keeps it open for appending.
//! A line that is written between the two steps is lost.

use std::{
    env,
    fs::{self, File},
    io,
    path::{Path, PathBuf},
    time::Duration,
};

use tokio::task::spawn_blocking;
use tracing::warn;

/// The variable that names the folder. Each `NAME.log` in it becomes `NAME.log.1` when it is full.
pub const ROTATE_LOGS: &str = "FLYBALL_ROTATE_LOGS";
const MAX_LOG_BYTES: u64 = 10 << 20;
const PERIOD: Duration = Duration::from_secs(30);

pub async fn keep_rotated() {
    let Some(folder) = env::var_os(ROTATE_LOGS) else { return };
    loop {
        for log in full_logs(folder.as_ref()) {
            if let Ok(Err(error)) = spawn_blocking(move || rotate(&log)).await {
                warn!(%error, "cannot rotate a log");
            }
        }
        tokio::time::sleep(PERIOD).await;
    }
}

fn full_logs(folder: &Path) -> Vec<PathBuf> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    let full = entries.filter(|entry| entry.metadata().is_ok_and(|file| file.len() >= MAX_LOG_BYTES));
    full.map(|entry| entry.path()).filter(|path| path.extension().is_some_and(|it| it == "log")).collect()
}

fn rotate(path: &Path) -> io::Result<()> {
    let mut log = File::options().read(true).write(true).open(path)?;
    // Another daemon may be doing this, or may just have done it.
    if log.try_lock().is_ok() && log.metadata()?.len() >= MAX_LOG_BYTES {
        io::copy(&mut log, &mut File::create(path.with_extension("log.1"))?)?;
        log.set_len(0)?;
    }
    Ok(())
}
