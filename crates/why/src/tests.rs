//! Diagnoses of clusters that are written out by hand, as the text that a user would see.

mod custom;
mod namespaces;
mod objects;
mod pods;
mod references;
mod workloads;

use std::cell::RefCell;

use flyball_api::{
    ApiError, ErrorCause, FieldSelector, Kind, ObjectKey, Resource, Scope, Selector, document,
    kinds::{self, PartialObject},
    proto::{ListRequest, ListResponse, Object, Target},
};
use flyball_client::{Client, LogTail};
use futures::FutureExt;
use serde_json::{Value, json};

use crate::{ApiReader, Error, Evidence, Finding, Health, explain, explain_with, ingress};

const NOW: &str = "2030-01-01T01:00:00Z";
const WEBSITE: Resource =
    Resource::new("example.com/v1", "Website", "websites.example.com", Scope::Namespaced);

/// Compiles only while a server can call `explain` from a task that moves between threads.
const _: fn(&Client, &Resource, &ObjectKey) = |client, resource, key| {
    let _: &dyn Send = &explain(client, Vec::new(), resource, key, Default::default());
};

struct Cluster {
    objects: Vec<Value>,
    /// The resources that the user may not read.
    forbidden: Vec<&'static str>,
    /// Each read, as its resource and what it selects.
    reads: RefCell<Vec<String>>,
}

impl Cluster {
    /// Has both leaders and a ready node, `n0`.
    fn new() -> Self {
        let mut cluster = Self { objects: Vec::new(), forbidden: Vec::new(), reads: RefCell::default() };
        for lease in ["kube-scheduler", "kube-controller-manager"] {
            cluster = cluster.with(
                format!("Lease/{lease}"),
                "{metadata: {namespace: kube-system}, spec: {holderIdentity: a}}",
            );
        }
        cluster.with_node("n0", "{}")
    }

    /// Adds `Kind/name`, or merges into it. Its uid is its name.
    fn with(mut self, title: impl AsRef<str>, yaml: &str) -> Self {
        let (kind, name) = title.as_ref().split_once('/').unwrap();
        let position =
            self.objects.iter().rposition(|it| it["kind"] == kind && it["metadata"]["name"] == name);
        let mut object = position.map(|position| self.objects.remove(position)).unwrap_or_else(|| {
            let namespace = key(title.as_ref()).1.namespace;
            let created = "2030-01-01T00:00:00Z";
            json!({"kind": kind, "metadata": {"name": name, "namespace": namespace, "uid": name, "creationTimestamp": created}})
        });
        merge(&mut object, document::read_yaml(yaml.as_bytes()).unwrap().value);
        self.objects.push(object);
        self
    }

    fn with_node(self, name: &str, yaml: &str) -> Self {
        let ready = "status: {allocatable: {cpu: '4', memory: 8Gi, pods: '110'}, conditions: [{type: Ready, status: 'True'}]}";
        self.with(format!("Node/{name}"), ready).with(format!("Node/{name}"), yaml)
    }

    /// A pod on `n0` with one container, `app`, which has this status.
    fn with_pod(self, name: &str, container: &str, status: &str) -> Self {
        let phase =
            if status.contains("waiting") && !status.contains("lastState") { "Pending" } else { "Running" };
        let ready = if status.contains("ready: true") { "True" } else { "False" };
        let yaml = format!(
            "spec: {{nodeName: n0, containers: [{{name: app, image: 'app:1', {container}}}]}}
status:
  phase: {phase}
  conditions: [{{type: Ready, status: '{ready}'}}]
  containerStatuses: [{{name: app, {status}}}]"
        );
        self.with(format!("Pod/{name}"), &yaml)
    }

    /// Also gives it the label `app=web`.
    fn owned(self, title: &str, owner: &str) -> Self {
        let (resource, key) = key(owner);
        let reference = json!({
            "apiVersion": resource.api_version, "kind": resource.kind, "name": key.name, "uid": key.name,
            "controller": true, "blockOwnerDeletion": true,
        });
        self.with(
            title,
            &json!({"metadata": {"labels": {"app": "web"}, "ownerReferences": [reference]}}).to_string(),
        )
    }

