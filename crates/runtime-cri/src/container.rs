//! Turns a container's specification into a running container.

use std::{
    collections::HashMap,
    fs::{self, Permissions},
    io,
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
    slice,
};

use anyhow::{Context, ensure};
use flyball_api::Uid;
use flyball_files::{self as files, blocking};
use flyball_runtime::{
    ContainerSpec, Failure, Mount, MountPropagation, RecursiveReadOnly, Run, RunId, SandboxSpec,
};

use crate::{
    CONTAINER_LABEL, CriRuntime,
    api::{self, ContainerState, Id, ignore_not_found, mount},
    detached::Method,
    runs::RunAnnotation,
    sandbox::{self, RunningSandbox},
    security,
};

const HOSTS: &str = "/etc/hosts";

impl CriRuntime {
    pub(super) async fn start(&self, pod: &SandboxSpec, spec: ContainerSpec) -> Result<Run, Failure> {
        let id = match self.remove_old_runs(&spec.id).await.map_err(create_error)? {
            Some(id) => id,
            None => self.create(pod, spec).await?,
        };
        // The runtime starts a container at most once, so no call that is repeated runs a program twice.
        let started = self.call_detached(Method::StartContainer, Id { id: id.clone() }).await;
        // A program that cannot be executed fails the start, and leaves a run that has exited.
        let inspected = self.inspect(&id).await;
        inspected.map_err(|error| Failure::new("RunContainerError", started.err().unwrap_or(error)))
    }

    /// Returns the container's id.
    async fn create(&self, pod: &SandboxSpec, spec: ContainerSpec) -> Result<String, Failure> {
        // The pod was checked on admission, but it may have gained this container since.
        security::admit(pod, slice::from_ref(&spec), &self.features)?;
        let (run, sandbox) = (spec.id.clone(), self.sandbox(&pod.uid).map_err(create_error)?);
        let image = self.images.require(&spec.image).await.map_err(create_error)?;
        let config = self.container_config(pod, &sandbox, &image, spec);
        let config =
            config.map_err(|error| Failure::new("CreateContainerConfigError", format!("{error:#}")))?;
        self.make_files(pod, &sandbox, &run).await.map_err(create_error)?;
        let sandbox_config = Some(self.sandbox_config(pod, sandbox.attempt));
        let request =
            api::CreateContainerRequest { pod_sandbox_id: sandbox.id, config: Some(config), sandbox_config };
        self.call_detached(Method::CreateContainer, request).await.map_err(create_error)
    }

    /// Removes the container's runs but the last. Returns this one's id, if an earlier try has left a
    /// container that was started or still can be.
    async fn remove_old_runs(&self, run: &RunId) -> io::Result<Option<String>> {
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
        files::ignore_error(io::ErrorKind::NotFound, self.inspect(&container.id).await.map(|_| true))
    }

    pub(super) async fn remove_container(&self, run: &RunId, id: &str) -> io::Result<()> {
        ignore_not_found(self.containers().remove_container(Id { id: id.into() }).await)?;
        self.runs.lock().remove(run);
        self.killed.lock().remove(run);
        Ok(())
    }

    fn run_selector(&self, run: &RunId) -> HashMap<String, String> {
        let mut selector = self.selector(Some(&run.pod));
        selector.insert(CONTAINER_LABEL.into(), run.container.to_string());
        selector
    }

