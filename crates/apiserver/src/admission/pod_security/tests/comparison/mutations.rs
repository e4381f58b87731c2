//! Seeded changes to the fields that Pod Security reads, to values on both sides of each check.

use fastrand::Rng;
use flyball_kinds::Edit;
use flyball_kinds::pod_annotations::{APPARMOR_PREFIX, SECCOMP_POD, SECCOMP_PREFIX};
use serde_json::{Value, json};

use super::yaml;
use crate::json::{items, list_mut, text};

/// A path, and a YAML list of values for it.
type Choices = &'static [(&'static str, &'static str)];

const FLAG: &str = "[true, false, null]";
const PROFILE: &str =
    "[{type: Unconfined}, {type: RuntimeDefault}, {type: Localhost, localhostProfile: a}, null]";
const HANDLER: &str = "[{httpGet: {host: 127.0.0.1, port: 1}}, {httpGet: {host: '', port: 1}},
    {tcpSocket: {host: example.com, port: 1}}, {tcpSocket: {port: 1}}]";

const OF_POD_OR_CONTAINER: Choices = &[
    ("securityContext.runAsNonRoot", FLAG),
    ("securityContext.runAsUser", "[0, 1000]"),
    ("securityContext.runAsGroup", "[0, 1000]"),
    ("securityContext.seccompProfile", PROFILE),
    ("securityContext.appArmorProfile", PROFILE),
    (
        "securityContext.seLinuxOptions",
        "[{}, {level: s0}, {user: a}, {role: a}, {type: ''}, {type: spc_t}, {type: container_t},
        {type: container_init_t}, {type: container_kvm_t}, {type: container_engine_t}]",
    ),
    ("securityContext.windowsOptions", "[{hostProcess: false}, {runAsUserName: a}]"),
];

const OF_POD: Choices = &[
    ("hostNetwork", FLAG),
    ("hostPID", FLAG),
    ("hostIPC", FLAG),
    ("hostUsers", FLAG),
    ("shareProcessNamespace", FLAG),
    ("securityContext", "[null, {}, {runAsNonRoot: true, seccompProfile: {type: RuntimeDefault}}]"),
    ("securityContext.fsGroup", "[0, 1000]"),
    ("os", "[{name: linux}]"),
];

const OF_CONTAINER: Choices = &[
    (
        "securityContext",
        "[null, {privileged: true}, {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}]",
    ),
    ("securityContext.privileged", FLAG),
    ("securityContext.allowPrivilegeEscalation", FLAG),
    ("securityContext.procMount", "[Default, null]"),
    ("securityContext.capabilities.drop", "[[], [ALL], [all], [NET_RAW], [KILL, ALL]]"),
    (
        "ports",
        "[[{containerPort: 81}], [{containerPort: 82, hostPort: 0}], [{containerPort: 83, hostPort: 83}]]",
    ),
    ("livenessProbe", HANDLER),
    ("readinessProbe", HANDLER),
    ("startupProbe", HANDLER),
    ("lifecycle.postStart", HANDLER),
    ("lifecycle.preStop", HANDLER),
];

const CAPABILITIES: &str =
    "[ALL, AUDIT_WRITE, BPF, CAP_CHOWN, CHOWN, DAC_OVERRIDE, FOWNER, FSETID, KILL, MKNOD,
    NET_ADMIN, NET_BIND_SERVICE, NET_RAW, SETFCAP, SETGID, SETPCAP, SETUID, SYS_ADMIN, SYS_CHROOT, chown]";

const SYSCTLS: &str =
    "[kernel.msgmax, kernel.shm_rmid_forced, net.core.somaxconn, net.ipv4.ip_local_port_range,
    net.ipv4.ip_local_reserved_ports, net.ipv4.ip_unprivileged_port_start, net.ipv4.ping_group_range,
    net.ipv4.tcp_fin_timeout, net.ipv4.tcp_keepalive_intvl, net.ipv4.tcp_keepalive_probes,
    net.ipv4.tcp_keepalive_time, net.ipv4.tcp_rmem, net.ipv4.tcp_syncookies, net.ipv4.tcp_wmem,
    net/ipv4/tcp_syncookies]";

const VOLUMES: &str = "[{}, {hostPath: {path: /data}}, {emptyDir: {}}, {configMap: {name: a}},
    {secret: {secretName: a}}, {downwardAPI: {}}, {projected: {sources: []}}, {csi: {driver: a}},
    {persistentVolumeClaim: {claimName: a}}, {image: {reference: a}}, {nfs: {server: a, path: /}},
    {gitRepo: {repository: a}}, {flexVolume: {driver: a}}, {gcePersistentDisk: {pdName: a}},
    {ephemeral: {volumeClaimTemplate: {spec: {accessModes: [ReadWriteOnce], resources: {requests: {storage: 1Gi}}}}}}]";

