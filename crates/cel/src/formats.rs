//! The formats of text that CEL's functions share with the `format` and `pattern` of a CRD's schema.
//!
//! Each accepts what Kubernetes accepts, which is not always what the format's standard allows.

pub mod ip;
mod pattern;
#[cfg(test)]
mod tests;
pub(crate) mod time;
mod url;

use std::net::{IpAddr, Ipv6Addr};
use std::sync::LazyLock;

use regex::Regex;
use serde_json::Value;

pub use self::pattern::{Pattern, Patterns};
pub use self::time::Time;
pub use self::url::Url;

/// A regular expression, compiled on first use. It must match the whole text unless it says `anywhere`.
macro_rules! compiled {
    (anywhere $source:expr) => {{
        static REGEX: std::sync::LazyLock<::regex::Regex> =
            std::sync::LazyLock::new(|| ::regex::Regex::new($source).expect("the pattern is valid"));
        &*REGEX
    }};
    ($source:expr) => {
        compiled!(anywhere concat!("^(?:", $source, ")$"))
    };
}
use compiled;

/// The check for an OpenAPI `format`. An unknown format has none, and so accepts any text.
pub fn of_text(format: &str) -> Option<fn(&str) -> bool> {
    Some(match format.replace('-', "").as_str() {
        "bsonobjectid" => |text| compiled!("[[:xdigit:]]{24}").is_match(text),
        "uri" => |text| Url::parse_request(text).is_some(),
        "email" => is_email,
        "hostname" => is_hostname,
        "ipv4" => |text| padded_ip(text).is_some() && text.contains('.'),
        "ipv6" => |text| text.parse::<Ipv6Addr>().is_ok(),
        "cidr" => is_cidr,
        "mac" => is_mac,
        "uuid" => |text| uuid_version_and_variant(text).is_some(),
        "uuid3" => |text| matches!(uuid_version_and_variant(text), Some((b'3', _))),
        "uuid4" => |text| uuid_version_and_variant(text) == Some((b'4', true)),
        "uuid5" => |text| uuid_version_and_variant(text) == Some((b'5', true)),
        "isbn" => |text| is_isbn_10(text) || is_isbn_13(text),
        "isbn10" => is_isbn_10,
        "isbn13" => is_isbn_13,
        "creditcard" => is_card_number,
        "ssn" => |text| compiled!("[0-9]{3}[- ][0-9]{2}[- ][0-9]{4}").is_match(text),
        "hexcolor" => |text| compiled!("#?([[:xdigit:]]{3}){1,2}").is_match(text),
        "rgbcolor" => is_rgb,
        "byte" => |text| text.len().is_multiple_of(4) && compiled!("[[:alnum:]+/]+={0,2}").is_match(text),
        "date" => |text| Time::parse_date(text).is_some(),
        "datetime" => is_date_time,
        "duration" => |text| time::duration(text).is_some(),
        _ => return None,
    })
}

/// JSON does not tell `1.0` from `1`.
pub fn integer(value: &Value) -> Option<i64> {
    const EXACT: f64 = (1_u64 << f64::MANTISSA_DIGITS) as f64;
    let whole = || value.as_f64().filter(|number| number.fract() == 0.0 && number.abs() < EXACT);
    value.as_i64().or_else(|| whole().map(|number| number as i64))
}

/// Any character may open the fraction, and whatever follows a second `T` is ignored.
fn is_date_time(text: &str) -> bool {
    let clock = compiled!("([01][0-9]|2[0-3])(:[0-5][0-9]){2}(.[0-9]+)?([Zz]|[+-][0-9]{2}:[0-9]{2})");
    let mut parts = text.split(['T', 't']);
    parts.next().and_then(Time::parse_date).is_some() && parts.next().is_some_and(|part| clock.is_match(part))
}

