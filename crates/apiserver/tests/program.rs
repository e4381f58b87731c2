//! The `flyball-apiserver` program, as a launcher meets it.
#![allow(clippy::unwrap_used)]

use std::{fs, os::unix::net::UnixDatagram, path::Path, process::Stdio};

use flyball_api::{ErrorReason, Kind, ObjectKey, kinds::Namespace, proto};
use flyball_client::{Client, Kubeconfig};
use rustix::process::{Pid, Signal, kill_process};
use tokio::process::{Child, Command};

fn program(folder: &Path, arguments: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_flyball-apiserver"));
    command.args(arguments.split(' ')).env("FLYBALL_PKI_DIR", "pki").current_dir(folder).kill_on_drop(true);
    command
}

fn server(folder: &Path, data: &str, listen: &str) -> Command {
    program(folder, &format!("--data-dir {data} --listen {listen} --kubeconfig-out kubeconfig"))
}

async fn start(folder: &Path) -> (Child, Kubeconfig) {
    let notices = tempfile::Builder::new().make(|path| UnixDatagram::bind(path)).unwrap();
    let mut command = server(folder, "data", "127.0.0.1:0");
    let mut child = command.env("NOTIFY_SOCKET", notices.path()).stderr(Stdio::null()).spawn().unwrap();
    notices.as_file().set_nonblocking(true).unwrap();
    let socket = tokio::net::UnixDatagram::from_std(notices.as_file().try_clone().unwrap()).unwrap();
    let mut notice = [0; 64];
    tokio::select! {
        _ = socket.recv(&mut notice) => (child, Kubeconfig::load(&folder.join("kubeconfig")).unwrap()),
        status = child.wait() => panic!("the server ended with {status:?}"),
    }
}

#[tokio::test]
async fn state_and_credentials_outlast_a_restart() {
    let folder = tempfile::tempdir().unwrap();
    let (mut child, first) = start(folder.path()).await;
    let key = ObjectKey::cluster_wide("kept");
    let (target, json) =
        (Some(proto::Target::new(Namespace::resource(), &key)), r#"{"metadata":{"name":"kept"}}"#.into());
    Client::new(&first).unwrap().create(proto::CreateRequest { target, json, options: None }).await.unwrap();
    kill_process(Pid::from_raw(child.id().unwrap() as i32).unwrap(), Signal::TERM).unwrap();
    assert!(child.wait().await.unwrap().success());

    let (_child, second) = start(folder.path()).await;
    let client = Client::new(&Kubeconfig { server: second.server.clone(), ..first }).unwrap();
    assert!(client.find::<Namespace>(&key).await.unwrap().is_some());

    let issue = format!("issue --server {} --user ada --group a --out ada", second.server);
    assert!(program(folder.path(), &issue).status().await.unwrap().success());
    let ada = Client::new(&Kubeconfig::load(&folder.path().join("ada")).unwrap()).unwrap();
    assert_eq!(ada.find::<Namespace>(&key).await.unwrap_err().reason, ErrorReason::Forbidden);
}

#[tokio::test]
async fn a_taken_port_or_data_folder_is_one_line_and_changes_nothing() {
    let folder = tempfile::tempdir().unwrap();
    let (_child, config) = start(folder.path()).await;
    let files = || {
        ["kubeconfig", "pki/ca.pem", "pki/admin.pem"].map(|file| fs::read(folder.path().join(file)).unwrap())
    };
    let before = files();
    let taken = config.server.trim_start_matches("https://");
    for (data, listen, complaint) in
        [("other", taken, "cannot listen on"), ("data", "127.0.0.1:0", "is in use")]
    {
        let output = server(folder.path(), data, listen).output().await.unwrap();
        let said = String::from_utf8(output.stderr).unwrap();
        assert!(
            output.status.code() == Some(1) && said.lines().count() == 1 && said.contains(complaint),
            "{said}"
        );
    }
    assert_eq!(files(), before);
    Client::new(&config).unwrap().discover(Default::default()).await.unwrap();
}
