//! What an informer watches, and the type that it holds each resource as.

use std::{any::Any, collections::BTreeMap, sync::Arc};

use flyball_api::{
    Kind, Object, ResourceId,
    kinds::PartialObject,
    proto::{self, Selection},
};
use tracing::warn;

use crate::{
    AnyChange, Subject,
    snapshot::{Declared, KindInfo},
};

type Decode = fn(&str) -> serde_json::Result<Arc<dyn Object>>;

/// What an [`Informer`](crate::Informer) watches.
#[derive(Clone, Default)]
pub struct Interests {
    kinds: BTreeMap<ResourceId, Interest>,
    every_other_resource: bool,
    progress: bool,
    pub(super) resyncs: bool,
    pub(super) expects_refusals: bool,
    declared: Declared,
}

#[derive(Clone)]
struct Interest {
    kind: KindInfo,
    selection: Selection,
    decode: Decode,
}

impl Interests {
    /// Every object of a kind.
    pub fn all<K: Kind>(&mut self) -> &mut Self {
        self.select::<K>(|all| all)
    }

    /// Some of the objects of a kind, in place of any earlier choice of them.
    ///
    /// # Panics
    ///
    /// If the resource is already watched as another type.
    pub fn select<K: Kind>(&mut self, narrow: impl FnOnce(Selection) -> Selection) -> &mut Self {
        self.add(KindInfo::of::<K>(), narrow(Selection::all(K::resource())), decode_as::<K>)
    }

    fn add(&mut self, kind: KindInfo, selection: Selection, decode: Decode) -> &mut Self {
        let earlier = self.kinds.insert(kind.resource.id.clone(), Interest { kind, selection, decode });
        let is_one_type = earlier.is_none_or(|earlier| earlier.kind.type_id == kind.type_id);
        assert!(is_one_type, "{} are watched as two types", kind.resource.id);
        self.declared.add(kind);
        self
    }

    /// All objects of a kind with only their metadata filled in, unless more is asked for elsewhere.
    pub fn metadata<K: Kind>(&mut self) -> &mut Self {
        if self.kinds.contains_key(&K::resource().id) {
            return self;
        }
        self.select::<K>(|all| Selection { metadata_only: true, ..all })
    }

    /// The metadata of every other resource but Events, including those that are defined later.
    pub fn every_other_resource(&mut self) -> &mut Self {
        self.every_other_resource = true;
        self.declared.add_every_resource();
        self
    }

    /// Keeps the snapshot's revision up with the cluster's, also while nothing that is watched changes.
    pub fn progress(&mut self) -> &mut Self {
        self.progress = true;
        self
    }

    /// The right to watch may end just before the informer does, so a refusal is logged only if it lasts.
    #[doc(hidden)]
    pub fn expect_refusals(&mut self) -> &mut Self {
        self.expects_refusals = true;
        self
    }

    /// A broken watch is replaced by a new list instead of being resumed, and the objects that have not changed
    /// are then reported too, as additions. This is for a caller that remembers its own writes: a store that is
    /// restored to an earlier state can lose a write before any watch has shown it.
    #[doc(hidden)]
    pub fn resync(&mut self) -> &mut Self {
        self.resyncs = true;
        self
    }

    pub(super) fn declared(&self) -> Arc<Declared> {
        self.declared.clone().into()
    }

    pub(crate) fn restrict_to_namespace(&mut self, namespace: &str) {
        for interest in self.kinds.values_mut().filter(|interest| interest.kind.resource.is_namespaced()) {
            interest.selection.namespace = namespace.into();
        }
    }

    /// The object that `change` has brought, if it does not decode as the type that is watched.
    pub(crate) fn unreadable(&self, change: &AnyChange) -> Option<Subject> {
        let partial = (change.new.as_deref()? as &dyn Any).downcast_ref::<PartialObject>()?;
        Some(Subject::new(self.kinds.get(&change.resource)?.kind.resource, &partial.metadata))
    }

    pub(crate) fn covers(&self, resource: &ResourceId) -> bool {
        self.every_other_resource || self.kinds.contains_key(resource)
    }

    pub(crate) fn request(&self) -> proto::WatchRequest {
        let others = Selection {
            resource: proto::EVERY_OTHER_RESOURCE.into(),
            metadata_only: true,
            ..Selection::default()
        };
        let named = self.kinds.values().map(|interest| interest.selection.clone());
        proto::WatchRequest {
            selections: named.chain(self.every_other_resource.then_some(others)).collect(),
            report_progress: self.progress,
            ..Default::default()
        }
    }

    /// An object that does not decode as its type is kept as metadata only. Typed listers skip it, but the
    /// garbage collector still sees that it exists.
    pub(crate) fn decode(&self, resource: &ResourceId, object: &proto::Object) -> Option<Arc<dyn Object>> {
        let partial: Decode = |json| Ok(Arc::new(PartialObject::decode(json)?));
        let decode = self.kinds.get(resource).map_or(partial, |interest| interest.decode);
        decode(&object.json)
            .inspect_err(|error| log_unreadable(object, error))
            .or_else(|_| partial(&object.json))
            .ok()
    }
}

fn decode_as<K: Kind>(json: &str) -> serde_json::Result<Arc<dyn Object>> {
    Ok(Arc::new(K::decode(json)?))
}

/// The error's text may quote the object, so only its position is logged.
pub(crate) fn log_unreadable(object: &proto::Object, error: &serde_json::Error) {
    warn!(resource = %object.resource, key = %object.key(), byte = error.column(), "cannot read an object");
}
