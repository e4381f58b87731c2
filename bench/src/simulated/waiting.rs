//! Waits that cost little however large the cluster. Each reports its progress, and fails when that stops or a daemon dies.

use std::{collections::HashMap, time::Duration};

use anyhow::{Context, Result, ensure};
use flyball_api::{
    ApiError, ErrorReason,
    kinds::PodView,
    proto::{ListRequest, Selection, WatchRequest, WatchResponse, change, watch_response::Part},
};
use serde_json::Value;
use tokio::time::{Instant, sleep_until, timeout_at};

use super::{Simulated, all};

const REPORT_INTERVAL: Duration = Duration::from_secs(5);
/// How long a wait may go without any change.
const TIMEOUT: Duration = Duration::from_secs(180);

/// How much one object adds to a total.
type Share = fn(&Value) -> u64;

pub fn ready_replicas(workload: &Value) -> u64 {
    workload["status"]["readyReplicas"].as_u64().unwrap_or_default()
}

impl Simulated {
    /// Waits until the shares of the selected objects add up to `goal`.
    pub async fn await_total(&self, what: &str, selection: Selection, goal: u32, share: Share) -> Result<()> {
        let mut wait = Wait::new(self);
        'relist: loop {
            let request = WatchRequest { selections: vec![selection.clone()], ..Default::default() };
            let (mut watch, mut running_total) = (self.client.watch(request).await?, RunningTotal::default());
            loop {
                let poll = wait.next_poll();
                while let Ok(message) = timeout_at(poll, watch.message()).await {
                    match message.map_err(ApiError::from) {
                        Err(error) if error.reason == ErrorReason::Expired => continue 'relist,
                        message => running_total.note(message?.context("the watch has ended")?),
                    }
                }
                let total = running_total.total(share)?;
                if running_total.has_snapshot && total == u64::from(goal) {
                    return Ok(());
                }
                wait.report(format!("{total} of {goal} {what}"))?;
            }
        }
    }

    /// The sum of the selected objects' shares, as it is now.
    pub async fn total(&self, selection: Selection, share: Share) -> Result<u64> {
        let objects = self.client.list_all(selection).await?;
        objects.iter().map(|object| Ok(share(&object.json.parse::<Value>()?))).sum()
    }

    pub async fn await_no_pods(&self) -> Result<()> {
        let mut wait = Wait::new(self);
        let request = ListRequest { selection: Some(all::<PodView>()), limit: 1, ..Default::default() };
        while let Some(first) = self.client.list(request.clone()).await?.objects.pop() {
            wait.report(format!("pods remain, such as {}", first.name))?;
            sleep_until(wait.next_poll() + Duration::from_millis(20)).await;
        }
        Ok(())
    }
}

/// Reads only the last state that an object had between two polls.
#[derive(Default)]
struct RunningTotal {
    has_snapshot: bool,
    /// `None` for an object that is gone.
    unread: HashMap<String, Option<String>>,
    shares: HashMap<String, u64>,
    sum: u64,
}

impl RunningTotal {
    fn note(&mut self, message: WatchResponse) {
        self.has_snapshot |= message.part() == Part::SnapshotEnd;
        for change in message.changes {
            let exists = change.r#type() != change::Type::Deleted;
            self.unread.extend(change.object.map(|object| (object.name, exists.then_some(object.json))));
        }
    }

    fn total(&mut self, share: Share) -> Result<u64> {
        for (name, json) in self.unread.drain() {
            let now = json.map(|json| json.parse::<Value>()).transpose()?.as_ref().map_or(0, share);
            self.sum = self.sum + now - self.shares.insert(name, now).unwrap_or_default();
        }
        Ok(self.sum)
    }
}

struct Wait<'a> {
    cluster: &'a Simulated,
    began: Instant,
    reported: Instant,
    changed: Instant,
    state: String,
}

impl<'a> Wait<'a> {
    fn new(cluster: &'a Simulated) -> Self {
        let now = Instant::now();
        Self { cluster, began: now, reported: now, changed: now, state: String::new() }
    }

    /// Polls grow rarer as the wait goes on, so that they cost little and its length is still known to 1%.
    fn next_poll(&self) -> Instant {
        Instant::now() + self.began.elapsed() / 100 + Duration::from_millis(1)
    }

    fn report(&mut self, state: String) -> Result<()> {
        if state != self.state {
            (self.state, self.changed) = (state, Instant::now());
        }
        ensure!(self.changed.elapsed() < TIMEOUT, "stuck for {TIMEOUT:?} at {}", self.state);
        if self.reported.elapsed() >= REPORT_INTERVAL {
            self.reported = Instant::now();
            let resident: f64 = self.cluster.usage()?.daemons.values().map(|it| it.resident_mib).sum();
            eprintln!("  {:>4} s: {}; {resident:.0} MiB in all", self.began.elapsed().as_secs(), self.state);
        }
        Ok(())
    }
}
