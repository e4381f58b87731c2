//! Times and durations, as Go and the formats of a schema spell them.

use std::fmt;

use jiff::civil::{self, DateTime};
use jiff::{SignedDuration, Timestamp};

use super::compiled;

const EPOCH: DateTime = civil::datetime(1970, 1, 1, 0, 0, 0, 0);
const HOUR: i64 = 3_600_000_000_000;

/// An instant, and the offset from UTC in which it was written. Unlike a [`Timestamp`], it reaches the last second
/// of the year 9999, which people write for "never".
#[derive(Clone, Copy)]
pub struct Time {
    pub since_epoch: SignedDuration,
    offset: SignedDuration,
}

impl Time {
    pub const UNIX_EPOCH: Self = Self { since_epoch: SignedDuration::ZERO, offset: SignedDuration::ZERO };

    /// Reads RFC 3339, and Go's variations on it.
    pub fn parse(text: &str) -> Option<Self> {
        let parts = compiled!(
            "([0-9-]{10})T([0-9]{1,2}):([0-9]{2}):([0-9]{2})(?:[.,]([0-9]{1,9})[0-9]*)?\
             (?:Z|([+-])([01][0-9]|2[0-4]):([0-5][0-9]|60))"
        )
        .captures(text)?;
        let part = |index| parts.get(index).map_or("0", |part| part.as_str());
        let number = |index| part(index).parse::<i8>().ok();
        let nanos = format!("{:0<9}", part(5)).parse().ok()?;
        let clock = civil::Time::new(number(2)?, number(3)?, number(4)?, nanos).ok()?;
        let offset = SignedDuration::from_mins(i64::from(number(7)?) * 60 + i64::from(number(8)?));
        let offset = if part(6) == "-" { -offset } else { offset };
        let since_epoch =
            Self::parse_date(part(1))?.since_epoch + clock.duration_since(civil::Time::MIN) - offset;
        Some(Self { since_epoch, offset })
    }

    /// The midnight in UTC with which a date begins.
    pub fn parse_date(text: &str) -> Option<Self> {
        let date: civil::Date =
            compiled!("[0-9]{4}-[0-9]{2}-[0-9]{2}").is_match(text).then(|| text.parse().ok())??;
        Some(Self { since_epoch: DateTime::from(date).duration_since(EPOCH), ..Self::UNIX_EPOCH })
    }

    /// Nothing outside the years 1 to 9999.
    pub fn checked_add(self, duration: SignedDuration) -> Option<Self> {
        let sum = Self { since_epoch: self.since_epoch.checked_add(duration)?, ..self };
        sum.at_offset(SignedDuration::ZERO).filter(|utc| utc.year() >= 1).map(|_| sum)
    }

    /// What a clock shows that is `offset` ahead of UTC.
    pub fn at_offset(self, offset: SignedDuration) -> Option<DateTime> {
        EPOCH.checked_add(self.since_epoch.checked_add(offset)?).ok()
    }

    pub fn nearest_timestamp(self) -> Timestamp {
        Timestamp::from_duration(self.since_epoch).unwrap_or(Timestamp::MAX)
    }
}

impl fmt::Display for Time {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (clock, minutes) = (self.at_offset(self.offset).unwrap_or(DateTime::MAX), self.offset.as_mins());
        match minutes {
            0 => write!(f, "{clock}Z"),
            1.. => write!(f, "{clock}+{:02}:{:02}", minutes / 60, minutes % 60),
            _ => write!(f, "{clock}-{:02}:{:02}", -minutes / 60, -minutes % 60),
        }
    }
}

/// The format `duration`: Go's form, or else the sum of whatever reads like `2 weeks` anywhere in the text.
pub fn duration(text: &str) -> Option<SignedDuration> {
    const UNITS: [(&[&str], &str, i64); 8] = [
        (&["ns"], "nano", 1),
        (&["us", "µs"], "micro", 1_000),
        (&["ms"], "milli", 1_000_000),
        (&["s"], "sec", 1_000_000_000),
        (&["m"], "min", HOUR / 60),
        (&["h", "hr"], "hour", HOUR),
        (&["d"], "day", 24 * HOUR),
        (&["w", "wk"], "week", 7 * 24 * HOUR),
    ];
    go_duration(text).or_else(|| {
        let mut total = None;
        for term in compiled!(anywhere r"([0-9]+)[\t\n\f\r ]*([A-Za-zµ]+)").captures_iter(text) {
            let (count, unit) = (term[1].parse::<i64>().ok()?, term[2].to_lowercase());
            let known =
                UNITS.iter().find(|(short, long, _)| short.contains(&&*unit) || unit.starts_with(long));
            if let Some((.., nanos)) = known {
                total = Some(count.saturating_mul(*nanos).saturating_add(total.unwrap_or(0)));
            }
        }
        total.map(SignedDuration::from_nanos)
    })
}

/// Such as `-1.5h30m`.
pub fn go_duration(text: &str) -> Option<SignedDuration> {
    let is_numeric = |c: char| c.is_ascii_digit() || c == '.';
    let (mut rest, mut total) = (text.strip_prefix(['+', '-']).unwrap_or(text), 0_i128);
    if rest == "0" {
        return Some(SignedDuration::ZERO);
    }
    loop {
        let (number, after) = rest.split_at(rest.find(|c| !is_numeric(c))?);
        let (unit, after) = after.split_at(after.find(is_numeric).unwrap_or(after.len()));
        (total, rest) = (total.checked_add(nanos_in(number, unit)?)?, after);
        if rest.is_empty() {
            return i64::try_from(if text.starts_with('-') { -total } else { total })
                .ok()
                .map(SignedDuration::from_nanos);
        }
    }
}

fn nanos_in(number: &str, unit: &str) -> Option<i128> {
    /// The digits after these are worth far less than a nanosecond.
    const MAX_DECIMALS: usize = 18;
    let unit = match unit {
        "ns" => 1,
        "us" | "µs" | "μs" => 1_000,
        "ms" => 1_000_000,
        "s" => 1_000_000_000,
        "m" => HOUR / 60,
        "h" => HOUR,
        _ => return None,
    };
    let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
    let fraction = Some(&fraction[..fraction.len().min(MAX_DECIMALS)]).filter(|_| !fraction.contains('.'))?;
    let digits: i128 = [whole, fraction].concat().parse().ok()?;
    Some(digits.checked_mul(unit.into())? / 10_i128.pow(fraction.len() as u32))
}
