//! The real OpenTofu and Ansible.

use std::{env, fs, process::Command};

use flyball_tests::{Cluster, Run};

use crate::hello;

const WIDGETS: &str = "
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata: {name: widgets.example.com}
spec:
  group: example.com
  scope: Namespaced
  names: {plural: widgets, kind: Widget}
  versions:
    - name: v1
      served: true
      storage: true
      schema:
        openAPIV3Schema:
          type: object
          properties:
            spec: {type: object, properties: {size: {type: integer}}}
";

const MANIFESTS: &str = r#"
terraform {
  required_providers {
    kubernetes = { source = "registry.terraform.io/hashicorp/kubernetes" }
  }
}
variable "size" { type = number }
resource "kubernetes_manifest" "settings" {
  manifest = {
    apiVersion = "v1"
    kind       = "ConfigMap"
    metadata   = { name = "settings", namespace = "default" }
    data       = { size = tostring(var.size) }
  }
}
resource "kubernetes_manifest" "widget" {
  manifest = {
    apiVersion = "example.com/v1"
    kind       = "Widget"
    metadata   = { name = "one", namespace = "default" }
    spec       = { size = var.size }
  }
}
"#;

const PLAYBOOK: &str = "
- hosts: localhost
  gather_facts: false
  vars: {ansible_python_interpreter: '{{ ansible_playbook_python }}'}
  tasks:
    - kubernetes.core.k8s_scale:
        {api_version: apps/v1, kind: Deployment, namespace: default, name: hello, replicas: 3, wait_timeout: 120}
";

fn tool(cluster: &Cluster, line: &str) -> Command {
    let (mut words, kubeconfig) = (line.split(' '), cluster.dir().join("kubeconfig"));
    let mut command = Command::new(words.next().unwrap());
    command
        .args(words)
        .current_dir(cluster.scratch())
        .env("HOME", cluster.scratch())
        .env("LC_ALL", "C.UTF-8");
    command.env("KUBE_CONFIG_PATH", &kubeconfig).env("K8S_AUTH_KUBECONFIG", kubeconfig);
    command
}

#[test]
#[ignore = "needs OpenTofu: cargo xtask e2e provisioners"]
fn opentofu_applies_changes_and_destroys_a_built_in_and_a_custom_kind() {
    let cluster = Cluster::up("--runtime simulated");
    cluster.apply(WIDGETS);
    cluster.write("main.tf", MANIFESTS);
    // conda-forge's provider lies beside the folder of the program.
    let path = env::var_os("PATH").unwrap();
    let tofu = env::split_paths(&path).find_map(|folder| fs::canonicalize(folder.join("tofu")).ok()).unwrap();
    tool(&cluster, "tofu init -plugin-dir").arg(tofu.ancestors().nth(2).unwrap().join("plugins")).succeeds();

    for size in [1, 2] {
        tool(&cluster, &format!("tofu apply -auto-approve -var size={size}")).succeeds();
        let sizes =
            "get configmap/settings widget/one -o jsonpath={.items[0].data.size},{.items[1].spec.size}";
        assert_eq!(cluster.kubectl(sizes).succeeds(), format!("{size},{size}"));
    }
    tool(&cluster, "tofu plan -detailed-exitcode -var size=2").succeeds();
    tool(&cluster, "tofu destroy -auto-approve -var size=2").succeeds();
    assert_eq!(cluster.kubectl("get configmap/settings widget/one --ignore-not-found").succeeds(), "");
}

#[test]
#[ignore = "needs Ansible: cargo xtask e2e provisioners"]
fn ansible_scales_a_deployment() {
    let cluster = Cluster::up("--runtime simulated");
    cluster.apply(&hello(1));
    cluster.write("scale.yaml", PLAYBOOK);
    assert!(tool(&cluster, "ansible-playbook scale.yaml").succeeds().contains("changed=1"));
    assert_eq!(cluster.kubectl("get deployment hello -o jsonpath={.status.readyReplicas}").succeeds(), "3");
    assert!(tool(&cluster, "ansible-playbook scale.yaml").succeeds().contains("changed=0"));
}
