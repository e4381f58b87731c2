//! A container's probes and lifecycle hooks.

use crate::{Field, formats};

pub fn validate_all(container: Field, spec: Field) {
    for name in ["livenessProbe", "startupProbe"] {
        let probe = container.get(name);
        validate(probe);
        probe.get("successThreshold").must(probe.get("successThreshold").int() == 1, "must be 1");
        probe.get("terminationGracePeriodSeconds").positive();
    }
    let readiness = container.get("readinessProbe");
    validate(readiness);
    readiness.get("terminationGracePeriodSeconds").must(false, "must not be set for readinessProbes");

    for hook in [container.at("lifecycle.postStart"), container.at("lifecycle.preStop")] {
        validate_handler(hook, "sleep");
        hook.at("sleep.seconds").in_range(0..=spec.get("terminationGracePeriodSeconds").int());
    }
}

fn validate(probe: Field) {
    validate_handler(probe, "grpc");
    probe.at("grpc.port").port();
    for name in
        ["initialDelaySeconds", "timeoutSeconds", "periodSeconds", "successThreshold", "failureThreshold"]
    {
        probe.get(name).non_negative();
    }
}

/// Probes and hooks share three actions, and each has one of its own.
fn validate_handler<'a>(handler: Field<'a>, own_action: &'a str) {
    match handler.exactly_one_of(&["exec", "httpGet", "tcpSocket", own_action], "handler type") {
        Some(("exec", exec)) => _ = exec.get("command").required(),
        Some(("tcpSocket", socket)) => _ = socket.get("port").required().port(),
        Some(("httpGet", request)) => {
            request.get("port").required().port();
            request.get("scheme").one_of(&["HTTP", "HTTPS"]);
            for header in request.get("httpHeaders").items() {
                header.get("name").format(formats::header_name);
            }
        }
        _ => {}
    }
}
