//! The types that expressions are checked against.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Type {
    /// Known only at run time.
    Dyn,
    Null,
    Bool,
    Int,
    Uint,
    Double,
    String,
    Bytes,
    Duration,
    Timestamp,
    /// The type of `int`, `string` and the like.
    Name,
    Url,
    Ip,
    Cidr,
    Quantity,
    Semver,
    Format,
    List(Arc<Type>, ListType),
    Map(Arc<Type>, Arc<Type>),
    Optional(Arc<Type>),
    Object(Arc<Fields>),
    /// The type, by name, of values that only a [`Library`](crate::Library) can look into.
    Opaque(&'static str),
    /// Stands for any one type throughout a signature, which may have the parameters 0 and 1.
    Parameter(usize),
}

/// What identifies the items of a list, as in `x-kubernetes-list-type`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum ListType {
    /// Their position.
    Atomic,
    /// Their value.
    Set,
    /// The values of these fields.
    Map(Arc<[String]>),
}

/// The properties of an object that expressions can see, by their names in the schema.
pub type Fields = BTreeMap<String, Type>;

/// What the parameters of a signature have been found to be.
pub type Bindings = [Option<Type>; 2];

impl Type {
    pub fn list(item: Self) -> Self {
        Self::List(item.into(), ListType::Atomic)
    }

    pub fn map(key: Self, value: Self) -> Self {
        Self::Map(key.into(), value.into())
    }

    pub fn optional(inner: Self) -> Self {
        Self::Optional(inner.into())
    }

    /// The type that covers both, unless they can never be the same.
    pub(super) fn join(&self, other: &Self) -> Option<Self> {
        use Type::*;
        Some(match (self, other) {
            _ if self == other => self.clone(),
            (Dyn, _) | (_, Dyn) => Dyn,
            (Null, nullable) | (nullable, Null) if nullable.is_nullable() => nullable.clone(),
            (List(a, _), List(b, _)) => Self::list(a.join(b)?),
            (Map(k, a), Map(l, b)) => Self::map(k.join(l)?, a.join(b)?),
            (Optional(a), Optional(b)) => Self::optional(a.join(b)?),
            _ => return None,
        })
    }

    /// The same, with `dyn` in the place of each object.
    pub(super) fn without_objects(&self) -> Self {
        match self {
            Self::Object(_) => Self::Dyn,
            Self::List(item, _) => Self::list(item.without_objects()),
            Self::Map(key, value) => Self::map(key.without_objects(), value.without_objects()),
            Self::Optional(inner) => Self::optional(inner.without_objects()),
            other => other.clone(),
        }
    }

    fn is_nullable(&self) -> bool {
        use Type::*;
        !matches!(self, Bool | Int | Uint | Double | String | Bytes | Name | List(..) | Map(..))
    }

    /// Whether `argument` fits this type from a signature.
    pub(super) fn accepts(&self, argument: &Self, bindings: &mut Bindings) -> bool {
        use Type::*;
        match (self, argument) {
            (Parameter(n), _) => {
                bindings[*n] = bindings[*n].as_ref().unwrap_or(argument).join(argument);
                bindings[*n].is_some()
            }
            (List(a, _), List(b, _)) | (Optional(a), Optional(b)) => a.accepts(b, bindings),
            (Map(k, a), Map(l, b)) => k.accepts(l, bindings) && a.accepts(b, bindings),
            _ => self.join(argument).is_some(),
        }
    }

    pub(super) fn bound(&self, bindings: &Bindings) -> Self {
        match self {
            Self::Parameter(n) => bindings[*n].clone().unwrap_or(Self::Dyn),
            Self::List(item, _) => Self::list(item.bound(bindings)),
            Self::Map(key, value) => Self::map(key.bound(bindings), value.bound(bindings)),
            Self::Optional(inner) => Self::optional(inner.bound(bindings)),
            other => other.clone(),
        }
    }
}

impl fmt::Display for Type {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::List(item, _) => write!(f, "list({item})"),
            Self::Map(key, value) => write!(f, "map({key}, {value})"),
            Self::Optional(inner) => write!(f, "optional({inner})"),
            Self::Object(_) => f.write_str("object"),
            Self::Opaque(name) => f.write_str(name),
            simple => f.write_str(&format!("{simple:?}").to_lowercase()),
        }
    }
}

/// Whether CEL reserves the word.
pub fn is_keyword(word: &str) -> bool {
    const KEYWORDS: &str = "true false null in as break const continue else for function if import let \
        loop package namespace return var void while";
    KEYWORDS.split(' ').any(|keyword| keyword == word)
}

/// The property that an identifier stands for: `a__dash__b` is `a-b`, and `__if__` is `if`.
pub fn unescape(identifier: &str) -> String {
    const ESCAPES: [(&str, &str); 4] =
        [("__underscores__", "__"), ("__dot__", "."), ("__dash__", "-"), ("__slash__", "/")];

    let bare = identifier.strip_prefix("__").and_then(|rest| rest.strip_suffix("__"));
    if let Some(keyword) = bare.filter(|word| is_keyword(word)) {
        return keyword.to_owned();
    }
    let (mut name, mut rest) = (String::new(), identifier);
    while let Some(first) = rest.get(..1) {
        let escape = ESCAPES.into_iter().find(|(escape, _)| rest.starts_with(escape));
        let (read, written) = escape.unwrap_or((first, first));
        name.push_str(written);
        rest = &rest[read.len()..];
    }
    name
}
