//! Turns occurrences into Event objects, as client-go's event correlator does: a repeat raises a count, many
//! similar events are combined into one, and writes are rate limited.

use std::{
    collections::BTreeMap,
    hash::{DefaultHasher, Hash, Hasher},
    mem,
    num::NonZeroUsize,
};

use flyball_api::{ErrorCause, Meta, ObjectKey, kinds::Event};
use jiff::{SignedDuration, Timestamp};
use k8s_openapi::api::core::v1::{EventSource, ObjectReference};
use lru::LruCache;

use super::{Note, Subject};

const CACHE_SIZE: NonZeroUsize = NonZeroUsize::new(4096).expect("not zero");
/// A series ends after this long without a repeat. It is longer than any controller's backoff.
const SERIES_TIMEOUT: SignedDuration = SignedDuration::from_mins(6);
/// A token bucket for each subject and reason: this many writes at once, and then one for each
/// `REFILL_INTERVAL`.
const BURST: i32 = 25;
const REFILL_INTERVAL: SignedDuration = SignedDuration::from_mins(1);
/// For one subject and reason: this many messages get an event each, and the others share one.
const MAX_DISTINCT_MESSAGES: u8 = 9;
/// Starts the message of the one event that stands for many similar ones.
pub const COMBINED_EVENT_PREFIX: &str = "(combined from similar events): ";
const MAX_MESSAGE_BYTES: usize = 1024;
/// Leaves room in a name for the suffix.
const MAX_NAME_PREFIX_BYTES: usize = 230;

pub(super) struct Occurrence {
    pub source: &'static str,
    pub subject: Subject,
    pub note: Note,
    pub time: Timestamp,
}

/// An event to write.
pub(super) struct Entry {
    pub event: Event,
    pub is_new: bool,
}

/// The caches are keyed by [hashes](fingerprint), which take a tenth of the memory of the full keys.
pub(super) struct Correlator {
    /// By subject and note.
    series: LruCache<u64, Series>,
    /// By subject and reason.
    limits: LruCache<u64, RateLimit>,
    last_id: i128,
}

struct RateLimit {
    /// When the token bucket will be full again.
    refilled_at: Timestamp,
    distinct_messages: u8,
}

struct Series {
    id: i128,
    first: Timestamp,
    last: Timestamp,
    count: i32,
    is_written: bool,
}

impl Correlator {
    pub fn new() -> Self {
        let mut correlator =
            Self { series: LruCache::unbounded(), limits: LruCache::unbounded(), last_id: 0 };
        // A bounded cache would allocate its whole table up front.
        correlator.series.resize(CACHE_SIZE);
        correlator.limits.resize(CACHE_SIZE);
        correlator
    }

    /// The events to write, each once and in its latest state.
    pub fn count(&mut self, occurrences: impl Iterator<Item = Occurrence>) -> Vec<Entry> {
        let mut entries = BTreeMap::<_, Entry>::new();
        for mut occurrence in occurrences {
            let Occurrence { subject, note, time, .. } = &mut occurrence;
            self.forget_idle(*time);
            let limit_key = fingerprint((&*subject, note.reason));
            let limit = self
                .limits
                .get_or_insert_mut(limit_key, || RateLimit { refilled_at: *time, distinct_messages: 0 });
            let mut key = fingerprint((&*subject, &*note));
            if !self.series.contains(&key) && !limit.allows_message() {
                key = limit_key;
                note.message.insert_str(0, COMBINED_EVENT_PREFIX);
            }
            let series = self.series.get_or_insert_mut(key, || {
                self.last_id = time.as_nanosecond().max(self.last_id + 1);
                Series { id: self.last_id, first: *time, last: *time, count: 0, is_written: false }
            });
            (series.count, series.last) = (series.count.saturating_add(1), *time);
            if limit.allows_write(*time) {
                let is_new = !mem::replace(&mut series.is_written, true)
                    || entries.get(&series.id).is_some_and(|earlier| earlier.is_new);
                entries.insert(series.id, Entry { event: event(occurrence, series), is_new });
            }
        }
        entries.into_values().collect()
    }

    fn forget_idle(&mut self, now: Timestamp) {
        while self
            .series
            .peek_lru()
            .is_some_and(|(_, series)| now.duration_since(series.last) > SERIES_TIMEOUT)
        {
            self.series.pop_lru();
        }
        while self.limits.peek_lru().is_some_and(|(_, limit)| limit.refilled_at < now) {
            self.limits.pop_lru();
        }
    }
}

impl RateLimit {
    fn allows_message(&mut self) -> bool {
        self.distinct_messages = self.distinct_messages.saturating_add(1);
        self.distinct_messages <= MAX_DISTINCT_MESSAGES
    }

