//! What a schema's `format` asks of a value. A format that is not known asks nothing.

use std::net::{Ipv4Addr, Ipv6Addr};
use std::sync::LazyLock;

use base64::prelude::{BASE64_STANDARD, Engine};
use flyball_api::names;
use jiff::tz::TimeZone;
use jiff::{SignedDuration, Timestamp, civil};
use regex::Regex;
use serde_json::Value;

use super::url::Url;
use crate::address;

/// A test that the whole text matches a regular expression, which is compiled on first use.
macro_rules! matching {
    ($source:expr) => {
        |text: &str| {
            static REGEX: LazyLock<Regex> =
                LazyLock::new(|| Regex::new(concat!("^(?:", $source, ")$")).expect("the pattern is sound"));
            REGEX.is_match(text)
        }
    };
}

pub fn of_text(format: &str) -> Option<fn(&str) -> bool> {
    Some(match format.replace('-', "").as_str() {
        "bsonobjectid" => matching!("[[:xdigit:]]{24}"),
        "uri" => |text| Url::parse(text).is_some(),
        "email" => matching!(
            r#"([^<>@]*<)?("[^"]+"|[^\s<>@()\[\],;:\\".]+(\.[^\s<>@()\[\],;:\\".]+)*)@[^\s<>@(),;:\\".]+(\.[^\s<>@(),;:\\".]+)*>?"#
        ),
        "hostname" => is_hostname,
        "ipv4" => |text| address::parse_ip(text).is_some() && text.contains('.'),
        "ipv6" => |text| text.parse::<Ipv6Addr>().is_ok(),
        "cidr" => |text| address::parse_cidr(text).is_some(),
        "mac" => is_mac,
        "uuid" => |text| uuid_version(text).is_some(),
        "uuid3" => |text| uuid_version(text) == Some(b'3'),
        "uuid4" => |text| uuid_version(text) == Some(b'4'),
        "uuid5" => |text| uuid_version(text) == Some(b'5'),
        "isbn" => |text| is_isbn_10(text) || is_isbn_13(text),
        "isbn10" => is_isbn_10,
        "isbn13" => is_isbn_13,
        "creditcard" => is_card_number,
        "ssn" => matching!("[0-9]{3}[- ][0-9]{2}[- ][0-9]{4}"),
        "hexcolor" => matching!("#?([[:xdigit:]]{3}){1,2}"),
        "rgbcolor" => is_rgb,
        "byte" => |text| !text.is_empty() && BASE64_STANDARD.decode(text).is_ok(),
        "date" => |text| date(text).is_some(),
        "datetime" => |text| date_time(text).is_some(),
        "duration" => |text| duration(text).is_some(),
        "k8sshortname" => |text| names::dns_label(text).is_ok(),
        "k8slongname" => |text| names::dns_subdomain(text).is_ok(),
        _ => return None,
    })
}

/// JSON does not tell `1.0` from `1`.
pub fn integer(value: &Value) -> Option<i64> {
    const EXACT: f64 = (1_u64 << f64::MANTISSA_DIGITS) as f64;
    let whole = || value.as_f64().filter(|number| number.fract() == 0.0 && number.abs() < EXACT);
    value.as_i64().or_else(|| whole().map(|number| number as i64))
}

pub fn date(text: &str) -> Option<Timestamp> {
    let date: civil::Date = matching!("[0-9]{4}-[0-9]{2}-[0-9]{2}")(text).then(|| text.parse().ok())??;
    // The last days of the year 9999 are past the last timestamp.
    Some(TimeZone::UTC.to_timestamp(date.into()).unwrap_or(Timestamp::MAX))
}

pub fn date_time(text: &str) -> Option<Timestamp> {
    let is_rfc_3339 =
        matching!(r"[0-9-]{10}[Tt][0-9]{2}:[0-9]{2}:[0-5][0-9](\.[0-9]+)?([Zz]|[+-][0-9]{2}:[0-9]{2})");
    let too_late = || text.get(..10)?.parse::<civil::Date>().ok().filter(|date| date.year() == 9999);
    is_rfc_3339(text).then(|| text.parse().ok().or_else(|| too_late().map(|_| Timestamp::MAX)))?
}

/// Go's form, or one with longer units such as `2 weeks`.
pub fn duration(text: &str) -> Option<SignedDuration> {
    let nanos_in = |unit: &str| {
        let unit = unit.trim().to_lowercase();
        let names = [
            ("ns", "nano"),
            ("us", "micro"),
            ("ms", "milli"),
            ("s", "sec"),
            ("m", "min"),
            ("h", "hour"),
            ("hr", "hr"),
            ("d", "day"),
            ("w", "week"),
            ("wk", "wk"),
        ];
        match names.into_iter().find(|(short, long)| unit == *short || unit.starts_with(long))?.0 {
            "d" => Some(24 * HOUR),
            "w" | "wk" => Some(7 * 24 * HOUR),
            "hr" => Some(HOUR),
            short => nanos_in_go_unit(short),
        }
    };
    go_duration(text).or_else(|| sum_of_units(text, nanos_in))
}

/// Such as `-1.5h30m`.
pub fn go_duration(text: &str) -> Option<SignedDuration> {
    let size = text.strip_prefix(['+', '-']).unwrap_or(text);
    let size = if size == "0" { SignedDuration::ZERO } else { sum_of_units(size, nanos_in_go_unit)? };
    Some(if text.starts_with('-') { -size } else { size })
}

const HOUR: i64 = 3_600_000_000_000;

