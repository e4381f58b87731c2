//! Amounts such as `100m` and `1.5Gi`: exact to a billionth, and printed in Kubernetes' canonical form.

use std::{cmp::Ordering, fmt, hash, iter::Sum, ops, str::FromStr};

use serde::{Deserialize, Deserializer, Serialize, Serializer, de};
use smol_str::SmolStr;

const NANO: i128 = 1_000_000_000;
const MILLI: i128 = 1_000_000;
/// From 10^-9, in steps of 10^3.
const DECIMAL_SUFFIXES: [&str; 10] = ["n", "u", "m", "", "k", "M", "G", "T", "P", "E"];
/// From 2^0, in steps of 2^10.
const BINARY_SUFFIXES: [&str; 7] = ["", "Ki", "Mi", "Gi", "Ti", "Pi", "Ei"];

/// Compares by amount alone. Arithmetic saturates, and keeps the notation of its first non-zero operand.
#[derive(Clone, Copy, Debug, Default)]
pub struct Quantity {
    nanos: i128,
    notation: Notation,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
enum Notation {
    #[default]
    Decimal,
    Binary,
    Exponent,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum QuantityError {
    #[error("quantities must be a number with an optional suffix, such as 2, 100m, 1.5Gi or 1e3")]
    Malformed,
    #[error("quantities must be below 1.7e29, with at most 38 digits")]
    OutOfRange,
}

impl Quantity {
    pub const ZERO: Self = Self::from_nanos(0);

    pub const fn from_nanos(nanos: i128) -> Self {
        Self { nanos, notation: Notation::Decimal }
    }

    pub const fn from_millis(millis: i64) -> Self {
        Self::from_nanos(millis as i128 * MILLI)
    }

    pub const fn from_units(units: i64) -> Self {
        Self::from_nanos(units as i128 * NANO)
    }

    /// Prints with `Ki`, `Mi` and so on.
    pub const fn from_bytes(bytes: i64) -> Self {
        Self { notation: Notation::Binary, ..Self::from_units(bytes) }
    }

    pub fn nanos(self) -> i128 {
        self.nanos
    }

    /// Rounded away from zero, and saturating.
    pub fn millis(self) -> i64 {
        self.in_steps_of(MILLI)
    }

    /// Rounded away from zero, and saturating.
    pub fn units(self) -> i64 {
        self.in_steps_of(NANO)
    }

    pub fn is_zero(self) -> bool {
        self.nanos == 0
    }

    pub fn is_negative(self) -> bool {
        self.nanos < 0
    }

    pub fn is_whole(self) -> bool {
        self.nanos % NANO == 0
    }

    /// Rounded away from zero to a whole number of thousandths.
    pub fn rounded_to_millis(self) -> Self {
        Self { nanos: self.steps_of(MILLI).saturating_mul(MILLI), ..self }
    }

    fn steps_of(self, step: i128) -> i128 {
        self.nanos / step + (self.nanos % step).signum()
    }

    fn in_steps_of(self, step: i128) -> i64 {
        self.steps_of(step).clamp(i64::MIN.into(), i64::MAX.into()) as i64
    }

    fn combined(self, other: Self, nanos: i128) -> Self {
        Self { nanos, notation: if self.is_zero() { other.notation } else { self.notation } }
    }
}

impl FromStr for Quantity {
    type Err = QuantityError;

