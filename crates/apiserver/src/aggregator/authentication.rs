//! The ConfigMap from which aggregated servers learn whom to believe. They read it as they start, which may be before
//! their APIService exists.

use std::sync::Arc;

use flyball_api::{ApiError, FieldSelector, ObjectKey, ResourceId, well_known::namespaces};
use serde_json::json;

use super::client::{EXTRA_PREFIX, GROUP_HEADER, UID_HEADER, USER_HEADER};
use crate::{
    Detail, Progress, Selection, Target, WatchStart,
    pki::FrontProxy,
    retry,
    write::{Intent, Writer},
};

const CONFIG_MAPS: ResourceId = ResourceId::from_static("configmaps");
const NAME: &str = "extension-apiserver-authentication";

/// Puts back whatever is changed or deleted of it.
pub async fn run(writer: &Arc<Writer>, front_proxy: &FrontProxy, root_pem: &str) -> Result<(), ApiError> {
    let list = |item: &str| json!([item]).to_string();
    let data = json!({
        "client-ca-file": root_pem,
        "requestheader-client-ca-file": front_proxy.root_pem,
        "requestheader-allowed-names": list(FrontProxy::CLIENT_NAME),
        "requestheader-username-headers": list(USER_HEADER),
        "requestheader-uid-headers": list(UID_HEADER),
        "requestheader-group-headers": list(GROUP_HEADER),
        "requestheader-extra-headers-prefix": list(EXTRA_PREFIX),
    });
    let (key, fields) =
        (ObjectKey::new(namespaces::SYSTEM, NAME), FieldSelector::equal("metadata.name", NAME));
    let selection = Selection { namespace: key.namespace.clone(), fields, ..Selection::all(CONFIG_MAPS) };
    let mut changes = writer.cache().watch(vec![selection], WatchStart::Now, Progress::Never).await?;
    loop {
        let intent = match writer.cache().get(&CONFIG_MAPS, &key).map(|stored| stored.to_value(Detail::Full))
        {
            None => Some(Intent::Create(json!({"metadata": {"name": NAME}, "data": data}).into())),
            Some(stored)
                if data
                    .as_object()
                    .into_iter()
                    .flatten()
                    .all(|(key, value)| stored["data"][key] == *value) =>
            {
                None
            }
            Some(mut stored) => {
                stored["data"] = data.clone();
                Some(Intent::Replace(stored.into()))
            }
        };
        if let Some(intent) = intent {
            retry::ignore_stale(writer.write_as_server(Target::new(CONFIG_MAPS, key.clone()), intent).await)?;
        }
        if changes.next().await.transpose()?.is_none() {
            return Ok(());
        }
    }
}
