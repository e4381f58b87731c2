//! Runs a caller's command in a container through containerd's own API, on the same socket as CRI.
//!
//! CRI's `Exec` gives no way to end the process, which would run on for ever after its caller had gone. Here it is
//! killed, with its process group, when the future is dropped.

use std::{fs, io, path::Path, time::Duration};

use flyball_runtime::streams::{Channel, Input, Streams, TerminalSize, TerminalSizes, with_background};
use rustix::{
    fs::{CWD, Mode, mkfifoat},
    io::Errno,
    process::{Pid, Signal, kill_process_group},
};
use serde_json::{Value, json};
use tempfile::TempDir;
use tokio::{net::unix::pipe, time::sleep};
use tonic::transport;

use crate::api::{
    containers, in_cri_namespace,
    tasks::{self, tasks_client::TasksClient},
    to_io_error,
};

const PROCESS_TYPE: &str = "types.containerd.io/opencontainers/runtime-spec/1/Process";
/// How often to look whether containerd's shim has opened its end of stdin.
const STDIN_POLL_PERIOD: Duration = Duration::from_millis(2);

/// Makes its pipes under `scratch`, which containerd must see too. Returns the exit code.
pub async fn run(
    containerd: transport::Channel,
    container_id: String,
    command: &[String],
    scratch: &Path,
    Streams { input, output, sizes }: Streams,
) -> io::Result<i32> {
    let spec =
        process_spec(containerd.clone(), &container_id, command, sizes.as_ref().map(TerminalSizes::now))
            .await?;
    let pipes = tempfile::Builder::new().prefix("exec-").tempdir_in(scratch)?;
    let make_pipe = |name, is_wanted: bool| -> io::Result<String> {
        let path = pipes.path().join(name);
        mkfifoat(CWD, &path, Mode::RUSR | Mode::WUSR)?;
        Ok(if is_wanted { path.to_string_lossy().into() } else { String::new() })
    };
    let request = tasks::ExecRequest {
        container_id,
        exec_id: pipes.path().file_name().unwrap_or_default().to_string_lossy().into(),
        stdin: make_pipe("stdin", input.is_some())?,
        stdout: make_pipe("stdout", true)?,
        stderr: make_pipe("stderr", sizes.is_none())?,
        terminal: sizes.is_some(),
        spec: Some(tasks::exec_request::Spec {
            type_url: PROCESS_TYPE.into(),
            value: spec.to_string().into(),
        }),
    };
    let open =
        |path: &str| (!path.is_empty()).then(|| pipe::OpenOptions::new().open_receiver(path)).transpose();
    let (stdout, stderr) = (open(&request.stdout)?, open(&request.stderr)?);

    // In a task of its own, so that a caller who leaves now cannot overtake the start with the kill.
    let mut process = tokio::spawn(Process::start(TasksClient::new(containerd), request, pipes)).await??;
    let finish = async {
        let (stdout, stderr) =
            (output.copy_from(Channel::Stdout, stdout), output.copy_from(Channel::Stderr, stderr));
        tokio::try_join!(process.wait(), stdout, stderr)
    };
    let (code, ..) =
        with_background(finish, futures::future::join(process.copy_input(input), process.resize(sizes)))
            .await?;
    process.pid = None;
    Ok(code)
}

/// The container's own process, with its user, environment and restrictions, but another command.
async fn process_spec(
    containerd: transport::Channel,
    container_id: &str,
    command: &[String],
    terminal: Option<TerminalSize>,
) -> io::Result<Value> {
    let request = in_cri_namespace(containers::GetRequest { id: container_id.into() });
    let found = containers::containers_client::ContainersClient::new(containerd)
        .get(request)
        .await
        .map_err(to_io_error)?;
    let spec = found.into_inner().container.and_then(|container| container.spec).unwrap_or_default();
    let mut spec: Value = serde_json::from_slice(&spec.value)?;
    let process = spec.get_mut("process").filter(|process| process.is_object());
    let mut process = process.ok_or_else(|| io::Error::other("containerd describes no process"))?.take();
    (process["args"], process["terminal"]) = (json!(command), json!(terminal.is_some()));
    if let Some(TerminalSize { columns, rows }) = terminal {
        process["consoleSize"] = json!({"width": columns, "height": rows});
        if let Some(variables) = process["env"].as_array_mut() {
            // A later one of the container's own wins.
            variables.insert(0, "TERM=xterm".into());
        }
    }
    Ok(process)
}

