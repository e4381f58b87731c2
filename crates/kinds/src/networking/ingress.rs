//! Ingresses and their classes.

use flyball_api::{
    names::{self, FormatResult},
    well_known::annotations,
};
use itertools::Itertools;
use serde_json::{Value, json};

use crate::cells::{self, NONE};
use crate::core::service::validate_balancer_address;
use crate::formats::{self, require};
use crate::{Column, Edit, Field, Part, Rules, address};

pub struct Ingress;

impl Rules for Ingress {
    fn initial_status(&self, _ingress: Field) -> Value {
        json!({"loadBalancer": {}})
    }

    fn validate(&self, ingress: Field) {
        let spec = ingress.get("spec");
        spec.must(
            spec.has("rules") || spec.has("defaultBackend"),
            "either `defaultBackend` or `rules` must be specified",
        );
        spec.get("ingressClassName").format(names::dns_subdomain);
        spec.get("defaultBackend").present().into_iter().for_each(validate_backend);
        for tls in spec.get("tls").items() {
            tls.get("hosts").each_has_format(host);
            tls.get("secretName").format(names::dns_subdomain);
        }
        for rule in spec.get("rules").items() {
            let name = rule.get("host").format(host);
            name.must(address::parse_ip(name.str()).is_none(), "must be a DNS name, not an IP address");
            if rule.has("http") {
                rule.at("http.paths").required().items().for_each(validate_route);
            }
        }
    }

    fn validate_create(&self, ingress: Field) {
        let (annotated, class) = (
            ingress.at("metadata.annotations").key(annotations::INGRESS_CLASS),
            ingress.at("spec.ingressClassName"),
        );
        annotated.must(
            !class.is_set() || class == annotated,
            "must match `ingressClassName` when both are specified",
        );
    }

    fn validate_status(&self, new: Field, _old: Field) {
        new.at("status.loadBalancer.ingress").items().for_each(validate_balancer_address);
    }

    fn warn(&self, ingress: Field) {
        ingress.warn(
            "this Ingress is stored, but Flyball routes nothing by it; that takes an ingress controller",
        );
        if ingress.at("metadata.annotations").has(annotations::INGRESS_CLASS)
            && !ingress.get("spec").has("ingressClassName")
        {
            ingress.warn(format_args!(
                "annotation {:?} is deprecated, please use 'spec.ingressClassName' instead",
                annotations::INGRESS_CLASS
            ));
        }
    }

    fn columns(&self) -> Vec<Column> {
        let hosts = |ingress: Field| {
            let hosts = ingress.at("spec.rules").items().filter_map(|rule| rule.get("host").as_str());
            cells::abridged(hosts.clone(), hosts.count(), "*")
        };
        vec![
            Column::text_at("Class", "spec.ingressClassName", NONE),
            Column::text("Hosts", hosts),
            Column::text("Address", |ingress| cells::balancer_addresses(ingress).join(",")),
            Column::text("Ports", |ingress| {
                if ingress.get("spec").has("tls") { "80, 443" } else { "80" }.into()
            }),
            Column::age(),
        ]
    }

    fn counts_generations(&self) -> bool {
        true
    }
}

fn host(name: &str) -> FormatResult {
    require(name.len() <= names::SUBDOMAIN_MAX, "must be no more than 253 characters")?;
    names::dns_subdomain(name.strip_prefix("*.").unwrap_or(name))
}

fn validate_route(route: Field) {
    let (path, kind) = (route.get("path"), route.get("pathType"));
    if matches!(
        kind.required().one_of(&["Exact", "ImplementationSpecific", "Prefix"]).str(),
        "Exact" | "Prefix"
    ) {
        path.required().format(plain_path);
    }
    path.must(path.str().starts_with('/'), "must be an absolute path");
    validate_backend(route.get("backend"));
}

fn plain_path(path: &str) -> FormatResult {
    let is_plain = !["//", "%2f", "%2F"].iter().any(|piece| path.contains(piece))
        && path.split('/').all(|step| step != "." && step != "..");
    require(is_plain, "must not contain '//', '%2F', or a '.' or '..' segment")
}

fn validate_backend(backend: Field) {
    match backend.exactly_one_of(&["service", "resource"], "backend") {
        Some(("service", service)) => {
            service.get("name").required().format(names::dns_1035_label);
            service.get("port").required().exactly_one_of(&["name", "number"], "port");
            service.at("port.name").port();
            service.at("port.number").port();
        }
        Some((_, resource)) => validate_reference(resource),
        None => {}
    }
}

fn validate_reference(reference: Field) {
    reference.get("apiGroup").format(names::dns_subdomain);
    reference.get("kind").required().format(names::path_segment);
    reference.get("name").required().format(names::path_segment);
}

pub struct Class;

impl Rules for Class {
    fn set_defaults(&self, class: &mut Value) {
        if let Some(parameters) = class.at_mut("spec.parameters") {
            parameters.or_insert("scope", "Cluster");
        }
    }

    fn validate(&self, class: Field) {
        class.at("spec.controller").required().max_bytes(250).format(formats::domain_prefixed_path);
        let Some(parameters) = class.at("spec.parameters").present() else { return };
        validate_reference(parameters);
        let namespace = parameters.get("namespace");
        match parameters.get("scope").one_of(&["Cluster", "Namespace"]).str() {
            "Namespace" => namespace.required().format(names::dns_label),
            _ => namespace.forbidden("may only be set when `parameters.scope` is 'Namespace'"),
        };
    }

    fn validate_update(&self, new: Field, old: Field, _part: Part) {
        new.at("spec.controller").immutable(old.at("spec.controller"));
    }

    fn warn(&self, class: Field) {
        class.warn("this IngressClass is stored, but Flyball has no ingress controller of its own");
    }

    fn columns(&self) -> Vec<Column> {
        let parameters = |class: Field| {
            let Some(reference) = class.at("spec.parameters").present() else { return NONE.into() };
            let kind = ["kind", "apiGroup"].iter().filter_map(|name| reference.get(name).as_str()).join(".");
            format!("{kind}/{}", reference.get("name").str())
        };
        vec![
            Column::text_at("Controller", "spec.controller", ""),
            Column::text("Parameters", parameters),
            Column::age(),
        ]
    }

    fn counts_generations(&self) -> bool {
        true
    }
}
