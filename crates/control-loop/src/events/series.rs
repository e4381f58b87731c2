//! Turns occurrences into Event objects: a repeat raises a count, many that are alike become one, and
//! a flood is thinned out.

use std::{
    collections::BTreeMap,
    hash::{DefaultHasher, Hash, Hasher},
    mem,
    num::NonZeroUsize,
};

use flyball_api::{Meta, ObjectKey, kinds::Event};
use jiff::{SignedDuration, Timestamp};
use k8s_openapi::api::core::v1::{EventSource, ObjectReference};
use lru::LruCache;

use super::{Note, Subject};

const REMEMBERED: NonZeroUsize = NonZeroUsize::new(4096).expect("not zero");
/// After this long without a repeat, a series is over. It outlasts the longest back-off.
const LULL: SignedDuration = SignedDuration::from_mins(6);
/// For one subject and reason: this many events at once, and then one for each `REFILL`.
const BURST: i32 = 25;
const REFILL: SignedDuration = SignedDuration::from_mins(1);
/// For one subject and reason: this many messages get an event each, and the others share one.
const MOST_DISTINCT: u8 = 9;
const COMBINED: &str = "(combined from similar events): ";
const LONGEST_MESSAGE: usize = 1024;
/// Leaves room in a name for the suffix.
const LONGEST_NAME_PREFIX: usize = 230;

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

/// Its keys are [fingerprints](fingerprint), which take a tenth of the room of what they stand for.
pub(super) struct Tally {
    /// By subject and note.
    series: LruCache<u64, Series>,
    /// By subject and reason.
    topics: LruCache<u64, Topic>,
    last_id: i128,
}

struct Topic {
    /// When it will have its whole burst back.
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

impl Tally {
    pub fn new() -> Self {
        let mut tally = Self { series: LruCache::unbounded(), topics: LruCache::unbounded(), last_id: 0 };
        // A bounded cache would allocate its whole table up front.
        tally.series.resize(REMEMBERED);
        tally.topics.resize(REMEMBERED);
        tally
    }

    /// The events to write, each once and in its latest state.
    pub fn count(&mut self, occurrences: impl Iterator<Item = Occurrence>) -> Vec<Entry> {
        let mut entries = BTreeMap::<_, Entry>::new();
        for mut occurrence in occurrences {
            let Occurrence { subject, note, time, .. } = &mut occurrence;
            self.forget_idle(*time);
            let topic_key = fingerprint((&*subject, note.reason));
            let topic = self
                .topics
                .get_or_insert_mut(topic_key, || Topic { refilled_at: *time, distinct_messages: 0 });
            let mut key = fingerprint((&*subject, &*note));
            if !self.series.contains(&key) && !topic.admits_message() {
                key = topic_key;
                note.message.insert_str(0, COMBINED);
            }
            let series = self.series.get_or_insert_mut(key, || {
                self.last_id = time.as_nanosecond().max(self.last_id + 1);
                Series { id: self.last_id, first: *time, last: *time, count: 0, is_written: false }
            });
            (series.count, series.last) = (series.count.saturating_add(1), *time);
            if topic.admits_write(*time) {
                let is_new = !mem::replace(&mut series.is_written, true)
                    || entries.get(&series.id).is_some_and(|earlier| earlier.is_new);
                entries.insert(series.id, Entry { event: event(occurrence, series), is_new });
            }
        }
        entries.into_values().collect()
    }

    fn forget_idle(&mut self, now: Timestamp) {
        while self.series.peek_lru().is_some_and(|(_, series)| now.duration_since(series.last) > LULL) {
            self.series.pop_lru();
        }
        while self.topics.peek_lru().is_some_and(|(_, topic)| topic.refilled_at < now) {
            self.topics.pop_lru();
        }
    }
}

impl Topic {
    fn admits_message(&mut self) -> bool {
        self.distinct_messages = self.distinct_messages.saturating_add(1);
        self.distinct_messages <= MOST_DISTINCT
    }

    fn admits_write(&mut self, time: Timestamp) -> bool {
        // Only a clock that has gone back leaves it further ahead than a whole burst.
        if self.refilled_at > time + REFILL * BURST {
            self.refilled_at = time;
        }
        let after_this = self.refilled_at.max(time) + REFILL;
        let is_allowed = after_this <= time + REFILL * BURST;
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
    let prefix = name[..name.floor_char_boundary(LONGEST_NAME_PREFIX)].trim_end_matches(['.', '-']);
    let home = if namespace.is_empty() { "default" } else { namespace };
    note.message.truncate(note.message.floor_char_boundary(LONGEST_MESSAGE));
    Event {
        metadata: Meta::named(&ObjectKey::new(home, format!("{prefix}.{:x}", series.id))),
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
        let mut tally = Tally::new();
        let first = tally.count([occurrence(1, "a"), occurrence(1, "b")].into_iter());
        let later = tally.count([occurrence(2, "a"), occurrence(3, "a")].into_iter());
        assert_ne!(first[0].event.metadata.name, first[1].event.metadata.name);
        let [repeat] = &later[..] else { panic!("expected one event") };
        assert_eq!(
            (&repeat.event.metadata, repeat.event.count, repeat.is_new),
            (&first[0].event.metadata, 3, false)
        );
    }

    #[test]
    fn a_series_is_forgotten_after_a_lull() {
        let mut tally = Tally::new();
        tally.count([occurrence(0, "once"), occurrence(0, "often"), occurrence(300, "often")].into_iter());
        assert_eq!(tally.count([occurrence(600, "often")].into_iter())[0].event.count, 3);
        assert_eq!(tally.series.len(), 1);
    }

    #[test]
    fn a_flood_is_cut_to_a_burst_and_then_a_trickle() {
        let mut tally = Tally::new();
        let mut written =
            |second| (0..100).flat_map(|n| tally.count([occurrence(second, n)].into_iter())).count();
        assert_eq!((written(0), written(120)), (BURST as usize, 2));
    }

    #[test]
    fn from_the_tenth_message_on_there_is_one_event() {
        let entries = Tally::new().count((1..=20).map(|n| occurrence(0, n)));
        let Entry { event, is_new } = entries.last().unwrap();
        assert_eq!((entries.len(), event.count, *is_new), (10, 11, true));
        assert_eq!(event.message, "(combined from similar events): 20");
    }
}
