//! A pod's names, its resolver and its use of the host's network.

use flyball_api::names::{self, FormatResult};

use crate::{Field, formats};

const MAX_NAMESERVERS: usize = 3;
const MAX_SEARCH_DOMAINS: usize = 32;
const MAX_SEARCH_BYTES: usize = 2048;

pub fn validate(spec: Field) {
    spec.get("hostname").format(names::dns_label);
    spec.get("subdomain").format(names::dns_label);
    for alias in spec.get("hostAliases").items() {
        alias.get("ip").required().format(formats::ip);
        alias.get("hostnames").each_has_format(names::dns_subdomain);
    }
    if spec.get("hostNetwork").is_true() {
        for port in spec.get("containers").items().flat_map(|container| container.get("ports").items()) {
            let is_same = port.get("hostPort") == port.get("containerPort");
            port.get("hostPort").must(is_same, "must match `containerPort` when `hostNetwork` is true");
        }
    }
    validate_dns(spec.get("dnsPolicy"), spec.get("dnsConfig"));
}

fn validate_dns(policy: Field, config: Field) {
    policy.required().one_of(&["ClusterFirstWithHostNet", "ClusterFirst", "Default", "None"]);
    let (nameservers, searches) = (config.get("nameservers"), config.get("searches"));
    if policy.str() == "None" && nameservers.is_empty() {
        let lacking = if config.is_set() { nameservers } else { config };
        lacking.missing("must provide a nameserver when `dnsPolicy` is None");
    }
    nameservers.max_items(MAX_NAMESERVERS).each_has_format(formats::ip);
    let bytes_with_spaces = searches.strs().map(|domain| domain.len() + 1).sum::<usize>().saturating_sub(1);
    searches
        .max_items(MAX_SEARCH_DOMAINS)
        .must(
            bytes_with_spaces <= MAX_SEARCH_BYTES,
            format_args!("must fit in {MAX_SEARCH_BYTES} characters"),
        )
        .each_has_format(search_domain);
    for option in config.get("options").items() {
        option.get("name").required();
    }
}

/// A subdomain that may end in a dot, and have underscores at the start of a label or inside it.
fn search_domain(domain: &str) -> FormatResult {
    if domain == "." {
        return Ok(());
    }
    let domain = domain.strip_suffix('.').unwrap_or(domain);
    formats::require(domain.len() <= names::SUBDOMAIN_MAX, "must be no more than 253 characters")?;
    let plain = |label: &str| label.strip_prefix('_').unwrap_or(label).replace('_', "-");
    domain.split('.').try_for_each(|label| names::dns_subdomain(&plain(label)))
}