/// One mailbox of RFC 5322, which may stand in a group.
fn is_email(text: &str) -> bool {
    static EMAIL: LazyLock<Regex> = LazyLock::new(|| {
        let (blanks, atom) = (r"[ \t]*", r#"[^\x00-\x20\x7f()<>\[\]:;@\\,".]+"#);
        let dotted = format!(r"{atom}(?:\.{atom})*");
        let quotable = r#"(?:[^\x00-\x08\x0a-\x1f\x7f"\\]|\\[^\x00-\x08\x0a-\x1f\x7f])"#;
        let comment = r"\((?:[^()\\]|\\.|\((?:[^()\\]|\\.)*\))*\)";
        let comments = format!("(?:{blanks}{comment})*{blanks}");
        let name = format!(r#"(?:(?:{atom}|\.|"{quotable}*"){comments})+"#);
        let address =
            format!(r#"{blanks}(?:{dotted}|"{quotable}+")@{blanks}(?:{dotted}|\[([[:xdigit:].:]+)\])"#);
        let mailbox = format!("(?:{address}|{blanks}(?:{name})?<{address}>){comments}");
        Regex::new(&format!("^(?:{mailbox}|{blanks}{name}:{mailbox};{comments})$"))
            .expect("the pattern is valid")
    });
    let Some(parts) = EMAIL.captures(text) else { return false };
    parts.iter().skip(1).flatten().all(|address| address.as_str().parse::<IpAddr>().is_ok())
}

/// A name without dots may have a hyphen only in second place. Of one with dots, the last part is letters.
fn is_hostname(text: &str) -> bool {
    let is_word = |text: &str| compiled!(r"[0-9\p{L}\p{S}]*").is_match(text);
    let is_label =
        |label: &str| !label.is_empty() && label.trim_matches('-') == label && label.split('-').all(is_word);
    let is_valid = match (text.rsplit_once('.'), text.split_once('-')) {
        (Some((labels, last)), _) => {
            labels.split('.').all(is_label) && compiled!(r"\p{L}\p{L}+").is_match(last)
        }
        (None, Some((first, rest))) => first.chars().count() == 1 && is_word(first) && is_word(rest),
        (None, None) => is_label(text),
    };
    is_valid && text.len() <= 255 && text.split('.').all(|label| label.len() <= 63)
}

/// Each number may have leading zeros.
fn padded_ip(text: &str) -> Option<IpAddr> {
    compiled!(anywhere "(^|[.:])0+([[:xdigit:]])").replace_all(text, "$1$2").parse().ok()
}

fn is_cidr(text: &str) -> bool {
    let Some((address, length)) = text.split_once('/').filter(|(_, length)| !length.starts_with('+')) else {
        return false;
    };
    padded_ip(address)
        .zip(length.parse().ok())
        .is_some_and(|(ip, length)| ipnet::IpNet::new(ip, length).is_ok())
}

fn is_mac(text: &str) -> bool {
    [(':', 2), ('-', 2), ('.', 4)].into_iter().any(|(separator, width)| {
        let is_group =
            |group: &str| group.len() == width && group.bytes().all(|byte| byte.is_ascii_hexdigit());
        text.split(separator).all(is_group) && matches!(text.split(separator).count() * width / 2, 6 | 8 | 20)
    })
}

/// The digit of the version, and whether the variant is that of RFC 4122.
fn uuid_version_and_variant(text: &str) -> Option<(u8, bool)> {
    let uuid = compiled!("[[:xdigit:]]{8}(-?[[:xdigit:]]{4}){3}-?[[:xdigit:]]{12}");
    let digit = |index| text.bytes().filter(|byte| *byte != b'-').nth(index);
    Some((digit(12)?, b"89abAB".contains(&digit(16)?))).filter(|_| uuid.is_match(text))
}

/// Without spaces and dashes. An `X` counts as ten.
fn digits(text: &str) -> Vec<u32> {
    let digit = |c: char| if c == 'X' { Some(10) } else { c.to_digit(10) };
    let characters = text.chars().filter(|c| *c != '-' && !c.is_ascii_whitespace());
    characters.map(digit).collect::<Option<_>>().unwrap_or_default()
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

/// By the issuer's prefix and length, and by Luhn's checksum. All but digits is ignored.
fn is_card_number(text: &str) -> bool {
    let number: String = text.chars().filter(char::is_ascii_digit).collect();
    let is_issued = match number.len() {
        13 => number.starts_with('4'),
        14 => compiled!(anywhere "^3(0[0-5]|[68])").is_match(&number),
        15 => compiled!(anywhere "^(3[47]|1800|2131)").is_match(&number),
        16 => compiled!(anywhere "^(35|4|5[1-5]|6011|65)").is_match(&number),
        _ => false,
    };
    let weighted =
        digits(&number).into_iter().rev().zip([1, 2].repeat(8)).map(|(digit, weight)| digit * weight);
    is_issued && weighted.map(|n| n / 10 + n % 10).sum::<u32>() % 10 == 0
}

fn is_rgb(text: &str) -> bool {
    let channels =
        text.strip_prefix("rgb(").and_then(|rest| rest.strip_suffix(')')).unwrap_or_default().split(',');
    let is_channel = |text: &str| text.parse::<u8>().is_ok_and(|number| number.to_string() == text);
    channels.clone().count() == 3 && channels.map(str::trim_ascii).all(is_channel)
}