    fn with_event(self, about: &str, time: &str, reason: &str, message: &str) -> Self {
        let event = json!({
            "involvedObject": {"uid": about, "fieldPath": "spec.containers{app}"},
            "type": "Warning", "reason": reason, "message": message, "lastTimestamp": format!("2030-01-01T{time}Z"),
        });
        self.with(format!("Event/{reason}-{time}"), &event.to_string())
    }

    /// A `FailedCreate` event at 00:10.
    fn with_refusal(self, about: &str, cause: ErrorCause, message: &str) -> Self {
        let annotations = json!({"metadata": {"annotations": {ErrorCause::ANNOTATION: cause.as_str()}}});
        self.with_event(about, "00:10:00", "FailedCreate", message)
            .with("Event/FailedCreate-00:10:00", &annotations.to_string())
    }

    fn forbidding(self, resources: &[&'static str]) -> Self {
        Self { forbidden: resources.to_vec(), ..self }
    }

    fn finding(&self, title: &str) -> Result<Finding, Error> {
        let (evidence, (resource, key)) =
            (Evidence::new(resources().collect(), NOW.parse().unwrap()), key(title));
        let mut verdict = Box::pin(explain_with(self, evidence, &resource, &key));
        std::iter::repeat_with(|| verdict.as_mut().now_or_never()).flatten().next().unwrap()
    }

    fn why(&self, title: &str) -> String {
        let finding = self.finding(title).inspect(assert_has_fix);
        finding.map_or_else(
            |error| error.to_string(),
            |finding| finding.to_tree(&|_, text| text.replace('\x1b', r"\u{1b}")),
        )
    }

    /// Asserts the verdict, and that the text has the phrase.
    #[track_caller]
    fn assert_is(&self, title: &str, health: Health, phrase: &str) {
        let text = self.why(title);
        assert!(
            self.finding(title).unwrap().health == health && text.contains(phrase),
            "{phrase:?}:\n{text}"
        );
    }

    /// `web`, whose port 80 is named `http` and has a ready endpoint.
    fn with_service(self) -> Self {
        let slice =
            "{metadata: {labels: {kubernetes.io/service-name: web}}, ports: [{name: http}], endpoints: [{}]}";
        self.with("EndpointSlice/web", slice)
            .with("Service/web", "spec: {selector: {app: web}, ports: [{name: http, port: 80}]}")
    }

    fn read(&self, id: &str, namespace: &str, selected: &str) -> Result<Vec<&Value>, ApiError> {
        self.reads.borrow_mut().push(format!("{id} {selected}"));
        if self.forbidden.contains(&id) {
            return Err(ApiError::forbidden(&id.into(), "", "no role allows it"));
        }
        let kind = resources().find(|it| it.id.as_str() == id).map(|it| it.kind).unwrap_or_default();
        let is_here = |it: &&Value| namespace.is_empty() || it["metadata"]["namespace"] == namespace;
        Ok(self.objects.iter().filter(|it| it["kind"] == kind.as_str()).filter(is_here).collect())
    }
}

impl ApiReader for Cluster {
    async fn object(&self, target: Target) -> Result<String, ApiError> {
        let objects = self.read(&target.resource, &target.namespace, &target.name)?;
        match objects.into_iter().find(|it| it["metadata"]["name"] == target.name.as_str()) {
            None => Err(ApiError::not_found(&target.resource.as_str().into(), &target.name)),
            Some(_) if target.subresource == "scale" => {
                Ok(json!({"status": {"selector": "app=web"}}).to_string())
            }
            Some(object) => Ok(object.to_string()),
        }
    }

    async fn page(&self, request: ListRequest) -> Result<ListResponse, ApiError> {
        let selection = request.selection.unwrap();
        let labels: Selector = selection.label_selector.parse().unwrap();
        let fields: FieldSelector = selection.field_selector.parse().unwrap();
        let mut objects = Vec::new();
        for object in self.read(&selection.resource, &selection.namespace, &format!("{labels}{fields}"))? {
            let field =
                |path: &str| path.split('.').fold(object, |it, step| &it[step]).as_str().unwrap_or_default();
            let json = object.to_string();
            if fields.matches(field) && labels.matches(&PartialObject::decode(&json).unwrap().metadata.labels)
            {
                objects.push(Object { json, ..Default::default() });
            }
        }
        Ok(ListResponse { objects, ..Default::default() })
    }

