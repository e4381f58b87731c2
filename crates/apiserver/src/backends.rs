//! The ready endpoints behind a port of a Service. Going to them directly needs no service proxy on this machine.

use flyball_api::{ObjectKey, Selector, kinds::EndpointSlice};
use itertools::Itertools;
use serde_json::Value;

use crate::{
    Cache, Detail, Selection,
    json::{items, text},
    registry::ENDPOINT_SLICES,
};

pub struct Backend {
    pub address: String,
    pub port: u16,
    /// Set if the endpoint stands for a pod of the Service's own namespace.
    pub pod: Option<ObjectKey>,
}

/// The name of the TCP port with this number, in a Service's `spec`.
pub fn port_name(spec: &Value, number: u16) -> Option<&str> {
    let port = items(&spec["ports"]).iter().find(|it| it["port"] == number && it["protocol"] == "TCP");
    port.map(|port| text(&port["name"]))
}

pub fn ready(cache: &Cache, service: &ObjectKey, port_name: &str) -> Vec<Backend> {
    let slices = cache.select(&Selection {
        namespace: service.namespace.clone(),
        labels: Selector::exactly([(EndpointSlice::SERVICE_NAME, service.name.clone())]),
        ..Selection::all(ENDPOINT_SLICES)
    });
    let pod = |reference: &Value| {
        let is_local = ["", &*service.namespace].contains(&text(&reference["namespace"]));
        (reference["kind"] == "Pod" && is_local)
            .then(|| ObjectKey::new(service.namespace.clone(), text(&reference["name"])))
    };
    let in_slice = |slice: Value| {
        let port =
            items(&slice["ports"]).iter().find(|it| text(&it["name"]) == port_name)?["port"].as_u64()?;
        let port = u16::try_from(port).ok()?;
        let ready = items(&slice["endpoints"]).iter().filter(|it| it["conditions"]["ready"] != false);
        let backend = |endpoint: &Value| Backend {
            address: text(&endpoint["addresses"][0]).into(),
            port,
            pod: pod(&endpoint["targetRef"]),
        };
        Some(ready.map(backend).collect_vec())
    };
    slices.iter().filter_map(|slice| in_slice(slice.to_value(Detail::WithoutManagedFields))).concat()
}
