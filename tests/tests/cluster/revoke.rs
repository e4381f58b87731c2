//! `flyball revoke`.

use std::{
    fs,
    process::{Command, Stdio},
};

use flyball_api::{
    ApiError, ErrorReason,
    proto::{RenewRequest, Selection, WatchRequest},
};
use flyball_client::{Client, Kubeconfig};
use flyball_tests::{Cluster, Run, program, streams, until};

use crate::{SERVER_ONLY, hello, hello_pods};

const ADMINISTRATOR: &str = "--group system:masters";

/// A `flyball` command with the credentials in a file of the scratch folder.
fn with(cluster: &Cluster, file: &str, arguments: &str) -> Command {
    let mut command = Command::new(program("flyball"));
    command.args(arguments.split_whitespace()).env("KUBECONFIG", file).current_dir(cluster.scratch());
    command
}

/// A client that keeps to what a file of the scratch folder holds now.
fn client_of(cluster: &Cluster, file: &str) -> Client {
    let config = Kubeconfig::load(&cluster.scratch().join(file)).unwrap();
    Client::new(&Kubeconfig { origin: None, ..config }).unwrap()
}

fn copy(cluster: &Cluster, source: &str, file: &str) {
    fs::copy(cluster.dir().join(source), cluster.scratch().join(file)).unwrap();
}

/// Which of the files hold credentials that work.
fn working<'a>(cluster: &Cluster, files: &[&'a str]) -> Vec<&'a str> {
    let works = |file: &&str| {
        let output = with(cluster, file, "history").output().unwrap();
        let said = String::from_utf8_lossy(&output.stderr);
        assert!(output.status.success() || said.contains("revoked"), "{said}");
        output.status.success()
    };
    files.iter().copied().filter(works).collect()
}

/// Runs the line that `flyball token` printed, on a machine that is a folder in the scratch folder.
fn join(cluster: &Cluster, line: &str, machine: &str, name: &str) -> Command {
    let flags = format!("--no-start --force --runtime simulated --root {machine} --node-name {name}");
    with(cluster, "", &format!("{} {flags}", line.trim_start_matches("flyball ")))
}

async fn revoke_on_every_server(cluster: &Cluster) {
    cluster.flyball(&format!("kubeconfig ada {ADMINISTRATOR} --out old")).succeeds();
    let mut connections = Vec::new();
    for client in client_of(cluster, "old").each_server() {
        let selections = vec![Selection { resource: "secrets".into(), ..Default::default() }];
        let mut watch = client.watch(WatchRequest { selections, ..Default::default() }).await.unwrap();
        watch.message().await.unwrap();
        connections.push((client, watch));
    }
    assert_eq!(connections.len(), cluster.kubeconfig().servers().len());

    cluster.flyball("revoke user ada").succeeds();
    for (client, _) in &connections {
        assert_eq!(client.discover(Default::default()).await.unwrap_err().reason, ErrorReason::Unauthorized);
        let refusal =
            client.cluster().backup(flyball_api::proto::BackupRequest::default()).await.unwrap_err();
        assert_eq!(ApiError::from(refusal).reason, ErrorReason::Unauthorized);
    }
    for (_, mut watch) in connections {
        let end = loop {
            match watch.message().await {
                Ok(message) => assert_eq!(message.unwrap().changes, []),
                Err(end) => break end,
            }
        };
        assert_eq!(ApiError::from(end).reason, ErrorReason::Unauthorized);
    }
    cluster.flyball("kubeconfig ada --out new").succeeds();
    for client in client_of(cluster, "new").each_server() {
        client.discover(Default::default()).await.unwrap();
    }
}

