//! A run is one execution of a container. Runtimes store these types as JSON, so their fields' names are fixed.

use std::{sync::Arc, time::Duration};

use flyball_api::{SmolStr, Uid, intern, kinds::Requirements};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::ContainerSpec;

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct RunId {
    pub pod: Uid,
    pub container: SmolStr,
    /// How many runs came before.
    pub attempt: u32,
}

/// One execution of a container, from its start to its exit.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Run {
    pub id: RunId,
    /// The image's name, as the pod spells it.
    pub image: SmolStr,
    pub image_id: SmolStr,
    /// The runtime's own name for the run, as `RUNTIME://ID`, if it has one.
    pub container_id: Option<SmolStr>,
    /// How many short runs in a row came just before this one. It decides the crash-loop backoff.
    pub streak: u32,
    /// What it was started with, or last resized to. Unset in the records of earlier releases.
    #[serde(default)]
    pub resources: Option<Arc<Requirements>>,
    pub started_at: Timestamp,
    pub exit: Option<Exit>,
}

impl Run {
    pub fn new(id: RunId, image: SmolStr, started_at: Timestamp) -> Self {
        Self {
            id,
            image,
            image_id: SmolStr::default(),
            container_id: None,
            streak: 0,
            resources: None,
            started_at,
            exit: None,
        }
    }

    pub fn start(spec: &ContainerSpec, now: Timestamp) -> Self {
        let resources = Some(intern(spec.resources.clone()));
        Self { streak: spec.streak, resources, ..Self::new(spec.id.clone(), spec.image.clone(), now) }
    }

    pub fn is_running(&self) -> bool {
        self.exit.is_none()
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Exit {
    /// 128 and the signal's number, if a signal ended it.
    pub code: i32,
    pub reason: SmolStr,
    pub message: String,
    pub finished_at: Timestamp,
    /// The node ended the run, which therefore neither succeeded nor crashed.
    pub interrupted: bool,
}

impl Exit {
    pub fn new(code: i32, now: Timestamp) -> Self {
        let reason = if code == 0 { "Completed" } else { "Error" };
        Self { code, reason: reason.into(), message: String::new(), finished_at: now, interrupted: false }
    }

    /// The exit of a run that vanished without an exit code, as after a power cut.
    pub fn lost(now: Timestamp) -> Self {
        Self {
            reason: "ContainerStatusUnknown".into(),
            message: "The container is gone and left no exit code".into(),
            interrupted: true,
            ..Self::new(137, now)
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Signal {
    Terminate,
    Kill,
}

#[derive(Debug)]
pub struct ExecResult {
    pub succeeded: bool,
    /// The beginning of what the command printed.
    pub output: String,
}

/// What the machine and each running container have used so far.
#[derive(Clone, Debug, Default)]
pub struct Sample {
    pub machine: Counters,
    pub runs: Vec<(Run, Counters)>,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Counters {
    pub cpu: Duration,
    pub memory_bytes: u64,
}
