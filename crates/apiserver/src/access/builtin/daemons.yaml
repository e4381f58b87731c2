# The least that each of Flyball's daemons needs. They read by gRPC and write with patches.
kind: ClusterRole
metadata: {name: "system:kube-controller-manager"}
rules:
  # Garbage collection and the deletion of namespaces reach every kind, and need to see only metadata.
  - {verbs: [list-metadata, watch-metadata, patch, delete, deletecollection], apiGroups: ["*"], resources: ["*"]}
  - verbs: &read [get, list, watch]
    apiGroups: [""]
    resources: [configmaps, endpoints, limitranges, namespaces, nodes, persistentvolumeclaims, persistentvolumes,
      pods, replicationcontrollers, resourcequotas, serviceaccounts, services]
  - verbs: [create]
    apiGroups: [""]
    resources: [configmaps, endpoints, events, persistentvolumeclaims, persistentvolumes, pods, serviceaccounts]
  - {verbs: [update], apiGroups: [""], resources: [endpoints]}
  - {verbs: *read, apiGroups: [apps], resources: [controllerrevisions, daemonsets, deployments, replicasets, statefulsets]}
  - {verbs: [create], apiGroups: [apps], resources: [controllerrevisions, replicasets]}
  - {verbs: *read, apiGroups: [autoscaling], resources: [horizontalpodautoscalers]}
  - {verbs: [get], apiGroups: ["*"], resources: ["*/scale"]}
  - {verbs: [get, list], apiGroups: [metrics.k8s.io], resources: [pods]}
  - {verbs: [get, list], apiGroups: [custom.metrics.k8s.io, external.metrics.k8s.io], resources: ["*"]}
  - {verbs: *read, apiGroups: [batch], resources: [cronjobs, jobs]}
  - {verbs: [create], apiGroups: [batch], resources: [jobs]}
  - {verbs: *read, apiGroups: [coordination.k8s.io], resources: [leases]}
  - {verbs: [get, list, watch, create, update], apiGroups: [discovery.k8s.io], resources: [endpointslices]}
  - {verbs: *read, apiGroups: [policy], resources: [poddisruptionbudgets]}
  - {verbs: [get, list, watch, create], apiGroups: [storage.k8s.io], resources: [storageclasses, volumeattachments]}
  - {verbs: *read, apiGroups: [storage.k8s.io], resources: [csidrivers]}
---
kind: ClusterRoleBinding
metadata: {name: "system:kube-controller-manager"}
roleRef: {kind: ClusterRole, name: "system:kube-controller-manager"}
subjects: [{kind: User, name: "system:kube-controller-manager"}]
---
kind: Role
metadata: {namespace: kube-system, name: "system::leader-locking-kube-controller-manager"}
rules:
  - {verbs: [get, update], apiGroups: [coordination.k8s.io], resources: [leases], resourceNames: [kube-controller-manager]}
---
kind: RoleBinding
metadata: {namespace: kube-system, name: "system::leader-locking-kube-controller-manager"}
roleRef: {kind: Role, name: "system::leader-locking-kube-controller-manager"}
subjects: [{kind: User, name: "system:kube-controller-manager"}]
---
kind: ClusterRole
metadata: {name: "system:kube-scheduler"}
rules:
  - {verbs: &read [get, list, watch], apiGroups: [""], resources: [namespaces, nodes, persistentvolumeclaims, persistentvolumes, pods]}
  - {verbs: *read, apiGroups: [policy], resources: [poddisruptionbudgets]}
  - {verbs: *read, apiGroups: [storage.k8s.io], resources: [csinodes, storageclasses]}
  - {verbs: [create], apiGroups: [""], resources: [pods/binding]}
  - {verbs: [patch], apiGroups: [""], resources: [persistentvolumeclaims, persistentvolumes, pods/status]}
  - {verbs: [delete], apiGroups: [""], resources: [pods]}
  - {verbs: [create, patch], apiGroups: [""], resources: [events]}
---
kind: ClusterRoleBinding
metadata: {name: "system:kube-scheduler"}
roleRef: {kind: ClusterRole, name: "system:kube-scheduler"}
subjects: [{kind: User, name: "system:kube-scheduler"}]
---
kind: Role
metadata: {namespace: kube-system, name: "system::leader-locking-kube-scheduler"}
rules:
  - {verbs: [get, update], apiGroups: [coordination.k8s.io], resources: [leases], resourceNames: [kube-scheduler]}
---
kind: RoleBinding
metadata: {namespace: kube-system, name: "system::leader-locking-kube-scheduler"}
roleRef: {kind: Role, name: "system::leader-locking-kube-scheduler"}
subjects: [{kind: User, name: "system:kube-scheduler"}]
---
# What every node may do alike. What each may do about itself and its pods is decided in code.
kind: ClusterRole
metadata: {name: "flyball:nodes"}
rules:
  - {verbs: [get], apiGroups: [node.k8s.io], resources: [runtimeclasses]}
  - {verbs: [get, list, watch], apiGroups: [""], resources: [services]}
  - {verbs: [get, list, watch], apiGroups: [discovery.k8s.io], resources: [endpointslices]}
  - {verbs: [get], apiGroups: [storage.k8s.io], resources: [csidrivers]}
  # For the routes to the other nodes' pods.
  - {verbs: [watch], apiGroups: [""], resources: [nodes]}
  - {verbs: [create, patch], apiGroups: [""], resources: [events]}
---
kind: ClusterRoleBinding
metadata: {name: "flyball:nodes"}
roleRef: {kind: ClusterRole, name: "flyball:nodes"}
subjects: [{kind: Group, name: "system:nodes"}]
---
# One agent that plays many nodes. It runs nothing, so it reads nothing that pods use.
kind: ClusterRole
metadata: {name: "flyball:simulated-nodes"}
rules:
  - {verbs: [get, list, watch, create, patch, delete, attend], apiGroups: [""], resources: [nodes]}
  - {verbs: [get, list, watch, delete], apiGroups: [""], resources: [pods]}
  - {verbs: [patch], apiGroups: [""], resources: [nodes/status, pods/status]}
  - {verbs: [create, patch], apiGroups: [""], resources: [events]}
  # Its revision tells a restore from a Node's deletion.
  - {verbs: [get], apiGroups: [""], resources: [services], resourceNames: [kubernetes]}
---
kind: ClusterRoleBinding
metadata: {name: "flyball:simulated-nodes"}
roleRef: {kind: ClusterRole, name: "flyball:simulated-nodes"}
subjects: [{kind: User, name: "flyball:simulated-nodes"}]
---
kind: Role
metadata: {namespace: kube-node-lease, name: "flyball:simulated-nodes"}
rules:
  - {verbs: [create, patch], apiGroups: [coordination.k8s.io], resources: [leases]}
---
kind: RoleBinding
metadata: {namespace: kube-node-lease, name: "flyball:simulated-nodes"}
roleRef: {kind: Role, name: "flyball:simulated-nodes"}
subjects: [{kind: User, name: "flyball:simulated-nodes"}]
