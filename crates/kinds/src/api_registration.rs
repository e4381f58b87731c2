//! APIService: a group and version that another server serves.

use flyball_api::{Resource, Scope::Cluster, names};
use serde_json::Value;

use crate::{Column, Definition, Edit, Field, Format, Rules};

pub fn definitions() -> Vec<Definition> {
    let resource = Resource::new(
        "apiregistration.k8s.io/v1",
        "APIService",
        "apiservices.apiregistration.k8s.io",
        Cluster,
    );
    vec![Definition::new(resource, ApiService).category("api-extensions").with_status()]
}

struct ApiService;

impl Rules for ApiService {
    fn set_defaults(&self, object: &mut Value) {
        if let Some(service) = object.at_mut("spec.service") {
            service.or_insert("port", 443);
        }
    }

    /// The core group's is `v1.`, which is no subdomain.
    fn name_format(&self) -> Format {
        names::path_segment
    }

    fn validate(&self, object: Field) {
        let spec = object.get("spec");
        let (group, version) = (spec.get("group"), spec.get("version"));
        let (name, due) = (object.at("metadata.name"), format!("{}.{}", version.str(), group.str()));
        name.must(name.str() == due, format_args!("must be `spec.version+\".\"+spec.group`: {due:?}"));
        if version.str() != "v1" {
            group.required();
        }
        group.format(names::dns_subdomain);
        version.required().format(names::dns_1035_label);
        spec.get("groupPriorityMinimum").in_range(1..=20_000);
        spec.get("versionPriority").in_range(1..=1000);

        let (bundle, is_unverified) = (spec.get("caBundle"), spec.get("insecureSkipTLSVerify"));
        let Some(service) = spec.get("service").present() else {
            for field in [bundle, is_unverified] {
                field.must(field.is_zero(), "it needs a service");
            }
            return;
        };
        service.get("namespace").required();
        service.get("name").required();
        service.get("port").port();
        is_unverified.must(bundle.is_zero(), "may not be true if caBundle is present");
    }

    fn validate_status(&self, new: Field, _old: Field) {
        for condition in new.at("status.conditions").items() {
            condition.get("status").one_of(&["True", "False", "Unknown"]);
        }
    }

    fn columns(&self) -> Vec<Column> {
        let service = |object: Field| match object.at("spec.service").present() {
            Some(service) => format!("{}/{}", service.get("namespace").str(), service.get("name").str()),
            None => "Local".into(),
        };
        let available = |object: Field| {
            let condition =
                object.at("status.conditions").items().find(|it| it.get("type").str() == "Available");
            match condition.map(|it| (it.get("status").str(), it.get("reason").str())) {
                None => "Unknown".into(),
                Some((status @ "True", _) | (status, "")) => status.into(),
                Some((status, reason)) => format!("{status} ({reason})"),
            }
        };
        vec![Column::text("Service", service), Column::text("Available", available), Column::age()]
    }

    fn allows_unconditional_update(&self) -> bool {
        false
    }
}

#[cfg(test)]
mod tests {
    use crate::testing::{assert_invalid_fields, row, yaml};

    const SERVICE: &str = "{apiVersion: apiregistration.k8s.io/v1, kind: APIService, metadata: {name: v1.a.io},
        spec: {group: a.io, version: v1, groupPriorityMinimum: 1, versionPriority: 1, service: {namespace: b, name: c}}}";

    #[test]
    fn an_api_service_is_named_after_what_it_serves() {
        assert_invalid_fields(
            SERVICE,
            &[
                ("spec: {version: v2}", "metadata.name"),
                (
                    "spec: {groupPriorityMinimum: 0, versionPriority: 1001}",
                    "spec.groupPriorityMinimum spec.versionPriority",
                ),
                ("spec: {caBundle: YQ==, insecureSkipTLSVerify: true}", "spec.insecureSkipTLSVerify"),
                ("spec: {service: null, caBundle: YQ==}", "spec.caBundle"),
                ("spec: {service: {name: null, port: 0}}", "spec.service.name spec.service.port"),
                ("spec: {service: null}", ""),
            ],
            &[("spec: {group: b.io}", "metadata.name")],
        );
        assert!(row(&yaml(SERVICE)).contains("b/c | Unknown"));
    }
}
