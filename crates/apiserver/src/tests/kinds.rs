//! One suite for every served version of every kind. A new kind fails here until it has a sample.

use base64::prelude::{BASE64_STANDARD, Engine};

use super::watches::changes_seen;
use super::*;

/// The least that makes a valid object.
pub fn sample(resource: &str) -> Value {
    let template = json!({"metadata": {"labels": {"app": "a"}}, "spec": pod(json!({}))["spec"]});
    let job = json!({"spec": {"template": pod(json!({"restartPolicy": "Never"}))}});
    let storage = json!({"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Gi"}}});
    match resource.split('.').next().unwrap() {
        "pods" => pod(json!({})),
        "podtemplates" => json!({"template": template}),
        "replicationcontrollers" => json!({"spec": {"template": template}}),
        "deployments" | "replicasets" | "statefulsets" | "daemonsets" => {
            json!({"spec": {"selector": {"matchLabels": {"app": "a"}}, "template": template}})
        }
        "controllerrevisions" => json!({"revision": 1, "data": {}}),
        "jobs" => job,
        "cronjobs" => json!({"spec": {"schedule": "@daily", "jobTemplate": job}}),
        "services" => json!({"spec": {"ports": [{"port": 80}]}}),
        "endpointslices" => json!({"addressType": "IPv4"}),
        "ingresses" => {
            json!({"spec": {"defaultBackend": {"service": {"name": "a", "port": {"number": 80}}}}})
        }
        "ipaddresses" => {
            json!({"metadata": {"name": "2001:db8::1"}, "spec": {"parentRef": {"resource": "as", "name": "a"}}})
        }
        "servicecidrs" => json!({"spec": {"cidrs": ["10.1.0.0/24"]}}),
        "ingressclasses" => json!({"spec": {"controller": "example.com/a"}}),
        "persistentvolumeclaims" => json!({"spec": storage}),
        "persistentvolumes" => json!({"spec": {
            "accessModes": ["ReadWriteOnce"], "capacity": {"storage": "1Gi"}, "hostPath": {"path": "/a"},
        }}),
        "storageclasses" => json!({"provisioner": "example.com/a"}),
        "csistoragecapacities" => json!({"storageClassName": "a"}),
        "volumeattributesclasses" => json!({"driverName": "a", "parameters": {"a": "b"}}),
        "volumeattachments" => {
            json!({"spec": {"attacher": "a", "nodeName": "a", "source": {"persistentVolumeName": "a"}}})
        }
        "flowschemas" => json!({"spec": {"priorityLevelConfiguration": {"name": "exempt"}}}),
        "prioritylevelconfigurations" => {
            json!({"spec": {"type": "Limited", "limited": {"limitResponse": {"type": "Reject"}}}})
        }
        "apiservices" => json!({
            "metadata": {"name": "v1.a.io"},
            "spec": {"group": "a.io", "version": "v1", "groupPriorityMinimum": 1, "versionPriority": 1},
        }),
        "certificatesigningrequests" => {
            let request = rcgen::CertificateParams::default().serialize_request(&new_key().unwrap()).unwrap();
            let request = BASE64_STANDARD.encode(request.pem().unwrap());
            json!({"spec": {"request": request, "signerName": "example.com/a", "usages": ["any"]}})
        }
        "runtimeclasses" => json!({"handler": "a"}),
        "horizontalpodautoscalers" => json!({"spec": {
            "scaleTargetRef": {"apiVersion": "apps/v1", "kind": "Deployment", "name": "a"}, "maxReplicas": 2,
        }}),
        "rolebindings" | "clusterrolebindings" => json!({"roleRef": {"kind": "ClusterRole", "name": "a"}}),
        "events" if resource == "events" => json!({"involvedObject": {"namespace": "default"}}),
        "events" => json!({
            "eventTime": "2030-01-01T00:00:00.000000Z", "type": "Normal", "reason": "Tested", "action": "Test",
            "reportingController": "test", "reportingInstance": "test", "regarding": {"namespace": "default"},
        }),
        "validatingadmissionpolicies" => {
            policies::policy("secrets", json!({"validations": [{"expression": "true"}]}))
        }
        "validatingadmissionpolicybindings" => {
            json!({"spec": {"policyName": "a", "validationActions": ["Deny"]}})
        }
        "customresourcedefinitions" => custom::definition("ones", "One"),
        _ => json!({}),
    }
}

