# The roles that people and add-ons are given, and what everybody may do.
kind: ClusterRole
metadata: {name: cluster-admin}
rules:
  - {verbs: ["*"], apiGroups: ["*"], resources: ["*"]}
  - {verbs: ["*"], nonResourceURLs: ["*"]}
---
kind: ClusterRoleBinding
metadata: {name: cluster-admin}
roleRef: {kind: ClusterRole, name: cluster-admin}
subjects: [{kind: Group, name: "system:masters"}]
---
kind: ClusterRole
metadata: {name: admin}
aggregationRule:
  clusterRoleSelectors: [{matchLabels: {rbac.authorization.k8s.io/aggregate-to-admin: "true"}}]
---
kind: ClusterRole
metadata: {name: edit, labels: {rbac.authorization.k8s.io/aggregate-to-admin: "true"}}
aggregationRule:
  clusterRoleSelectors: [{matchLabels: {rbac.authorization.k8s.io/aggregate-to-edit: "true"}}]
---
kind: ClusterRole
metadata: {name: view, labels: {rbac.authorization.k8s.io/aggregate-to-edit: "true"}}
aggregationRule:
  clusterRoleSelectors: [{matchLabels: {rbac.authorization.k8s.io/aggregate-to-view: "true"}}]
---
kind: ClusterRole
metadata: {name: "system:aggregate-to-admin", labels: {rbac.authorization.k8s.io/aggregate-to-admin: "true"}}
rules:
  - {verbs: [create], apiGroups: [authorization.k8s.io], resources: [localsubjectaccessreviews]}
  - verbs: [get, list, watch, create, update, patch, delete, deletecollection]
    apiGroups: [rbac.authorization.k8s.io]
    resources: [roles, rolebindings]
---
kind: ClusterRole
metadata: {name: "system:aggregate-to-edit", labels: {rbac.authorization.k8s.io/aggregate-to-edit: "true"}}
rules:
  - verbs: &write [create, update, patch, delete, deletecollection]
    apiGroups: [""]
    resources: [configmaps, events, persistentvolumeclaims, pods, replicationcontrollers,
      replicationcontrollers/scale, serviceaccounts, services]
  - verbs: &all [get, list, watch, create, update, patch, delete, deletecollection]
    apiGroups: [""]
    resources: [secrets, pods/attach, pods/exec, pods/portforward, pods/proxy, services/proxy]
  - {verbs: [create], apiGroups: [""], resources: [pods/eviction, serviceaccounts/token]}
  - {verbs: [impersonate], apiGroups: [""], resources: [serviceaccounts]}
  - verbs: *write
    apiGroups: [apps, extensions]
    resources: [daemonsets, deployments, deployments/rollback, deployments/scale, replicasets, replicasets/scale,
      statefulsets, statefulsets/scale]
  - {verbs: *write, apiGroups: [autoscaling], resources: [horizontalpodautoscalers]}
  - {verbs: *write, apiGroups: [batch], resources: [cronjobs, jobs]}
  - {verbs: *write, apiGroups: [policy], resources: [poddisruptionbudgets]}
  - {verbs: *write, apiGroups: [networking.k8s.io, extensions], resources: [ingresses, networkpolicies]}
  - {verbs: *all, apiGroups: [coordination.k8s.io], resources: [leases]}
