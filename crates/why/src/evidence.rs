//! What has been read from the cluster. A lookup of something that has not been read yet records the query, and
//! returns a [`ReadError`]. That round's diagnosis is thrown away, and is made again once the results are in.

use std::{
    any::{Any, TypeId},
    cell::RefCell,
    collections::{HashMap, HashSet},
    fmt,
    hash::{Hash, Hasher},
};

use flyball_api::{
    ApiError, ErrorReason, FieldSelector, Kind, Meta, ObjectKey, Resource, SmolStr,
    kinds::{Event, PartialObject},
    proto::{Selection, Target},
};
use flyball_client::LogTail;
use flyball_control_loop::Snapshot;
use jiff::Timestamp;
use serde::{Deserialize, de::DeserializeOwned};
use serde_json::Value;

pub struct Evidence {
    pub served: Vec<Resource>,
    pub now: Timestamp,
    results: HashMap<Query, QueryResult>,
    pending: RefCell<HashSet<Query>>,
}

#[derive(Clone, PartialEq, Eq, Hash)]
pub enum Query {
    Get(Target, Decoder),
    List(Selection, Decoder),
    /// Its result is a `String`.
    Log(LogTail),
    /// Its result is a [`Snapshot`].
    Snapshot(SnapshotScope),
}

/// How much of the cluster the scheduler's filters need.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct SnapshotScope {
    /// Leaves out all other nodes, and their pods.
    pub only_node: Option<SmolStr>,
    pub with_storage: bool,
}

/// An object of any kind. A custom one may put anything in its spec and status.
#[derive(Deserialize)]
pub struct AnyObject {
    pub metadata: Meta,
    #[serde(default)]
    pub spec: Value,
    #[serde(default)]
    pub status: Value,
}

/// The decoded objects that a query found.
pub type QueryResult = Result<Vec<Box<dyn Any + Send>>, ApiError>;

/// The type that objects are decoded into.
#[derive(Clone, Copy)]
pub struct Decoder {
    id: TypeId,
    pub decode: fn(&str) -> serde_json::Result<Box<dyn Any + Send>>,
}

/// A read that has failed, or has not been made yet.
#[derive(Clone, Debug)]
pub struct ReadError {
    pub what: String,
    /// Unset while the query is pending.
    error: Option<ApiError>,
}

impl Evidence {
    pub fn new(served: Vec<Resource>, now: Timestamp) -> Self {
        Self { served, now, results: HashMap::new(), pending: RefCell::default() }
    }

    pub fn take_pending(&mut self) -> HashSet<Query> {
        self.pending.take()
    }

    pub fn add_results(&mut self, results: Vec<(Query, QueryResult)>) {
        self.results.extend(results);
    }

    pub fn resource(&self, api_version: &str, kind: &str) -> Option<&Resource> {
        self.served.iter().find(|resource| resource.is_named_by(api_version, kind))
    }

    pub fn get<K: Kind>(&self, key: &ObjectKey) -> Result<Option<&K>, ReadError> {
        Ok(self.lookup(Query::Get(Target::new(K::resource(), key), Decoder::of_kind::<K>()))?.pop())
    }

