//! Workloads that restart when their configuration changes and roll back when they fail, and a user who
//! gives them cause for both.

use std::time::Duration;

use fastrand::Rng;
use flyball_api::rollouts::{AUTO_ROLLBACK, LAST_AVAILABLE, RESTART_ON_CONFIG_CHANGE};
use serde_json::{Value, json};

use super::{NAMESPACE, delete_somehow, manifest, one_of};
use crate::{
    Edit, Object, Propagation, State, Workload,
    state::{CONFIG_MAPS, ROLLING, SECRETS, text},
};

const DEADLINE_SECONDS: u8 = 40;
const WORKS: &str = "app";
const CRASHES: &str = "crashes";
const NEVER_READY: &str = "never-ready";

/// One workload, with a ConfigMap and a Secret of the same name.
#[derive(Clone, Copy)]
pub enum AutoRollout {
    Deployment,
    StatefulSet,
    DaemonSet,
}

impl Workload for AutoRollout {
    fn begin(&self, random: &mut Rng) -> Vec<Edit> {
        vec![Edit::create(self.source("ConfigMap", data(random, false))), Edit::create(self.manifest(random))]
    }

    fn edit(&self, random: &mut Rng, state: &State) -> Vec<Edit> {
        let Some(app) = self.find(self.resource(), state) else {
            return vec![Edit::create(self.manifest(random))];
        };
        match random.u8(..16) {
            0..5 => {
                let program = one_of(random, [WORKS, CRASHES, CRASHES, NEVER_READY]);
                vec![Edit::patch(app, json!({"spec": {"template": self.template(program, random.u8(..2))}}))]
            }
            5..7 => vec![Edit::replace(app, self.as_exported(app))],
            7 => vec![delete_somehow(random, app)],
            _ => self.edit_source(random, state),
        }
    }

    /// A rollout takes a while to succeed or fail, and faults should also hit what happens then.
    fn extra_pause(&self, random: &mut Rng) -> Duration {
        Duration::from_millis(if random.u8(..3) == 0 { random.u64(..25_000) } else { 0 })
    }

    /// A bad template stays if there is one to go back to: the goals then call for the rollback.
    fn finish(&self, state: &State) -> Vec<Edit> {
        let poisoned = self.find(CONFIG_MAPS, state).filter(|config| is_poisoned(config));
        let fix_config =
            poisoned.map(|config| Edit::patch(config, json!({"data": {"poison": null, "value": "last"}})));
        let app = self.find(self.resource(), state);
        let without_good_template = app.filter(|app| app.meta.annotation(LAST_AVAILABLE).is_none());
        let fix_template = without_good_template
            .map(|app| Edit::patch(app, json!({"spec": {"template": self.template(WORKS, 0)}})));
        fix_config.into_iter().chain(fix_template).collect()
    }
}

/// Whether a pod's containers fail whenever they start.
///
/// Faults can keep such a pod looking ready for any length of time. If its template is recorded as
/// available for that, it is taken to work after all, or the cluster could never settle.
pub fn always_crashes(pod: &Object, state: &State) -> bool {
    let Some(name) = pod.meta.label("tended") else { return false };
    let image = &pod["spec"]["containers"][0]["image"];
    let is_recorded = |app: &Object| {
        app["spec"]["template"]["spec"]["containers"][0]["image"] == *image
            && app.meta.annotation(LAST_AVAILABLE) == app.template_id().as_deref()
    };
    let mut apps = ROLLING.into_iter().filter_map(|it| state.get(it, NAMESPACE, name));
    (text(image).starts_with(CRASHES) && apps.any(|app| !is_recorded(app)))
        || state.get(CONFIG_MAPS, NAMESPACE, name).is_some_and(is_poisoned)
}