#[tokio::test]
async fn a_user_stays_revoked_through_restarts_and_the_restore_of_an_older_backup() {
    let cluster = Cluster::up(SERVER_ONLY);
    for step in ["kubeconfig ada --out early", "kubeconfig bob --out bob", "backup before"] {
        cluster.flyball(step).succeeds();
    }
    revoke_on_every_server(&cluster).await;
    cluster.flyball("backup after").succeeds();
    with(&cluster, "bob", "revoke user ada").fails_with("not in the group system:masters");
    for typo in ["user adda", "node ada", "token 0123456789ab"] {
        cluster.flyball(&format!("revoke {typo}")).fails_with("nothing was revoked");
    }
    let listed = cluster.flyball("revoke list").succeeds();
    let (valid, revoked) = listed.split_once("REVOKED").unwrap();
    assert!(
        valid.contains("user bob") && revoked.contains("user ada") && !revoked.contains("adda"),
        "{listed}"
    );

    let said = cluster.flyball("revoke user system:serviceaccount:default:default --force").succeeds();
    assert!(said.contains("only certificates of that name have ended"), "{said}");

    let files = ["early", "old", "new", "bob"];
    for steps in [&["down", "up"][..], &["down", "restore before --force", "up"]] {
        steps.iter().for_each(|step| drop(cluster.flyball(step).succeeds()));
        assert_eq!(working(&cluster, &files), ["new", "bob"]);
    }
    cluster.flyball("down").succeeds();
    fs::remove_dir_all(cluster.dir().join("pki")).unwrap();
    for step in ["restore after --force", "up"] {
        cluster.flyball(step).succeeds();
    }
    assert_eq!(working(&cluster, &files), ["new", "bob"]);
}

#[tokio::test]
#[ignore = "needs etcd: cargo xtask e2e clients"]
async fn a_revocation_holds_at_once_on_every_api_server() {
    revoke_on_every_server(&Cluster::up(&format!("--store etcd --apiservers 3 {SERVER_ONLY}"))).await;
}

#[test]
fn a_lost_administrator_takes_what_it_issued_with_it_and_the_owner_stays_in() {
    let cluster = Cluster::up(SERVER_ONLY);
    copy(&cluster, "kubeconfig", "first");
    with(&cluster, "first", "kubeconfig ada --out ada").succeeds();
    cluster.flyball("revoke user flyball-admin --keep-issued").succeeds();
    assert_eq!(working(&cluster, &["first", "ada"]), ["ada"]);

    copy(&cluster, "kubeconfig", "stolen");
    with(&cluster, "stolen", &format!("kubeconfig eve {ADMINISTRATOR} --out eve")).succeeds();
    with(&cluster, "eve", "kubeconfig mallory --out mallory").succeeds();
    let line = with(&cluster, "eve", "token").succeeds();
    join(&cluster, &line, "rogue", "rogue").succeeds();
    let said = with(&cluster, "stolen", "revoke user flyball-admin").succeeds();
    assert!(
        said.contains("and user mallory, from user eve") && said.contains("credentials: rogue"),
        "{said}"
    );
    assert_eq!(working(&cluster, &["stolen", "ada", "eve", "mallory"]), [""; 0]);
    join(&cluster, &line, "other", "other").fails_with("has been revoked");
    cluster.flyball("get nodes").succeeds();
}

#[tokio::test]
async fn a_revoked_node_neither_renews_nor_rejoins_until_it_has_a_new_token_and_key() {
    const FOLDER: &str = "a/var/lib/flyball/node-agent";
    let cluster = Cluster::up(SERVER_ONLY);
    let old_line = cluster.flyball("token").succeeds();
    join(&cluster, &old_line, "a", "a").succeeds();
    let key = || fs::read(cluster.scratch().join(FOLDER).join("node.key")).unwrap();
    let (old_key, old) = (key(), client_of(&cluster, &format!("{FOLDER}/kubeconfig")));
    old.cluster().renew(RenewRequest {}).await.unwrap();

    assert!(cluster.flyball("revoke node a").succeeds().contains("ends the token that it joined with"));
    for machine in ["a", "b"] {
        join(&cluster, &old_line, machine, "a").fails_with("made before the node");
    }
    let new_line = cluster.flyball("token").succeeds();
    join(&cluster, &new_line, "a", "a").succeeds();
    assert_ne!(key(), old_key);
    join(&cluster, &new_line, "b", "a").fails_with("another machine is already the node");
    client_of(&cluster, &format!("{FOLDER}/kubeconfig")).cluster().renew(RenewRequest {}).await.unwrap();
    let refusal = old.cluster().renew(RenewRequest {}).await.unwrap_err();
    assert_eq!(ApiError::from(refusal).reason, ErrorReason::Unauthorized);
}

