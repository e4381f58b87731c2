//! Automatic restarts and rollbacks: a restart for each change of configuration and for nothing else, and a
//! rollback only from a template that has failed to one that was available.

use std::collections::{BTreeMap, BTreeSet};

use flyball_api::{
    Uid,
    rollouts::{AUTO_ROLLBACK, LAST_AVAILABLE, RESTART_ON_CONFIG_CHANGE, RESTARTED},
};
use jiff::Timestamp;
use serde_json::Value;

use crate::{
    Commit, Object, State, Verdict,
    state::{CONFIG_MAPS, DAEMON_SETS, DEPLOYMENTS, PODS, SECRETS, items, number, text},
};

/// For each workload that restarts, what has happened to the sources in its first container's `envFrom`.
#[derive(Clone, Default)]
pub struct Restarts(BTreeMap<Uid, Sources>);

#[derive(Clone, Default)]
struct Sources {
    /// The last data that each has had.
    data: BTreeMap<String, Value>,
    changed_since_restart: BTreeSet<String>,
    changes: usize,
    restarts: BTreeSet<String>,
}

impl Restarts {
    /// Changes may share a restart. They are counted, because one that the server has not seen yet may
    /// come just before a restart and get another.
    pub fn none_is_doubled(&mut self, commit: &Commit, state: &State) -> Verdict {
        self.follow(state);
        for (old, app) in commit.changes.iter().filter_map(|it| it.old.as_deref().zip(it.new.as_deref())) {
            let Some(Sources { changes, restarts, .. }) = self.0.get(&app.meta.uid) else { continue };
            require!(
                restarts.len() <= *changes,
                "{app} has had {} restarts for {changes} changes",
                restarts.len()
            );
            let is_kept = restart_of(old).is_empty() || !restart_of(app).is_empty();
            require!(is_kept || commit.lease().is_some(), "an edit of {app} has dropped its last restart");
        }
        Ok(())
    }

    pub fn none_is_owed(&mut self, _: &Commit, state: &State) -> Verdict {
        self.follow(state);
        for app in state.asking_for(RESTART_ON_CONFIG_CHANGE) {
            let is_owed =
                |source: &&Object| self.0[&app.meta.uid].changed_since_restart.contains(&source.to_string());
            if let Some(source) = sources_of(app, state).find(is_owed) {
                return Err(format!("{app} has not restarted for {source}"));
            }
        }
        Ok(())
    }

    fn follow(&mut self, state: &State) {
        for app in state.asking_for(RESTART_ON_CONFIG_CHANGE) {
            let is_new = !self.0.contains_key(&app.meta.uid);
            let known = self.0.entry(app.meta.uid.clone()).or_default();
            for source in sources_of(app, state) {
                let before = known.data.insert(source.to_string(), source["data"].clone());
                if !is_new && before.as_ref() != Some(&source["data"]) {
                    known.changes += 1;
                    known.changed_since_restart.insert(source.to_string());
                }
            }
            if !restart_of(app).is_empty() && known.restarts.insert(restart_of(app).into()) {
                known.changed_since_restart.clear();
            }
        }
    }
}

fn sources_of<'a>(app: &'a Object, state: &'a State) -> impl Iterator<Item = &'a Object> {
    items(&template(app)["spec"]["containers"][0]["envFrom"]).iter().filter_map(move |from| {
        let named =
            |resource, field: &str| state.get(resource, &app.meta.namespace, text(&from[field]["name"]));
        named(CONFIG_MAPS, "configMapRef").or_else(|| named(SECRETS, "secretRef"))
    })
}

#[derive(Clone, Default)]
pub struct Rollbacks(BTreeMap<Uid, TemplateHistory>);

#[derive(Clone, Default)]
struct TemplateHistory {
    /// The template that was last recorded as available.
    good: Value,
    /// Of the present template.
    since: Timestamp,
    has_failed: bool,
    restarts: BTreeSet<String>,
}

