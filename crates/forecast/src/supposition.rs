//! Makes up the objects that admission looks for, where the user may not read the real ones.

use std::collections::BTreeSet;

use anyhow::Result;
use flyball_api::ObjectKey;
use flyball_apiserver::{Api, Detail, Selection, Target, User};
use serde_json::{Value, json};

use crate::{
    Proposal,
    coverage::{Coverage, NAMESPACES, PRIORITY_CLASSES, RUNTIME_CLASSES, Reach, SERVICE_ACCOUNTS, WORKLOADS},
    needs,
    rehearsal::own,
};

pub async fn supply(api: &Api, coverage: &Coverage, proposal: &Proposal) -> Result<()> {
    let looked_up = [NAMESPACES, PRIORITY_CLASSES, RUNTIME_CLASSES, SERVICE_ACCOUNTS];
    if looked_up.iter().all(|resource| coverage.reach(resource) == Reach::Everywhere) {
        return Ok(());
    }
    // Namespaces sort before what they hold.
    let mut named = BTreeSet::new();
    for workload in WORKLOADS.iter().flat_map(|resource| api.cache().select(&Selection::all(*resource))) {
        named.extend(named_by(workload.key(), &workload.to_value(Detail::WithoutManagedFields)));
    }
    for application in &proposal.applications {
        named.extend(named_by(&application.key, &application.manifest));
    }
    for application in &proposal.applications {
        named.remove(&(application.resource.id.as_str(), application.key.clone()));
    }
    for (resource, key) in
        named.into_iter().filter(|(resource, key)| !coverage.covers(resource, &key.namespace))
    {
        // Each kind drops the fields of the others. A refusal means that it is built in, or cannot exist.
        let body = json!({"metadata": {"name": key.name}, "value": 0, "handler": "supposed"});
        let _ = api.create(&User::system(), Target::new(resource, key), body.into(), own()).await;
    }
    Ok(())
}

fn named_by<'a>(key: &ObjectKey, object: &Value) -> Vec<(&'a str, ObjectKey)> {
    let namespace = (NAMESPACES, ObjectKey::cluster_wide(key.namespace.clone()));
    needs::looked_up(&needs::pod_spec(object).unwrap_or_default(), key).chain([namespace]).collect()
}
