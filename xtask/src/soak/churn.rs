//! The work of a soak, done through the command line as a user would.

use std::{
    path::Path,
    thread,
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};
use serde_json::{Value, json};
use xshell::{Cmd, Shell, cmd};

/// How many rounds after its creation a set is rolled out, and how many until it is deleted.
const ROLLED_AFTER: u32 = 2;
const DELETED_AFTER: u32 = 4;
const TIMEOUT: Duration = Duration::from_secs(120);

pub struct Churn<'a> {
    shell: &'a Shell,
    program: &'a Path,
    pub dir: &'a Path,
    pub rounds: u32,
}

impl<'a> Churn<'a> {
    pub fn new(shell: &'a Shell, program: &'a Path, dir: &'a Path) -> Self {
        Self { shell, program, dir, rounds: 0 }
    }

    pub fn round(&mut self) -> Result<()> {
        let mut items = Set(self.rounds).objects();
        items.extend(self.rounds.checked_sub(ROLLED_AFTER).map(|older| Set(older).deployment("second")));
        self.send("apply", items)?;
        if let Some(oldest) = self.rounds.checked_sub(DELETED_AFTER).map(Set) {
            self.wait_until_done(&oldest)?;
            self.send("delete", oldest.objects())?;
        }
        self.rounds += 1;
        Ok(())
    }

    /// A cluster that had stopped working would look flat too.
    fn wait_until_done(&self, set: &Set) -> Result<()> {
        let (began, name, namespace) = (Instant::now(), set.name(), set.namespace());
        let status = |kind| -> Result<Value> {
            let json = self.flyball(&["get", kind, &name, "-n", &namespace, "-o", "json"]).read()?;
            Ok(serde_json::from_str::<Value>(&json)?["status"].take())
        };
        loop {
            let (deployment, job) = (status("deployment")?, status("job")?);
            let counts = ["observedGeneration", "replicas", "updatedReplicas", "availableReplicas"];
            if counts.map(|count| deployment[count].as_u64()) == [2, 1, 1, 1].map(Some)
                && job["succeeded"] == 1
            {
                return Ok(());
            }
            ensure!(began.elapsed() < TIMEOUT, "{name} is stuck. Deployment: {deployment}. Job: {job}");
            thread::sleep(Duration::from_secs(1));
        }
    }

    fn send(&self, verb: &str, items: Vec<Value>) -> Result<()> {
        let list = json!({"apiVersion": "v1", "kind": "List", "items": items});
        Ok(self.flyball(&[verb, "-f", "-"]).stdin(list.to_string()).ignore_stdout().run()?)
    }

    fn flyball(&self, arguments: &[&str]) -> Cmd<'a> {
        let Self { program, dir, .. } = *self;
        cmd!(self.shell, "{program} {arguments...} --dir {dir}").quiet()
    }
}

/// The objects that one round makes. Every other set has a namespace of its own, and the rest leave their
/// Events in the default one.
struct Set(u32);

impl Set {
    fn name(&self) -> String {
        format!("soak-{}", self.0)
    }

    fn has_own_namespace(&self) -> bool {
        self.0 % 2 == 1
    }

    fn namespace(&self) -> String {
        if self.has_own_namespace() { self.name() } else { "default".into() }
    }

    fn objects(&self) -> Vec<Value> {
        let (name, filler) = (self.name(), "x".repeat(2000));
        let mut objects = vec![
            self.object("v1", "ConfigMap", "data", json!({"setting": filler})),
            self.object("v1", "Secret", "stringData", json!({"password": filler})),
            self.object(
                "v1",
                "Service",
                "spec",
                json!({"selector": {"app": name}, "ports": [{"port": 8080}]}),
            ),
            self.deployment("first"),
            self.object(
                "batch/v1",
                "Job",
                "spec",
                json!({"template": {"spec": self.pod(&["true"], "Never")}}),
            ),
        ];
        if self.has_own_namespace() {
            objects.insert(0, json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name}}));
        }
        objects
    }

    fn deployment(&self, version: &str) -> Value {
        let spec = json!({
            "selector": {"matchLabels": {"app": self.name()}},
            "template": {
                "metadata": {"labels": {"app": self.name(), "version": version}},
                "spec": self.pod(&["sleep", "3600"], "Always"),
            },
        });
        self.object("apps/v1", "Deployment", "spec", spec)
    }

    fn pod(&self, command: &[&str], restart_policy: &str) -> Value {
        let settings = json!([{"configMapRef": {"name": self.name()}}, {"secretRef": {"name": self.name()}}]);
        json!({
            "restartPolicy": restart_policy,
            "terminationGracePeriodSeconds": 1,
            "containers": [{"name": "main", "image": "busybox", "command": command, "envFrom": settings}],
        })
    }

    fn object(&self, api_version: &str, kind: &str, field: &str, body: Value) -> Value {
        let metadata = json!({"name": self.name(), "namespace": self.namespace()});
        json!({"apiVersion": api_version, "kind": kind, "metadata": metadata, field: body})
    }
}