    async fn make_files(&self, pod: &SandboxSpec, sandbox: &RunningSandbox, run: &RunId) -> io::Result<()> {
        let (hosts_file, hosts) = (self.hosts_path(run), sandbox::hosts(pod, sandbox.address)?);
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
            create_if_absent(&message, b"", 0o666)?;
            create_if_absent(&hosts_file, &hosts, 0o644)
        })
        .await
    }

    fn hosts_path(&self, run: &RunId) -> PathBuf {
        self.pod_folder(&run.pod).join("hosts")
    }

    fn container_config(
        &self,
        pod: &SandboxSpec,
        sandbox: &RunningSandbox,
        image: &api::Image,
        mut spec: ContainerSpec,
    ) -> anyhow::Result<api::ContainerConfig> {
        self.add_standard_mounts(&mut spec);
        let RunId { container: name, attempt, .. } = &spec.id;
        let target =
            spec.target_container.as_ref().map(|name| self.running_id(&pod.uid, name)).transpose()?;
        let security =
            security::of_container(pod, &spec.security, image, target, &self.state.join("seccomp"))?;
        Ok(api::ContainerConfig {
            metadata: Some(api::ContainerMetadata { name: name.to_string(), attempt: *attempt }),
            image: Some(api::ImageSpec {
                image: image.id.clone(),
                user_specified_image: spec.image.to_string(),
            }),
            working_dir: spec.working_dir.to_string(),
            mounts: spec
                .mounts
                .iter()
                .map(|mount| self.mount(mount, sandbox))
                .collect::<anyhow::Result<_>>()?,
            devices: spec.devices.iter().map(device).collect(),
            labels: self.labels(pod).into_iter().chain(self.run_selector(&spec.id)).collect(),
            annotations: RunAnnotation::of(&spec).into_annotations(),
            log_path: format!("{name}/{attempt}/log"),
            stdin: spec.stdio.stdin,
            stdin_once: spec.stdio.stdin_once,
            tty: spec.stdio.tty,
            linux: Some(api::LinuxContainerConfig {
                resources: Some(self.cgroups.of_container(pod, &spec.resources)),
                security_context: Some(security),
            }),
            command: spec.command,
            args: spec.args,
            envs: spec.environment.into_iter().map(|(key, value)| api::KeyValue { key, value }).collect(),
        })
    }

    /// Adds `/etc/hosts` and the termination message's file, unless the pod mounts something else there.
    fn add_standard_mounts(&self, spec: &mut ContainerSpec) {
        for (source, target, read_only) in [
            (self.hosts_path(&spec.id), HOSTS, spec.security.read_only_root),
            (self.message_path(&spec.id), spec.termination_message_path.as_str(), false),
        ] {
            let is_free = spec.mounts.iter().all(|mount| Path::new(&mount.target) != Path::new(target));
            if is_free && !target.is_empty() {
                spec.mounts.push(Mount { source, target: target.into(), read_only, ..Mount::default() });
            }
        }
    }

    fn mount(&self, mount: &Mount, sandbox: &RunningSandbox) -> anyhow::Result<api::Mount> {
        let can_recurse = self.features.recursive_read_only.contains(&sandbox.handler);
        let target = Path::new("/").join(&mount.target);
        ensure!(
            can_recurse || mount.recursive_read_only != RecursiveReadOnly::Enabled,
            "the runtime cannot apply recursiveReadOnly to {target:?}"
        );
        let propagation = match mount.propagation {
            MountPropagation::None => mount::Propagation::Private,
            MountPropagation::HostToContainer => mount::Propagation::HostToContainer,
            MountPropagation::Bidirectional => mount::Propagation::Bidirectional,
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
            recursive_read_only: can_recurse && mount.recursive_read_only != RecursiveReadOnly::Disabled,
        })
    }
}

fn create_error(error: io::Error) -> Failure {
    Failure::new("CreateContainerError", error)
}

fn device(device: &Mount) -> api::Device {
    api::Device {
        container_path: device.target.clone(),
        host_path: files::text(&device.source),
        permissions: if device.read_only { "r" } else { "rwm" }.into(),
    }
}

/// A file that exists may be mounted in a container, so it stays.
fn create_if_absent(path: &Path, text: &[u8], mode: u32) -> io::Result<()> {
    let temporary = tempfile::NamedTempFile::new_in(path.parent().unwrap_or(path))?;
    fs::write(&temporary, text)?;
    fs::set_permissions(&temporary, Permissions::from_mode(mode))?;
    files::ignore_error(
        io::ErrorKind::AlreadyExists,
        temporary.persist_noclobber(path).map(drop).map_err(io::Error::from),
    )
}
