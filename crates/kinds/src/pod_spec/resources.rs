//! Requests and limits, of containers and of the pod as a whole, and claims to devices.

use std::collections::{BTreeMap, HashSet};

use flyball_api::{
    Quantity,
    names::{self, FormatResult},
};
use serde_json::Value;

use super::is_sidecar;
use crate::{Edit, Field, Format, formats::require};

pub const HUGE_PAGES: &str = "hugepages-";

/// Rounds up each quantity of the map at `path`.
pub fn round_to_millis(holder: &mut Value, path: &str) {
    for amount in holder.each_mut(path) {
        if let Some(exact) = amount.as_str().and_then(|text| text.parse::<Quantity>().ok())
            && exact != exact.rounded_to_millis()
        {
            *amount = exact.rounded_to_millis().to_string().into();
        }
    }
}

pub fn container_resource_name(name: &str) -> FormatResult {
    names::qualified_name(name)?;
    if !name.contains('/') {
        let is_standard = is_pod_level(name) || name == "ephemeral-storage";
        return require(is_standard, "must be a standard resource for containers, or fully qualified");
    }
    // A quota names such a resource with `requests.` in front.
    let fits_a_quota =
        !name.starts_with("requests.") && names::qualified_name(&format!("requests.{name}")).is_ok();
    require(!is_extended(name) || fits_a_quota, "doesn't follow extended resource name standard")
}

/// Whether a pod as a whole may ask for this resource.
pub fn is_pod_level(name: &str) -> bool {
    matches!(name, "cpu" | "memory") || name.starts_with(HUGE_PAGES)
}

pub fn is_extended(name: &str) -> bool {
    name.contains('/') && !name.contains("kubernetes.io/")
}

pub fn validate_requirements(requirements: Field, name_format: Format) {
    let (limits, requests) = (requirements.get("limits"), requirements.get("requests"));
    validate_amounts(limits, name_format);
    validate_amounts(requests, name_format);
    for (name, request) in requests.entries() {
        let is_exclusive = is_extended(name) || name.starts_with(HUGE_PAGES);
        let limit = limits.key(name);
        let (holds, relation) = match limit.quantity() {
            None if is_exclusive => {
                limits.missing("Limit must be set for non overcommitable resources");
                continue;
            }
            None => continue,
            most if is_exclusive => (request.quantity() == most, "equal to"),
            most => (request.quantity() <= most, "less than or equal to"),
        };
        request.must(holds, format_args!("must be {relation} {name} limit of {}", limit.str()));
    }
    validate_huge_pages_need_cpu_or_memory(requirements, &[limits, requests]);
}

/// What a runtime adds to each pod, here or in a RuntimeClass.
pub fn validate_overhead(overhead: Field) {
    validate_amounts(overhead, container_resource_name);
    validate_huge_pages_need_cpu_or_memory(overhead, &[overhead]);
}

fn validate_amounts(list: Field, name_format: Format) {
    for (name, amount) in list.entries() {
        amount.part_has_format(name, name_format);
        let quantity = amount.quantity().unwrap_or_default();
        amount.non_negative().must(!is_extended(name) || quantity.is_whole(), "must be an integer");
        if let Some(size) = name.strip_prefix(HUGE_PAGES) {
            let size = size.parse::<Quantity>().ok().filter(|size| size.is_whole() && size.units() > 0);
            let is_whole_pages = size.is_some_and(|size| quantity.units() % size.units() == 0);
            amount.must(is_whole_pages, format_args!("must be a whole number of {name}"));
        }
    }
}

fn validate_huge_pages_need_cpu_or_memory(holder: Field, lists: &[Field]) {
    let mut names = lists.iter().flat_map(|list| list.entries()).map(|(name, _)| name);
    if names.clone().any(|name| name.starts_with(HUGE_PAGES))
        && !names.any(|name| matches!(name, "cpu" | "memory"))
    {
        holder.forbid("HugePages require cpu or memory");
    }
}

pub(super) fn validate_pod_level(spec: Field) {
    validate_overhead(spec.get("overhead"));
    for claim in spec.get("resourceClaims").unique("name").items() {
        claim.get("name").required().format(names::dns_label);
        if let Some((_, name)) =
            claim.exactly_one_of(&["resourceClaimName", "resourceClaimTemplateName"], "source")
        {
            name.format(names::dns_subdomain);
        }
    }

    let Some(resources) = spec.get("resources").present() else { return };
    resources.get("claims").forbidden("claims may not be set for Resources at pod-level");
    validate_requirements(resources, |name| {
        names::qualified_name(name)?;
        require(is_pod_level(name), "a pod as a whole may ask only for cpu, memory and huge pages")
    });
    let huge_page_limits = peak(spec, "limits").into_iter().filter(|(name, _)| name.starts_with(HUGE_PAGES));
    let requests = peak(spec, "requests").into_iter().map(|total| ("requests", total));
    for (list, (name, total)) in requests.chain(huge_page_limits.map(|total| ("limits", total))) {
        let amount = resources.get(list).key(name);
        amount.must(
            amount.quantity() >= Some(total),
            format_args!("must cover the containers' {list} of {total}"),
        );
    }
    for (name, limit) in spec.get("containers").items().flat_map(|main| main.at("resources.limits").entries())
    {
        let fits =
            resources.get("limits").key(name).quantity().is_none_or(|most| limit.quantity() <= Some(most));
        limit.must(fits, "must be less than or equal to the pod's limit");
    }
}

pub(super) fn validate_claim_uses(uses: Field, claims: &HashSet<&str>) {
    let (mut whole, mut in_part) = (HashSet::new(), HashSet::new());
    for usage in uses.unique_by(|usage| (usage.get("name").str(), usage.get("request").str())).items() {
        let name = usage.get("name").required();
        if name.is_set() && !claims.contains(name.str()) {
            name.not_found();
        }
        usage.get("request").format(names::dns_label);
        let (own, other) = if usage.has("request") { (&mut in_part, &whole) } else { (&mut whole, &in_part) };
        own.insert(name.str());
        if other.contains(name.str()) {
            name.duplicate();
        }
    }
}

/// The most that the containers' `requests` or `limits` add up to at any moment of the pod's life.
pub fn peak<'a>(spec: Field<'a>, list: &'a str) -> BTreeMap<&'a str, Quantity> {
    let init = spec.get("initContainers").items().map(|container| (container, is_sidecar(container)));
    let main = spec.get("containers").items().map(|container| (container, true));
    let (mut running, mut peak) = (BTreeMap::<_, Quantity>::new(), BTreeMap::<_, Quantity>::new());
    for (container, keeps_running) in init.chain(main) {
        for (name, amount) in container.get("resources").get(list).entries() {
            let together =
                running.get(name).copied().unwrap_or_default() + amount.quantity().unwrap_or_default();
            peak.entry(name).and_modify(|most| *most = together.max(*most)).or_insert(together);
            if keeps_running {
                running.insert(name, together);
            }
        }
    }
    peak
}
