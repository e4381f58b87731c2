//! Lists the API servers as the endpoints of the `kubernetes` Service.
//!
//! Each server that has an address to advertise keeps a Lease that names it, and every server derives the
//! same endpoints from those Leases. A Lease that is not renewed is removed by whoever sees that, on its
//! own monotonic clock. A server that is alone has no need to renew its own, and so writes nothing while idle.

use std::{
    collections::BTreeMap,
    net::{IpAddr, SocketAddr},
    sync::Arc,
    time::Duration,
};

use flyball_api::well_known::{labels, namespaces};
use flyball_api::{ApiError, ObjectKey, ResourceId, Revision, Selector, kinds::EndpointSlice};
use itertools::Itertools;
use serde_json::{Value, json};
use tokio::time::{Instant, sleep};

use super::{bootstrap::SERVICE, delete_if_unchanged};
use crate::write::{Intent, Writer};
use crate::{
    Detail, Object, PatchType, Progress, Selection, Target, WatchStart,
    json::text,
    registry::{ENDPOINT_SLICES, LEASES},
    retry,
};

const ENDPOINTS: ResourceId = ResourceId::from_static("endpoints");
/// Marks the Leases, and the objects that are derived from them.
const LABEL: &str = "flyball/api-endpoints";
const RENEW_AFTER: Duration = Duration::from_secs(2);
const EXPIRE_AFTER: Duration = Duration::from_secs(8);

pub async fn run(writer: &Arc<Writer>, own: Option<SocketAddr>) -> Result<(), ApiError> {
    let selections = vec![managed(LEASES), managed(ENDPOINTS), managed(ENDPOINT_SLICES)];
    let mut changes = writer.cache().watch(selections, WatchStart::Now, Progress::Never).await?;
    let mut first_seen = BTreeMap::<Revision, Instant>::new();
    loop {
        let leases = writer.cache().select(&managed(LEASES));
        let since = |lease: &Object| first_seen.get(&lease.revision()).copied().unwrap_or_else(Instant::now);
        first_seen = leases.iter().map(|lease| (lease.revision(), since(lease))).collect();
        let is_older_than = |lease: &Object, time: Duration| first_seen[&lease.revision()].elapsed() >= time;
        let (mine, others): (Vec<_>, Vec<_>) =
            leases.iter().partition(|lease| own.is_some() && holder(lease) == own);
        let is_due = mine.iter().all(|lease| !others.is_empty() && is_older_than(lease, RENEW_AFTER));
        if let Some(own) = own.filter(|_| is_due) {
            renew(writer, own).await?;
        }
        for lease in &others {
            if is_older_than(lease, EXPIRE_AFTER) {
                delete_if_unchanged(writer, lease).await?;
            }
        }
        publish(writer).await?;
        tokio::select! {
            biased;
            change = changes.next() => if change.transpose()?.is_none() { return Ok(()) },
            () = sleep(RENEW_AFTER / 2), if !others.is_empty() => {}
        }
    }
}

/// Reads an address that other machines can reach.
pub fn advertisable(text: &str) -> Result<IpAddr, &'static str> {
    let address: IpAddr = text.parse().or(Err("expected an IP address"))?;
    let is_link_local = match address {
        IpAddr::V4(address) => address.is_link_local(),
        IpAddr::V6(address) => address.is_unicast_link_local(),
    };
    let is_special =
        is_link_local || address.is_loopback() || address.is_unspecified() || address.is_multicast();
    if is_special { Err("expected an address that other machines can reach") } else { Ok(address) }
}

fn managed(resource: ResourceId) -> Selection {
    let namespace = if resource == LEASES { namespaces::SYSTEM } else { "default" };
    Selection {
        namespace: namespace.into(),
        labels: Selector::exactly([(LABEL, "true")]),
        ..Selection::all(resource)
    }
}

fn holder(lease: &Object) -> Option<SocketAddr> {
    text(&lease.to_value(Detail::WithoutManagedFields)["spec"]["holderIdentity"]).parse().ok()
}

