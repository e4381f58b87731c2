//! From the name in a proxy's path, `[scheme:]name[:port]`, to a port of a pod or of a node.

use flyball_api::{ApiError, ErrorReason, ObjectKey, proto::DialRequest};
use serde_json::Value;

use crate::{
    Cache, Detail, Target, backends,
    edge::routes::pod::Pod,
    json::{items, text},
    registry::{NODES, PODS},
};

pub struct Destination {
    pub node: String,
    pub dial: DialRequest,
    pub is_tls: bool,
    /// What an admission webhook is shown.
    pub options_kind: &'static str,
}

impl Destination {
    pub fn find(cache: &Cache, target: &Target) -> Result<Self, ApiError> {
        let (is_tls, name, port) = match target.key.name.split(':').collect::<Vec<_>>()[..] {
            [name] => (false, name, ""),
            [name, port] | ["" | "http", name, port] => (false, name, port),
            ["https", name, port] => (true, name, port),
            _ => {
                return Err(ApiError::bad_request(
                    "a proxy takes NAME, NAME:PORT, http:NAME:PORT or https:NAME:PORT",
                ));
            }
        };
        let key = ObjectKey::new(target.key.namespace.clone(), name);
        let find =
            || cache.get(&target.resource, &key).ok_or_else(|| ApiError::not_found(&target.resource, name));
        let (options_kind, (node, dial)) = if target.resource == NODES {
            find()?;
            let dial = DialRequest { pod_uid: String::new(), port: node_port(port)?.into() };
            ("NodeProxyOptions", (name.into(), dial))
        } else if target.resource == PODS {
            let pod = Pod::find(cache, &key)?;
            ("PodProxyOptions", in_pod(&pod, pod_port(&pod, port, is_tls)?)?)
        } else {
            let service = find()?.to_value(Detail::WithoutManagedFields);
            ("ServiceProxyOptions", behind_service(cache, &key, &service["spec"], port)?)
        };
        Ok(Self { node, dial, is_tls, options_kind })
    }
}

fn node_port(asked: &str) -> Result<u16, ApiError> {
    number(asked).ok_or_else(|| {
        ApiError::bad_request(
            "a node's agent serves no HTTP API, so name a port of the node: nodes/NAME:PORT/proxy",
        )
    })
}

/// By default the first that the pod declares, or else the scheme's.
fn pod_port(pod: &Pod, asked: &str, is_tls: bool) -> Result<u16, ApiError> {
    let mut declared = items(&pod.spec["containers"]).iter().flat_map(|container| items(&container["ports"]));
    let named = declared.find(|port| asked.is_empty() || port["name"] == asked);
    let named = named.and_then(|port| port["containerPort"].as_u64()?.try_into().ok());
    let default = asked.is_empty().then_some(if is_tls { 443 } else { 80 });
    let port = number(asked).or(named).or(default);
    port.ok_or_else(|| ApiError::bad_request(format_args!("the pod has no port {asked:?}")))
}

fn in_pod(pod: &Pod, port: u16) -> Result<(String, DialRequest), ApiError> {
    Ok((pod.node()?.into(), DialRequest { pod_uid: pod.uid.clone(), port: port.into() }))
}

/// Picks a ready endpoint at random. One that is no pod could be any address, so it is left out.
fn behind_service(
    cache: &Cache,
    key: &ObjectKey,
    spec: &Value,
    asked: &str,
) -> Result<(String, DialRequest), ApiError> {
    let unavailable = |why: String| ApiError::new(ErrorReason::ServiceUnavailable, why);
    let port_name = match (number(asked), items(&spec["ports"])) {
        (Some(number), _) => backends::port_name(spec, number),
        (None, [only]) if asked.is_empty() => Some(text(&only["name"])),
        (None, ports) => ports.iter().map(|port| text(&port["name"])).find(|&name| name == asked),
    };
    let port_name = port_name.ok_or_else(|| {
        unavailable(match asked {
            "" => format!("name a port of the Service: services/{}:PORT/proxy", key.name),
            _ => format!("no service port {asked} found for service {:?}", key.name),
        })
    })?;
    let mut ready = backends::ready(cache, key, port_name);
    fastrand::shuffle(&mut ready);
    let chosen = ready
        .into_iter()
        .find_map(|backend| in_pod(&Pod::find(cache, &backend.pod?).ok()?, backend.port).ok());
    chosen.ok_or_else(|| unavailable(format!("no endpoints available for service {:?}", key.name)))
}

fn number(port: &str) -> Option<u16> {
    port.parse().ok().filter(|_| !port.starts_with(['0', '+']))
}
