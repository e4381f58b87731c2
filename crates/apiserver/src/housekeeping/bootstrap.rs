//! The objects that every cluster has. One that is deleted comes back; one that is edited stays so.

use std::sync::Arc;

use flyball_api::well_known::{annotations::DEFAULT_STORAGE_CLASS, namespaces};
use flyball_api::{
    ApiError, ErrorReason, FieldSelector, Kind, ObjectKey, ResourceId, kinds::StorageClass,
    volumes::LOCAL_PROVISIONER,
};
use flyball_kinds::Edit;
use futures::future::try_join_all;
use ipnet::IpNet;
use serde_json::{Value, json};

use crate::admission::service::pool;
use crate::registry::{NAMESPACES, PRIORITY_CLASSES, PRIORITY_LEVELS, SERVICES};
use crate::write::{Intent, Writer};
use crate::{Progress, Selection, Target, WatchStart};

const SYSTEM_NAMESPACES: [&str; 4] =
    [namespaces::DEFAULT, namespaces::NODE_LEASE, namespaces::PUBLIC, namespaces::SYSTEM];
const SYSTEM_PRIORITIES: [(&str, i32, &str); 2] = [
    ("system-cluster-critical", 2_000_000_000, "For pods that the cluster needs, on whichever node."),
    ("system-node-critical", 2_000_001_000, "For pods that their own node needs."),
];
pub const SERVICE: &str = "kubernetes";

/// What the `kubernetes` Service is made from.
#[derive(Clone, Copy)]
pub struct ApiService {
    /// Its first host is the Service's address.
    pub range: IpNet,
    pub port: u16,
}

pub async fn create_missing(
    writer: &Arc<Writer>,
    ApiService { range, port }: ApiService,
) -> Result<(), ApiError> {
    let namespaces = SYSTEM_NAMESPACES.map(|name| (NAMESPACES, name, json!({})));
    let priorities = SYSTEM_PRIORITIES.map(|(name, value, description)| {
        (PRIORITY_CLASSES, name, json!({"value": value, "description": description}))
    });
    let local_class = json!({
        "metadata": {"annotations": {DEFAULT_STORAGE_CLASS: "true"}},
        "provisioner": LOCAL_PROVISIONER,
        "volumeBindingMode": "WaitForFirstConsumer",
    });
    let local_class = (StorageClass::resource().id.clone(), "local", local_class);
    let exempt = (PRIORITY_LEVELS, "exempt", json!({"spec": {"type": "Exempt", "exempt": {}}}));
    let cluster_wide = namespaces.into_iter().chain(priorities).chain([local_class, exempt]);
    try_join_all(
        cluster_wide
            .map(|(resource, name, body)| ensure(writer, resource, ObjectKey::cluster_wide(name), body)),
    )
    .await?;

    let service = json!({
        "metadata": {"labels": {"component": "apiserver", "provider": "kubernetes"}},
        "spec": {
            "clusterIP": pool::host(range, 1).to_string(),
            "ipFamilyPolicy": "SingleStack",
            "ports": [{"name": "https", "port": 443, "targetPort": port}],
        },
    });
    match ensure(writer, SERVICES, ObjectKey::new("default", SERVICE), service).await {
        // Another server has taken the address, for this same Service.
        Err(_) if writer.cache().get(&SERVICES, &ObjectKey::new("default", SERVICE)).is_some() => {}
        // Somebody can correct that only if the server starts.
        Err(error) if error.reason == ErrorReason::Invalid => {
            tracing::warn!(%error, "cannot create the API's Service")
        }
        outcome => outcome?,
    }
    Ok(())
}

pub async fn run(writer: &Arc<Writer>, api_service: ApiService) -> Result<(), ApiError> {
    let fields = FieldSelector::equal("metadata.name", SERVICE);
    let service = Selection { namespace: "default".into(), fields, ..Selection::all(SERVICES) };
    let selections = vec![
        Selection::all(NAMESPACES),
        Selection::all(PRIORITY_CLASSES),
        Selection::all(PRIORITY_LEVELS),
        service,
    ];
    let mut changes = writer.cache().watch(selections, WatchStart::Now, Progress::Never).await?;
    loop {
        create_missing(writer, api_service).await?;
        if changes.next().await.transpose()?.is_none() {
            return Ok(());
        }
    }
}

/// Creates an object, unless there is one of its name.
pub async fn ensure(
    writer: &Arc<Writer>,
    resource: ResourceId,
    key: ObjectKey,
    mut body: Value,
) -> Result<(), ApiError> {
    if writer.cache().get(&resource, &key).is_some() {
        return Ok(());
    }
    body.ensure("metadata").set("name", key.name.as_str());
    match writer.write_as_server(Target::new(resource, key), Intent::Create(body.into())).await {
        Err(error) if error.reason != ErrorReason::AlreadyExists => Err(error),
        _ => Ok(()),
    }
}
