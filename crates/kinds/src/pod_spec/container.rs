//! Containers, in each of their three roles.

use std::collections::HashSet;

use flyball_api::names;

use super::{all_containers, env, mounts, probe, resources, security, volume::Volumes};
use crate::{Field, formats};

const PROBES_AND_HOOKS: [&str; 4] = ["lifecycle", "livenessProbe", "readinessProbe", "startupProbe"];

/// Whether this init container keeps running beside the main ones.
pub fn is_sidecar(init_container: Field) -> bool {
    init_container.get("restartPolicy").str() == "Always"
}

pub fn validate_all(spec: Field, volumes: &Volumes) {
    let (main, init) = (spec.get("containers").required(), spec.get("initContainers"));
    let ephemeral = spec.get("ephemeralContainers");
    let names =
        [main, init, ephemeral].into_iter().flat_map(Field::items).map(|container| container.get("name"));
    Field::all_distinct(names);

    let claims = spec.get("resourceClaims").items().map(|claim| claim.get("name").str()).collect();
    for container in all_containers(spec) {
        validate(container, spec);
        mounts::validate(container, volumes);
        resources::validate_claim_uses(container.at("resources.claims"), &claims);
    }
    main.items().for_each(|container| probe::validate_all(container, spec));
    validate_host_ports(main.items());
    init.items().for_each(|container| validate_init(container, spec));

    let targets = main.items().chain(init.items()).map(|container| container.get("name").str()).collect();
    ephemeral.items().for_each(|container| validate_ephemeral(container, &targets));
}

fn validate(container: Field, spec: Field) {
    container.get("name").required().format(names::dns_label);
    container.get("image").required();
    container.get("imagePullPolicy").required().one_of(&["Always", "IfNotPresent", "Never"]);
    container.get("terminationMessagePolicy").required().one_of(&["File", "FallbackToLogsOnError"]);
    for port in container.get("ports").unique("name").items() {
        port.get("name").format(formats::port_name);
        port.get("containerPort").unless_zero().required().port();
        port.get("hostPort").port();
        port.get("protocol").required().one_of(&["SCTP", "TCP", "UDP"]);
    }
    for policy in container.get("resizePolicy").unique("resourceName").items() {
        policy.get("resourceName").required().one_of(&["cpu", "memory"]);
        let restart = policy.get("restartPolicy").required().one_of(&["NotRequired", "RestartContainer"]);
        if spec.get("restartPolicy").str() == "Never" {
            restart.must(restart.str() == "NotRequired", "must be 'NotRequired' when the pod never restarts");
        }
    }
    env::validate(container);
    resources::validate_requirements(container.get("resources"), resources::container_resource_name);
    security::validate_container_level(container.get("securityContext"), spec);
}

fn validate_init(container: Field, spec: Field) {
    validate_host_ports([container]);
    if is_sidecar(container) {
        return probe::validate_all(container, spec);
    }
    for name in PROBES_AND_HOOKS {
        container.get(name).forbidden("may not be set for init containers without restartPolicy=Always");
    }
}

fn validate_ephemeral(container: Field, targets: &HashSet<&str>) {
    const MESSAGE: &str = "cannot be set for an Ephemeral Container";
    if let Some(target) = container.get("targetContainerName").present()
        && !targets.contains(target.str())
    {
        target.not_found();
    }
    for name in PROBES_AND_HOOKS.into_iter().chain(["ports", "resizePolicy"]) {
        container.get(name).forbidden(MESSAGE);
    }
    container.get("resources").unless_zero().forbidden(MESSAGE);
    for mount in container.get("volumeMounts").items() {
        mount.get("subPath").forbidden(MESSAGE);
        mount.get("subPathExpr").forbidden(MESSAGE);
    }
}

/// Containers that run at the same time cannot share a port of the host.
fn validate_host_ports<'a>(containers: impl IntoIterator<Item = Field<'a>>) {
    let mut taken = HashSet::new();
    for port in containers.into_iter().flat_map(|container| container.get("ports").items()) {
        if let Some(number) = port.get("hostPort").present()
            && !taken.insert((port.get("protocol").str(), port.get("hostIP").str(), number.int()))
        {
            number.duplicate();
        }
    }
}
