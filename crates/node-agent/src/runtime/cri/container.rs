//! Turns a container's specification into a running container.

use std::{
    collections::HashMap,
    fs::{self, Permissions},
    io,
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
};

use anyhow::{Context, ensure};
use flyball_api::Uid;
use jiff::Timestamp;

use super::{
    CONTAINER_LABEL, CriRuntime,
    api::{self, ContainerState, Id, mount, unless_gone},
    detached::Method,
    runs::Notes,
    sandbox::{self, Place},
    security,
};
use crate::{
    files::{self, blocking},
    pod::{Container, Hindrance, Pod, Propagation, Recursion},
    runtime::{Launch, Mount, Run, RunId},
};

const HOSTS: &str = "/etc/hosts";

impl CriRuntime {
    pub(super) async fn start(&self, pod: &Pod, launch: Launch) -> Result<Run, Hindrance> {
        let run = Run::begin(pod, &launch, Timestamp::now());
        let id = match self.clear_the_way(&run.id).await.map_err(unmade)? {
            Some(id) => id,
            None => self.create(pod, &run, launch).await?,
        };
        // The runtime starts a container at most once, so no call that is repeated runs a program twice.
        let started = self.call_detached(Method::StartContainer, Id { id: id.clone() }).await;
        // A program that cannot be executed fails the start, and leaves a run that has exited.
        let inspected = self.inspect(&id).await;
        inspected.map_err(|error| Hindrance::new("RunContainerError", started.err().unwrap_or(error)))
    }

    /// Returns the container's id.
    async fn create(&self, pod: &Pod, run: &Run, launch: Launch) -> Result<String, Hindrance> {
        let container = pod.container(launch.index);
        // The pod was judged when it came, but it may have gained this container since.
        security::objection(pod, [container].into_iter(), &self.features).map_or(Ok(()), Err)?;
        let place = self.place(&run.id.pod).map_err(unmade)?;
        let image = self.images.take(&container.image).await.map_err(unmade)?;
        let config = self.container_config(pod, &place, run, &image, launch);
        let config =
            config.map_err(|error| Hindrance::new("CreateContainerConfigError", format!("{error:#}")))?;
        self.make_files(pod, &place, &run.id).await.map_err(unmade)?;
        if pod.metadata.generation > 1 {
            // It may have been resized, and a container's limits must fit in its pod's.
            self.refresh_limits(pod).await;
        }

        let sandbox_config = Some(self.sandbox_config(pod, place.attempt));
        let request =
            api::CreateContainerRequest { pod_sandbox_id: place.id, config: Some(config), sandbox_config };
        self.call_detached(Method::CreateContainer, request).await.map_err(unmade)
    }

    /// Removes the container's runs but the last. Returns this one's id, if an earlier try has left a
    /// container that was started or still can be.
    async fn clear_the_way(&self, run: &RunId) -> io::Result<Option<String>> {
        let mut found = None;
        for container in self.list_containers(self.run_selector(run)).await? {
            let attempt = container.metadata.as_ref().map_or(0, |metadata| metadata.attempt);
            if attempt == run.attempt && self.is_usable(&run.pod, &container).await? {
                found = Some(container.id);
            } else if attempt.checked_add(1) != Some(run.attempt) {
                self.remove_container(&RunId { attempt, ..run.clone() }, &container.id).await?;
            }
        }
        Ok(found)
    }

    async fn is_usable(&self, pod: &Uid, container: &api::Container) -> io::Result<bool> {
        if container.state() == ContainerState::ContainerCreated {
            // Its start may be under way, and removing it would then kill a program that has begun.
            return Ok(container.pod_sandbox_id == self.sandbox_id(pod)?);
        }
        files::unless(io::ErrorKind::NotFound, self.inspect(&container.id).await.map(|_| true))
    }

    pub(super) async fn remove_container(&self, run: &RunId, id: &str) -> io::Result<()> {
        unless_gone(self.containers().remove_container(Id { id: id.into() }).await)?;
        self.runs.lock().remove(run);
        self.killed.lock().remove(run);
        Ok(())
    }

    fn run_selector(&self, run: &RunId) -> HashMap<String, String> {
        let mut selector = self.selector(Some(&run.pod));
        selector.insert(CONTAINER_LABEL.into(), run.container.to_string());
        selector
    }

    async fn make_files(&self, pod: &Pod, place: &Place, run: &RunId) -> io::Result<()> {
        let (hosts_file, hosts) = (self.hosts_path(run), sandbox::hosts(pod, place.address, self.domain())?);
        let (folder, message) = (self.run_folder(run), self.message_path(run));
        let kept =
            run.attempt.checked_sub(1).map(|attempt| self.run_folder(&RunId { attempt, ..run.clone() }));
        blocking(move || {
            let earlier = files::entries(folder.parent().unwrap_or(&folder))?;
            earlier
                .iter()
                .filter(|&it| Some(it) != kept.as_ref())
                .try_for_each(|it| files::remove_tree(it))?;
            fs::create_dir_all(&folder)?;
            // Each is for whichever user the container runs as.
            make_once(&message, b"", 0o666)?;
            make_once(&hosts_file, &hosts, 0o644)
        })
        .await
    }

