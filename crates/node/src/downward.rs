//! The downward API: a pod's fields and resources, as text for its variables and files.

use std::net::IpAddr;

use anyhow::{Context, bail};
use flyball_api::Quantity;
use flyball_runtime::Machine;
use itertools::Itertools;
use serde_json::Value;

use crate::pod::{Container, FieldRef, Pod, ResourceRef};

pub struct DownwardApi<'a> {
    pub pod: &'a Pod,
    pub address: IpAddr,
    pub machine: &'a Machine,
}

impl DownwardApi<'_> {
    pub fn field(&self, FieldRef { field_path: path }: &FieldRef) -> anyhow::Result<String> {
        let (meta, spec) = (&self.pod.metadata, &self.pod.spec);
        let subscript = path.strip_suffix("']").and_then(|path| path.split_once("['"));
        Ok(match (path.as_str(), subscript) {
            (_, Some(("metadata.labels", key))) => meta.label(key).unwrap_or_default().into(),
            (_, Some(("metadata.annotations", key))) => meta.annotation(key).unwrap_or_default().into(),
            ("metadata.labels", _) => listing(meta.labels.iter()),
            ("metadata.annotations", _) => listing(meta.annotations.iter()),
            ("metadata.name", _) => meta.name.to_string(),
            ("metadata.namespace", _) => meta.namespace.to_string(),
            ("metadata.uid", _) => meta.uid.to_string(),
            ("spec.nodeName", _) => spec.node_name.to_string(),
            ("spec.serviceAccountName", _) => spec.service_account_name.to_string(),
            ("status.hostIP" | "status.hostIPs", _) => self.machine.address.to_string(),
            ("status.podIP" | "status.podIPs", _) => self.address.to_string(),
            _ => bail!("the field {path:?} is not available to a pod"),
        })
    }

    /// In units of the divisor, rounded up. Without a limit, a container may use the whole node.
    pub fn resource(&self, reference: &ResourceRef, own: Option<&Container>) -> anyhow::Result<String> {
        let container = match &reference.container_name {
            Some(name) => self.pod.containers().find(|container| container.name == *name),
            None => own,
        };
        let resources = &container.context("resourceFieldRef names no container of the pod")?.resources;
        let amount = match reference.resource.split_once('.') {
            Some(("requests", name)) => resources.requests.amount(name),
            Some(("limits", name)) => {
                resources.limits.get(name).copied().unwrap_or(self.machine.capacity.amount(name))
            }
            _ => bail!("the resource {:?} is not available to a pod", reference.resource),
        };
        let divisor = if reference.divisor.is_zero() { Quantity::from_units(1) } else { reference.divisor };
        Ok(amount.nanos().unsigned_abs().div_ceil(divisor.nanos().unsigned_abs()).to_string())
    }
}

fn listing(entries: impl Iterator<Item = (impl AsRef<str>, impl AsRef<str>)>) -> String {
    entries.map(|(key, value)| format!("{}={}", key.as_ref(), Value::from(value.as_ref()))).join("\n")
}
