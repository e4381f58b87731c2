//! A process that writes to a store until it is killed, and the check of what it leaves behind.
//!
//! The process is the test's own binary, run again. It writes in concurrent lanes. Each step of a lane
//! is one transaction that follows from the lane and the step's number alone, and that records the
//! number. So the numbers found in a store determine every byte that it should hold.

use std::collections::BTreeMap;
use std::io::{BufRead, BufReader, Lines};
use std::path::{Path, PathBuf};
use std::process::{Child, ChildStdout, Command, Stdio};
use std::sync::LazyLock;
use std::time::{Duration, Instant};
use std::{env, thread};

use bytes::Bytes;
use fastrand::Rng;
use flyball_store::{Expected, Key, SledStore, Snapshot, Store, Transaction, Write};
use futures::future::try_join_all;

pub type Outcome<T = ()> = Result<T, Box<dyn std::error::Error>>;

const LANES: usize = 6;
const KEYS_PER_LANE: u32 = 40;
/// This often, every lane but the first deletes all its keys, which makes a compaction due.
const STEPS_PER_PURGE: u64 = 60;
const FOLDER_VARIABLE: &str = "FLYBALL_TEST_WRITER_FOLDER";
const LARGEST_VALUE: usize = 1 << 20;

/// The number of steps that each lane has taken.
#[derive(Debug, Default, Clone, Copy)]
pub struct Progress([u64; LANES]);

/// A test that starts a [`Writer`] calls this first. In the writer's process it returns only an error.
pub async fn write_if_asked() -> Outcome {
    let Some(folder) = env::var_os(FOLDER_VARIABLE) else { return Ok(()) };
    println!("\nopening");
    let store = &SledStore::open(folder.as_ref())?;
    let Progress(steps) = Progress::of(&store.subscribe().await?.0)?;
    let lanes = steps.into_iter().enumerate().map(|(lane, taken)| async move {
        for step in taken + 1.. {
            store.commit(transaction(lane, step)).await?;
            println!("acknowledged {lane} {step}");
        }
        Outcome::Ok(())
    });
    try_join_all(lanes).await.map(drop)
}

/// The writing process. Dropping it kills it.
pub struct Writer {
    process: Child,
    lines: Lines<BufReader<ChildStdout>>,
    folder: PathBuf,
}

impl Writer {
    /// Returns as the writer is about to open `folder`. `test` is the name of the calling test.
    pub fn start(test: &str, folder: &Path) -> Outcome<Self> {
        let mut process = Command::new(env::current_exe()?)
            .args([test, "--exact", "--include-ignored", "--nocapture"])
            .env(FOLDER_VARIABLE, folder)
            .stdout(Stdio::piped())
            .spawn()?;
        let lines = BufReader::new(process.stdout.take().ok_or("no pipe")?).lines();
        let mut writer = Self { process, lines, folder: folder.into() };
        while writer.lines.next().ok_or("the writer did not start")?? != "opening" {}
        Ok(writer)
    }

    /// Kills the writer at a random moment after it has made some progress.
    pub fn kill_while_writing(mut self, progress: &mut Progress) -> Outcome {
        // A few hundred commits make a compaction due.
        for _ in 0..fastrand::u32(1..400) {
            progress.note(&self.lines.next().ok_or("the writer stopped by itself")??)?;
        }
        self.kill_within(Duration::from_millis(50), progress)
    }

    /// Kills the writer at a random moment while `leftover` is in its folder, or soon after.
    pub fn kill_while_compacting(mut self, leftover: &str, progress: &mut Progress) -> Outcome {
        for _ in 0..100 * STEPS_PER_PURGE * LANES as u64 {
            progress.note(&self.lines.next().ok_or("the writer stopped by itself")??)?;
            if self.folder.join(leftover).exists() {
                return self.kill_within(Duration::from_millis(1 << fastrand::u32(..9)), progress);
            }
        }
        Err(format!("there was never a {leftover}").into())
    }

    /// Kills the writer after a random part of `time`, and adds what it had acknowledged to `progress`.
    pub fn kill_within(mut self, time: Duration, progress: &mut Progress) -> Outcome {
        thread::sleep(time.mul_f64(fastrand::f64()));
        self.process.kill()?;
        self.lines.try_for_each(|line| progress.note(&line?))
    }
}

