//! The small formats. Every input goes to each of them.

use std::{
    fmt::{Debug, Display},
    str::FromStr,
    sync::LazyLock,
};

use flyball_api::{
    FieldSelector, ObjectKey, Quantity, Revision, Selector,
    indexes::Indexes,
    schedule::{Schedule, time_zone},
};
use flyball_apiserver::Stored;
use jiff::{Timestamp, tz::TimeZone};
use serde_json::Value;

pub fn check(input: &[u8]) {
    stored_object(input);
    let Ok(text) = str::from_utf8(input) else { return };
    round_trip::<Selector>(text);
    round_trip::<FieldSelector>(text);
    if let Some(quantity) = round_trip::<Quantity>(text) {
        assert_eq!(quantity.rounded_to_millis().millis(), quantity.millis());
    }
    if let Ok(indexes) = text.parse::<Indexes>() {
        assert_eq!(indexes.overlaps(&indexes), indexes.count() > 0);
    }
    if let Ok(schedule) = text.parse() {
        searches_agree(&schedule);
    }
}

fn round_trip<T: FromStr<Err: Debug> + Display + Debug + PartialEq>(text: &str) -> Option<T> {
    let value: T = text.parse().ok()?;
    assert_eq!(value.to_string().parse::<T>().expect("what is printed can be read"), value);
    Some(value)
}

/// The search forwards and the search backwards find the same times, here as the clocks go back.
fn searches_agree(schedule: &Schedule) {
    static ZONE: LazyLock<TimeZone> = LazyLock::new(|| time_zone("Europe/Paris").expect("it is a zone"));
    let now = Timestamp::constant(1_761_438_600, 0);
    let Some(next) = schedule.next_after(now, &ZONE) else { return };
    assert!(next > now);
    assert_eq!(schedule.latest_at_or_before(next, &ZONE), Some(next));
}

fn stored_object(input: &[u8]) {
    let decode = |bytes| Stored::decode(&"pods".into(), ObjectKey::new("a", "b"), bytes, Revision::ZERO);
    let Ok(stored) = decode(input.to_vec().into()) else { return };
    let lines = [stored.metadata(), stored.managed_fields(), stored.body()];
    assert!(input.ends_with(&lines.join(&b'\n')));

    let parse = serde_json::from_slice::<Value>;
    let (Ok(metadata @ Value::Object(_)), Ok(mut object)) = (parse(stored.metadata()), parse(stored.body()))
    else {
        return;
    };
    object["metadata"] = metadata;
    let again = decode(Stored::encode(&object, "v1", Timestamp::UNIX_EPOCH)).expect("it was just encoded");
    assert_eq!((&again.uid, &again.labels), (&stored.uid, &stored.labels));
    assert_eq!(again.field("spec.nodeName").as_ref(), object.pointer("/spec/nodeName"));
}
