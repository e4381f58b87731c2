//! A container's environment, and the references to a pod's own fields that volumes share with it.

use flyball_api::names;

use crate::{Field, formats};

const ENV_FIELDS: &[&str] = &[
    "metadata.name",
    "metadata.namespace",
    "metadata.uid",
    "spec.nodeName",
    "spec.serviceAccountName",
    "status.hostIP",
    "status.hostIPs",
    "status.podIP",
    "status.podIPs",
];
const CPU_DIVISORS: &[&str] = &["1m", "1"];
const BYTE_DIVISORS: &[&str] =
    &["1", "1k", "1M", "1G", "1T", "1P", "1E", "1Ki", "1Mi", "1Gi", "1Ti", "1Pi", "1Ei"];

pub fn validate(container: Field) {
    for variable in container.get("env").items() {
        variable.get("name").required().format(formats::env_name);
        let from = variable.get("valueFrom");
        from.must(!variable.has("value"), "may not be specified when `value` is not empty");
        match from
            .exactly_one_of(&["fieldRef", "resourceFieldRef", "configMapKeyRef", "secretKeyRef"], "source")
        {
            // The field's name before it became `spec.nodeName`.
            Some(("fieldRef", field)) if field.get("fieldPath").str() == "spec.host" => {}
            Some(("fieldRef", field)) => validate_field_ref(field, ENV_FIELDS),
            Some(("resourceFieldRef", resource)) => validate_resource_ref(resource),
            Some((_, entry)) => {
                entry.get("name").required().format(names::dns_subdomain);
                entry.get("key").required().format(formats::config_key);
            }
            None => {}
        }
    }
    for source in container.get("envFrom").items() {
        source.get("prefix").format(formats::env_name);
        if let Some((_, object)) = source.exactly_one_of(&["configMapRef", "secretRef"], "source") {
            object.get("name").required().format(|name| names::prefix_of(names::dns_subdomain, name));
        }
    }
}

/// One label or annotation, as in `metadata.labels['app']`, may always be named.
pub fn validate_field_ref(reference: Field, whole_fields: &[&str]) {
    reference.get("apiVersion").required().one_of(&["v1"]);
    let path = reference.get("fieldPath").required();
    match path.str().strip_suffix("']").and_then(|path| path.split_once("['")) {
        Some(("metadata.labels", key)) => path.part_has_format(key, names::qualified_name),
        Some(("metadata.annotations", key)) => {
            path.part_has_format(&key.to_lowercase(), names::qualified_name)
        }
        Some(_) => path.invalid("only labels and annotations take a subscript"),
        None => _ = path.one_of(whole_fields),
    }
}

pub fn validate_resource_ref(reference: Field) {
    let Some(resource) = reference.get("resource").required().present() else { return };
    let divisors = match resource.str().split_once('.') {
        Some(("limits" | "requests", "cpu")) => CPU_DIVISORS,
        Some(("limits" | "requests", "memory" | "ephemeral-storage")) => BYTE_DIVISORS,
        Some(("limits" | "requests", name)) if name.starts_with("hugepages-") => BYTE_DIVISORS,
        _ => {
            return resource
                .invalid("expected the limits or requests of cpu, memory, ephemeral-storage or huge pages");
        }
    };
    let divisor = reference.get("divisor");
    if divisor.quantity().is_some_and(|divisor| !divisor.is_zero()) {
        divisor.one_of(divisors);
    }
}