impl Rollbacks {
    pub fn check(&mut self, commit: &Commit, state: &State) -> Verdict {
        for change in &commit.changes {
            let Some(app) = change.new.as_deref().filter(|it| it.asks_for(AUTO_ROLLBACK)) else { continue };
            let history = self.0.entry(app.meta.uid.clone()).or_default();
            let is_restart = history.restarts.insert(restart_of(app).into());
            if let Some(old) = change.old.as_deref() {
                history.check_commit(old, app, is_restart, commit)?;
            }
            if change.alters(template) {
                (history.since, history.has_failed) = (commit.time, false);
            }
        }
        for app in state.asking_for(AUTO_ROLLBACK) {
            let mut pods = state.beside(PODS, app).filter(|pod| is_made_from(pod, template(app)));
            self.0.entry(app.meta.uid.clone()).or_default().has_failed |= pods.any(is_crash_looping);
        }
        Ok(())
    }
}

impl TemplateHistory {
    fn check_commit(&mut self, old: &Object, app: &Object, is_restart: bool, commit: &Commit) -> Verdict {
        if old.meta.annotation(LAST_AVAILABLE) != app.meta.annotation(LAST_AVAILABLE) {
            require!(is_fully_available(old), "{app} has recorded a template that is not fully available");
            self.good = template(old).clone();
        }
        // The server may add a restart to any write.
        let is_same = |other: &Value| {
            if is_restart { template(app)["spec"] == other["spec"] } else { template(app) == other }
        };
        if is_same(template(old)) {
            return Ok(());
        }
        if commit.lease().is_some() {
            require!(is_same(&self.good), "{app} was rolled back, and not to its last available template");
            require!(
                self.has_failed || self.is_overdue(old, commit.time),
                "{app} was rolled back, and had not failed"
            );
        } else if is_fully_available(old) && !is_same(&self.good) {
            require!(
                self.good == *template(old),
                "{app} has left an available template, and not recorded it"
            );
        }
        Ok(())
    }

    fn is_overdue(&self, app: &Object, now: Timestamp) -> bool {
        if app.resource == DEPLOYMENTS {
            let is_current = app["status"]["observedGeneration"] == app.meta.generation;
            return is_current
                && app.condition("Progressing").is_some_and(|it| it["reason"] == "ProgressDeadlineExceeded");
        }
        let deadline =
            app.meta.annotation("flyball/progress-deadline-seconds").and_then(|it| it.parse::<i64>().ok());
        now.duration_since(self.since).as_secs() >= deadline.unwrap_or(600)
    }
}

/// A goal: each template on trial has been recorded or taken back.
pub fn no_trial_is_open(state: &State) -> Verdict {
    for app in state.asking_for(AUTO_ROLLBACK) {
        let is_recorded = app.meta.annotation(LAST_AVAILABLE) == app.template_id().as_deref();
        require!(is_recorded, "{app} has neither recorded its template nor rolled it back");
    }
    Ok(())
}

fn template(app: &Object) -> &Value {
    &app["spec"]["template"]
}

fn restart_of(app: &Object) -> &str {
    text(&template(app)["metadata"]["annotations"][RESTARTED])
}

fn is_made_from(pod: &Object, template: &Value) -> bool {
    pod.matches(&template["metadata"]["labels"])
        && pod["spec"]["containers"][0]["image"] == template["spec"]["containers"][0]["image"]
        && pod.meta.annotation(RESTARTED) == template["metadata"]["annotations"][RESTARTED].as_str()
}

fn is_crash_looping(pod: &Object) -> bool {
    let container = &pod["status"]["containerStatuses"][0];
    number(&container["restartCount"]) >= 2 && container["state"]["waiting"]["reason"] == "CrashLoopBackOff"
}

fn is_fully_available(app: &Object) -> bool {
    let status = &app["status"];
    let (wanted, counts): (_, &[&str]) = match app.resource.as_str() {
        DAEMON_SETS => (&status["desiredNumberScheduled"], &["updatedNumberScheduled", "numberAvailable"]),
        _ => (&app["spec"]["replicas"], &["replicas", "updatedReplicas", "availableReplicas"]),
    };
    status["observedGeneration"] == app.meta.generation
        && number(wanted) > 0
        && counts.iter().all(|count| status[count] == *wanted)
}
