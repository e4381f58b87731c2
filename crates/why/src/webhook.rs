//! Admission and conversion webhooks, by the Services that the API server calls.

use flyball_api::{ObjectKey, kinds::null_as_default};
use k8s_openapi::api::admissionregistration::v1::WebhookClientConfig;
use serde::Deserialize;

use crate::{
    AnyObject, Evidence, Finding,
    service::{self, Port},
    wording,
};

/// A MutatingWebhookConfiguration or a ValidatingWebhookConfiguration.
#[derive(Deserialize)]
pub struct Configuration {
    #[serde(default, deserialize_with = "null_as_default")]
    webhooks: Vec<Webhook>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Webhook {
    name: String,
    client_config: WebhookClientConfig,
    failure_policy: Option<String>,
}

pub fn configuration(evidence: &Evidence, configuration: &Configuration) -> Finding {
    let diagnosed = configuration.webhooks.iter().filter_map(|webhook| {
        let effect = match webhook.failure_policy.as_deref() {
            Some("Ignore") => "the writes that it should judge pass unchecked",
            _ => "the writes that it should judge are refused",
        };
        Some(reach(evidence, &webhook.client_config, effect)?.about(format!("webhook {}", webhook.name)))
    });
    let (causes, count) = (diagnosed.collect::<Vec<_>>(), configuration.webhooks.len());
    let summary = format!(
        "{} of {} known to have a ready endpoint",
        count - causes.len(),
        wording::count(count, "webhook")
    );
    Finding::state(true, summary).because(causes)
}

/// For a CustomResourceDefinition.
pub fn conversion(evidence: &Evidence, definition: &AnyObject) -> Option<Finding> {
    let client =
        WebhookClientConfig::deserialize(definition.spec.pointer("/conversion/webhook/clientConfig")?)
            .ok()?;
    Some(
        reach(evidence, &client, "objects cannot be converted between versions")?
            .about("its conversion webhook"),
    )
}

/// `None` if the webhook's Service has a ready endpoint.
fn reach(evidence: &Evidence, client: &WebhookClientConfig, effect: &str) -> Option<Finding> {
    let Some(service) = &client.service else {
        return Some(Finding::unproven("it is called at a URL, and nothing shows whether that answers"));
    };
    let key = ObjectKey::new(service.namespace.as_str(), service.name.as_str());
    let port = Port::Number(service.port.unwrap_or(443));
    let cause = service::as_backend(evidence, &key, port, "the webhook")
        .unwrap_or_else(Finding::from)
        .unless_healthy()?;
    let verb =
        if cause.is_fault() { format!("does not serve it, so {effect}") } else { "may not serve it".into() };
    Some(Finding::state(true, format!("its Service in namespace {} {verb}", key.namespace)).because([cause]))
}
