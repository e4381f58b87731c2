//! Timestamps and durations.

use jiff::SignedDuration;
use jiff::civil::DateTime;

use super::operators::in_range;
use super::{Budget, EvalError, EvalResult, Signatures, Type, Val, or_fail};
use crate::formats::time::{Time, go_duration};

const CLOCK: &[&str] = &["getHours", "getMinutes", "getSeconds", "getMilliseconds"];
const CALENDAR: &[&str] =
    &["getFullYear", "getMonth", "getDate", "getDayOfMonth", "getDayOfWeek", "getDayOfYear"];

pub fn declare(all: &mut Signatures) {
    use Type::*;
    all.global(&["duration"], &[String], Duration);
    all.global(&["duration"], &[Duration], Duration);
    for from in [String, Int, Timestamp] {
        all.global(&["timestamp"], &[from], Timestamp);
    }
    all.method(CLOCK, &[Duration], Int);
    for parts in [CLOCK, CALENDAR] {
        all.method(parts, &[Timestamp], Int);
        all.method(parts, &[Timestamp, String], Int);
    }
}

pub fn call<'a>(name: &str, arguments: &[Val<'a>], budget: &Budget) -> EvalResult<'a> {
    use Val::*;
    /// Finding a time zone may read a file.
    const ZONE_COST: usize = 100;
    Ok(match (name, arguments) {
        ("duration", [same @ Duration(_)]) | ("timestamp", [same @ Timestamp(_)]) => same.clone(),
        ("duration", [String(text)]) => {
            Duration(or_fail(go_duration(text), "expected a duration such as 1h30m")?)
        }
        ("timestamp", [String(text)]) => {
            let time = or_fail(Time::parse(text), "expected an RFC 3339 time")?;
            Timestamp(in_range(time.checked_add(SignedDuration::ZERO))?)
        }
        ("timestamp", [Int(second)]) => {
            Timestamp(in_range(Time::UNIX_EPOCH.checked_add(SignedDuration::from_secs(*second)))?)
        }
        ("getHours", [Duration(duration)]) => Int(duration.as_hours()),
        ("getMinutes", [Duration(duration)]) => Int(duration.as_mins()),
        ("getSeconds", [Duration(duration)]) => Int(duration.as_secs()),
        ("getMilliseconds", [Duration(duration)]) => Int(in_range(duration.as_millis().try_into().ok())?),
        (_, [Timestamp(time)]) => Int(part(name, in_range(time.at_offset(SignedDuration::ZERO))?)?.into()),
        (_, [Timestamp(time), String(zone)]) => {
            budget.charge(ZONE_COST)?;
            let offset = or_fail(offset(zone, *time), "expected a time zone such as Europe/Paris or +01:00")?;
            Int(part(name, in_range(time.at_offset(offset))?)?.into())
        }
        _ => return Err(EvalError::NoOverload),
    })
}

fn offset(zone: &str, time: Time) -> Option<SignedDuration> {
    if let Some((hours, minutes)) = zone.split_once(':') {
        let (hours, minutes) =
            (i64::from(hours.parse::<i32>().ok()?), i64::from(minutes.parse::<i32>().ok()?));
        return Some(SignedDuration::from_mins(
            hours * 60 + if zone.starts_with('-') { -minutes } else { minutes },
        ));
    }
    if matches!(zone, "" | "UTC" | "Local") {
        return Some(SignedDuration::ZERO);
    }
    let found = jiff::tz::db().get(zone).ok().filter(|found| found.iana_name() == Some(zone))?;
    Some(SignedDuration::from_secs(found.to_offset(time.nearest_timestamp()).seconds().into()))
}

fn part(name: &str, time: DateTime) -> Result<i16, EvalError> {
    Ok(match name {
        "getFullYear" => time.year(),
        "getMonth" => (time.month() - 1).into(),
        "getDate" => time.day().into(),
        "getDayOfMonth" => (time.day() - 1).into(),
        "getDayOfWeek" => time.weekday().to_sunday_zero_offset().into(),
        "getDayOfYear" => time.day_of_year() - 1,
        "getHours" => time.hour().into(),
        "getMinutes" => time.minute().into(),
        "getSeconds" => time.second().into(),
        "getMilliseconds" => time.millisecond(),
        _ => return Err(EvalError::NoOverload),
    })
}