    fn hosts_path(&self, run: &RunId) -> PathBuf {
        self.pod_folder(&run.pod).join("hosts")
    }

    fn container_config(
        &self,
        pod: &Pod,
        place: &Place,
        run: &Run,
        image: &api::Image,
        launch: Launch,
    ) -> anyhow::Result<api::ContainerConfig> {
        let (container, RunId { attempt, .. }) = (pod.container(launch.index), &run.id);
        let target = container.target_container_name.as_ref().map(|name| self.running_id(&run.id.pod, name));
        let security =
            security::of_container(pod, container, image, target.transpose()?, &self.state.join("seccomp"))?;
        let mounts = self.with_own_mounts(container, &run.id, launch.mounts);
        Ok(api::ContainerConfig {
            metadata: Some(api::ContainerMetadata { name: container.name.to_string(), attempt: *attempt }),
            image: Some(api::ImageSpec {
                image: image.id.clone(),
                user_specified_image: container.image.to_string(),
            }),
            command: launch.command,
            args: launch.args,
            working_dir: container.working_dir.to_string(),
            envs: launch.environment.into_iter().map(|(key, value)| api::KeyValue { key, value }).collect(),
            mounts: mounts.iter().map(|mount| self.mount(mount, place)).collect::<anyhow::Result<_>>()?,
            devices: launch.devices.iter().map(device).collect(),
            labels: self.labels(pod).into_iter().chain(self.run_selector(&run.id)).collect(),
            annotations: Notes::of(run, container).into_annotations(),
            log_path: format!("{}/{attempt}/log", container.name),
            stdin: container.stdin,
            stdin_once: container.stdin_once,
            tty: container.tty,
            linux: Some(api::LinuxContainerConfig {
                resources: Some(self.cgroups.of_container(pod, container)),
                security_context: Some(security),
            }),
        })
    }

    /// The pod's mounts win over the agent's.
    fn with_own_mounts(&self, container: &Container, run: &RunId, mut mounts: Vec<Mount>) -> Vec<Mount> {
        let is_sealed =
            container.security_context.as_ref().and_then(|it| it.read_only_root_filesystem) == Some(true);
        for (source, target, read_only) in [
            (self.hosts_path(run), HOSTS, is_sealed),
            (self.message_path(run), container.termination_message_path.as_str(), false),
        ] {
            if !target.is_empty() && mounts.iter().all(|mount| Path::new(&mount.target) != Path::new(target))
            {
                mounts.push(Mount { source, target: target.into(), read_only, ..Mount::default() });
            }
        }
        mounts
    }

    fn mount(&self, mount: &Mount, place: &Place) -> anyhow::Result<api::Mount> {
        let can_recurse = self.features.recursive_read_only.contains(&place.handler);
        let target = Path::new("/").join(&mount.target);
        ensure!(
            can_recurse || mount.recursion != Recursion::Enabled,
            "the runtime cannot apply recursiveReadOnly to {target:?}"
        );
        let propagation = match mount.propagation {
            Propagation::None => mount::Propagation::Private,
            Propagation::HostToContainer => mount::Propagation::HostToContainer,
            Propagation::Bidirectional => mount::Propagation::Bidirectional,
        };
        Ok(api::Mount {
            container_path: files::text(&target),
            host_path: mount
                .source
                .to_str()
                .with_context(|| format!("{:?} is not UTF-8", mount.source))?
                .into(),
            readonly: mount.read_only,
            selinux_relabel: self.features.se_linux && mount.source.starts_with(&self.state),
            propagation: propagation.into(),
            recursive_read_only: can_recurse && mount.recursion != Recursion::Disabled,
        })
    }
}

fn unmade(error: io::Error) -> Hindrance {
    Hindrance::new("CreateContainerError", error)
}

fn device(device: &Mount) -> api::Device {
    api::Device {
        container_path: device.target.clone(),
        host_path: files::text(&device.source),
        permissions: if device.read_only { "r" } else { "rwm" }.into(),
    }
}

/// A file that exists may be mounted in a container, so it stays.
fn make_once(path: &Path, text: &[u8], mode: u32) -> io::Result<()> {
    let draft = tempfile::NamedTempFile::new_in(path.parent().unwrap_or(path))?;
    fs::write(&draft, text)?;
    fs::set_permissions(&draft, Permissions::from_mode(mode))?;
    files::unless(
        io::ErrorKind::AlreadyExists,
        draft.persist_noclobber(path).map(drop).map_err(io::Error::from),
    )
}
