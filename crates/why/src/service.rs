//! A Service is healthy when each of its ports has a ready endpoint. Its pods are listed only if not.

use std::collections::BTreeSet;

use flyball_api::{
    Kind, ObjectKey, Selector,
    kinds::{Endpoint, EndpointSlice, PodView, PortView, Service},
};
use itertools::Itertools;
use k8s_openapi::{api::core::v1::ServicePort, apimachinery::pkg::util::intstr::IntOrString};

use crate::{Evidence, Finding, ReadError, daemons, finding::or_unknown, pod, references, wording, workload};

/// How a client names a port of a Service.
#[derive(Clone, Copy)]
pub enum Port<'a> {
    Number(i32),
    Named(&'a str),
}

pub fn diagnose(evidence: &Evidence, service: &Service) -> Finding {
    serves(evidence, service, &ports(service).collect_vec()).because(no_address(evidence, service))
}

/// The finding on the Service that `user` sends its requests to.
pub fn as_backend(
    evidence: &Evidence,
    key: &ObjectKey,
    wanted: Port,
    user: &str,
) -> Result<Finding, ReadError> {
    let Some(service) = evidence.get::<Service>(key)? else { return Ok(absent(key, user)) };
    let (port, name) = match wanted {
        Port::Number(number) => (ports(service).find(|it| it.port == number), number.to_string()),
        Port::Named(name) => (ports(service).find(|it| it.name.as_deref() == Some(name)), name.to_owned()),
    };
    let finding = if port.is_some() || external_name(service).is_some() {
        serves(evidence, service, port.as_slice())
    } else {
        let offered = ports(service).map(|it| match it.name.as_deref().unwrap_or_default() {
            "" => it.port.to_string(),
            name => format!("{} ({name})", it.port),
        });
        let summary = format!(
            "it has no port {name}, which {user} names (its ports: {})",
            wording::short_list(offered)
        );
        Finding::fault("UnknownPort", summary).fix("correct the port, or add it to the Service")
    };
    Ok(finding.of::<Service>(&service.metadata))
}

pub fn absent(key: &ObjectKey, user: &str) -> Finding {
    references::missing(Service::resource(), key, user)
}

/// A slice is one part of its Service's endpoints, and may be empty while the others serve.
pub fn slice(evidence: &Evidence, slice: &EndpointSlice) -> Finding {
    let Some(name) = slice.metadata.label(EndpointSlice::SERVICE_NAME) else {
        return Finding::fault("NoService", "it belongs to no Service")
            .fix(format!("give it the label {}", EndpointSlice::SERVICE_NAME));
    };
    let (key, ready) =
        (slice.metadata.key().sibling(name), slice.endpoints.iter().filter(|it| is_ready(it)).count());
    let service = evidence.get::<Service>(&key).map(|service| match service {
        Some(service) => {
            serves(evidence, service, &ports(service).collect_vec()).of::<Service>(&service.metadata)
        }
        None => absent(&key, "the slice's label"),
    });
    let summary = format!("{ready} of {} ready", wording::count(slice.endpoints.len(), "endpoint"));
    Finding::state(ready > 0 || slice.endpoints.is_empty(), summary)
        .because(or_unknown(service.map(Finding::unless_healthy)))
}

fn serves(evidence: &Evidence, service: &Service, wanted: &[&ServicePort]) -> Finding {
    if let Some(name) = external_name(service) {
        return alias(evidence, name);
    }
    let own = Selector::exactly([(EndpointSlice::SERVICE_NAME, service.metadata.name.as_str())]);
    match evidence.list::<EndpointSlice>(&service.metadata.namespace, |all| all.labels(own)) {
        Ok(slices) if is_api_server(service) && slices.iter().all(|slice| slice.endpoints.is_empty()) => {
            Finding::state(true, "it stands for the API server, which answers, but gives pods no address")
        }
        Ok(slices) => by_endpoints(evidence, service, wanted, &slices),
        Err(error) if error.is_pending() => error.into(),
        Err(error) => Finding::state(true, "its endpoints are not known")
            .because([Finding::from(error)])
            .because(or_unknown(backends(evidence, service, wanted))),
    }
}