/// containerd forgets it when this is dropped.
struct Process {
    tasks: TasksClient<transport::Channel>,
    name: tasks::Process,
    /// Set while it is to be killed by a drop.
    pid: Option<Pid>,
    pipes: TempDir,
}

impl Process {
    async fn start(
        mut tasks: TasksClient<transport::Channel>,
        request: tasks::ExecRequest,
        pipes: TempDir,
    ) -> io::Result<Self> {
        let name =
            tasks::Process { container_id: request.container_id.clone(), exec_id: request.exec_id.clone() };
        tasks.exec(in_cri_namespace(request)).await.map_err(to_io_error)?;
        let mut process = Self { tasks, name, pid: None, pipes };
        let started =
            process.tasks.start(in_cri_namespace(process.name.clone())).await.map_err(to_io_error)?;
        process.pid = started.into_inner().pid.try_into().ok().and_then(Pid::from_raw);
        Ok(process)
    }

    async fn wait(&self) -> io::Result<i32> {
        let exited =
            self.tasks.clone().wait(in_cri_namespace(self.name.clone())).await.map_err(to_io_error)?;
        Ok(exited.into_inner().exit_status.cast_signed())
    }

    async fn copy_input(&self, input: Option<Input>) {
        let Some(input) = input else { return };
        // What is written to a pipe that has no reader yet is lost when its writer closes.
        let stdin = loop {
            match pipe::OpenOptions::new().open_sender(self.pipes.path().join("stdin")) {
                Err(error) if Errno::from_io_error(&error) == Some(Errno::NXIO) => {
                    sleep(STDIN_POLL_PERIOD).await
                }
                opened => break opened,
            }
        };
        if let Ok(mut stdin) = stdin {
            input.copy_to(&mut stdin).await;
        }
        let tasks::Process { container_id, exec_id } = self.name.clone();
        let request = tasks::CloseRequest { container_id, exec_id, stdin: true };
        let _ = self.tasks.clone().close_io(in_cri_namespace(request)).await;
    }

    async fn resize(&self, sizes: Option<TerminalSizes>) {
        let Some(mut sizes) = sizes else { return };
        while let Some(TerminalSize { columns, rows }) = sizes.next().await {
            let tasks::Process { container_id, exec_id } = self.name.clone();
            let request =
                tasks::ResizeRequest { container_id, exec_id, width: columns.into(), height: rows.into() };
            let _ = self.tasks.clone().resize_pty(in_cri_namespace(request)).await;
        }
    }

    /// containerd signals only the leader. The cgroup shows that the id means the same process to us.
    fn kill_group(&self, leader: Pid) {
        let cgroups = fs::read_to_string(format!("/proc/{}/cgroup", leader.as_raw_pid())).unwrap_or_default();
        if cgroups.contains(&self.name.container_id) {
            let _ = kill_process_group(leader, Signal::KILL);
        }
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let is_running = self.pid.inspect(|&leader| self.kill_group(leader)).is_some();
        let (mut tasks, name) = (self.tasks.clone(), self.name.clone());
        tokio::spawn(async move {
            if is_running {
                let tasks::Process { container_id, exec_id } = name.clone();
                let signal = Signal::KILL.as_raw().cast_unsigned();
                let _ =
                    tasks.kill(in_cri_namespace(tasks::KillRequest { container_id, exec_id, signal })).await;
                let _ = tasks.wait(in_cri_namespace(name.clone())).await;
            }
            let _ = tasks.delete_process(in_cri_namespace(name)).await;
        });
    }
}
