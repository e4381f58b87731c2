//! Creates placeholders for the objects that admission looks up, where the user may not read the real ones.

use std::collections::BTreeSet;

use anyhow::Result;
use flyball_api::ObjectKey;
use flyball_apiserver::{Api, Detail, Selection, Target, User};
use serde_json::{Value, json};

use crate::{
    Proposal,
    copy::write_options,
    coverage::{
        CopyScope, Coverage, NAMESPACES, PRIORITY_CLASSES, RUNTIME_CLASSES, SERVICE_ACCOUNTS, WORKLOADS,
    },
    prerequisites,
};

pub async fn create(api: &Api, coverage: &Coverage, proposal: &Proposal) -> Result<()> {
    let looked_up = [NAMESPACES, PRIORITY_CLASSES, RUNTIME_CLASSES, SERVICE_ACCOUNTS];
    if looked_up.iter().all(|resource| coverage.reach(resource) == CopyScope::Everywhere) {
        return Ok(());
    }
    // Namespaces sort before what they hold.
    let mut named = BTreeSet::new();
    for workload in WORKLOADS.iter().flat_map(|resource| api.cache().select(&Selection::all(*resource))) {
        named.extend(named_by(workload.key(), &workload.to_value(Detail::WithoutManagedFields)));
    }
    for operation in &proposal.operations {
        named.extend(named_by(&operation.key, &operation.manifest));
    }
    for operation in &proposal.operations {
        named.remove(&(operation.resource.id.as_str(), operation.key.clone()));
    }
    for (resource, key) in
        named.into_iter().filter(|(resource, key)| !coverage.covers(resource, &key.namespace))
    {
        // Each kind drops the fields of the others. A refusal means that it is built in, or cannot exist.
        let body = json!({"metadata": {"name": key.name}, "value": 0, "handler": "supposed"});
        let _ = api.create(&User::system(), Target::new(resource, key), body.into(), write_options()).await;
    }
    Ok(())
}

fn named_by<'a>(key: &ObjectKey, object: &Value) -> Vec<(&'a str, ObjectKey)> {
    let namespace = (NAMESPACES, ObjectKey::cluster_wide(key.namespace.clone()));
    prerequisites::looked_up(&prerequisites::pod_spec(object).unwrap_or_default(), key)
        .chain([namespace])
        .collect()
}