fn nanos_in_go_unit(unit: &str) -> Option<i64> {
    Some(match unit {
        "ns" => 1,
        "us" | "µs" | "μs" => 1_000,
        "ms" => 1_000_000,
        "s" => 1_000_000_000,
        "m" => HOUR / 60,
        "h" => HOUR,
        _ => return None,
    })
}

fn sum_of_units(mut text: &str, nanos_in: impl Fn(&str) -> Option<i64>) -> Option<SignedDuration> {
    let is_numeric = |c: char| c.is_ascii_digit() || c == '.';
    let mut total = 0_i64;
    loop {
        let (number, rest) = text.split_at(text.find(|c| !is_numeric(c))?);
        let (unit, rest) = rest.split_at(rest.find(is_numeric).unwrap_or(rest.len()));
        let nanos = match number.parse::<i64>() {
            Ok(whole) => whole.checked_mul(nanos_in(unit)?)?,
            Err(_) => {
                i64::try_from((number.parse::<f64>().ok()? * nanos_in(unit)? as f64).round() as i128).ok()?
            }
        };
        (total, text) = (total.checked_add(nanos)?, rest);
        if text.is_empty() {
            return Some(SignedDuration::from_nanos(total));
        }
    }
}

fn is_hostname(text: &str) -> bool {
    let is_label = |label: &str| {
        (1..=63).contains(&label.len())
            && label.trim_matches('-') == label
            && label.chars().all(|c| c.is_alphanumeric() || c == '-')
    };
    text.len() <= 255 && text.split('.').all(is_label) && text.parse::<Ipv4Addr>().is_err()
}

fn is_mac(text: &str) -> bool {
    [(':', 2), ('-', 2), ('.', 4)].into_iter().any(|(separator, width)| {
        let is_group =
            |group: &str| group.len() == width && group.bytes().all(|byte| byte.is_ascii_hexdigit());
        text.split(separator).all(is_group) && matches!(text.split(separator).count() * width / 2, 6 | 8 | 20)
    })
}

fn uuid_version(text: &str) -> Option<u8> {
    let is_uuid = matching!("[[:xdigit:]]{8}(-?[[:xdigit:]]{4}){3}-?[[:xdigit:]]{12}");
    text.bytes().filter(|byte| *byte != b'-').nth(12).filter(|_| is_uuid(text))
}

/// Without spaces and dashes. An `X` counts as ten.
fn digits(text: &str) -> Vec<u32> {
    let digit = |c: char| if c == 'X' { Some(10) } else { c.to_digit(10) };
    text.chars().filter(|c| !matches!(c, ' ' | '-')).map(digit).collect::<Option<_>>().unwrap_or_default()
}

fn is_isbn_10(text: &str) -> bool {
    let digits = digits(text);
    digits.len() == 10
        && !digits[..9].contains(&10)
        && digits.iter().zip(1..).map(|(d, weight)| d * weight).sum::<u32>() % 11 == 0
}

fn is_isbn_13(text: &str) -> bool {
    let digits = digits(text);
    digits.len() == 13
        && !digits.contains(&10)
        && digits.iter().zip([1, 3].repeat(7)).map(|(d, weight)| d * weight).sum::<u32>() % 10 == 0
}

/// By Luhn's checksum.
fn is_card_number(text: &str) -> bool {
    let digits = digits(text);
    let weighted = digits.iter().rev().zip([1, 2].repeat(8)).map(|(digit, weight)| digit * weight);
    (13..=16).contains(&digits.len())
        && !digits.contains(&10)
        && weighted.map(|n| n / 10 + n % 10).sum::<u32>() % 10 == 0
}

fn is_rgb(text: &str) -> bool {
    let channels =
        text.strip_prefix("rgb(").and_then(|rest| rest.strip_suffix(')')).unwrap_or_default().split(',');
    channels.clone().count() == 3 && channels.into_iter().all(|channel| channel.trim().parse::<u8>().is_ok())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_format_tells_good_from_bad() {
        for (format, good, bad) in [
            ("bsonobjectid", "507f1f77bcf86cd799439011", "507f"),
            ("uri", "https://[::1]:80/a b?c#d", "example.com"),
            ("email", "A B <a.b@example.com>", "a..b@example.com"),
            ("hostname", "a-b.example.com", "a_b"),
            ("ipv4", "10.0.0.1", "::1"),
            ("ipv6", "::1", "10.0.0.1"),
            ("cidr", "10.0.0.1/8", "10.0.0.0/33"),
            ("mac", "00:00:5e:00:53:01", "00:00:5e"),
            ("uuid4", "9b1deb4d-3b7d-4bad-9bdd-2b0d7b3dcb6d", "9b1deb4d-3b7d-1bad-9bdd-2b0d7b3dcb6d"),
            ("isbn", "0-8044-2957-X", "978-0321751042"),
            ("creditcard", "4111 1111 1111 1111", "4111 1111 1111 1112"),
            ("ssn", "123-45-6789", "123"),
            ("hexcolor", "#fa0", "#fa"),
            ("rgbcolor", "rgb(0, 10,255)", "rgb(0,0,256)"),
            ("byte", "YQ==", "YQ"),
            ("date", "9999-12-31", "2023-02-29"),
            ("date-time", "9999-12-31T23:59:59.5Z", "2024-01-01 00:00:00"),
            ("duration", "2 weeks", "99999999999999999h"),
            ("duration", "-1.5h30m", "10"),
        ] {
            let fits = of_text(format).unwrap();
            assert!(fits(good) && !fits(bad), "{format}");
        }
    }
}