#[test]
fn a_join_token_is_revoked_by_its_text_by_its_id_or_with_all_others() {
    let cluster = Cluster::up(SERVER_ONLY);
    let by_id = cluster.flyball("token").succeeds();
    let listed = cluster.flyball("revoke list").succeeds();
    let id = listed.lines().nth(1).unwrap().split_whitespace().nth(1).unwrap();
    let [by_text, last] = [(); 2].map(|()| cluster.flyball("token").succeeds());
    let text = by_text.split_whitespace().last().unwrap();
    cluster.flyball(&format!("revoke token {}", &text[..text.len() - 4])).fails_with("neither a join token");
    for (line, argument) in [(&by_id, id), (&by_text, text), (&last, "--all")] {
        join(&cluster, line, "a", "a").succeeds();
        cluster.flyball(&format!("revoke token {argument}")).succeeds();
        join(&cluster, line, "b", "b").fails_with("has been revoked");
    }
    join(&cluster, &cluster.flyball("token").succeeds(), "b", "b").succeeds();
    assert_eq!(working(&cluster, &["a/var/lib/flyball/node-agent/kubeconfig"]).len(), 1);
}

#[tokio::test]
async fn revoked_daemons_get_new_credentials_from_up() {
    let cluster = Cluster::up("--nodes 1 --managers 1");
    copy(&cluster, "credentials/scheduler-0.kubeconfig", "scheduler");
    copy(&cluster, "credentials/node-agent-0.kubeconfig", "node");
    for step in ["revoke user system:kube-scheduler", "revoke node node-0", "down", "up"] {
        cluster.flyball(step).succeeds();
    }
    cluster.apply(&hello(1));
    hello_pods(&cluster).await;
    assert_eq!(working(&cluster, &["scheduler", "node"]), [""; 0]);
}

#[tokio::test]
#[ignore = "needs kubectl and busybox: cargo xtask e2e clients"]
async fn kubectls_streams_end_with_a_revocation_and_with_the_right_to_them() {
    const GRANT: &str = "create rolebinding ada --clusterrole edit --user ada";
    let cluster = Cluster::up("--nodes 1 --managers 1");
    cluster.apply(&streams::manifest("unused", "$POD_IP"));
    cluster.kubectl("wait pods --all --for=condition=Ready --timeout=120s").succeeds();
    for (file, withdrawal) in
        [("first", cluster.kubectl("delete rolebinding ada")), ("second", cluster.flyball("revoke user ada"))]
            .iter_mut()
    {
        cluster.kubectl(GRANT).succeeds();
        cluster.flyball(&format!("kubeconfig ada --out {file}")).succeeds();
        let open = |arguments: &str, is_quiet: bool| {
            let mut kubectl = cluster.kubectl(arguments);
            kubectl.env("KUBECONFIG", cluster.scratch().join(&file)).stdin(Stdio::piped());
            let mut client = streams::Client::spawn(&mut kubectl);
            if is_quiet {
                client.press("echo open\n");
            }
            client.lines().next().unwrap();
            client
        };
        let mut clients = [
            open("exec -i web -- sh", true),
            open("attach -i shell", true),
            open("logs -f shell", false),
            open("port-forward web :8080", false),
        ];
        withdrawal.succeeds();
        until("every stream has ended in an error", async || {
            clients.iter_mut().all(streams::Client::has_failed)
        })
        .await;
    }
}
