//! How a controller says what it reads, and maps a change to the keys that it concerns.

use std::{collections::BTreeMap, time::Duration};

use flyball_api::{Kind, Meta, ObjectKey, ResourceId, kinds::Namespace};
use jiff::Timestamp;

use crate::{AnyChange, Change, Controller, Interests, Snapshot, snapshot::Declared, worker::Streak};

type Handler<C> = Box<dyn Fn(&mut C, &AnyChange, &mut Trigger<<C as Controller>::Key>) + Send>;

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
    pub(crate) interests: &'a mut Interests,
    pub(crate) handlers: Handlers<C>,
    declared: Declared,
}

pub(crate) struct Handlers<C: Controller> {
    by_resource: BTreeMap<ResourceId, Vec<Handler<C>>>,
    for_all: Vec<Handler<C>>,
}

/// What a handler sees, and where it puts keys. The snapshot already holds the change, and perhaps later ones.
pub struct Trigger<'a, Key> {
    /// Every kind that the controller watches.
    pub cluster: &'a Snapshot,
    /// The time of day.
    pub now: Timestamp,
    /// As in [`Context`](crate::Context).
    pub uptime: Duration,
    pub(crate) failing: &'a BTreeMap<Key, Streak>,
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
        self.declared.add::<K>();
    }

    /// Keeps the metadata of every kind in the snapshot, and the list of the kinds that are served.
    pub fn reads_any(&mut self) {
        self.interests.every_other_resource();
        self.declared.add_every_resource();
    }

    /// Calls `handler` for each addition, update and deletion of a `K`.
    pub fn on<K: Kind>(
        &mut self,
        handler: impl Fn(&mut C, Change<K>, &mut Trigger<C::Key>) + Send + 'static,
    ) {
        self.reads::<K>();
        self.handle::<K>(Box::new(move |controller, change, trigger| {
            if let Some(change) = change.of() {
                handler(controller, change, trigger);
            }
        }));
    }

    /// Like [`on`](Self::on), where the metadata is all that the controller needs of a `K`. It is read with
    /// [`Snapshot::metadata`].
    pub fn on_metadata<K: Kind>(
        &mut self,
        handler: impl Fn(&mut C, Change<Meta>, &mut Trigger<C::Key>) + Send + 'static,
    ) {
        self.interests.metadata::<K>();
        self.declared.add_metadata::<K>();
        self.handle::<K>(Box::new(move |controller, change, trigger| {
            handler(controller, change.metadata(), trigger)
        }));
    }

    /// Calls `handler` for each change to an object of any kind but Event.
    pub fn on_any(&mut self, handler: impl Fn(&mut C, &AnyChange, &mut Trigger<C::Key>) + Send + 'static) {
        self.reads_any();
        self.handlers.for_all.push(Box::new(handler));
    }

    fn handle<K: Kind>(&mut self, handler: Handler<C>) {
        self.handlers.by_resource.entry(K::resource().id.clone()).or_default().push(handler);
    }
}

impl<C: Controller<Key = ObjectKey>> Watches<'_, C> {
    /// The controller is for this kind: a change to a `K` queues its key.
    pub fn plans<K: Kind>(&mut self) {
        self.on::<K>(|_, change, trigger| trigger.queue(change.latest().meta().key()));
    }

    /// A change to a `K` may lift what made the API server refuse a write, so the keys that it could
    /// concern, those of its namespace or all if it has none, are retried without the usual pause.
    /// A Namespace concerns the keys in it.
    pub fn retries_on<K: Kind>(&mut self) {
        self.on_metadata::<K>(|_, change, trigger| {
            let Meta { namespace, name, .. } = change.latest();
            let namespace = if K::resource() == Namespace::resource() { name } else { namespace };
            let failing = trigger.failing.range(ObjectKey::new(namespace.clone(), "")..).map(|(key, _)| key);
            trigger.queue_all(
                failing.take_while(|key| namespace.is_empty() || key.namespace == *namespace).cloned(),
            );
        });
    }

    /// A change to a `K` queues the `Owner` that controls it, or did until now.
    pub fn owns<Owner: Kind, K: Kind>(&mut self) {
        self.reads::<Owner>();
        self.on::<K>(|_, change, trigger| {
            let cluster = trigger.cluster;
            let owners = change.states().filter_map(|owned| cluster.controller_of::<Owner>(owned.meta()));
            trigger.queue_all(owners.map(|owner| owner.meta().key()));
        });
    }
}

impl<C: Controller> Handlers<C> {
    /// The controller's handlers, and what it may read. What must be watched for it is added to `interests`.
    pub fn declared(interests: &mut Interests) -> (Self, Declared) {
        let handlers = Self { by_resource: BTreeMap::new(), for_all: Vec::new() };
        let mut watches = Watches { interests, handlers, declared: Declared::default() };
        C::watches(&mut watches);
        (watches.handlers, watches.declared)
    }

    pub fn call(&self, controller: &mut C, change: &AnyChange, trigger: &mut Trigger<C::Key>) {
        for handler in self.by_resource.get(&change.resource).into_iter().flatten().chain(&self.for_all) {
            handler(controller, change, trigger);
        }
    }
}
