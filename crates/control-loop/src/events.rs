//! Events, which tell users what a daemon did or could not do.
//!
//! Recording never waits and never fails. Events are written in the background, repeats are counted
//! on one object, and a flood about one subject is thinned out. In a burst they let the writes that
//! cause them go first, for a few seconds at most. An event may be lost.

mod series;

use std::{iter, time::Duration};

use flyball_api::{ErrorReason, Kind, Meta, ObjectKey, Resource, Uid, kinds::Event, proto};
use flyball_client::Client;
use futures::future::join_all;
use serde_json::json;
use tokio::{
    sync::mpsc,
    time::{Instant, sleep},
};
use tracing::debug;

use self::series::{Entry, Occurrence, Tally};
use crate::{Clock, write::text};

/// Room for one about each pod of the largest cluster.
const MOST_QUEUED: usize = 200_000;
/// As many as a daemon has of the writes that cause them, so that events keep up.
const MOST_IN_FLIGHT: usize = 128;
/// Events wait this long for each other, which also keeps them out of the way of the writes that come next.
const GATHERING: Duration = Duration::from_millis(20);
/// A burst lasts while this many more events have come at each look.
const BURST: usize = 8;
const BURST_LOOK: Duration = Duration::from_millis(200);
const LONGEST_HOLD: Duration = Duration::from_secs(5);
const MOST_HELD: usize = 10_000;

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
}

impl Note {
    /// An event about something that went as it should.
    pub fn normal(reason: &'static str, message: impl ToString) -> Self {
        Self { is_warning: false, reason, message: message.to_string(), subject: None }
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
        let (queue, occurrences) = mpsc::channel(MOST_QUEUED);
        tokio::spawn(write_all(occurrences, client, proto::WriteOptions { quiet: true, ..options }));
        Self { queue, clock }
    }

    /// `source` is the component that speaks, such as `deployment-controller`.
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
    let mut tally = Tally::new();
    while let Some(first) = occurrences.recv().await {
        gather(|| occurrences.len()).await;
        let count = 1 + occurrences.len();
        let mut gathered = iter::once(first).chain(iter::from_fn(|| occurrences.try_recv().ok()));
        for _ in 0..count.div_ceil(MOST_IN_FLIGHT) {
            let entries = tally.count(gathered.by_ref().take(MOST_IN_FLIGHT));
            join_all(entries.iter().map(|entry| write(entry, &client, &options))).await;
        }
    }
}

/// Waits for more events, and for the end of a burst.
async fn gather(queued: impl Fn() -> usize) {
    let (deadline, mut seen) = (Instant::now() + LONGEST_HOLD, 0);
    sleep(GATHERING).await;
    while (seen + BURST..MOST_HELD).contains(&queued()) && Instant::now() < deadline {
        seen = queued();
        sleep(BURST_LOOK).await;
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
        let json = text(
            &json!({"count": event.count, "lastTimestamp": event.last_timestamp, "message": event.message}),
        );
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
    async fn only_a_burst_is_held_and_only_within_bounds() {
        for (per_millisecond, lasting, held) in
            [(1, 3, 20), (1, 1000, 1220), (1, 60_000, 5020), (20, 60_000, 620)]
        {
            let start = Instant::now();
            gather(|| per_millisecond * lasting.min(start.elapsed().as_millis() as usize)).await;
            assert_eq!(start.elapsed(), Duration::from_millis(held));
        }
    }
}
