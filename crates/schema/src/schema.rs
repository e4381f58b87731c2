//! The one form that built-in and custom schemas share.

use std::fmt;
use std::sync::{Arc, LazyLock};

use serde_json::Value;
use smol_str::SmolStr;

use crate::table::{self, Definition};

/// The shape of a value: a kind, or any part of one. Cheap to clone.
#[derive(Clone)]
pub struct Schema(Handle);

#[derive(Clone)]
enum Handle {
    Builtin(&'static Definition),
    Owned(Arc<Node>),
}

impl Schema {
    /// The schema of a built-in kind.
    pub fn builtin(api_version: &str, kind: &str) -> Option<Self> {
        table::kind(api_version, kind).map(Self::from)
    }

    /// The schema of a declared field.
    pub fn field(&self, name: &str) -> Option<&Schema> {
        self.node().field(name).map(|field| &field.schema)
    }

    /// The declared fields, by name.
    pub fn fields(&self) -> impl Iterator<Item = (&str, &Schema)> {
        self.node().fields.iter().map(|field| (field.name.as_str(), &field.schema))
    }

    /// The name of a built-in type, such as `api.core.v1.Pod`.
    pub fn name(&self) -> Option<&'static str> {
        self.node().name
    }

    pub fn form(&self) -> Form {
        self.node().form
    }

    /// The schema of a list's items.
    pub fn items(&self) -> Option<&Schema> {
        self.node().items.as_ref()
    }

    /// The schema of a map's values.
    pub fn values(&self) -> Option<&Schema> {
        self.node().values.as_ref()
    }

    /// Whether this is a built-in type with a fixed set of fields.
    pub fn is_struct(&self) -> bool {
        self.node().form == Form::Struct
    }

    pub(crate) fn node(&self) -> &Node {
        match &self.0 {
            Handle::Builtin(definition) => definition.node(),
            Handle::Owned(node) => node,
        }
    }
}

impl From<&'static Definition> for Schema {
    fn from(definition: &'static Definition) -> Self {
        Self(Handle::Builtin(definition))
    }
}

impl From<Node> for Schema {
    fn from(node: Node) -> Self {
        Self(Handle::Owned(Arc::new(node)))
    }
}

/// Shows the top level only, since types may contain themselves.
impl fmt::Debug for Schema {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Node { name, form, .. } = self.node();
        f.debug_struct("Schema").field("name", name).field("form", form).finish_non_exhaustive()
    }
}

#[derive(Default)]
pub(crate) struct Node {
    /// The name of a type of the table, such as `api.core.v1.Pod`.
    pub name: Option<&'static str>,
    pub form: Form,
    /// Sorted by name.
    pub fields: Vec<Field>,
    pub items: Option<Schema>,
    pub values: Option<Schema>,
    pub parts: Parts,
    /// Custom schemas only: `null` is a value like any other.
    pub nullable: bool,
    /// Custom schemas only: undeclared fields are kept.
    pub preserves_unknown: bool,
    /// Custom schemas only: what stands in for a missing value.
    pub default: Option<DefaultValue>,
    /// Custom schemas only: the fields that have a default.
    pub defaulted: Vec<(SmolStr, Schema)>,
}

impl Node {
    pub fn field(&self, name: &str) -> Option<&Field> {
        let position = self.fields.binary_search_by(|field| field.name.as_str().cmp(name));
        position.ok().map(|position| &self.fields[position])
    }

    /// What an object holds under `key`.
    pub fn child(&self, key: &str) -> &Node {
        self.field(key).map(|field| &field.schema).or(self.values.as_ref()).map_or(&UNTYPED, Schema::node)
    }

    /// What a list holds.
    pub fn item(&self) -> &Node {
        self.items.as_ref().map_or(&UNTYPED, Schema::node)
    }
}

/// Stands for whatever no schema describes.
static UNTYPED: LazyLock<Node> =
    LazyLock::new(|| Node { nullable: true, preserves_unknown: true, ..Node::default() });

/// What sort of value a schema describes.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Form {
    Bool,
    Bytes,
    Double,
    Int32,
    Int64,
    String,
    IntOrString,
    Quantity,
    Time,
    MicroTime,
    /// Any JSON, kept as it came.
    Raw,
    List,
    Map,
    Struct,
    /// Takes the form of its field `schema` when it is an object, and otherwise that of its field `other`.
    Union,
    /// Part of a custom resource. Checking its type is left to validation.
    #[default]
    Custom,
}

/// The parts of a value that different managers may own.
#[derive(Default)]
pub(crate) enum Parts {
    /// Each field of an object, but a list as a whole.
    #[default]
    Fields,
    /// None: the value is atomic.
    Whole,
    /// Each distinct item of a list.
    Set,
    /// Each item of a list, known by these fields.
    Keyed(Vec<SmolStr>),
}

pub(crate) struct DefaultValue {
    pub value: Value,
    /// The length of the value as JSON.
    pub bytes: usize,
}

pub(crate) struct Field {
    pub name: SmolStr,
    pub schema: Schema,
    pub tags: Tags,
}

/// What the table knows of a built-in field beyond its type.
#[derive(Default)]
pub(crate) struct Tags {
    /// Go tells a zero value from a missing one.
    pub pointer: bool,
    /// Go writes the field even when it is empty.
    pub always: bool,
    pub patch_strategy: Option<&'static str>,
    pub merge_key: Option<&'static str>,
    /// The protobuf numbers of the inlined structs that hold the field, then its own.
    pub numbers: Vec<u32>,
    pub required: bool,
    /// The published default. Defaulting itself is code, in `flyball-kinds`.
    pub default: Option<Value>,
    /// The allowed values, separated by `|`.
    pub choices: Option<&'static str>,
}
