use crate::Part;
use crate::testing::{assert_invalid_fields, invalid_fields, patched, row, stored, update, warnings, yaml};

const CLAIM: &str = "{apiVersion: v1, kind: PersistentVolumeClaim, spec: {accessModes: [ReadWriteOnce], resources: {requests: {storage: 2Gi}}}}";
const VOLUME: &str = "{apiVersion: v1, kind: PersistentVolume, spec: {accessModes: [ReadWriteMany, ReadWriteOnce], capacity: {storage: 1Gi}, hostPath: {path: /a}}}";

#[test]
fn claims() {
    assert_invalid_fields(
        CLAIM,
        &[
            ("spec: {accessModes: [ReadWriteOncePod, ReadOnlyMany]}", "spec.accessModes"),
            ("spec: {resources: {requests: {storage: '0'}}}", "spec.resources.requests[storage]"),
            ("spec: {dataSourceRef: {kind: Other, name: a}}", "spec.dataSource.kind spec.dataSourceRef.kind"),
        ],
        &[
            ("spec: {volumeName: a, storageClassName: b}", ""),
            ("spec: {resources: {requests: {storage: 3Gi}}}", "spec"),
        ],
    );
}

#[test]
fn a_bound_claim_may_grow_but_not_shrink_below_its_capacity() {
    let bound = patched(
        &stored(CLAIM),
        "{spec: {volumeName: a}, status: {phase: Bound, capacity: {storage: 1Gi}, accessModes: [ReadWriteOnce]}}",
    );
    assert_eq!(row(&bound), "one | Bound | a | 1Gi | RWO |  | <unset> | 60m | Filesystem");
    for (size, fields) in [("3Gi", ""), ("1536Mi", ""), ("1Gi", "spec.resources.requests[storage]")] {
        let patch = format!("spec: {{resources: {{requests: {{storage: {size}}}}}}}");
        assert_eq!(invalid_fields(update(&bound, &patch, Part::Object)), fields);
    }
}

#[test]
fn volumes() {
    assert_eq!(
        row(&stored(VOLUME)),
        "one | 1Gi | RWO,RWX | Retain | Pending |  |  | <unset> |  | 60m | Filesystem"
    );
    assert_invalid_fields(
        VOLUME,
        &[
            ("spec: {hostPath: null}", "spec"),
            ("spec: {hostPath: null, local: {path: /a}}", "spec.nodeAffinity"),
            ("spec: {capacity: {cpu: '1'}}", "spec.capacity"),
        ],
        &[
            ("spec: {hostPath: {path: /b}}", "spec.persistentvolumesource"),
            ("spec: {capacity: {storage: 2Gi}}", ""),
        ],
    );
    let changed = |patch| {
        update(&stored(VOLUME), patch, Part::Status).unwrap()["status"]["lastPhaseTransitionTime"].clone()
    };
    assert_eq!(changed("status: {lastPhaseTransitionTime: null}"), "2025-01-01T00:00:00Z");
}

#[test]
fn storage_classes() {
    let class = "{apiVersion: storage.k8s.io/v1, kind: StorageClass, provisioner: a.io/b,
        metadata: {annotations: {storageclass.kubernetes.io/is-default-class: 'true'}}}";
    assert_eq!(row(&stored(class)), "one (default) | a.io/b | Delete | Immediate | false | 60m");
    assert_invalid_fields(
        class,
        &[("reclaimPolicy: Recycle", "reclaimPolicy")],
        &[("parameters: {a: b}", "parameters"), ("allowVolumeExpansion: true", "")],
    );
}

#[test]
fn the_kinds_of_csi() {
    let of = |kind: &str, fields: &str| format!("{{apiVersion: storage.k8s.io/v1, kind: {kind}, {fields}}}");
    assert_eq!(
        row(&stored(&of("CSIDriver", "spec: {}"))),
        "one | true | false | false | <unset> | false | Persistent | 60m"
    );
    assert_invalid_fields(
        &of("CSINode", "spec: {drivers: [{name: a, nodeID: b}]}"),
        &[("spec: {drivers: [{name: a}]}", "spec.drivers[0].nodeID")],
        &[("spec: {drivers: [{name: a, nodeID: c}]}", "spec.drivers[0]"), ("spec: {drivers: []}", "")],
    );
    assert_invalid_fields(
        &of("VolumeAttachment", "spec: {attacher: a, nodeName: b, source: {persistentVolumeName: c}}"),
        &[("spec: {source: null}", "spec.source")],
        &[("spec: {nodeName: c}", "spec")],
    );
}

#[test]
fn what_nothing_acts_on_is_warned_of() {
    for object in [
        patched(&yaml(VOLUME), "spec: {hostPath: null, nfs: {server: a, path: /b}}"),
        patched(&yaml(VOLUME), "spec: {persistentVolumeReclaimPolicy: Recycle}"),
        yaml("{apiVersion: storage.k8s.io/v1, kind: StorageClass, provisioner: kubernetes.io/gce-pd}"),
        yaml("{apiVersion: storage.k8s.io/v1, kind: CSIStorageCapacity, storageClassName: a}"),
        yaml(
            "{apiVersion: storage.k8s.io/v1, kind: VolumeAttributesClass, driverName: a, parameters: {a: b}}",
        ),
    ] {
        assert!(warnings(&object).concat().contains("Flyball"), "{object}");
    }
    assert!(warnings(&yaml(VOLUME)).is_empty());
}