/// Follows a name of the form `SERVICE.NAMESPACE.svc.DOMAIN`, but not through a second alias.
fn alias(evidence: &Evidence, name: &str) -> Finding {
    let summary = format!("it is another name for {name}");
    let unproven = Finding::unproven(format!("{summary}, and nothing here shows whether that answers"));
    let [service, namespace, "svc", ..] = name.split('.').collect_vec()[..] else { return unproven };
    let key = ObjectKey::new(namespace, service);
    let target = match evidence.get::<Service>(&key) {
        Ok(Some(target)) if external_name(target).is_some() => return unproven,
        Ok(Some(target)) => {
            serves(evidence, target, &ports(target).collect_vec()).of::<Service>(&target.metadata)
        }
        Ok(None) => absent(&key, "externalName"),
        Err(_) => return unproven,
    };
    Finding::state(true, summary).because(target.unless_healthy())
}

fn by_endpoints(
    evidence: &Evidence,
    service: &Service,
    wanted: &[&ServicePort],
    slices: &[&EndpointSlice],
) -> Finding {
    let is_served = |port: &ServicePort| {
        let name = port.name.as_deref().unwrap_or_default();
        slices
            .iter()
            .any(|it| it.ports.iter().any(|known| known.name == name) && it.endpoints.iter().any(is_ready))
    };
    let unserved: Vec<&ServicePort> = wanted.iter().copied().filter(|port| !is_served(port)).collect();
    let endpoints: Vec<&Endpoint> = slices.iter().flat_map(|slice| &slice.endpoints).collect();
    let ready: Vec<&Endpoint> = endpoints.iter().copied().filter(|it| is_ready(it)).collect();
    if let (Some(sample), []) = (ready.first(), unserved.as_slice()) {
        let summary = format!("{} of {} ready", ready.len(), wording::count(endpoints.len(), "endpoint"));
        if !selector(service).is_empty() {
            let finding = Finding::state(true, summary).because(undeclared(evidence, service, sample));
            return finding.because(daemons::stale_status(evidence));
        }
        return match is_api_server(service) {
            true => Finding::state(true, summary),
            false => {
                Finding::unproven(format!("{summary} by the word of their author, since it has no selector"))
            }
        };
    }
    let summary = match ready.len() {
        0 => "it has no ready endpoints".into(),
        _ => {
            format!("it has no ready endpoints for port {}", unserved.iter().map(|port| port.port).join(", "))
        }
    };
    let mut causes = or_unknown(backends(evidence, service, &unserved));
    if selector(service).is_empty() {
        causes.push(
            Finding::fault("NoSelector", "it has no selector, so no endpoints are found for it")
                .fix("add a selector, or write an EndpointSlice for it"),
        );
    } else if causes.is_empty() {
        causes.extend(daemons::no_controller_manager(evidence));
    }
    Finding::state(false, summary).because(causes)
}

/// What keeps the selected pods from serving these ports.
fn backends(
    evidence: &Evidence,
    service: &Service,
    unserved: &[&ServicePort],
) -> Result<Vec<Finding>, ReadError> {
    let labels = selector(service);
    if labels.is_empty() {
        return Ok(Vec::new());
    }
    let mut pods = evidence.list::<PodView>(&service.metadata.namespace, |all| all.labels(&labels))?;
    pods.retain(|pod| !pod.is_finished());
    if pods.is_empty() {
        return Ok(vec![selects_nothing(evidence, service, &labels)]);
    }
    let mut findings = Vec::new();
    let mut could_serve = BTreeSet::new();
    for port in unserved {
        let offering =
            pods.iter().filter(|pod| offers(pod, port)).map(|pod| &pod.metadata.name).collect_vec();
        if offering.is_empty() {
            findings.push(unknown_target(port, &pods));
        }
        could_serve.extend(offering);
    }
    if pods.iter().any(|pod| pod.is_ready() && pod.is_active()) {
        pods.retain(|pod| could_serve.contains(&pod.metadata.name) && !pod.is_ready());
    }
    findings.extend(pod::faults(evidence, pods));
    Ok(findings)
}

/// Diagnoses the workloads that should be creating such pods, or else shows the nearest labels that pods have.
fn selects_nothing(evidence: &Evidence, service: &Service, labels: &Selector) -> Finding {
    let namespace = service.metadata.namespace.as_str();
    let finding = Finding::fault(
        workload::SELECTS_NOTHING,
        format!("its selector {labels} matches no pod in namespace {namespace}"),
    );
    let workloads = workload::matching(evidence, namespace, labels);
    if workloads.iter().any(Finding::is_fault) {
        return finding.because(workloads);
    }
    let mut nearby = BTreeSet::new();
    for (key, _) in labels.required_labels() {
        let relatives = evidence.list::<PodView>(namespace, |all| all.labels(key)).unwrap_or_default();
        for pod in relatives {
            let values = labels
                .required_labels()
                .filter_map(|(key, _)| Some((key.as_str(), pod.metadata.label(key)?)));
            nearby.insert(Selector::exactly(values).to_string());
        }
    }
    let hint = if nearby.is_empty() {
        String::new()
    } else {
        format!(" (pods here have {})", wording::short_list(&nearby))
    };
    finding.fix(format!("correct the selector, or start pods with those labels{hint}")).because(workloads)
}