---
kind: ClusterRole
metadata: {name: "system:aggregate-to-view", labels: {rbac.authorization.k8s.io/aggregate-to-view: "true"}}
rules:
  - verbs: &read [get, list, watch]
    apiGroups: [""]
    resources: [bindings, configmaps, endpoints, events, limitranges, namespaces, namespaces/status,
      persistentvolumeclaims, persistentvolumeclaims/status, pods, pods/log, pods/status, replicationcontrollers,
      replicationcontrollers/scale, replicationcontrollers/status, resourcequotas, resourcequotas/status,
      serviceaccounts, services, services/status]
  - verbs: *read
    apiGroups: [apps, extensions]
    resources: [controllerrevisions, daemonsets, daemonsets/status, deployments, deployments/scale,
      deployments/status, replicasets, replicasets/scale, replicasets/status, statefulsets, statefulsets/scale,
      statefulsets/status]
  - {verbs: *read, apiGroups: [autoscaling], resources: [horizontalpodautoscalers, horizontalpodautoscalers/status]}
  - {verbs: *read, apiGroups: [batch], resources: [cronjobs, cronjobs/status, jobs, jobs/status]}
  - {verbs: *read, apiGroups: [discovery.k8s.io], resources: [endpointslices]}
  - {verbs: *read, apiGroups: [metrics.k8s.io], resources: [nodes, pods]}
  - {verbs: *read, apiGroups: [networking.k8s.io, extensions], resources: [ingresses, ingresses/status, networkpolicies]}
  - {verbs: *read, apiGroups: [policy], resources: [poddisruptionbudgets, poddisruptionbudgets/status]}
---
kind: ClusterRole
metadata: {name: "system:auth-delegator"}
rules:
  - {verbs: [create], apiGroups: [authentication.k8s.io], resources: [tokenreviews]}
  - {verbs: [create], apiGroups: [authorization.k8s.io], resources: [subjectaccessreviews]}
---
kind: Role
metadata: {namespace: kube-system, name: extension-apiserver-authentication-reader}
rules:
  - {verbs: [get, list, watch], apiGroups: [""], resources: [configmaps], resourceNames: [extension-apiserver-authentication]}
---
kind: ClusterRole
metadata: {name: "system:persistent-volume-provisioner"}
rules:
  - {verbs: [get, list, watch, create, delete], apiGroups: [""], resources: [persistentvolumes]}
  - {verbs: [get, list, watch, update], apiGroups: [""], resources: [persistentvolumeclaims]}
  - {verbs: [get, list, watch], apiGroups: [storage.k8s.io], resources: [storageclasses]}
  - {verbs: [watch, create, update, patch], apiGroups: ["", events.k8s.io], resources: [events]}
---
kind: ClusterRole
metadata: {name: "system:basic-user"}
rules:
  - {verbs: [create], apiGroups: [authentication.k8s.io], resources: [selfsubjectreviews]}
  - {verbs: [create], apiGroups: [authorization.k8s.io], resources: [selfsubjectaccessreviews, selfsubjectrulesreviews]}
---
kind: ClusterRoleBinding
metadata: {name: "system:basic-user"}
roleRef: {kind: ClusterRole, name: "system:basic-user"}
subjects: [{kind: Group, name: "system:authenticated"}]
---
kind: ClusterRole
metadata: {name: "system:discovery"}
rules:
  - verbs: [get]
    nonResourceURLs: [/api, /api/*, /apis, /apis/*, /openapi, /openapi/*, /healthz, /livez, /readyz, /version, /version/]
---
kind: ClusterRoleBinding
metadata: {name: "system:discovery"}
roleRef: {kind: ClusterRole, name: "system:discovery"}
subjects: [{kind: Group, name: "system:authenticated"}]
---
kind: ClusterRole
metadata: {name: "system:service-account-issuer-discovery"}
rules:
  - verbs: [get]
    nonResourceURLs: [/.well-known/openid-configuration, /.well-known/openid-configuration/, /openid/v1/jwks, /openid/v1/jwks/]
---
kind: ClusterRoleBinding
metadata: {name: "system:service-account-issuer-discovery"}
roleRef: {kind: ClusterRole, name: "system:service-account-issuer-discovery"}
subjects: [{kind: Group, name: "system:serviceaccounts"}]
---
kind: ClusterRole
metadata: {name: "system:certificates.k8s.io:kube-apiserver-client-approver"}
rules:
  - {verbs: [approve], apiGroups: [certificates.k8s.io], resources: [signers], resourceNames: [kubernetes.io/kube-apiserver-client]}
