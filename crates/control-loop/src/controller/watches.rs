//! How a controller says what it reads, and maps a change to the keys that it concerns.

use std::{any::Any, collections::BTreeMap, marker::PhantomData, time::Duration};

use flyball_api::{Kind, Meta, ObjectKey, ResourceId, kinds::Namespace};
use jiff::Timestamp;

use super::{Controller, RetryState};
use crate::{
    AnyChange, Change, Interests, Snapshot,
    snapshot::{Declared, KindInfo},
};

/// The first argument is the controller. Its type is erased, so that all controllers with one type of key share
/// the code that stores and calls handlers.
type Handler<Key> = Box<dyn Fn(&mut dyn Any, &AnyChange, &mut Trigger<Key>) + Send>;

/// Where a controller declares what it is for ([`plans`](Self::plans)), what it [`owns`](Self::owns) and
/// what else it watches ([`on`](Self::on)). To read a kind that is not declared here is a panic.
///
/// ```
/// # use flyball_control_loop::{kinds::*, *};
/// # #[derive(Clone)] struct Rollouts;
/// # impl Controller for Rollouts {
/// #     const NAME: &'static str = "rollouts";
/// #     type Key = ObjectKey;
/// #     fn plan(&mut self, _: &ObjectKey, _: &Context) -> Plan { Plan::idle() }
/// fn watches(watches: &mut Watches<Self>) {
///     watches.plans::<Deployment>();
///     watches.owns::<Deployment, Service>();
///     // A ConfigMap concerns every Deployment beside it.
///     watches.on::<ConfigMap>(|_, change, trigger| {
///         let beside = trigger.cluster.in_namespace::<Deployment>(&change.latest().metadata.namespace);
///         trigger.queue_all(beside.map(|deployment| deployment.metadata.key()));
///     });
/// }
/// # }
/// ```
pub struct Watches<'a, C: Controller> {
    interests: &'a mut Interests,
    handlers: Handlers<C::Key>,
    controller: PhantomData<fn(&mut C)>,
}

/// What one controller has declared.
pub(crate) struct Handlers<Key> {
    by_resource: BTreeMap<ResourceId, Vec<Handler<Key>>>,
    for_all: Vec<Handler<Key>>,
    /// What the controller may read.
    pub declared: Declared,
}

/// What a handler sees, and where it puts keys. The snapshot already holds the change, and perhaps later ones.
pub struct Trigger<'a, Key> {
    /// Every kind that the controller watches.
    pub cluster: &'a Snapshot,
    /// The time of day.
    pub now: Timestamp,
    /// As in [`Context`](crate::Context).
    pub uptime: Duration,
    pub(crate) failing: &'a BTreeMap<Key, RetryState>,
    pub(crate) keys: Vec<Key>,
}

impl<Key> Trigger<'_, Key> {
    /// Has this key planned soon. A key that is queued many times is planned once.
    pub fn queue(&mut self, key: Key) {
        self.keys.push(key);
    }

    /// Queues each of the keys.
    pub fn queue_all(&mut self, keys: impl IntoIterator<Item = Key>) {
        self.keys.extend(keys);
    }
}

