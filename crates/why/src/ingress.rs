//! An Ingress is healthy when a controller has given it an address, and all that it names is there and serves.

use std::collections::BTreeSet;

use flyball_api::{Kind, ObjectKey, kind, kinds::Secret, well_known::annotations};
use itertools::Itertools;
use k8s_openapi::api::networking::v1::{IngressBackend, IngressSpec, IngressStatus};

use crate::{
    Evidence, Finding, ReadError,
    finding::or_unknown,
    references,
    service::{self, Port},
    wording,
};

kind! {
    Ingress("networking.k8s.io/v1", "Ingress", "ingresses.networking.k8s.io", Namespaced) {
        spec: IngressSpec,
        status: IngressStatus,
    }
    IngressClass("networking.k8s.io/v1", "IngressClass", "ingressclasses.networking.k8s.io", Cluster) {}
}

pub fn diagnose(evidence: &Evidence, ingress: &Ingress) -> Finding {
    let (key, spec) = (ingress.metadata.key(), &ingress.spec);
    let paths =
        spec.rules.iter().flatten().filter_map(|rule| rule.http.as_ref()).flat_map(|http| &http.paths);
    let backends = spec.default_backend.iter().chain(paths.map(|path| &path.backend));
    let backends = backends.unique_by(|backend| serde_json::json!(backend)).collect_vec();
    let mut causes = backends.iter().flat_map(|it| or_unknown(backend(evidence, &key, it))).collect_vec();
    if backends.is_empty() {
        causes.push(Finding::fault("NoBackend", "it has no backend").fix("add a path or a defaultBackend"));
    }
    let secrets: BTreeSet<_> =
        spec.tls.iter().flatten().filter_map(|tls| tls.secret_name.as_deref()).collect();
    for name in secrets.into_iter().filter(|name| !name.is_empty()) {
        let uses = [("spec.tls".to_owned(), vec!["tls.crt", "tls.key"])];
        causes.extend(or_unknown(references::check(evidence, Secret::resource(), &key.sibling(name), &uses)));
    }
    let points = ingress.status.load_balancer.iter().flat_map(|it| it.ingress.iter().flatten());
    let addresses = points.filter_map(|it| it.ip.as_ref().or(it.hostname.as_ref())).collect_vec();
    // An address shows that a controller has taken it up, also to a user who may not read classes.
    let class = class(evidence, ingress, !addresses.is_empty());
    if addresses.is_empty() {
        let finding = Finding::fault("NoAddress", "no ingress controller has given it an address")
            .fix("run a controller for its class, and have it publish its address");
        causes.push(finding.because(or_unknown(class)));
        return Finding::state(false, "it has no address").because(causes);
    }
    causes.extend(class.ok().flatten());
    Finding::state(true, format!("its address is {}", wording::short_list(addresses))).because(causes)
}

fn backend(
    evidence: &Evidence,
    ingress: &ObjectKey,
    backend: &IngressBackend,
) -> Result<Option<Finding>, ReadError> {
    const USER: &str = "a backend";
    if let Some(service) = &backend.service {
        let port = service.port.as_ref();
        let port = match port.and_then(|port| port.name.as_deref()).filter(|name| !name.is_empty()) {
            Some(name) => Port::Named(name),
            None => Port::Number(port.and_then(|port| port.number).unwrap_or_default()),
        };
        let key = ingress.sibling(service.name.as_str());
        return Ok(service::as_backend(evidence, &key, port, USER)?.unless_healthy());
    }
    let Some(object) = &backend.resource else { return Ok(None) };
    let group = object.api_group.as_deref().unwrap_or_default();
    let Some(resource) = evidence.served.iter().find(|it| it.group() == group && it.kind == object.kind)
    else {
        let finding =
            Finding::fault("NotFound", format!("a backend is a {}, which is no served kind", object.kind));
        return Ok(Some(finding.fix("install its CustomResourceDefinition, or correct the backend")));
    };
    let key = ObjectKey::new(
        if resource.is_namespaced() { ingress.namespace.as_str() } else { "" },
        object.name.as_str(),
    );
    let absence = references::absence(evidence, resource, &key, USER)?;
    let unproven = || {
        Finding::unproven("nothing shows whether this backend serves").about(resource.kubectl_name(&key.name))
    };
    Ok(Some(absence.unwrap_or_else(unproven)))
}

fn class(evidence: &Evidence, ingress: &Ingress, has_address: bool) -> Result<Option<Finding>, ReadError> {
    if let Some(name) = &ingress.spec.ingress_class_name {
        let key = ObjectKey::cluster_wide(name.as_str());
        return references::absence(evidence, IngressClass::resource(), &key, "ingressClassName");
    }
    if has_address || ingress.metadata.annotation(annotations::INGRESS_CLASS).is_some() {
        return Ok(None);
    }
    let classes = evidence.list_metadata(IngressClass::resource(), "")?;
    let fix = match classes
        .iter()
        .find(|class| class.annotation(annotations::DEFAULT_INGRESS_CLASS) == Some("true"))
    {
        Some(default) => format!("set ingressClassName to {}", default.name),
        None if classes.is_empty() => "install an ingress controller, and set ingressClassName".into(),
        None => {
            format!(
                "set ingressClassName to one of: {}",
                wording::short_list(classes.iter().map(|it| &it.name))
            )
        }
    };
    Ok(Some(Finding::fault("NoClass", "it names no IngressClass").fix(fix)))
}
