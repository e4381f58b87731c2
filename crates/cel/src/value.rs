//! Values at run time.

use std::any::Any;
use std::cmp::Ordering;
use std::collections::BTreeMap;
use std::net::IpAddr;
use std::ops::Deref;
use std::rc::Rc;

use base64::engine::{Engine, GeneralPurpose, general_purpose::PAD};
use flyball_api::Quantity;
use ipnet::IpNet;
use jiff::SignedDuration;
use serde_json::Value;

use super::{Budget, EvalError, Fields, ListType, Type};
use crate::formats;
use crate::formats::Pattern;
use crate::formats::time::{self, Time};

const BASE64: GeneralPurpose =
    GeneralPurpose::new(&base64::alphabet::STANDARD, PAD.with_decode_allow_trailing_bits(true));

pub type EvalResult<'a> = Result<Val<'a>, EvalError>;
type JsonMap = serde_json::Map<String, Value>;

/// A value that comes from JSON is a view of it, and every value is cheap to clone.
#[derive(Clone)]
pub enum Val<'a> {
    Null,
    Bool(bool),
    Int(i64),
    Uint(u64),
    Double(f64),
    String(Text<'a>),
    Bytes(Rc<[u8]>),
    Duration(SignedDuration),
    Timestamp(Time),
    Name(&'static str),
    Url(Text<'a>),
    Ip(IpAddr),
    Cidr(IpNet),
    /// With whether Kubernetes holds it as an integer, which depends on how it was spelt.
    Quantity(Quantity, bool),
    Semver(Rc<semver::Version>),
    Format(&'static str),
    /// A regular expression that was written as a literal, and so compiled with the expression.
    Pattern(&'a Pattern),
    List(Items<'a>),
    Map(Entries<'a>),
    Optional(Option<Rc<Val<'a>>>),
    Object(&'a JsonMap, &'a Fields),
    /// A value of a [`Type::Opaque`], with that type's name.
    Opaque(&'static str, Rc<dyn Any>),
}

#[derive(Clone)]
pub enum Text<'a> {
    Viewed(&'a str),
    Built(Rc<str>),
}

#[derive(Clone)]
pub enum Items<'a> {
    Viewed(&'a [Value], &'a Type, &'a ListType),
    Built(Rc<Vec<Val<'a>>>),
}

#[derive(Clone)]
pub enum Entries<'a> {
    Viewed(&'a JsonMap, &'a Type),
    Built(Rc<BTreeMap<Key, (Val<'a>, Val<'a>)>>),
}

#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub enum Key {
    Bool(bool),
    Number(i128),
    Text(String),
}

impl<'a> Val<'a> {
    /// Reads JSON as the type that its schema gives it.
    pub fn view(json: &'a Value, of: &'a Type, budget: &Budget) -> EvalResult<'a> {
        let value = match (json, of) {
            (Value::Null, _) => Some(Self::Null),
            (Value::Bool(flag), _) => Some(Self::Bool(*flag)),
            (Value::Number(number), Type::Double) => number.as_f64().map(Self::Double),
            (Value::Number(_), Type::Int) => formats::integer(json).map(Self::Int),
            (Value::Number(number), _) => {
                number.as_i64().map(Self::Int).or(number.as_f64().map(Self::Double))
            }
            (Value::String(text), Type::Bytes | Type::Duration | Type::Timestamp) => {
                budget.charge_bytes(text.len())?;
                match of {
                    Type::Bytes => BASE64.decode(text).ok().map(|bytes| Self::Bytes(bytes.into())),
                    Type::Duration => time::duration(text).map(Self::Duration),
                    _ => Time::parse(text).or_else(|| Time::parse_date(text)).map(Self::Timestamp),
                }
            }
            (Value::String(text), _) => Some(Self::String(Text::Viewed(text))),
            (Value::Array(items), Type::List(item, list_type)) => {
                Some(Self::List(Items::Viewed(items, item, list_type)))
            }
            (Value::Array(items), _) => Some(Self::List(Items::Viewed(items, &Type::Dyn, &ListType::Atomic))),
            (Value::Object(map), Type::Object(fields)) => Some(Self::Object(map, fields)),
            (Value::Object(map), Type::Map(_, value)) => Some(Self::Map(Entries::Viewed(map, value))),
            (Value::Object(map), _) => Some(Self::Map(Entries::Viewed(map, &Type::Dyn))),
        };
        value.ok_or_else(|| EvalError::because(format_args!("invalid data, expected {of}")))
    }

    pub fn text(text: impl Into<Rc<str>>) -> Self {
        Self::String(Text::Built(text.into()))
    }

    pub fn list(items: Vec<Self>) -> Self {
        Self::List(Items::Built(items.into()))
    }

    pub fn optional(inner: Option<Self>) -> Self {
        Self::Optional(inner.map(Rc::new))
    }

    pub fn count(count: usize) -> Self {
        Self::Int(count as i64)
    }

    pub fn to_bool(&self) -> Result<bool, EvalError> {
        if let Self::Bool(flag) = self { Ok(*flag) } else { Err(EvalError::NoOverload) }
    }

    /// How many bytes a function reads if it reads all of this value but not its members.
    pub fn bytes(&self) -> usize {
        match self {
            Self::String(text) | Self::Url(text) => text.len(),
            Self::Bytes(bytes) => bytes.len(),
            Self::Semver(version) => version.pre.len(),
            _ => 0,
        }
    }

    /// The member of a list, a map or an object, if there is one by that key.
    pub fn member(&self, key: &Self, budget: &Budget) -> Result<Option<Self>, EvalError> {
        budget.charge_bytes(key.bytes())?;
        let found = match (self, key) {
            (Self::Object(map, fields), Self::String(name)) => {
                map.get(&**name).filter(|json| !json.is_null()).zip(fields.get(&**name))
            }
            (Self::Map(Entries::Viewed(map, of)), Self::String(name)) => map.get(&**name).zip(Some(*of)),
            (Self::Map(Entries::Viewed(..)), _) => None,
            (Self::Map(Entries::Built(map)), _) => {
                return Ok(key.key().ok().and_then(|key| map.get(&key)).map(|entry| entry.1.clone()));
            }
            (Self::List(items), _) => {
                let Key::Number(index) = key.key()? else { return Err(EvalError::NoOverload) };
                let index = usize::try_from(index).ok().filter(|index| *index < items.len());
                return index.map(|index| items.at(index, budget)).transpose();
            }
            _ => return Err(EvalError::NoOverload),
        };
        found.map(|(json, of)| Self::view(json, of, budget)).transpose()
    }

    pub fn key(&self) -> Result<Key, EvalError> {
        match self {
            Self::Bool(flag) => Ok(Key::Bool(*flag)),
            Self::Int(number) => Ok(Key::Number((*number).into())),
            Self::Uint(number) => Ok(Key::Number((*number).into())),
            Self::Double(number) if number.fract() == 0.0 => Ok(Key::Number(*number as i128)),
            Self::String(text) => Ok(Key::Text(text.to_string())),
            _ => Err(EvalError::NoOverload),
        }
    }

    /// The order of two values whose types have one.
    pub fn compare(&self, other: &Self) -> Option<Ordering> {
        use Val::*;
        match (self, other) {
            (Bool(a), Bool(b)) => a.partial_cmp(b),
            (Int(_) | Uint(_), Int(_) | Uint(_)) => self.key().ok().partial_cmp(&other.key().ok()),
            (String(a), String(b)) => (**a).partial_cmp(&**b),
            (Bytes(a), Bytes(b)) => a.partial_cmp(b),
            (Duration(a), Duration(b)) => a.partial_cmp(b),
            (Timestamp(a), Timestamp(b)) => a.since_epoch.partial_cmp(&b.since_epoch),
            (Quantity(a, _), Quantity(b, _)) => a.partial_cmp(b),
            (Semver(a), Semver(b)) => Some(a.cmp_precedence(b)),
            _ => self.number()?.partial_cmp(&other.number()?),
        }
    }

    pub fn number(&self) -> Option<f64> {
        match self {
            Self::Int(number) => Some(*number as f64),
            Self::Uint(number) => Some(*number as f64),
            Self::Double(number) => Some(*number),
            _ => None,
        }
    }

    pub fn equals(&self, other: &Self, budget: &Budget) -> Result<bool, EvalError> {
        use Val::*;
        budget.charge_bytes(self.bytes().min(other.bytes()))?;
        Ok(match (self, other) {
            (Null, Null) | (Optional(None), Optional(None)) => true,
            (Optional(Some(a)), Optional(Some(b))) => a.equals(b, budget)?,
            (Name(a), Name(b)) | (Format(a), Format(b)) => a == b,
            (Url(a), Url(b)) => {
                budget.charge_bytes(a.len() + b.len())?;
                formats::Url::parse(a) == formats::Url::parse(b)
            }
            (Ip(a), Ip(b)) => a == b,
            (Cidr(a), Cidr(b)) => a == b,
            (List(a), List(b)) => a.equals(b, budget)?,
            (Map(a), Map(b)) => a.len() == b.len() && a.are_all_in(other, budget)?,
            (Object(a, fields), Object(b, _)) => {
                a.len() == b.len()
                    && every(a.iter().map(|(name, ours)| {
                        budget.charge(1)?;
                        let Some(theirs) = b.get(name) else { return Ok(false) };
                        let of = fields.get(name).unwrap_or(&Type::Dyn);
                        Val::view(ours, of, budget)?.equals(&Val::view(theirs, of, budget)?, budget)
                    }))?
            }
            _ => self.compare(other) == Some(Ordering::Equal),
        })
    }
}

/// Whether every result is true. Stops at the first that is false or an error.
pub fn every(mut answers: impl Iterator<Item = Result<bool, EvalError>>) -> Result<bool, EvalError> {
    answers.find(|answer| *answer != Ok(true)).unwrap_or(Ok(true))
}

impl Deref for Text<'_> {
    type Target = str;

    fn deref(&self) -> &str {
        match self {
            Self::Viewed(text) => text,
            Self::Built(text) => text,
        }
    }
}

impl<'a> Items<'a> {
    pub(crate) fn len(&self) -> usize {
        match self {
            Self::Viewed(items, ..) => items.len(),
            Self::Built(items) => items.len(),
        }
    }

    pub fn list_type(&self) -> &ListType {
        match self {
            Self::Viewed(_, _, list_type) => list_type,
            Self::Built(_) => &ListType::Atomic,
        }
    }

    fn at(&self, index: usize, budget: &Budget) -> EvalResult<'a> {
        budget.charge(1)?;
        match self {
            Self::Viewed(items, of, _) => Val::view(&items[index], of, budget),
            Self::Built(items) => Ok(items[index].clone()),
        }
    }

    pub fn iter(
        &self,
        budget: &Budget,
    ) -> impl DoubleEndedIterator<Item = EvalResult<'a>> + ExactSizeIterator {
        (0..self.len()).map(move |index| self.at(index, budget))
    }

    pub fn contains(&self, wanted: &Val<'a>, budget: &Budget) -> Result<bool, EvalError> {
        Ok(!every(self.iter(budget).map(|item| Ok(!item?.equals(wanted, budget)?)))?)
    }

    pub fn contains_all(&self, wanted: &Self, budget: &Budget) -> Result<bool, EvalError> {
        every(wanted.iter(budget).map(|item| self.contains(&item?, budget)))
    }

    fn equals(&self, other: &Self, budget: &Budget) -> Result<bool, EvalError> {
        Ok(self.len() == other.len()
            && (every(self.iter(budget).zip(other.iter(budget)).map(|(a, b)| a?.equals(&b?, budget)))?
                || *self.list_type() != ListType::Atomic && other.contains_all(self, budget)?))
    }
}

impl<'a> Entries<'a> {
    pub(crate) fn len(&self) -> usize {
        match self {
            Self::Viewed(map, _) => map.len(),
            Self::Built(map) => map.len(),
        }
    }

    pub fn iter(&self, budget: &Budget) -> impl Iterator<Item = Result<(Val<'a>, Val<'a>), EvalError>> {
        use itertools::Either::{Left, Right};
        let entries =
            match self {
                &Self::Viewed(map, of) => Left(map.iter().map(move |(key, json)| {
                    Ok((Val::String(Text::Viewed(key)), Val::view(json, of, budget)?))
                })),
                Self::Built(map) => Right(map.values().cloned().map(Ok)),
            };
        entries.map(move |entry| budget.charge(1).and(entry))
    }

    fn are_all_in(&self, other: &Val<'a>, budget: &Budget) -> Result<bool, EvalError> {
        every(self.iter(budget).map(|entry| {
            let (key, value) = entry?;
            other.member(&key, budget)?.map_or(Ok(false), |theirs| value.equals(&theirs, budget))
        }))
    }
}

/// A map under construction.
#[derive(Default)]
pub struct MapBuilder<'a>(BTreeMap<Key, (Val<'a>, Val<'a>)>);

impl<'a> MapBuilder<'a> {
    pub fn insert(&mut self, key: Val<'a>, value: Val<'a>, budget: &Budget) -> Result<(), EvalError> {
        const ENTRY_COST: usize = 4;
        budget.charge(ENTRY_COST)?;
        budget.charge_bytes(key.bytes())?;
        match self.0.insert(key.key()?, (key, value)) {
            None => Ok(()),
            Some(_) => Err(EvalError::because("a map may not repeat a key")),
        }
    }

    pub fn finish(self) -> Val<'a> {
        Val::Map(Entries::Built(self.0.into()))
    }
}