#[tokio::test(start_paused = true)]
async fn every_kind_supports_every_verb() {
    let cluster = Cluster::start().await;
    custom::define(&cluster).await;
    for served in cluster.api.registry().iter().filter(|served| served.allows("watch")) {
        let mut sample = sample(served.resource().id.as_str());
        sample["metadata"]["finalizers"] = json!(["example.com/hold"]);
        let name = sample["metadata"]["name"].as_str().unwrap_or("one").to_owned();
        let path = format!("{}@{} {name}", served.resource().id, served.resource().version());
        // The test harness shows this if the kind fails.
        println!("{path}");
        let Target { resource, version, key, .. } = cluster.target(&path);
        let fields = flyball_api::FieldSelector::equal("metadata.name", &key.name);
        let selection = Selection { version, namespace: key.namespace, fields, ..Selection::all(resource) };
        let mut watch = cluster.watch([selection.clone()], WatchStart::Now).await;

        create(&cluster, &path, sample).await;
        // The server gives some kinds a status of its own accord.
        pass(2).await;
        let created = cluster.get(&path).await.unwrap();
        assert_eq!(created["apiVersion"], served.resource().api_version.as_str());
        assert_eq!(created["kind"], served.resource().kind.as_str());
        let listed = cluster.api.list(&user(), &selection, &ListOptions::default()).await.unwrap();
        assert_eq!(
            listed.objects.iter().map(|it| it.to_value(Detail::Full)).collect::<Vec<_>>(),
            std::slice::from_ref(&created)
        );
        select_by_each_field(&cluster, served, &selection, &created).await;
        assert_eq!(changes_seen(&mut watch).await[0], format!("Added {name}"));
        update(&cluster, &path, created).await;
        assert_eq!(changes_seen(&mut watch).await, [format!("Modified {name}")]);
        delete(&cluster, &path).await;
        assert_eq!(changes_seen(&mut watch).await.pop(), Some(format!("Deleted {name}")));
    }
}

async fn create(cluster: &Cluster, path: &str, sample: Value) {
    let before = cluster.revision();
    cluster.using(|options| options.dry_run = true).create(path, sample.clone()).await.unwrap();
    assert_eq!(cluster.revision(), before);
    let created = cluster.create(path, sample.clone()).await.unwrap();
    let read = cluster.get(path).await.unwrap();
    assert!(
        read == created || (revision_of(&read) > revision_of(&created) && read["spec"] == created["spec"])
    );
    assert_eq!(refusal(cluster.create(path, sample).await), ErrorReason::AlreadyExists);
}

async fn select_by_each_field(cluster: &Cluster, served: &Served, selection: &Selection, object: &Value) {
    let definition = &served.definition;
    for (field, value) in definition.selectable_fields.iter().zip(definition.selectable_values(object)) {
        for (wanted, count) in [(value.as_str(), 1), ("other", 0)] {
            let mut selection = selection.clone();
            selection.fields.0.extend(flyball_api::FieldSelector::equal(&field.name, wanted).0);
            let listed = cluster.api.list(&user(), &selection, &ListOptions::default()).await.unwrap();
            assert_eq!(listed.objects.len(), count, "{}={wanted}", field.name);
        }
    }
}

async fn update(cluster: &Cluster, path: &str, created: Value) {
    let strict = cluster.using(|options| options.field_validation = FieldValidation::Strict);
    assert_eq!(strict.replace(path, created.clone()).await.unwrap(), created, "nothing changed");
    let label = json!([{"op": "add", "path": "/metadata/labels", "value": {"edited": "yes"}}]);
    let patched = cluster.patch_as(PatchType::Json, path, label).await.unwrap();
    assert_eq!(patched["metadata"]["labels"]["edited"], "yes");
    assert_eq!(refusal(cluster.replace(path, created).await), ErrorReason::Conflict);
}

async fn delete(cluster: &Cluster, path: &str) {
    let background = Deletion { propagation: Some(Propagation::Background), ..Deletion::default() };
    cluster.delete_as(path, background).await.unwrap();
    assert!(cluster.get(path).await.unwrap()["metadata"]["deletionTimestamp"].is_string());
    if path.starts_with("namespaces@") {
        cluster.patch(&format!("{path} finalize"), json!({"spec": {"finalizers": null}})).await.unwrap();
    }
    let last = cluster.patch(path, json!({"metadata": {"finalizers": null}})).await.unwrap();
    assert!(last["metadata"]["finalizers"].is_null());
    assert_eq!(refusal(cluster.get(path).await), ErrorReason::NotFound);
}

#[tokio::test(start_paused = true)]
async fn a_collection_is_deleted_by_selector() {
    let cluster = Cluster::start().await;
    for (path, batch) in
        [("configmaps a", "old"), ("configmaps b", "new"), ("configmaps kube-system/c", "old")]
    {
        cluster.create(path, json!({"metadata": {"labels": {"batch": batch}}})).await.unwrap();
    }
    let delete = async |namespace: &str| {
        let labels = "batch=old".parse().unwrap();
        let selection = Selection { namespace: namespace.into(), labels, ..Selection::all("configmaps") };
        cluster.api.delete_collection(&user(), &selection, Deletion::default(), WriteOptions::default()).await
    };
    assert_eq!(refusal(delete("").await), ErrorReason::MethodNotAllowed);
    assert_eq!(delete("default").await.unwrap().objects[0].key().name, "a");
    assert_eq!(cluster.api.cache().select(&Selection::all("configmaps")).len(), 2);
}
