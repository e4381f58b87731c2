//! `flyball apply`, `get` and `delete`.

use flyball_api::kinds::{ConfigMap, Namespace};
use flyball_tests::{Cluster, Run};
use serde_json::Value;

use crate::{SERVER_ONLY, config_map, hello};

const SHOP: &str = "
apiVersion: example.com/v1
kind: Colour
metadata: {name: red, namespace: shop}
spec: {hue: 0644}
---
apiVersion: v1
kind: ConfigMap
metadata: {name: prices, namespace: shop}
---
apiVersion: v1
kind: Namespace
metadata: {name: shop}
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata: {name: colours.example.com}
spec:
  group: example.com
  scope: Namespaced
  names: {kind: Colour, plural: colours, shortNames: [col]}
  versions:
    - name: v1
      served: true
      storage: true
      schema:
        openAPIV3Schema: {type: object, x-kubernetes-preserve-unknown-fields: true}
      additionalPrinterColumns:
        - {name: Hue, type: integer, jsonPath: .spec.hue}
        - {name: Note, type: string, jsonPath: .spec.note, priority: 1}
";

#[tokio::test]
async fn objects_are_applied_shown_and_deleted() {
    let cluster = Cluster::up(SERVER_ONLY);
    let said = cluster.apply(&(config_map("a", "one") + &config_map("b", "one")));
    assert_eq!(said, "configmap/a created\nconfigmap/b created\n");
    let said = cluster.apply(&(config_map("a", "one") + &config_map("b, labels: {is: new}", "'yes'")));
    assert_eq!(said, "configmap/a unchanged\nconfigmap/b configured\n");

    assert!(cluster.flyball("get cm").succeeds().starts_with("NAME   DATA   AGE\na      1      "));
    assert_eq!(cluster.flyball("get configmaps -A -l is=new -o name").succeeds(), "configmap/b\n");
    let list: Value = serde_json::from_str(&cluster.flyball("get cm a b -o json").succeeds()).unwrap();
    assert_eq!(list["items"][1]["data"]["key"], "yes");
    assert_eq!(cluster.apply(&cluster.flyball("get cm/b -o yaml").succeeds()), "configmap/b unchanged\n");

    assert_eq!(cluster.flyball("delete -f applied.yaml").succeeds(), "configmap/b deleted\n");
    cluster.flyball("delete cm b a").fails_with(r#"configmaps "b" not found"#);
    assert_eq!(cluster.find::<ConfigMap>("a").await, None);
}

#[test]
fn a_definition_and_a_namespace_may_come_with_their_objects() {
    let cluster = Cluster::up(SERVER_ONLY);
    assert_eq!(cluster.apply(SHOP).matches(" created\n").count(), 4);
    assert_eq!(cluster.apply(SHOP).matches(" unchanged\n").count(), 4);
    assert_eq!(cluster.flyball("get col -A").succeeds(), "NAMESPACE   NAME   HUE\nshop        red    420\n");

    cluster.apply(&SHOP.replace("hue: 0644", r#"hue: 1, note: "\e[2J""#));
    let wide = cluster.flyball("get colours -n shop -o wide").succeeds();
    assert_eq!(wide, "NAME   HUE   NOTE\nred    1     \\u{1b}[2J\n");
}

#[tokio::test]
async fn a_malformed_manifest_is_explained_and_nothing_is_written() {
    let cluster = Cluster::up(SERVER_ONLY);
    let sound =
        config_map("sound", "a") + "---\n{apiVersion: v1, kind: Namespace, metadata: {name: new}}\n---\n";
    for (flawed, expected) in [
        ("a: b: c".into(), ["bad.yaml, line 9", "mapping values are not allowed"]),
        ("kind: Pod".into(), ["bad.yaml, line 9", "apiVersion is missing"]),
        (hello(1).replace("apps/v1", "v1"), ["(Deployment hello)", "it has Deployment in apps/v1"]),
        (hello(1).replace("apps/v1", "apps/v9"), ["(Deployment hello)", "v9"]),
        (hello(1).replace("replicas:", "replica:"), ["(Deployment hello)", "spec.replica"]),
        (
            hello(1).replace("replicas: 1", "replicas: -1"),
            ["(Deployment hello)", "spec.replicas: Invalid value"],
        ),
        (config_map("bare", "yes"), ["bad.yaml, line 10 (ConfigMap bare)", "data"]),
        (config_map("UPPER, namespace: new", "a"), ["(ConfigMap UPPER)", "metadata.name"]),
        (config_map("lost, namespace: nowhere", "a"), ["(ConfigMap lost)", r#""nowhere" not found"#]),
    ] {
        cluster.write("bad.yaml", &format!("{sound}{flawed}"));
        let said = cluster.flyball("apply -f bad.yaml").fails();
        assert!(expected.iter().all(|part| said.contains(part)), "expected {expected:?} in:\n{said}");
    }
    cluster.flyball("apply -f absent.yaml").fails_with("cannot read absent.yaml");
    assert_eq!(cluster.find::<ConfigMap>("sound").await, None);
    assert_eq!(cluster.find::<Namespace>("new").await, None);
}

/// What `kubectl get all,pv,pvc,secret -o yaml` prints, cut down.
const EXPORT: &str = "
kind: List
items:
- apiVersion: v1
  kind: Secret
  metadata:
    name: owned
    uid: a
    ownerReferences:
    - {apiVersion: batch/v1, kind: Job, name: once, uid: b, controller: true}
    - {apiVersion: v1, kind: ConfigMap, name: absent, uid: z}
- apiVersion: v1
  kind: Pod
  metadata: {name: once-x, uid: c, ownerReferences: [{apiVersion: batch/v1, kind: Job, name: once, uid: b, controller: true}]}
  spec: {nodeName: far, containers: [{name: a, image: a}]}
- apiVersion: batch/v1
  kind: Job
  metadata: {name: once, uid: b, resourceVersion: '77', generation: 3, creationTimestamp: '2020-01-01T00:00:00Z', managedFields: [{}]}
  spec:
    selector: {matchLabels: {batch.kubernetes.io/controller-uid: b}}
    template:
      metadata: {labels: {batch.kubernetes.io/controller-uid: b, controller-uid: b, job-name: once}}
      spec: {restartPolicy: Never, containers: [{name: a, image: a, args: [apply, -f, -]}]}
  status: {startTime: '2020-01-01T00:00:00Z', ofALaterRelease: 1}
- apiVersion: v1
  kind: Service
  metadata: {name: web, uid: d}
  spec: {clusterIP: 172.20.0.9, clusterIPs: [172.20.0.9], ports: [{port: 80}]}
- apiVersion: v1
  kind: Service
  metadata: {name: kubernetes, namespace: default, uid: e}
  spec: {clusterIP: 172.20.0.1, ports: [{port: 1}]}
- apiVersion: v1
  kind: PersistentVolumeClaim
  metadata: {name: data, uid: f, annotations: {pv.kubernetes.io/bind-completed: 'yes'}}
  spec: {volumeName: pvc-f, accessModes: [ReadWriteOnce], resources: {requests: {storage: 1Gi}}}
- apiVersion: v1
  kind: PersistentVolume
  metadata: {name: disk, uid: g}
  spec:
    claimRef: {namespace: default, name: other, uid: h}
    accessModes: [ReadWriteOnce]
    capacity: {storage: 1Gi}
    hostPath: {path: /disk}
";

#[tokio::test]
async fn an_export_of_another_cluster_is_copied_and_each_loss_is_named() {
    let cluster = Cluster::up(SERVER_ONLY);
    cluster.write("export.yaml", EXPORT);
    let output = cluster.flyball("apply -f export.yaml").output().unwrap();
    let (said, warnings) =
        (String::from_utf8(output.stdout).unwrap(), String::from_utf8(output.stderr).unwrap());
    assert_eq!((output.status.code(), said.matches(" created").count()), (Some(0), 5), "{said}{warnings}");
    for loss in [
        "(Secret owned): ConfigMap absent is not in this cluster",
        "(Pod once-x) is left out: it comes from Job once",
        "(Job once): a new copy runs from the start",
        "in place of 172.20.0.9",
        "(Service kubernetes) is left out",
        "its data stays in the volume \"pvc-f\"",
    ] {
        assert!(warnings.contains(loss), "expected {loss:?} in:\n{warnings}");
    }
    let get = |name: &str| -> serde_json::Value {
        serde_json::from_str(&cluster.flyball(&format!("get {name} -o json")).succeeds()).unwrap()
    };
    let owners = &get("secret/owned")["metadata"]["ownerReferences"];
    assert_eq!((&owners[0]["uid"], owners.get(1)), (&get("job/once")["metadata"]["uid"], None));
    assert_eq!(get("pv/disk")["spec"]["claimRef"].get("uid"), None);
    assert_eq!(cluster.flyball("apply -f export.yaml").succeeds().matches(" unchanged").count(), 5);

    // An export of this cluster is an edit, which must not undo a later one.
    cluster.apply(&config_map("edited", "a"));
    cluster.write("stale.yaml", &cluster.flyball("get cm/edited -o yaml").succeeds());
    cluster.apply(&config_map("edited", "b"));
    cluster.flyball("apply -f stale.yaml").fails_with("has been modified");
}
