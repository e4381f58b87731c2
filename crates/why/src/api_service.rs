//! An APIService, by its condition and by the Service that the API server calls.

use flyball_api::ObjectKey;
use k8s_openapi::kube_aggregator::pkg::apis::apiregistration::v1::ServiceReference;
use serde::Deserialize;

use crate::{
    AnyObject, Evidence, Finding, ReadError, custom,
    service::{self, Port},
};

pub fn diagnose(evidence: &Evidence, object: &AnyObject) -> Finding {
    let backend = ServiceReference::deserialize(&object.spec["service"]).ok().and_then(|service| {
        let key = ObjectKey::new(service.namespace?, service.name?);
        let port = Port::Number(service.port.unwrap_or(443));
        let cause = service::as_backend(evidence, &key, port, "the APIService").unwrap_or_else(Finding::from);
        let summary = format!("its Service in namespace {} is what serves it", key.namespace);
        Some(Finding::state(true, summary).because([cause.unless_healthy()?]))
    });
    custom::by_status(object).because(backend)
}

/// The APIServices of a group that are not healthy.
pub fn troubled(evidence: &Evidence, group: &str) -> Result<Vec<Finding>, ReadError> {
    let Some(resource) = evidence.resource("apiregistration.k8s.io/v1", "APIService") else {
        return Ok(Vec::new());
    };
    let mut findings = Vec::new();
    for metadata in evidence.list_metadata(resource, "")? {
        if metadata.name.split_once('.').is_some_and(|(_, served)| served == group) {
            findings.extend(
                crate::diagnose(evidence, resource, &metadata.key())?.and_then(Finding::unless_healthy),
            );
        }
    }
    Ok(findings)
}
