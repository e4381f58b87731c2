//! The ranges that ServiceCIDRs add to the server's own, and the addresses that IPAddresses reserve.

use std::{collections::BTreeSet, net::IpAddr};

use flyball_api::ApiError;
use ipnet::IpNet;

use super::pool;
use crate::admission::{AdmissionResult, Review, allocations};
use crate::json::{items, text};
use crate::registry::{IP_ADDRESSES, SERVICE_CIDRS};
use crate::{Cache, Detail, Object, Selection, User};

/// The ServiceCIDR that shows `--service-range`. The flag holds, whatever becomes of the object.
pub const DEFAULT_SERVICE_CIDR: &str = "kubernetes";

/// The ranges from which a Service may take an address, `own` first. All are of its family.
pub fn open_ranges(cache: &Cache, own: IpNet) -> Vec<IpNet> {
    let objects = cache.select(&Selection::all(SERVICE_CIDRS));
    let open = objects.iter().filter(|it| !it.is_deleting() && it.key().name != DEFAULT_SERVICE_CIDR);
    let added = open.flat_map(ranges_of).filter(|range| range.addr().is_ipv4() == own.addr().is_ipv4());
    [own].into_iter().chain(added).collect()
}

pub fn ranges_of(service_cidr: &Object) -> Vec<IpNet> {
    let object = service_cidr.to_value(Detail::WithoutManagedFields);
    items(&object["spec"]["cidrs"]).iter().filter_map(|cidr| text(cidr).parse().ok()).collect()
}

/// An IPAddress keeps its address from Services. The server's own only show what a Service holds already.
pub fn reserve_for_ip_address(review: &mut Review) -> AdmissionResult {
    let Ok(address) = review.key.name.parse::<IpAddr>() else { return Ok(()) };
    let key = pool::address_key(address);
    if review.creates(&IP_ADDRESSES) && review.user.name != User::system().name {
        if !allocations::is_free(review, &key) {
            return Err(ApiError::already_exists(&IP_ADDRESSES, &review.key.name));
        }
        allocations::take(review, key);
    } else if review.removes
        && review.cache.hidden(&key).is_some_and(|it| it.value == review.key.name.as_str())
    {
        allocations::keep_only(review, [key].into(), &BTreeSet::new());
    }
    Ok(())
}