    async fn tail(&self, tail: &LogTail) -> Result<String, ApiError> {
        self.read("pods/log", "", &tail.pod.name)?;
        Ok(format!("the {} run\n\x1b[2Jpanic\n", if tail.previous { "previous" } else { "latest" }))
    }
}

/// Each fault that is a root cause has a fix, of its own or above it. A custom status is its controller's to explain.
fn assert_has_fix(finding: &Finding) {
    let is_reported = matches!(finding.reason, Some("Condition" | "Phase" | "NotReady" | "Error"));
    if finding.fix.is_none() && finding.is_fault() && !is_reported {
        assert!(finding.reason.is_none() || finding.causes.iter().any(Finding::is_fault), "{finding:#?}");
        finding.causes.iter().for_each(assert_has_fix);
    }
}

fn resources() -> impl Iterator<Item = Resource> {
    let built_in = [
        kinds::Pod::resource(),
        kinds::Node::resource(),
        kinds::Namespace::resource(),
        kinds::Event::resource(),
        kinds::Lease::resource(),
        kinds::ConfigMap::resource(),
        kinds::Secret::resource(),
        kinds::ServiceAccount::resource(),
        kinds::ResourceQuota::resource(),
        kinds::LimitRange::resource(),
        kinds::Deployment::resource(),
        kinds::ReplicaSet::resource(),
        kinds::StatefulSet::resource(),
        kinds::DaemonSet::resource(),
        kinds::Job::resource(),
        kinds::CronJob::resource(),
        kinds::Service::resource(),
        kinds::EndpointSlice::resource(),
        kinds::HorizontalPodAutoscaler::resource(),
        kinds::PersistentVolumeClaim::resource(),
        kinds::PersistentVolume::resource(),
        kinds::StorageClass::resource(),
        kinds::PriorityClass::resource(),
        kinds::PodDisruptionBudget::resource(),
        kinds::VolumeAttachment::resource(),
        kinds::CsiDriver::resource(),
        kinds::CsiNode::resource(),
        kinds::Endpoints::resource(),
        ingress::Ingress::resource(),
        ingress::IngressClass::resource(),
    ];
    let rbac = "rbac.authorization.k8s.io/v1";
    let untyped = [
        WEBSITE,
        Resource::new(
            "apiregistration.k8s.io/v1",
            "APIService",
            "apiservices.apiregistration.k8s.io",
            Scope::Cluster,
        ),
        Resource::new(rbac, "Role", "roles.rbac.authorization.k8s.io", Scope::Namespaced),
        Resource::new(rbac, "RoleBinding", "rolebindings.rbac.authorization.k8s.io", Scope::Namespaced),
        Resource::new(
            "networking.k8s.io/v1",
            "NetworkPolicy",
            "networkpolicies.networking.k8s.io",
            Scope::Namespaced,
        ),
        Resource::new(
            "admissionregistration.k8s.io/v1",
            "ValidatingWebhookConfiguration",
            "validatingwebhookconfigurations.admissionregistration.k8s.io",
            Scope::Cluster,
        ),
        Resource::new(
            "apiextensions.k8s.io/v1",
            "CustomResourceDefinition",
            "customresourcedefinitions.apiextensions.k8s.io",
            Scope::Cluster,
        ),
    ];
    built_in.into_iter().cloned().chain(untyped)
}

fn key(title: &str) -> (Resource, ObjectKey) {
    let (kind, name) = title.split_once('/').unwrap();
    let resource = resources().find(|resource| resource.kind == kind).unwrap();
    let key = ObjectKey::new(if resource.is_namespaced() { "shop" } else { "" }, name);
    (resource, key)
}

fn merge(base: &mut Value, patch: Value) {
    match patch {
        Value::Object(fields) => {
            fields.into_iter().for_each(|(name, value)| merge(&mut base[name.as_str()], value))
        }
        other => *base = other,
    }
}