    fn allows_write(&mut self, time: Timestamp) -> bool {
        // It can be further ahead than a whole burst only if the clock has been set back.
        if self.refilled_at > time + REFILL_INTERVAL * BURST {
            self.refilled_at = time;
        }
        let after_this = self.refilled_at.max(time) + REFILL_INTERVAL;
        let is_allowed = after_this <= time + REFILL_INTERVAL * BURST;
        if is_allowed {
            self.refilled_at = after_this;
        }
        is_allowed
    }
}

fn fingerprint(of: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    of.hash(&mut hasher);
    hasher.finish()
}

fn event(Occurrence { source, subject, mut note, time }: Occurrence, series: &Series) -> Event {
    let ObjectKey { namespace, name } = &subject.key;
    let prefix = name[..name.floor_char_boundary(MAX_NAME_PREFIX_BYTES)].trim_end_matches(['.', '-']);
    let event_namespace = if namespace.is_empty() { "default" } else { namespace };
    note.message.truncate(note.message.floor_char_boundary(MAX_MESSAGE_BYTES));
    let mut metadata = Meta::named(&ObjectKey::new(event_namespace, format!("{prefix}.{:x}", series.id)));
    metadata
        .annotations
        .extend(note.cause.map(|cause| (ErrorCause::ANNOTATION.into(), cause.as_str().into())));
    Event {
        metadata,
        involved_object: ObjectReference {
            api_version: Some(subject.resource.api_version.into()),
            kind: Some(subject.resource.kind.into()),
            namespace: Some(namespace.to_string()),
            name: Some(name.to_string()),
            uid: Some(subject.uid.to_string()),
            field_path: subject.field_path,
            resource_version: None,
        },
        type_: if note.is_warning { "Warning" } else { "Normal" }.into(),
        reason: note.reason.into(),
        message: note.message,
        count: series.count,
        first_timestamp: Some(series.first),
        last_timestamp: Some(time),
        source: EventSource { component: Some(source.into()), host: None },
        reporting_component: source.into(),
    }
}

#[cfg(test)]
mod tests {
    use flyball_api::kinds::Node;

    use super::*;

    fn occurrence(second: i64, message: impl ToString) -> Occurrence {
        let (subject, time) = (Subject::of(&Node::default()), Timestamp::from_second(second).unwrap());
        Occurrence { source: "test", subject, note: Note::normal("Happened", message), time }
    }

    #[test]
    fn a_repeat_raises_the_count_of_one_event() {
        let mut correlator = Correlator::new();
        let first = correlator.count([occurrence(1, "a"), occurrence(1, "b")].into_iter());
        let later = correlator.count([occurrence(2, "a"), occurrence(3, "a")].into_iter());
        assert_ne!(first[0].event.metadata.name, first[1].event.metadata.name);
        let [repeat] = &later[..] else { panic!("expected one event") };
        assert_eq!(
            (&repeat.event.metadata, repeat.event.count, repeat.is_new),
            (&first[0].event.metadata, 3, false)
        );
    }

    #[test]
    fn an_event_carries_the_cause_of_its_refusal() {
        let mut refused = occurrence(1, "no room");
        refused.note.cause = Some(ErrorCause::QuotaExceeded);
        let entries = Correlator::new().count([refused, occurrence(1, "done")].into_iter());
        let causes = Vec::from_iter(entries.iter().map(|entry| ErrorCause::of_event(&entry.event)));
        assert_eq!(causes, [Some(ErrorCause::QuotaExceeded), None]);
    }

    #[test]
    fn an_idle_series_is_forgotten() {
        let mut correlator = Correlator::new();
        correlator
            .count([occurrence(0, "once"), occurrence(0, "often"), occurrence(300, "often")].into_iter());
        assert_eq!(correlator.count([occurrence(600, "often")].into_iter())[0].event.count, 3);
        assert_eq!(correlator.series.len(), 1);
    }

    #[test]
    fn a_flood_is_limited_to_a_burst_and_then_the_refill_rate() {
        let mut correlator = Correlator::new();
        let mut written =
            |second| (0..100).flat_map(|n| correlator.count([occurrence(second, n)].into_iter())).count();
        assert_eq!((written(0), written(120)), (BURST as usize, 2));
    }

    #[test]
    fn from_the_tenth_message_on_there_is_one_event() {
        let entries = Correlator::new().count((1..=20).map(|n| occurrence(0, n)));
        let Entry { event, is_new } = entries.last().unwrap();
        assert_eq!((entries.len(), event.count, *is_new), (10, 11, true));
        assert_eq!(event.message, "(combined from similar events): 20");
    }
}
