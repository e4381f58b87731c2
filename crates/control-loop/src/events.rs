//! Events, which tell users what a daemon did or could not do.
//!
//! Recording never waits and never fails. Events are written in the background, repeats are counted on one
//! Event object, and many events about one subject are rate limited. During a burst, events are delayed for a
//! few seconds at most, so that the writes that cause them go first. An event may be lost.

mod series;

use std::{iter, time::Duration};

use flyball_api::{ErrorCause, ErrorReason, Kind, Meta, ObjectKey, Resource, Uid, kinds::Event, proto};
use flyball_client::Client;
use futures::future::join_all;
use serde_json::json;
use tokio::{
    sync::mpsc,
    time::{Instant, sleep},
};
use tracing::debug;

pub use self::series::COMBINED_EVENT_PREFIX;
use self::series::{Correlator, Entry, Occurrence};
use crate::{Clock, write::text};

/// Enough for one event about each pod of the largest cluster.
const MAX_QUEUED: usize = 200_000;
/// The same limit as on the writes that cause events, so that events keep up with them.
const MAX_IN_FLIGHT: usize = 128;
/// Events are collected for this long before they are written, which also lets the next urgent writes go first.
const BATCH_DELAY: Duration = Duration::from_millis(20);
/// A burst lasts for as long as each check finds at least this many new events.
const BURST_THRESHOLD: usize = 8;
const BURST_CHECK_INTERVAL: Duration = Duration::from_millis(200);
const MAX_DELAY: Duration = Duration::from_secs(5);
const MAX_DELAYED: usize = 10_000;

/// What an event says.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Note {
    /// Whether its type is `Warning` and not `Normal`.
    pub is_warning: bool,
    /// One word, such as `SuccessfulCreate`.
    pub reason: &'static str,
    /// A sentence for the user.
    pub message: String,
    pub(crate) subject: Option<Subject>,
    /// Of the refusal that it reports.
    pub(crate) cause: Option<ErrorCause>,
}

impl Note {
    /// An event about something that went as it should.
    pub fn normal(reason: &'static str, message: impl ToString) -> Self {
        Self { is_warning: false, reason, message: message.to_string(), subject: None, cause: None }
    }

    /// An event about something that needs attention.
    pub fn warning(reason: &'static str, message: impl ToString) -> Self {
        Self { is_warning: true, ..Self::normal(reason, message) }
    }

    /// For a note that is about something other than the subject of its plan.
    pub fn about(self, subject: Subject) -> Self {
        Self { subject: Some(subject), ..self }
    }
}

/// What an event is about.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Subject {
    /// The object's resource.
    pub resource: Resource,
    /// The object's namespace and name.
    pub key: ObjectKey,
    /// The object's uid.
    pub uid: Uid,
    /// A part of the object, such as `spec.containers{web}`.
    pub field_path: Option<String>,
}

impl Subject {
    /// This object.
    pub fn of<K: Kind>(object: &K) -> Self {
        Self::new(K::resource(), object.meta())
    }

    /// An object of any kind.
    pub fn new(resource: &Resource, meta: &Meta) -> Self {
        Self { resource: resource.clone(), key: meta.key(), uid: meta.uid.clone(), field_path: None }
    }
}

/// Writes events for a program that has no [`Plan`](crate::Plan) to give them.
///
/// Cheap to clone. Its background task ends after the last clone is dropped.
#[derive(Clone)]
pub struct Recorder {
    queue: mpsc::Sender<Occurrence>,
    clock: Clock,
}

impl Recorder {
    /// Every event is written with these options, so a leader's are fenced like its other writes.
    pub fn spawn(client: Client, options: proto::WriteOptions, clock: Clock) -> Self {
        let (queue, occurrences) = mpsc::channel(MAX_QUEUED);
        tokio::spawn(write_all(occurrences, client, proto::WriteOptions { quiet: true, ..options }));
        Self { queue, clock }
    }

    /// `source` is the reporting component, such as `deployment-controller`.
    pub fn record(&self, source: &'static str, subject: &Subject, note: Note) {
        let occurrence = Occurrence { source, subject: subject.clone(), note, time: self.clock.now() };
        if self.queue.try_send(occurrence).is_err() {
            debug!(key = %subject.key, "too many events are queued; dropping one");
        }
    }
}

async fn write_all(
    mut occurrences: mpsc::Receiver<Occurrence>,
    client: Client,
    options: proto::WriteOptions,
) {
    let mut correlator = Correlator::new();
    while let Some(first) = occurrences.recv().await {
        wait_for_batch(|| occurrences.len()).await;
        let queued = iter::once(first).chain(iter::from_fn(|| occurrences.try_recv().ok()));
        let mut batch = Vec::from_iter(queued).into_iter();
        while batch.len() > 0 {
            let entries = correlator.count(batch.by_ref().take(MAX_IN_FLIGHT));
            join_all(entries.iter().map(|entry| write(entry, &client, &options))).await;
        }
    }
}

/// Waits for more events to batch, and then until any burst is over.
async fn wait_for_batch(queued: impl Fn() -> usize) {
    let (deadline, mut seen) = (Instant::now() + MAX_DELAY, 0);
    sleep(BATCH_DELAY).await;
    while (seen + BURST_THRESHOLD..MAX_DELAYED).contains(&queued()) && Instant::now() < deadline {
        seen = queued();
        sleep(BURST_CHECK_INTERVAL).await;
    }
}

async fn write(Entry { event, is_new }: &Entry, client: &Client, options: &proto::WriteOptions) {
    let (target, options) =
        (Some(proto::Target::new(Event::resource(), &event.metadata.key())), Some(options.clone()));
    let create = || {
        client.create(proto::CreateRequest {
            target: target.clone(),
            json: text(&event.encode()),
            options: options.clone(),
        })
    };
    let written = if *is_new {
        create().await
    } else {
        let mut patch =
            json!({"count": event.count, "lastTimestamp": event.last_timestamp, "message": event.message});
        // An event that combines several refusals has the cause of the latest, as it has its message.
        if event.type_ == "Warning" {
            let cause = event.metadata.annotation(ErrorCause::ANNOTATION);
            patch["metadata"] = json!({"annotations": {ErrorCause::ANNOTATION: cause}});
        }
        let json = text(&patch);
        match client
            .patch(proto::PatchRequest {
                target: target.clone(),
                json,
                options: options.clone(),
                ..Default::default()
            })
            .await
        {
            Err(error) if error.reason == ErrorReason::NotFound => create().await,
            patched => patched,
        }
    };
    if let Err(error) = written {
        debug!(key = %event.metadata.key(), %error, "cannot write an event");
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn only_a_burst_is_delayed_and_only_within_bounds() {
        for (per_millisecond, lasting, held) in
            [(1, 3, 20), (1, 1000, 1220), (1, 60_000, 5020), (20, 60_000, 620)]
        {
            let start = Instant::now();
            wait_for_batch(|| per_millisecond * lasting.min(start.elapsed().as_millis() as usize)).await;
            assert_eq!(start.elapsed(), Duration::from_millis(held));
        }
    }
}
