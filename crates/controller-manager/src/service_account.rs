//! Gives every namespace the `default` ServiceAccount, and the root certificate that its pods trust.

use std::sync::Arc;

use flyball_api::{
    Kind, Meta, ObjectKey,
    kinds::{ConfigMap, Namespace, ServiceAccount},
};
use flyball_control_loop::{Context, Controller, Plan, Reason, Watches, Write};
use serde_json::json;

const ACCOUNT: &str = "default";
const BUNDLE: &str = "kube-root-ca.crt";

#[derive(Clone)]
pub struct ServiceAccounts {
    authority: Arc<str>,
}

#[derive(Debug)]
enum Why {
    Missing,
    MayHaveChanged,
}

impl Reason for Why {}

impl ServiceAccounts {
    pub fn new(authority: &str) -> Self {
        Self { authority: authority.into() }
    }
}

impl Controller for ServiceAccounts {
    const NAME: &'static str = "service-account-controller";
    type Key = ObjectKey;

    fn watches(watches: &mut Watches<Self>) {
        watches.plans::<Namespace>();
        watch_named::<ServiceAccount>(watches, ACCOUNT);
        watch_named::<ConfigMap>(watches, BUNDLE);
    }

    fn plan(&mut self, key: &ObjectKey, Context { cluster, .. }: &Context) -> Plan {
        let mut plan = Plan::idle();
        if cluster.get::<Namespace>(key).is_none_or(|namespace| namespace.metadata.is_deleting()) {
            return plan;
        }
        let [account, bundle] = [ACCOUNT, BUNDLE].map(|name| ObjectKey::new(key.name.clone(), name));
        if cluster.get::<ServiceAccount>(&account).is_none() {
            plan.write(Write::create(&ServiceAccount { metadata: Meta::named(&account) }), Why::Missing);
        }
        let data = [("ca.crt".into(), self.authority.to_string())].into();
        match cluster.metadata::<ConfigMap>(&bundle) {
            None => plan.with(
                Write::create(&ConfigMap { metadata: Meta::named(&bundle), data, ..Default::default() }),
                Why::Missing,
            ),
            // Caching the data of every ConfigMap would cost far more than a patch that changes nothing.
            Some(seen) => plan
                .with(Write::patch(ConfigMap::resource(), seen, json!({"data": data})), Why::MayHaveChanged),
        }
    }
}

fn watch_named<K: Kind>(watches: &mut Watches<ServiceAccounts>, name: &'static str) {
    watches.on_metadata::<K>(move |_, change, trigger| {
        if change.latest().name == name {
            trigger.queue(ObjectKey::cluster_wide(change.latest().namespace.clone()));
        }
    });
}

#[cfg(test)]
mod tests {
    use flyball_control_loop::Sandbox;

    use super::*;

    #[test]
    fn both_objects_are_made_and_kept() {
        let mut sandbox = Sandbox::new(ServiceAccounts::new("PEM"));
        sandbox.put::<Namespace>("shop", json!({}));
        sandbox.settle();
        sandbox.delete::<ServiceAccount>("shop/default");
        sandbox.put::<ConfigMap>("shop/kube-root-ca.crt", json!({"data": {"ca.crt": "forged"}}));
        sandbox.settle();
        assert!(sandbox.find::<ServiceAccount>("shop/default").is_some());
        assert_eq!(sandbox.get::<ConfigMap>("shop/kube-root-ca.crt").data["ca.crt"], "PEM");
    }

    #[test]
    fn a_namespace_that_is_being_deleted_gets_nothing() {
        let mut sandbox = Sandbox::new(ServiceAccounts::new("PEM"));
        sandbox.put::<Namespace>("shop", json!({"spec": {"finalizers": ["kubernetes"]}}));
        sandbox.delete::<Namespace>("shop");
        assert_eq!(sandbox.settle(), "idle");
    }
}
