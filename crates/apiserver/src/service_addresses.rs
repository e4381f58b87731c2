//! What the API shows of the Services' addresses: the status of each ServiceCIDR, and an IPAddress for each Service.
//!
//! Allocation depends on neither, so a copy of a cluster can do without them.

use std::{collections::HashMap, net::IpAddr, str, sync::Arc};

use flyball_api::{ApiError, ObjectKey, Revision};
use ipnet::IpNet;
use serde_json::{Value, json};

use crate::admission::service::pool;
use crate::admission::service::ranges::{DEFAULT_SERVICE_CIDR, open_ranges, ranges_of};
use crate::housekeeping::{delete_if_unchanged, ensure};
use crate::json::{add_finalizer, remove_finalizer, set_condition, text};
use crate::registry::{IP_ADDRESSES, SERVICE_CIDRS, SERVICES};
use crate::write::{Intent, Writer};
use crate::{Cache, ChangeKind, Detail, Object, Progress, Selection, Target, WatchStart, retry};

const FINALIZER: &str = "networking.k8s.io/service-cidr-finalizer";
const MANAGED_BY: &str = "ipaddress.kubernetes.io/managed-by";
const ALLOCATOR: &str = "ipallocator.k8s.io";

/// Runs until the server stops. `own` is the range that the server was started with.
pub async fn run(writer: &Arc<Writer>, own: IpNet) {
    retry::until_ok("replace the default ServiceCIDR", || delete_outdated_default(writer, own)).await;
    retry::until_ok("show the Services' addresses", || follow(writer, own)).await;
}

/// Only at the start, so that servers with different ranges do not replace each other's without end.
async fn delete_outdated_default(writer: &Arc<Writer>, own: IpNet) -> Result<(), ApiError> {
    let default = writer.cache().get(&SERVICE_CIDRS, &ObjectKey::cluster_wide(DEFAULT_SERVICE_CIDR));
    if let Some(outdated) = default.filter(|it| ranges_of(it).first() != Some(&own.trunc())) {
        delete_if_unchanged(writer, &outdated).await?;
    }
    Ok(())
}

async fn follow(writer: &Arc<Writer>, own: IpNet) -> Result<(), ApiError> {
    let selections = [SERVICES, IP_ADDRESSES, SERVICE_CIDRS].map(Selection::all).into();
    let start = WatchStart::Snapshot { not_older_than: Revision::ZERO };
    let mut watch = writer.cache().watch(selections, start, Progress::Never).await?;
    // A Service that has given up its address no longer says which that was.
    let mut addresses = HashMap::new();
    while let Some(batch) = watch.next().await.transpose()? {
        let mut changed = Vec::new();
        for change in &batch.changes {
            let (key, resource) = (change.object.key(), change.object.served().storage());
            if *resource == SERVICES {
                let now = address_of(&change.object).filter(|_| change.kind != ChangeKind::Deleted);
                changed.extend(addresses.remove(key).into_iter().chain(now));
                addresses.extend(now.map(|address| (key.clone(), address)));
            } else if *resource == IP_ADDRESSES {
                changed.extend(key.name.parse::<IpAddr>());
            }
        }
        for address in changed {
            show_address(writer, address).await?;
        }
        show_ranges(writer, own).await?;
    }
    Ok(())
}

fn address_of(service: &Object) -> Option<IpAddr> {
    text(&service.to_value(Detail::WithoutManagedFields)["spec"]["clusterIP"]).parse().ok()
}

/// The Service that holds `address`, as an IPAddress names it.
fn holder_of(cache: &Cache, address: IpAddr) -> Option<Value> {
    let allocation = cache.hidden(&pool::address_key(address))?;
    let (namespace, name) = str::from_utf8(&allocation.value).ok()?.split_once('/')?;
    Some(json!({"resource": "services", "namespace": namespace, "name": name}))
}

async fn show_address(writer: &Arc<Writer>, address: IpAddr) -> Result<(), ApiError> {
    let (key, holder) = (ObjectKey::cluster_wide(address.to_string()), holder_of(writer.cache(), address));
    if let Some(shown) = writer.cache().get(&IP_ADDRESSES, &key) {
        let object = shown.to_value(Detail::WithoutManagedFields);
        let is_own = object["metadata"]["labels"][MANAGED_BY] == ALLOCATOR;
        if is_own && !shown.is_deleting() && holder.as_ref() != Some(&object["spec"]["parentRef"]) {
            delete_if_unchanged(writer, &shown).await?;
        }
    } else if let Some(holder) = holder {
        let family = if address.is_ipv4() { "IPv4" } else { "IPv6" };
        let labels = json!({MANAGED_BY: ALLOCATOR, "ipaddress.kubernetes.io/ip-family": family});
        let object = json!({"metadata": {"labels": labels}, "spec": {"parentRef": holder}});
        ensure(writer, IP_ADDRESSES, key, object).await?;
    }
    Ok(())
}

async fn show_ranges(writer: &Arc<Writer>, own: IpNet) -> Result<(), ApiError> {
    let default = json!({"spec": {"cidrs": [own.trunc()]}});
    ensure(writer, SERVICE_CIDRS, ObjectKey::cluster_wide(DEFAULT_SERVICE_CIDR), default).await?;
    for object in writer.cache().select(&Selection::all(SERVICE_CIDRS)) {
        retry::ignore_stale(protect_and_report(writer, &object, own).await)?;
    }
    Ok(())
}

/// Makes at most one write, whose change brings the next.
async fn protect_and_report(writer: &Arc<Writer>, object: &Object, own: IpNet) -> Result<(), ApiError> {
    let before = object.to_value(Detail::Full);
    let (mut after, mut target) = (before.clone(), Target::new(SERVICE_CIDRS, object.key().clone()));
    if !object.is_deleting() {
        add_finalizer(&mut after, FINALIZER);
    } else if !is_needed(writer.cache(), object, own) {
        remove_finalizer(&mut after, FINALIZER);
    }
    if after == before {
        let (status, reason, message) = if object.is_deleting() {
            ("False", "Terminating", "it goes once no Service has an address that lies only in this range")
        } else if ranges_of(object).iter().all(|range| range.addr().is_ipv4() != own.addr().is_ipv4()) {
            ("False", "OtherFamily", "the cluster's Services have addresses of the other family")
        } else {
            ("True", "Ready", "Services can take addresses from it")
        };
        let condition = json!({"type": "Ready", "status": status, "reason": reason, "message": message});
        set_condition(&mut after, condition, writer.clock().now());
        target = target.subresource("status");
    }
    if after != before {
        writer.write_as_server(target, Intent::Replace(after.into())).await?;
    }
    Ok(())
}

fn is_needed(cache: &Cache, service_cidr: &Object, own: IpNet) -> bool {
    let (leaving, staying) = (ranges_of(service_cidr), open_ranges(cache, own));
    let lies_in = |ranges: &[IpNet], address: IpAddr| ranges.iter().any(|range| range.contains(&address));
    let services = cache.select(&Selection::all(SERVICES));
    services.iter().filter_map(address_of).any(|it| lies_in(&leaving, it) && !lies_in(&staying, it))
}