    fn from_str(text: &str) -> Result<Self, QuantityError> {
        let text = text.trim();
        if text.is_empty() {
            return Err(QuantityError::Malformed);
        }
        let (whole, rest) = split_digits(text.strip_prefix(['+', '-']).unwrap_or(text));
        let (fraction, suffix) = rest.strip_prefix('.').map_or(("", rest), split_digits);
        let fraction = fraction.trim_end_matches('0');
        let (notation, factor, exponent) = parse_suffix(suffix)?;

        let digits = whole
            .bytes()
            .chain(fraction.bytes())
            .try_fold(0_i128, |sum, digit| sum.checked_mul(10)?.checked_add((digit - b'0').into()));
        let exponent = i64::from(exponent) + 9 - fraction.len() as i64;
        let nanos = digits.and_then(|digits| shift_rounding_up(digits.checked_mul(factor)?, exponent));
        let nanos = match nanos.ok_or(QuantityError::OutOfRange)? {
            nanos if notation == Notation::Binary => nanos.min(i128::from(i64::MAX) * NANO),
            nanos => nanos,
        };
        Ok(Self { nanos: if text.starts_with('-') { -nanos } else { nanos }, notation })
    }
}

fn split_digits(text: &str) -> (&str, &str) {
    text.split_at(text.bytes().take_while(u8::is_ascii_digit).count())
}

/// The notation, and the factor and the power of ten that the suffix stands for.
fn parse_suffix(suffix: &str) -> Result<(Notation, i128, i32), QuantityError> {
    if let Some(step) = DECIMAL_SUFFIXES.iter().position(|known| *known == suffix) {
        return Ok((Notation::Decimal, 1, step as i32 * 3 - 9));
    }
    if let Some(step) = BINARY_SUFFIXES.iter().position(|known| *known == suffix) {
        return Ok((Notation::Binary, 1 << (10 * step), 0));
    }
    let exponent = suffix.strip_prefix(['e', 'E']).and_then(|digits| digits.parse::<i64>().ok());
    let exponent = exponent.ok_or(QuantityError::Malformed)?;
    Ok((Notation::Exponent, 1, exponent.try_into().map_err(|_| QuantityError::OutOfRange)?))
}

/// `digits` times ten to the `exponent`, if that fits.
fn shift_rounding_up(digits: i128, exponent: i64) -> Option<i128> {
    let power = u32::try_from(exponent.unsigned_abs()).ok().and_then(|n| 10_i128.checked_pow(n));
    match power {
        _ if digits == 0 => Some(0),
        Some(power) if exponent < 0 => Some((digits - 1) / power + 1),
        None if exponent < 0 => Some(1),
        _ => digits.checked_mul(power?),
    }
}

impl fmt::Display for Quantity {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.is_zero() {
            return f.write_str("0");
        }
        if self.notation == Notation::Binary && self.is_whole() && (self.nanos / NANO).abs() >= 1024 {
            let (number, step) = divide_out(self.nanos / NANO, 1024, BINARY_SUFFIXES.len() - 1);
            return write!(f, "{number}{}", BINARY_SUFFIXES[step]);
        }
        if self.notation == Notation::Exponent {
            return match divide_out(self.nanos, 1000, usize::MAX) {
                (number, 3) => write!(f, "{number}"),
                (number, step) => write!(f, "{number}e{}", step as i32 * 3 - 9),
            };
        }
        let (number, step) = divide_out(self.nanos, 1000, DECIMAL_SUFFIXES.len() - 1);
        write!(f, "{number}{}", DECIMAL_SUFFIXES[step])
    }
}

/// Divides a non-zero `number` by `base` as often as that is exact, and counts how often.
fn divide_out(mut number: i128, base: i128, max_times: usize) -> (i128, usize) {
    let mut times = 0;
    while times < max_times && number % base == 0 {
        (number, times) = (number / base, times + 1);
    }
    (number, times)
}

impl PartialEq for Quantity {
    fn eq(&self, other: &Self) -> bool {
        self.nanos == other.nanos
    }
}

impl Eq for Quantity {}

impl hash::Hash for Quantity {
    fn hash<H: hash::Hasher>(&self, state: &mut H) {
        self.nanos.hash(state);
    }
}

impl PartialOrd for Quantity {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl Ord for Quantity {
    fn cmp(&self, other: &Self) -> Ordering {
        self.nanos.cmp(&other.nanos)
    }
}

impl ops::Add for Quantity {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        self.combined(other, self.nanos.saturating_add(other.nanos))
    }
}

impl ops::Sub for Quantity {
    type Output = Self;

    fn sub(self, other: Self) -> Self {
        self.combined(other, self.nanos.saturating_sub(other.nanos))
    }
}

impl Sum for Quantity {
    fn sum<I: Iterator<Item = Self>>(amounts: I) -> Self {
        amounts.fold(Self::ZERO, ops::Add::add)
    }
}

impl Serialize for Quantity {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

impl<'de> Deserialize<'de> for Quantity {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        SmolStr::deserialize(deserializer)?.parse().map_err(de::Error::custom)
    }
}

#[cfg(test)]
mod tests;
