//! What is known of the cluster. Asking for something that is not known yet notes the question, and
//! yields a [`Gap`]; the judgement that met it is thrown away, and made again with the answer.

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
    answers: HashMap<Question, Answer>,
    unanswered: RefCell<HashSet<Question>>,
}

#[derive(Clone, PartialEq, Eq, Hash)]
pub enum Question {
    Get(Target, Form),
    List(Selection, Form),
    /// Answered with a `String`.
    Log(LogTail),
    /// Answered with a [`Snapshot`].
    Census(Census),
}

/// What the scheduler's filters read.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Census {
    /// Leaves out all other nodes, and their pods.
    pub only_node: Option<SmolStr>,
    pub with_storage: bool,
}

/// An object of any kind. A custom one may put anything in its spec and status.
#[derive(Deserialize)]
pub struct Anything {
    pub metadata: Meta,
    #[serde(default)]
    pub spec: Value,
    #[serde(default)]
    pub status: Value,
}

/// Each thing that was found.
pub type Answer = Result<Vec<Box<dyn Any + Send>>, ApiError>;

/// The type that objects are decoded into.
#[derive(Clone, Copy)]
pub struct Form {
    id: TypeId,
    pub decode: fn(&str) -> serde_json::Result<Box<dyn Any + Send>>,
}

/// Something that a judge wanted to know, and does not.
#[derive(Clone, Debug)]
pub struct Gap {
    pub what: String,
    /// Unset while the question has yet to be put.
    error: Option<ApiError>,
}

impl Evidence {
    pub fn new(served: Vec<Resource>, now: Timestamp) -> Self {
        Self { served, now, answers: HashMap::new(), unanswered: RefCell::default() }
    }

    pub fn take_questions(&mut self) -> HashSet<Question> {
        self.unanswered.take()
    }

    pub fn learn(&mut self, answers: Vec<(Question, Answer)>) {
        self.answers.extend(answers);
    }

    pub fn resource(&self, api_version: &str, kind: &str) -> Option<&Resource> {
        self.served.iter().find(|resource| resource.is_named_by(api_version, kind))
    }

    pub fn get<K: Kind>(&self, key: &ObjectKey) -> Result<Option<&K>, Gap> {
        Ok(self.ask(Question::Get(Target::new(K::resource(), key), Form::of_kind::<K>()))?.pop())
    }

    pub fn get_as<T: DeserializeOwned + Send + 'static>(
        &self,
        resource: &Resource,
        key: &ObjectKey,
    ) -> Result<Option<&T>, Gap> {
        self.get_at(Target::new(resource, key))
    }

    pub fn get_at<T: DeserializeOwned + Send + 'static>(&self, target: Target) -> Result<Option<&T>, Gap> {
        Ok(self.ask(Question::Get(target, Form::of::<T>()))?.pop())
    }

    /// The objects of a namespace that remain once `narrow` has added its selectors.
    pub fn list<K: Kind>(
        &self,
        namespace: &str,
        narrow: impl FnOnce(Selection) -> Selection,
    ) -> Result<Vec<&K>, Gap> {
        let selection = narrow(Selection::all(K::resource()).namespace(namespace));
        self.ask(Question::List(selection, Form::of_kind::<K>()))
    }

    /// An empty namespace stands for all.
    pub fn list_metadata(&self, resource: &Resource, namespace: &str) -> Result<Vec<&Meta>, Gap> {
        let selection = Selection { metadata_only: true, ..Selection::all(resource).namespace(namespace) };
        let objects = self.ask::<PartialObject>(Question::List(selection, Form::of::<PartialObject>()))?;
        Ok(objects.into_iter().map(|object| &object.metadata).collect())
    }

    /// The last event about this very object that `is_wanted`, of those that have occurred since a time.
    pub fn latest_event(
        &self,
        about: &Meta,
        since: Timestamp,
        is_wanted: impl Fn(&Event) -> bool,
    ) -> Result<Option<&Event>, Gap> {
        let own = FieldSelector::equal("involvedObject.uid", about.uid.as_str());
        let events = self.list::<Event>(&about.namespace, |all| all.fields(own))?;
        let time = |event: &Event| event.last_timestamp.unwrap_or(event.metadata.creation_timestamp);
        let recent = events.into_iter().filter(|event| time(event) >= since && is_wanted(event));
        Ok(recent.max_by_key(|event| (time(event), event.metadata.revision)))
    }

    pub fn log(&self, tail: LogTail) -> Result<&str, Gap> {
        Ok(self.ask::<String>(Question::Log(tail))?.pop().map_or("", String::as_str))
    }

    pub fn census(&self, census: Census) -> Result<Option<&Snapshot>, Gap> {
        Ok(self.ask(Question::Census(census))?.pop())
    }

    fn ask<T: 'static>(&self, question: Question) -> Result<Vec<&T>, Gap> {
        match self.answers.get(&question) {
            Some(Ok(found)) => Ok(found.iter().filter_map(|it| it.downcast_ref::<T>()).collect()),
            Some(Err(error)) if error.reason == ErrorReason::NotFound => Ok(Vec::new()),
            Some(Err(error)) => Err(Gap { what: question.to_string(), error: Some(error.clone()) }),
            None => {
                self.unanswered.borrow_mut().insert(question);
                Err(Gap { what: String::new(), error: None })
            }
        }
    }
}

impl Gap {
    /// Whether the answer is still to come, so that it is too early to look for another way.
    pub fn is_open(&self) -> bool {
        self.error.is_none()
    }
}

impl fmt::Display for Gap {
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

impl fmt::Display for Question {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Get(Target { resource, name, subresource, .. }, _) => match subresource.as_str() {
                "" => write!(f, "{resource}/{name}"),
                part => write!(f, "the {part} of {resource}/{name}"),
            },
            Self::List(selection, _) => f.write_str(&selection.resource),
            Self::Log(_) => f.write_str("its log"),
            Self::Census(_) => f.write_str("the nodes and all that is on them"),
        }
    }
}

impl Form {
    fn of<T: DeserializeOwned + Send + 'static>() -> Self {
        Self { id: TypeId::of::<T>(), decode: |json| Ok(Box::new(serde_json::from_str::<T>(json)?)) }
    }

    fn of_kind<K: Kind>() -> Self {
        Self { id: TypeId::of::<K>(), decode: |json| Ok(Box::new(K::decode(json)?)) }
    }
}

impl PartialEq for Form {
    fn eq(&self, other: &Self) -> bool {
        self.id == other.id
    }
}

impl Eq for Form {}

impl Hash for Form {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.id.hash(state);
    }
}
