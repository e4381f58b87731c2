//! Erases a controller's type, so that a [`Worker`] is compiled once for each type of key and not once for each
//! controller.

use std::any::Any;

use super::{AnyWorker, Worker};
use crate::{Context, Controller, Interests, Plan, Snapshot, Trigger, controller::Handlers};

/// Makes a controller's worker for each term.
pub(crate) trait WorkerFactory: Send {
    /// Adds the kinds that the controller watches.
    fn add_interests(&self, interests: &mut Interests);
    /// A worker with a fresh clone of the controller.
    fn worker(&self) -> Box<dyn AnyWorker>;
}

impl<C: Controller> WorkerFactory for C {
    fn add_interests(&self, interests: &mut Interests) {
        Handlers::of::<C>(interests);
    }

    fn worker(&self) -> Box<dyn AnyWorker> {
        Box::new(Worker::new(Box::new(self.clone()), Handlers::of::<C>(&mut Interests::default())))
    }
}

/// [`Controller`] as a trait object.
pub(super) trait AnyController<Key>: Any + Send {
    fn name(&self) -> &'static str;
    fn plan(&mut self, key: &Key, cx: &Context) -> Plan;
    fn priority(&self, key: &Key, cluster: &Snapshot) -> i32;
    fn settled(&mut self, key: &Key, trigger: &mut Trigger<Key>);
    fn between_plans(&mut self, trigger: &mut Trigger<Key>);
}

impl<C: Controller> AnyController<C::Key> for C {
    fn name(&self) -> &'static str {
        C::NAME
    }

    fn plan(&mut self, key: &C::Key, cx: &Context) -> Plan {
        Controller::plan(self, key, cx)
    }

    fn priority(&self, key: &C::Key, cluster: &Snapshot) -> i32 {
        Controller::priority(self, key, cluster)
    }

    fn settled(&mut self, key: &C::Key, trigger: &mut Trigger<C::Key>) {
        Controller::settled(self, key, trigger);
    }

    fn between_plans(&mut self, trigger: &mut Trigger<C::Key>) {
        Controller::between_plans(self, trigger);
    }
}