const PROFILE_NAMES: &str = "[unconfined, runtime/default, docker/default, localhost/a, '']";

pub fn mutate(mut pod: Value, random: &mut Rng) -> Value {
    for index in 0..random.usize(1..=4) {
        let spec = pod.ensure("spec");
        match random.u8(..20) {
            0..3 => set_any(spec, OF_POD, random),
            3..5 => set_any(spec, OF_POD_OR_CONTAINER, random),
            5..7 => set_any(container(spec, random), OF_POD_OR_CONTAINER, random),
            7..11 => set_any(container(spec, random), OF_CONTAINER, random),
            11 => set(
                container(spec, random),
                "securityContext.capabilities.add",
                json!([any(CAPABILITIES, random)]),
            ),
            12 | 13 => {
                set(spec, "securityContext.sysctls", json!([{"name": any(SYSCTLS, random), "value": "1"}]))
            }
            14 => list_mut(spec, "volumes")
                .push(any(VOLUMES, random).set("name", format!("added-{index}")).take()),
            15 => {
                let context = container(spec, random)["securityContext"].clone();
                let mut added =
                    json!({"name": format!("added-{index}"), "image": "app", "securityContext": context});
                set_any(&mut added, OF_POD_OR_CONTAINER, random);
                list_mut(spec, if random.bool() { "initContainers" } else { "containers" }).push(added);
            }
            16 | 17 => {
                let name = text(&container(spec, random)["name"]);
                let keys = [
                    SECCOMP_POD.into(),
                    format!("{SECCOMP_PREFIX}{name}"),
                    format!("{APPARMOR_PREFIX}{name}"),
                ];
                pod.ensure("metadata.annotations")
                    .set(&keys[random.usize(..keys.len())], any(PROFILE_NAMES, random));
            }
            18 => {
                spec.set("hostUsers", false);
                set(container(spec, random), "securityContext.procMount", "Unmasked".into());
            }
            _ => make_for_windows(spec, random),
        }
    }
    pod
}

/// Subresources and strategic merge patches, for a pod whose first container is `app`.
pub fn updates(random: &mut Rng) -> [(&'static str, Value); 5] {
    let mut debugger = json!({"name": "debugger", "image": "app"});
    set_any(&mut debugger, OF_POD_OR_CONTAINER, random);
    [
        ("", json!({"metadata": {"labels": {"a": "b"}}, "spec": {"activeDeadlineSeconds": 9}})),
        ("", json!({"metadata": {"annotations": {SECCOMP_POD: "unconfined"}}})),
        ("", json!({"spec": {"containers": [{"name": "app", "image": "other"}]}})),
        ("/ephemeralcontainers", json!({"spec": {"ephemeralContainers": [debugger]}})),
        ("/status", json!({"status": {"message": "a"}})),
    ]
}

/// Takes away the fields that only a Linux pod may have.
fn make_for_windows(spec: &mut Value, random: &mut Rng) {
    spec.each_mut("containers").for_each(|container| _ = container.unset("securityContext"));
    let is_host_process = random.u8(..3) == 0;
    let context = json!({"runAsNonRoot": random.bool(), "windowsOptions": {"hostProcess": is_host_process}});
    spec.set("os", json!({"name": "windows"}))
        .set("securityContext", context)
        .set("hostNetwork", is_host_process);
}

fn container<'a>(spec: &'a mut Value, random: &mut Rng) -> &'a mut Value {
    let containers = list_mut(spec, "containers");
    if containers.is_empty() {
        containers.push(json!({"name": "app", "image": "app"}));
    }
    let index = random.usize(..containers.len());
    &mut containers[index]
}

fn set_any(holder: &mut Value, choices: Choices, random: &mut Rng) {
    let (path, values) = choices[random.usize(..choices.len())];
    set(holder, path, any(values, random));
}

fn set(holder: &mut Value, path: &str, value: Value) {
    match path.rsplit_once('.') {
        Some((parent, name)) => holder.ensure(parent).set(name, value),
        None => holder.set(path, value),
    };
}

fn any(values: &str, random: &mut Rng) -> Value {
    let list = yaml(&format!("{{values: {values}}}"));
    random.choice(items(&list["values"])).unwrap().clone()
}