    pub fn get_as<T: DeserializeOwned + Send + 'static>(
        &self,
        resource: &Resource,
        key: &ObjectKey,
    ) -> Result<Option<&T>, ReadError> {
        self.get_at(Target::new(resource, key))
    }

    pub fn get_at<T: DeserializeOwned + Send + 'static>(
        &self,
        target: Target,
    ) -> Result<Option<&T>, ReadError> {
        Ok(self.lookup(Query::Get(target, Decoder::of::<T>()))?.pop())
    }

    /// The objects of a namespace that remain once `narrow` has added its selectors.
    pub fn list<K: Kind>(
        &self,
        namespace: &str,
        narrow: impl FnOnce(Selection) -> Selection,
    ) -> Result<Vec<&K>, ReadError> {
        let selection = narrow(Selection::all(K::resource()).namespace(namespace));
        self.lookup(Query::List(selection, Decoder::of_kind::<K>()))
    }

    /// An empty namespace stands for all.
    pub fn list_metadata(&self, resource: &Resource, namespace: &str) -> Result<Vec<&Meta>, ReadError> {
        let selection = Selection { metadata_only: true, ..Selection::all(resource).namespace(namespace) };
        let objects = self.lookup::<PartialObject>(Query::List(selection, Decoder::of::<PartialObject>()))?;
        Ok(objects.into_iter().map(|object| &object.metadata).collect())
    }

    /// The latest matching event about the object with this uid, at or after `since`.
    pub fn latest_event(
        &self,
        about: &Meta,
        since: Timestamp,
        is_wanted: impl Fn(&Event) -> bool,
    ) -> Result<Option<&Event>, ReadError> {
        let own = FieldSelector::equal("involvedObject.uid", about.uid.as_str());
        let events = self.list::<Event>(&about.namespace, |all| all.fields(own))?;
        let time = |event: &Event| event.last_timestamp.unwrap_or(event.metadata.creation_timestamp);
        let recent = events.into_iter().filter(|event| time(event) >= since && is_wanted(event));
        Ok(recent.max_by_key(|event| (time(event), event.metadata.revision)))
    }

    pub fn log(&self, tail: LogTail) -> Result<&str, ReadError> {
        Ok(self.lookup::<String>(Query::Log(tail))?.pop().map_or("", String::as_str))
    }

    pub fn snapshot(&self, scope: SnapshotScope) -> Result<Option<&Snapshot>, ReadError> {
        Ok(self.lookup(Query::Snapshot(scope))?.pop())
    }

    fn lookup<T: 'static>(&self, query: Query) -> Result<Vec<&T>, ReadError> {
        match self.results.get(&query) {
            Some(Ok(found)) => Ok(found.iter().filter_map(|it| it.downcast_ref::<T>()).collect()),
            Some(Err(error)) if error.reason == ErrorReason::NotFound => Ok(Vec::new()),
            Some(Err(error)) => Err(ReadError { what: query.to_string(), error: Some(error.clone()) }),
            None => {
                self.pending.borrow_mut().insert(query);
                Err(ReadError { what: String::new(), error: None })
            }
        }
    }
}

impl ReadError {
    /// Whether the read has yet to be made, in which case it is too early to fall back on another.
    pub fn is_pending(&self) -> bool {
        self.error.is_none()
    }
}

impl fmt::Display for ReadError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.error {
            Some(error) if error.reason == ErrorReason::Forbidden => {
                write!(f, "you may not read {}", self.what)
            }
            Some(error) => write!(f, "cannot read {}: {error}", self.what),
            None => f.write_str("not read yet"),
        }
    }
}

impl fmt::Display for Query {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Get(Target { resource, name, subresource, .. }, _) => match subresource.as_str() {
                "" => write!(f, "{resource}/{name}"),
                part => write!(f, "the {part} of {resource}/{name}"),
            },
            Self::List(selection, _) => f.write_str(&selection.resource),
            Self::Log(_) => f.write_str("its log"),
            Self::Snapshot(_) => f.write_str("the nodes and all that is on them"),
        }
    }
}

impl Decoder {
    fn of<T: DeserializeOwned + Send + 'static>() -> Self {
        Self { id: TypeId::of::<T>(), decode: |json| Ok(Box::new(serde_json::from_str::<T>(json)?)) }
    }

    fn of_kind<K: Kind>() -> Self {
        Self { id: TypeId::of::<K>(), decode: |json| Ok(Box::new(K::decode(json)?)) }
    }
}

impl PartialEq for Decoder {
    fn eq(&self, other: &Self) -> bool {
        self.id == other.id
    }
}

impl Eq for Decoder {}

impl Hash for Decoder {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.id.hash(state);
    }
}