fn unknown_target(port: &ServicePort, pods: &[&PodView]) -> Finding {
    let names: BTreeSet<&str> =
        pods.iter().flat_map(|pod| declared(pod)).map(|it| it.name.as_str()).collect();
    let names = wording::short_list(names.into_iter().filter(|name| !name.is_empty()));
    let protocol = port.protocol.as_deref().unwrap_or("TCP");
    let summary = format!(
        "no selected pod has a {protocol} port named {} (their named ports: {})",
        target_name(port).unwrap_or_default(),
        if names.is_empty() { "none" } else { names.as_str() },
    );
    Finding::fault("UnknownTargetPort", summary)
        .about(format!("port {}", port.port))
        .fix("correct targetPort, or give a container's port that name")
}

/// A program may listen on a port that its container does not declare, so this is only a hint.
fn undeclared(evidence: &Evidence, service: &Service, sample: &Endpoint) -> Vec<Finding> {
    let target = sample.target_ref.as_ref().filter(|target| target.kind == "Pod");
    let pod = target
        .and_then(|it| evidence.get::<PodView>(&service.metadata.key().sibling(it.name.clone())).ok()?);
    let numbers: Vec<i32> =
        pod.into_iter().flat_map(declared).map(|port| port.container_port.into()).collect();
    let note = |port: &ServicePort| match port.target_port {
        Some(IntOrString::Int(number)) if !numbers.is_empty() && !numbers.contains(&number) => {
            let summary = format!(
                "its targetPort is {number}, and the pods declare only {}",
                wording::short_list(&numbers)
            );
            let note = Finding::note("UndeclaredTargetPort", summary).about(format!("port {}", port.port));
            Some(note.fix("correct targetPort, unless the program does listen there"))
        }
        _ => None,
    };
    ports(service).filter_map(note).collect()
}

fn no_address(evidence: &Evidence, service: &Service) -> Option<Finding> {
    let addresses =
        service.status.load_balancer.as_ref().and_then(|it| it.ingress.as_deref()).unwrap_or_default();
    if service.spec.type_.as_deref() != Some("LoadBalancer") || !addresses.is_empty() {
        return None;
    }
    let finding = Finding::fault("NoAddress", "its load balancer has no address");
    if let Some(class) = &service.spec.load_balancer_class {
        return Some(
            finding.fix(format!("run the controller of the class {class}, or remove loadBalancerClass")),
        );
    }
    let failure =
        evidence.latest_event(&service.metadata, Default::default(), |it| it.reason == "AllocationFailed");
    let finding = finding.fix("give it ports that no other Service has on the nodes, and have a node ready; or have an address free in --load-balancer-range");
    Some(match failure {
        Ok(event) => finding.quoting(event.map_or("", |event| event.message.as_str())),
        Err(error) => finding.because([Finding::from(error)]),
    })
}

/// An API server that listens only on loopback is in no EndpointSlice.
fn is_api_server(service: &Service) -> bool {
    service.metadata.namespace == "default" && service.metadata.name == "kubernetes"
}

fn external_name(service: &Service) -> Option<&str> {
    service.spec.external_name.as_deref().filter(|_| service.spec.type_.as_deref() == Some("ExternalName"))
}

fn selector(service: &Service) -> Selector {
    Selector::exactly(service.spec.selector.iter().flatten())
}

fn ports(service: &Service) -> impl Iterator<Item = &ServicePort> {
    service.spec.ports.iter().flatten()
}

fn is_ready(endpoint: &Endpoint) -> bool {
    endpoint.conditions.ready != Some(false)
}

fn declared(pod: &PodView) -> impl Iterator<Item = &PortView> {
    pod.spec.lasting_containers().flat_map(|container| &container.ports)
}

fn target_name(port: &ServicePort) -> Option<&str> {
    if let Some(IntOrString::String(name)) = &port.target_port { Some(name) } else { None }
}

fn offers(pod: &PodView, port: &ServicePort) -> bool {
    let protocol = port.protocol.as_deref().unwrap_or("TCP");
    let has_protocol = |it: &PortView| it.protocol.to_string() == protocol;
    target_name(port).is_none_or(|name| declared(pod).any(|it| it.name == name && has_protocol(it)))
}
