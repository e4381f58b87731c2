//! Kubernetes on a rig's hosts, with its default settings wherever they work there.

use std::{fs, process::Command};

use anyhow::Result;
use flyball_tests::{
    Run, block_until,
    namespaces::{Daemon, Host},
    rig::{Node, Rig},
};
use serde_json::json;

pub const KUBECONFIG: &str = "kubernetes-kubeconfig";
/// The port is open only to the rig's hosts.
const TOKEN: &str = "benchmark";

/// The kubelet sets these for the whole machine unless it finds them so, and a host may not change them.
const TUNABLES: [(&str, u32); 6] = [
    ("vm/overcommit_memory", 1),
    ("vm/panic_on_oom", 0),
    ("kernel/panic", 10),
    ("kernel/panic_on_oops", 1),
    ("kernel/keys/root_maxkeys", 1_000_000),
    ("kernel/keys/root_maxbytes", 25_000_000),
];

/// Returns the control plane, and the kubelet and kube-proxy, once the node is ready.
pub fn start(rig: &Rig) -> Result<([Daemon; 4], [Daemon; 2])> {
    write_credentials(rig)?;
    let (control, address) = (&rig.control, rig.control.address);
    let succeeds = |arguments: &str| {
        rig.kubectl(arguments)
            .env("KUBECONFIG", KUBECONFIG)
            .output()
            .is_ok_and(|ended| ended.status.success())
    };
    let etcd = spawn(control, "etcd", "--data-dir kubernetes-etcd");
    let flags = format!(
        "--etcd-servers http://127.0.0.1:2379 --bind-address {address} --advertise-address {address}
        --tls-cert-file kubernetes.crt --tls-private-key-file kubernetes.key --token-auth-file kubernetes-tokens
        --authorization-mode Node,RBAC --service-cluster-ip-range 10.96.0.0/16
        --service-account-issuer https://kubernetes.default.svc
        --service-account-key-file kubernetes.crt --service-account-signing-key-file kubernetes.key"
    );
    let apiserver = spawn(control, "kube-apiserver", &flags);
    apiserver.wait_for("Serving securely");
    block_until("kube-apiserver is ready", || succeeds("get --raw /readyz"));
    let client = format!("--kubeconfig {KUBECONFIG} --secure-port 0");
    let scheduler = spawn(control, "kube-scheduler", &client);
    let keys = "--root-ca-file kubernetes.crt --service-account-private-key-file kubernetes.key";
    let manager = spawn(
        control,
        "kube-controller-manager",
        &format!("{client} {keys} --flex-volume-plugin-dir /run/flex"),
    );

    let node = &rig.nodes[0];
    let kubelet = start_kubelet(rig, node)?;
    // With a limit of 0 it leaves the machine's table of connections alone.
    let flags = format!("--kubeconfig {KUBECONFIG} --conntrack-max-per-core 0 --oom-score-adj 0");
    let proxy = spawn(node, "kube-proxy", &flags);
    proxy.wait_for("Caches are synced");
    block_until("the node is ready", || {
        assert!(kubelet.is_running(), "the kubelet has exited");
        succeeds(&format!("wait node/{} --for condition=Ready --timeout 5s", node.name))
    });
    Ok(([etcd, apiserver, scheduler, manager], [kubelet, proxy]))
}

fn write_credentials(rig: &Rig) -> Result<()> {
    let (dir, address) = (rig.dir(), rig.control.address);
    let pair = rcgen::generate_simple_self_signed([address.to_string()])?;
    fs::write(dir.join("kubernetes.crt"), pair.cert.pem())?;
    fs::write(dir.join("kubernetes.key"), pair.signing_key.serialize_pem())?;
    fs::write(dir.join("kubernetes-tokens"), format!("{TOKEN},admin,admin,system:masters\n"))?;
    let cluster =
        json!({"server": format!("https://{address}:6443"), "certificate-authority": "kubernetes.crt"});
    let kubeconfig = json!({
        "apiVersion": "v1",
        "kind": "Config",
        "current-context": "kubernetes",
        "contexts": [{"name": "kubernetes", "context": {"cluster": "kubernetes", "user": "admin"}}],
        "clusters": [{"name": "kubernetes", "cluster": cluster}],
        "users": [{"name": "admin", "user": {"token": TOKEN}}],
    });
    Ok(fs::write(dir.join(KUBECONFIG), kubeconfig.to_string())?)
}

fn start_kubelet(rig: &Rig, node: &Node) -> Result<Daemon> {
    for (setting, value) in TUNABLES {
        node.sh(&format!(
            "file=$(mktemp -p /run); echo {value} >$file; mount --bind $file /proc/sys/{setting}"
        ))
        .succeeds();
    }
    let cgroup = format!("{}/kubelet", rig.network.cgroup());
    let make_cgroup =
        format!("for top in $(findmnt -nl -t cgroup,cgroup2 -o TARGET); do mkdir -p $top{cgroup}; done");
    node.sh(&make_cgroup).succeeds();
    let config = json!({
        "apiVersion": "kubelet.config.k8s.io/v1beta1",
        "kind": "KubeletConfiguration",
        "containerRuntimeEndpoint": format!("unix://{}", Node::CRI_SOCKET),
        "cgroupRoot": cgroup,
        "clusterDNS": ["10.96.0.10"],
        "volumePluginDir": "/run/flex",
        "failSwapOn": false,
        "oomScoreAdj": 0,
        "evictionHard": {"memory.available": "100Mi"},
        "imageGCHighThresholdPercent": 100,
    });
    fs::write(rig.dir().join("kubelet.json"), config.to_string())?;
    let flags = format!("--config kubelet.json --kubeconfig {KUBECONFIG} --node-ip {}", node.address);
    Ok(spawn(node, "kubelet", &format!("{flags} --root-dir {}/kubelet", rig.dir().display())))
}

fn spawn(host: &Host, program: &str, flags: &str) -> Daemon {
    host.spawn(program, Command::new(program).args(flags.split_whitespace()))
}