impl AutoRollout {
    fn kind(self) -> &'static str {
        ["Deployment", "StatefulSet", "DaemonSet"][self as usize]
    }

    fn resource(self) -> &'static str {
        ROLLING[self as usize]
    }

    fn name(self) -> &'static str {
        ["front", "ledger", "sensor"][self as usize]
    }

    fn find<'a>(self, resource: &str, state: &'a State) -> Option<&'a Object> {
        state.get(resource, NAMESPACE, self.name())
    }

    fn edit_source(self, random: &mut Rng, state: &State) -> Vec<Edit> {
        let (resource, kind) = one_of(random, [(CONFIG_MAPS, "ConfigMap"), (SECRETS, "Secret")]);
        let is_poison = resource == CONFIG_MAPS && random.u8(..4) == 0;
        let data = data(random, is_poison);
        let Some(source) = self.find(resource, state) else {
            return vec![Edit::create(self.source(kind, data))];
        };
        let delete = Edit::delete(source, Propagation::Background);
        match random.u8(..8) {
            0 => vec![Edit::patch(
                source,
                json!({"metadata": {"labels": {"touched": random.u8(..).to_string()}}}),
            )],
            1 => vec![delete, Edit::create(self.source(kind, source["data"].clone()))],
            2 => vec![delete],
            _ => vec![Edit::replace(source, self.source(kind, data))],
        }
    }

    fn source(self, kind: &str, data: Value) -> Value {
        json!({"apiVersion": "v1", "kind": kind, "metadata": {"namespace": NAMESPACE, "name": self.name()}, "data": data})
    }

    fn manifest(self, random: &mut Rng) -> Value {
        let replicas = random.u8(1..=2);
        let rolling = |surge: u8| json!({"rollingUpdate": {"maxSurge": surge, "maxUnavailable": 1 - surge}});
        let mut spec = match self {
            Self::Deployment => json!({
                "replicas": replicas,
                "strategy": one_of(random, [rolling(0), rolling(1), json!({"type": "Recreate"})]),
                "progressDeadlineSeconds": DEADLINE_SECONDS,
            }),
            Self::StatefulSet => {
                json!({"replicas": replicas, "podManagementPolicy": one_of(random, ["OrderedReady", "Parallel"])})
            }
            Self::DaemonSet => json!({"updateStrategy": rolling(random.u8(..2))}),
        };
        spec["selector"] = json!({"matchLabels": {"tended": self.name()}});
        (spec["template"], spec["revisionHistoryLimit"]) = (self.template(WORKS, 0), json!(random.u8(..2)));
        self.with_spec(spec)
    }

    /// The manifest that its user would have: it knows nothing of what the cluster has added.
    fn as_exported(self, app: &Object) -> Value {
        let mut spec = app["spec"].clone();
        spec["template"]["metadata"]["annotations"] = Value::Null;
        self.with_spec(spec)
    }

    fn with_spec(self, spec: Value) -> Value {
        let mut app = manifest("apps/v1", self.kind(), self.name(), spec);
        app["metadata"]["annotations"] = json!({
            RESTART_ON_CONFIG_CHANGE: "true",
            AUTO_ROLLBACK: "true",
            "flyball/progress-deadline-seconds": DEADLINE_SECONDS.to_string(),
        });
        app
    }

    fn template(self, program: &str, version: u8) -> Value {
        let source = json!({"name": self.name(), "optional": true});
        let from = json!([{"configMapRef": source}, {"secretRef": source}]);
        // A quota wants the request stated, and at zero the pod has room whatever else runs.
        let resources = json!({"requests": {"cpu": "0"}});
        json!({"metadata": {"labels": {"tended": self.name()}}, "spec": {
            "containers": [{"name": "main", "image": format!("{program}:{version}"), "envFrom": from, "resources": resources}],
            "readinessGates": (program == NEVER_READY).then(|| json!([{"conditionType": "Never"}])),
            "automountServiceAccountToken": false,
        }})
    }
}

/// New each time, and as good in a Secret as in a ConfigMap.
fn data(random: &mut Rng, is_poison: bool) -> Value {
    let mut data = json!({"value": format!("{:016x}", random.u64(..))});
    if is_poison {
        data["poison"] = json!("yes");
    }
    data
}

fn is_poisoned(config: &Object) -> bool {
    !config["data"]["poison"].is_null()
}
