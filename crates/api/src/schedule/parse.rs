//! Reading a schedule: five fields, a shorthand such as `@daily`, or `@every` and a duration.

use std::{num::NonZeroU64, str::FromStr};

use jiff::SignedDuration;

use super::{Calendar, Schedule, ScheduleError, Values};

/// One of the five fields. Its `names` stand for the numbers from `first` on.
struct Unit {
    label: &'static str,
    first: usize,
    last: usize,
    names: &'static [&'static str],
}

const MINUTE: Unit = Unit { label: "minute", first: 0, last: 59, names: &[] };
const HOUR: Unit = Unit { label: "hour", first: 0, last: 23, names: &[] };
const DAY: Unit = Unit { label: "day of the month", first: 1, last: 31, names: &[] };
const MONTH: Unit = Unit {
    label: "month",
    first: 1,
    last: 12,
    names: &["jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec"],
};
const WEEKDAY: Unit = Unit {
    label: "day of the week",
    first: 0,
    last: 6,
    names: &["sun", "mon", "tue", "wed", "thu", "fri", "sat"],
};

impl FromStr for Schedule {
    type Err = ScheduleError;

    fn from_str(text: &str) -> Result<Self, ScheduleError> {
        if text.contains("TZ") {
            return Err(ScheduleError(
                "cannot use TZ or CRON_TZ in schedule, use timeZone field instead".into(),
            ));
        }
        if let Some(duration) = text.strip_prefix("@every ") {
            return period(duration)
                .map(Self::Every)
                .ok_or_else(|| ScheduleError("expected a duration such as 1h30m".into()));
        }
        let fields = match text {
            "@yearly" | "@annually" => "0 0 1 1 *",
            "@monthly" => "0 0 1 * *",
            "@weekly" => "0 0 * * 0",
            "@daily" | "@midnight" => "0 0 * * *",
            "@hourly" => "0 * * * *",
            _ => text,
        };
        let [minutes, hours, days, months, weekdays] =
            fields.split_whitespace().take(6).collect::<Vec<_>>()[..]
        else {
            return Err(ScheduleError("expected exactly 5 fields, or a shorthand such as @daily".into()));
        };
        Ok(Self::Calendar(Calendar {
            minutes: MINUTE.read(minutes)?,
            hours: HOUR.read(hours)?,
            days: DAY.read(days)?,
            months: MONTH.read(months)?,
            weekdays: WEEKDAY.read(weekdays)?,
        }))
    }
}

/// Whole seconds, and at least one.
fn period(text: &str) -> Option<NonZeroU64> {
    let mut units = text.split(|c: char| c.is_ascii_digit() || "+-.".contains(c));
    let has_go_units = units.all(|unit| matches!(unit, "" | "h" | "m" | "s" | "ms" | "us" | "µs" | "ns"));
    let duration = text.parse::<SignedDuration>().ok().filter(|_| has_go_units)?;
    NonZeroU64::new(duration.as_secs().max(1).unsigned_abs())
}

impl Unit {
    fn read(&self, field: &str) -> Result<Values, ScheduleError> {
        let Self { label, first, last, .. } = self;
        field.split(',').filter(|part| !part.is_empty()).try_fold(Values::default(), |all, part| {
            let more = self.read_part(part).ok_or_else(|| {
                ScheduleError(format!("the {label} must be *, or numbers and rising ranges from {first} to {last}, each with an optional /step"))
            })?;
            Ok(Values { bits: all.bits | more.bits, is_wildcard: all.is_wildcard || more.is_wildcard })
        })
    }

    /// `*`, `?`, `5` or `5-9`, and then perhaps `/2`. With a step, `5` runs to the end.
    fn read_part(&self, part: &str) -> Option<Values> {
        let (range, step) = match part.split_once('/') {
            Some((range, step)) => (range, Some(step.parse().ok().filter(|&step| step > 0)?)),
            None => (part, None),
        };
        let is_all = matches!(range, "*" | "?");
        let (from, to) = match range.split_once('-') {
            _ if is_all => (self.first, self.last),
            Some((from, to)) => (self.number(from)?, self.number(to)?),
            None if step.is_some() => (self.number(range)?, self.last),
            None => (self.number(range)?, self.number(range)?),
        };
        let step = step.unwrap_or(1);
        let bits = (from..=to).step_by(step).fold(0, |bits, value| bits | 1 << value);
        (from <= to).then_some(Values { bits, is_wildcard: is_all && step == 1 })
    }

    fn number(&self, text: &str) -> Option<usize> {
        let named =
            self.names.iter().position(|name| name.eq_ignore_ascii_case(text)).map(|nth| self.first + nth);
        named.or(text.parse().ok()).filter(|number| (self.first..=self.last).contains(number))
    }
}
