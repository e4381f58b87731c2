//! Timestamps and durations.

use jiff::Zoned;
use jiff::fmt::temporal::DateTimeParser;
use jiff::tz::TimeZone;

use super::operators::in_range;
use super::{Fault, Meter, Outcome, Signatures, Type, Val, or_fail};
use crate::custom::formats;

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

pub fn call<'a>(name: &str, arguments: &[Val<'a>], meter: &Meter) -> Outcome<'a> {
    use Val::*;
    /// Finding a time zone may read a file.
    const ZONE_COST: usize = 100;
    Ok(match (name, arguments) {
        ("duration", [same @ Duration(_)]) | ("timestamp", [same @ Timestamp(_)]) => same.clone(),
        ("duration", [String(text)]) => {
            Duration(or_fail(formats::go_duration(text), "expected a duration such as 1h30m")?)
        }
        ("timestamp", [String(text)]) => {
            Timestamp(or_fail(formats::date_time(text), "expected an RFC 3339 time")?)
        }
        ("timestamp", [Int(second)]) => Timestamp(in_range(jiff::Timestamp::from_second(*second).ok())?),
        ("getHours", [Duration(duration)]) => Int(duration.as_hours()),
        ("getMinutes", [Duration(duration)]) => Int(duration.as_mins()),
        ("getSeconds", [Duration(duration)]) => Int(duration.as_secs()),
        ("getMilliseconds", [Duration(duration)]) => Int(in_range(duration.as_millis().try_into().ok())?),
        (_, [Timestamp(time)]) => Int(part(name, &time.to_zoned(TimeZone::UTC))?.into()),
        (_, [Timestamp(time), String(zone)]) => {
            meter.charge(ZONE_COST)?;
            let zone = DateTimeParser::new().parse_time_zone(&**zone).map_err(Fault::because)?;
            Int(part(name, &time.to_zoned(zone))?.into())
        }
        _ => return Err(Fault::NoOverload),
    })
}

fn part(name: &str, time: &Zoned) -> Result<i16, Fault> {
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
        _ => return Err(Fault::NoOverload),
    })
}