impl<C: Controller> Watches<'_, C> {
    /// Keeps a kind in the snapshot. Its changes queue nothing.
    pub fn reads<K: Kind>(&mut self) {
        self.interests.all::<K>();
        self.handlers.declared.add(KindInfo::of::<K>());
    }

    /// Keeps the metadata of every kind in the snapshot, and the list of the kinds that are served.
    pub fn reads_any(&mut self) {
        self.interests.every_other_resource();
        self.handlers.declared.add_every_resource();
    }

    /// Calls `handler` for each addition, update and deletion of a `K`.
    pub fn on<K: Kind>(
        &mut self,
        handler: impl Fn(&mut C, Change<K>, &mut Trigger<C::Key>) + Send + 'static,
    ) {
        self.add::<K>(Box::new(move |controller, change, trigger| {
            if let Some(change) = change.of() {
                handler(downcast(controller), change, trigger);
            }
        }));
    }

    /// Like [`on`](Self::on), where the metadata is all that the controller needs of a `K`. It is read with
    /// [`Snapshot::metadata`].
    pub fn on_metadata<K: Kind>(
        &mut self,
        handler: impl Fn(&mut C, Change<Meta>, &mut Trigger<C::Key>) + Send + 'static,
    ) {
        self.add_for_metadata::<K>(Box::new(move |controller, change, trigger| {
            handler(downcast(controller), change.metadata(), trigger)
        }));
    }

    /// Calls `handler` for each change to an object of any kind but Event.
    pub fn on_any(&mut self, handler: impl Fn(&mut C, &AnyChange, &mut Trigger<C::Key>) + Send + 'static) {
        self.reads_any();
        self.handlers.for_all.push(Box::new(move |controller, change, trigger| {
            handler(downcast(controller), change, trigger)
        }));
    }

    fn add<K: Kind>(&mut self, handler: Handler<C::Key>) {
        self.reads::<K>();
        self.handlers.add(&K::resource().id, handler);
    }

    fn add_for_metadata<K: Kind>(&mut self, handler: Handler<C::Key>) {
        self.interests.metadata::<K>();
        self.handlers.declared.add_metadata(KindInfo::of::<K>());
        self.handlers.add(&K::resource().id, handler);
    }
}

impl<C: Controller<Key = ObjectKey>> Watches<'_, C> {
    /// The controller is for this kind: a change to a `K` queues its key.
    pub fn plans<K: Kind>(&mut self) {
        self.add::<K>(Box::new(queue_object::<K>));
    }

    /// A change to a `K` may remove the reason why the API server refused a write. So the failing keys of its
    /// namespace, or all of them if it has none, are retried without the usual backoff. A change to a Namespace
    /// retries the keys in it.
    pub fn retries_on<K: Kind>(&mut self) {
        self.add_for_metadata::<K>(Box::new(queue_failing));
    }

    /// A change to a `K` queues the `Owner` that controls it, or did until this change.
    pub fn owns<Owner: Kind, K: Kind>(&mut self) {
        self.reads::<Owner>();
        self.add::<K>(Box::new(queue_owners::<Owner, K>));
    }
}

fn queue_object<K: Kind>(_: &mut dyn Any, change: &AnyChange, trigger: &mut Trigger<ObjectKey>) {
    if let Some(change) = change.of::<K>() {
        trigger.queue(change.latest().meta().key());
    }
}

fn queue_failing(_: &mut dyn Any, change: &AnyChange, trigger: &mut Trigger<ObjectKey>) {
    let Meta { namespace, name, .. } = change.metadata().latest();
    let namespace = if change.resource == Namespace::resource().id { name } else { namespace };
    let failing = trigger.failing.range(ObjectKey::new(namespace.clone(), "")..).map(|(key, _)| key);
    trigger.queue_all(failing.take_while(|key| namespace.is_empty() || key.namespace == *namespace).cloned());
}

fn queue_owners<Owner: Kind, K: Kind>(_: &mut dyn Any, change: &AnyChange, trigger: &mut Trigger<ObjectKey>) {
    let Some(change) = change.of::<K>() else { return };
    for owned in change.states() {
        if let Some(owner) = trigger.cluster.controller_of::<Owner>(owned.meta()) {
            trigger.queue(owner.meta().key());
        }
    }
}

fn downcast<C: Controller>(controller: &mut dyn Any) -> &mut C {
    controller.downcast_mut().expect("a handler is called with the controller that declared it")
}

impl<Key> Handlers<Key> {
    /// Collects what `C` declares, and adds what must be watched for it to `interests`.
    pub fn of<C: Controller<Key = Key>>(interests: &mut Interests) -> Self {
        let handlers =
            Self { by_resource: BTreeMap::new(), for_all: Vec::new(), declared: Declared::default() };
        let mut watches = Watches { interests, handlers, controller: PhantomData };
        C::watches(&mut watches);
        watches.handlers
    }

    pub fn call(&self, controller: &mut dyn Any, change: &AnyChange, trigger: &mut Trigger<Key>) {
        for handler in self.by_resource.get(&change.resource).into_iter().flatten().chain(&self.for_all) {
            handler(controller, change, trigger);
        }
    }

    fn add(&mut self, resource: &ResourceId, handler: Handler<Key>) {
        self.by_resource.entry(resource.clone()).or_default().push(handler);
    }
}