impl Drop for Writer {
    fn drop(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}

impl Progress {
    /// Checks that `folder` holds at least this progress, in whole transactions and with nothing else.
    /// Returns the time that it took to open, so that kills can be aimed at start-up.
    pub async fn verify(&mut self, folder: &Path) -> Outcome<Duration> {
        let started = Instant::now();
        let store = SledStore::open(folder)?;
        let start_up = started.elapsed();
        let (snapshot, _) = store.subscribe().await?;
        let found = Self::of(&snapshot)?;
        if found.0.iter().zip(self.0).any(|(&found, acknowledged)| found < acknowledged) {
            return Err(format!("acknowledged {self:?}, but found {found:?}").into());
        }
        assert_eq!(snapshot.revision, 1 + found.commits());
        let held: BTreeMap<_, _> =
            snapshot.entries.into_iter().map(|entry| (entry.key, entry.value)).collect();
        assert!(held == found.contents(), "the contents are not those of {found:?}");
        // An open store may be compacting, and has no `sled` between the two renames.
        drop(store);
        assert_eq!(folder.join("sled/blobs").read_dir()?.count(), 0);
        *self = found;
        Ok(start_up)
    }

    pub fn commits(&self) -> u64 {
        self.0.iter().sum()
    }

    pub fn writes(&self) -> impl Iterator<Item = Write> {
        let steps = self
            .0
            .into_iter()
            .enumerate()
            .flat_map(|(lane, taken)| (1..=taken).map(move |step| (lane, step)));
        steps.flat_map(|(lane, step)| transaction(lane, step).writes)
    }

    fn of(snapshot: &Snapshot) -> Outcome<Self> {
        let mut progress = Self::default();
        for entry in &snapshot.entries {
            if let Some(lane) = entry.key.strip_prefix("steps/") {
                progress.0[lane.parse::<usize>()?] = str::from_utf8(&entry.value)?.parse()?;
            }
        }
        Ok(progress)
    }

    fn note(&mut self, line: &str) -> Outcome {
        let numbers = line.strip_prefix("acknowledged ").and_then(|numbers| numbers.split_once(' '));
        let (lane, step) = numbers.ok_or_else(|| format!("the writer failed: {line}"))?;
        self.0[lane.parse::<usize>()?] = step.parse()?;
        Ok(())
    }

    fn contents(&self) -> BTreeMap<Key, Bytes> {
        let mut contents = BTreeMap::new();
        for write in self.writes() {
            match write {
                Write::Put { key, value } => contents.insert(key, value),
                Write::Delete { key } => contents.remove(&key),
            };
        }
        contents
    }
}

fn transaction(lane: usize, step: u64) -> Transaction {
    let mut random = Rng::with_seed(step * LANES as u64 + lane as u64);
    let counter = format!("steps/{lane}");
    let previous = if step == 1 { Expected::Absent } else { Expected::Value((step - 1).to_string().into()) };
    let mut transaction = Transaction::new().require(&*counter, previous).put(counter, step.to_string());
    if lane > 0 && step.is_multiple_of(STEPS_PER_PURGE) {
        return (0..KEYS_PER_LANE).fold(transaction, |all, key| all.delete(format!("data/{lane}/{key}")));
    }
    for _ in 0..random.u8(1..=3) {
        let key = format!("data/{lane}/{}", random.u32(..KEYS_PER_LANE));
        transaction = match random.u8(..20) {
            0..4 => transaction.delete(key),
            4..10 => transaction.put(key, noise(random.usize(..100), &mut random)),
            10..18 => transaction.put(key, noise(random.usize(..10_000), &mut random)),
            18 => transaction.put(key, noise(random.usize(..LARGEST_VALUE / 2), &mut random)),
            _ => transaction.put(key, noise(LARGEST_VALUE, &mut random)),
        };
    }
    transaction
}

pub fn noise(length: usize, random: &mut Rng) -> Bytes {
    static NOISE: LazyLock<Bytes> = LazyLock::new(|| {
        let mut noise = vec![0; 2 * LARGEST_VALUE];
        Rng::with_seed(0).fill(&mut noise);
        noise.into()
    });
    let start = random.usize(..LARGEST_VALUE);
    NOISE.slice(start..start + length)
}