async fn renew(writer: &Arc<Writer>, own: SocketAddr) -> Result<(), ApiError> {
    let name = format!("apiserver-{}-{}", own.ip(), own.port()).replace(':', "-");
    let lease = json!({
        "apiVersion": "coordination.k8s.io/v1",
        "kind": "Lease",
        "metadata": {"name": name, "labels": {LABEL: "true"}},
        "spec": {"holderIdentity": own, "leaseDurationSeconds": EXPIRE_AFTER.as_secs(), "renewTime": format!("{:.6}", writer.clock().now())},
    });
    let (target, how) =
        (Target::new(LEASES, ObjectKey::new(namespaces::SYSTEM, name)), PatchType::Apply { force: true });
    writer.write_as_server(target, Intent::patch(how, lease.into())).await.map(drop)
}

/// A write that lost a race is not repeated: the winner's change wakes this task again.
async fn publish(writer: &Arc<Writer>) -> Result<(), ApiError> {
    let servers = writer.cache().select(&managed(LEASES)).iter().filter_map(holder).collect_vec();
    let mut surplus = [ENDPOINTS, ENDPOINT_SLICES]
        .into_iter()
        .flat_map(|it| writer.cache().select(&managed(it)))
        .collect_vec();
    for (resource, mut body) in desired_objects(&servers) {
        let key = ObjectKey::new("default", text(&body["metadata"]["name"]));
        surplus.retain(|object| object.served().resource().id != resource || *object.key() != key);
        let existing = writer.cache().get(&resource, &key);
        let intent = match existing {
            Some(existing) if is_current(&existing.to_value(Detail::WithoutManagedFields), &body) => continue,
            Some(existing) => {
                body["metadata"]["resourceVersion"] = json!(existing.revision());
                Intent::Replace(body.into())
            }
            None => Intent::Create(body.into()),
        };
        retry::ignore_stale(writer.write_as_server(Target::new(resource, key), intent).await)?;
    }
    for object in surplus {
        delete_if_unchanged(writer, &object).await?;
    }
    Ok(())
}

/// A slice has one port and one family for all its endpoints, so servers that differ in those get more slices.
fn desired_objects(servers: &[SocketAddr]) -> Vec<(ResourceId, Value)> {
    let shape = |server: &&SocketAddr| (server.is_ipv6(), server.port());
    let groups = servers.iter().sorted().into_group_map_by(shape).into_iter().sorted();
    let (mut desired_objects, mut subsets) = (Vec::new(), Vec::new());
    for (number, ((is_ipv6, port), servers)) in groups.enumerate() {
        let ports = json!([{"name": "https", "port": port, "protocol": "TCP"}]);
        let addresses = || servers.iter().map(|server| server.ip());
        subsets.push(
            json!({"addresses": addresses().map(|ip| json!({"ip": ip})).collect_vec(), "ports": ports}),
        );
        let name = if number == 0 { SERVICE.into() } else { format!("{SERVICE}-{number}") };
        let endpoints = addresses().map(|ip| json!({"addresses": [ip], "conditions": {"ready": true}}));
        let slice = json!({
            "metadata": {"name": name, "labels": {LABEL: "true", EndpointSlice::SERVICE_NAME: SERVICE}},
            "addressType": if is_ipv6 { "IPv6" } else { "IPv4" },
            "endpoints": endpoints.collect_vec(),
            "ports": ports,
        });
        desired_objects.push((ENDPOINT_SLICES, slice));
    }
    if !subsets.is_empty() {
        let labels = json!({LABEL: "true", labels::SKIP_MIRROR: "true"});
        desired_objects
            .push((ENDPOINTS, json!({"metadata": {"name": SERVICE, "labels": labels}, "subsets": subsets})));
    }
    desired_objects
}

/// Labels and annotations that others have added may stay.
fn is_current(existing: &Value, wanted: &Value) -> bool {
    let has_all = |existing: &Value, wanted: &Value| {
        wanted
            .as_object()
            .into_iter()
            .flatten()
            .all(|(field, value)| field == "metadata" || existing[field] == *value)
    };
    has_all(existing, wanted) && has_all(&existing["metadata"]["labels"], &wanted["metadata"]["labels"])
}
