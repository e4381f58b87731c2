//! Reports in each ResourceQuota what its namespace uses. The API server does the enforcing, on a
//! count of its own, so nothing depends on this report being prompt.

use std::collections::BTreeMap;

use flyball_api::{
    Kind, Meta, ObjectKey, ResourceId, SmolStr,
    kinds::{PersistentVolumeClaim, PodView, QuotaStatus, ResourceQuota, Service},
    quota::{Charge, Usage},
};
use flyball_control_loop::{Context, Controller, Plan, Reason, Snapshot, Watches, Write};

#[derive(Clone, Default)]
pub struct Quotas {
    /// Only for the namespaces that have a quota.
    usage: BTreeMap<SmolStr, Usage>,
}

#[derive(Debug)]
enum Why {
    Status,
    PodOutstaysItsGrace,
}

impl Reason for Why {}

impl Controller for Quotas {
    const NAME: &'static str = "resourcequota-controller";
    /// A namespace.
    type Key = SmolStr;

    fn watches(watches: &mut Watches<Self>) {
        watches.reads::<PodView>();
        watches.reads::<Service>();
        watches.reads::<PersistentVolumeClaim>();
        watches.on::<ResourceQuota>(|_, change, trigger| {
            trigger.queue(change.latest().metadata.namespace.clone())
        });
        watches.on_any(|this, change, trigger| {
            let object = change.metadata().latest();
            let Some(usage) = this.usage.get_mut(&object.namespace) else { return };
            let holder = (change.resource.clone(), object.name.clone());
            let charge = charge(&change.resource, object, trigger.cluster);
            if usage.get(&holder) != charge.as_ref() {
                usage.set(holder, charge);
                trigger.queue(object.namespace.clone());
            }
        });
    }

    fn plan(&mut self, namespace: &SmolStr, Context { cluster, now, .. }: &Context) -> Plan {
        let mut plan = Plan::idle();
        if cluster.in_namespace::<ResourceQuota>(namespace).next().is_none() {
            self.usage.remove(namespace);
            return plan;
        }
        let usage = self.usage.entry(namespace.clone()).or_insert_with(|| count(namespace, cluster));
        if let Some(next) = usage.expire(*now) {
            plan.wake_at(next, Why::PodOutstaysItsGrace);
        }
        for quota in cluster.in_namespace::<ResourceQuota>(namespace) {
            let status = QuotaStatus { hard: quota.spec.hard.clone(), used: usage.under(quota) };
            plan.write(Write::update_status(quota, |quota| quota.status = status), Why::Status);
        }
        plan
    }
}

fn count(namespace: &str, cluster: &Snapshot) -> Usage {
    let mut usage = Usage::default();
    for (resource, object) in cluster.contents(namespace) {
        usage.set((resource.clone(), object.name.clone()), charge(resource, object, cluster));
    }
    usage
}

/// What the object of this name is charged now, if it exists.
fn charge(resource: &ResourceId, object: &Meta, cluster: &Snapshot) -> Option<Charge> {
    fn typed<K: Kind>(
        resource: &ResourceId,
        key: &ObjectKey,
        cluster: &Snapshot,
        of: fn(&K) -> Charge,
    ) -> Option<Charge> {
        (*resource == K::resource().id).then(|| cluster.get(key).map(of))?
    }
    let key = &object.key();
    typed(resource, key, cluster, Charge::of_pod)
        .or_else(|| typed(resource, key, cluster, Charge::of_service))
        .or_else(|| typed(resource, key, cluster, Charge::of_claim))
        .or_else(|| cluster.meta(resource, key).map(|_| Charge::of_any(resource)))
}

#[cfg(test)]
mod tests {
    use flyball_api::kinds::{ConfigMap, Phase};
    use flyball_control_loop::Sandbox;
    use serde_json::json;

    use super::*;
    use crate::testing::report;

    fn used(sandbox: &mut Sandbox) -> String {
        sandbox.settle();
        json!(sandbox.get::<ResourceQuota>("quota").status.used).to_string()
    }

    #[test]
    fn the_status_follows_the_namespaces_objects() {
        let mut sandbox = Sandbox::new(Quotas::default());
        let pod =
            json!({"spec": {"nodeName": "n1", "containers": [{"resources": {"requests": {"cpu": "250m"}}}]}});
        sandbox.put::<PodView>("a", pod.clone());
        sandbox.put::<PodView>("elsewhere/a", pod.clone());
        sandbox.put::<ResourceQuota>("quota", json!({"spec": {"hard": {"cpu": "1", "configmaps": "5"}}}));
        assert_eq!(used(&mut sandbox), r#"{"configmaps":"0","cpu":"250m"}"#);

        sandbox.put::<PodView>("b", pod);
        sandbox.put::<ConfigMap>("settings", json!({}));
        assert_eq!(used(&mut sandbox), r#"{"configmaps":"1","cpu":"500m"}"#);

        report(&mut sandbox, "a", Phase::Succeeded, false);
        sandbox.delete::<PodView>("b");
        sandbox.delete::<ConfigMap>("settings");
        assert_eq!(used(&mut sandbox), r#"{"configmaps":"0","cpu":"250m"}"#);
        sandbox.advance(30);
        assert_eq!(used(&mut sandbox), r#"{"configmaps":"0","cpu":"0"}"#);
        sandbox.converge();
    }
}
