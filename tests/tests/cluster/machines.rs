//! `init` and `join`, on machines that are folders. The test starts their daemons as the units would.

use std::{
    cell::RefCell,
    fs::{self, File},
    net::TcpListener,
    os::unix::fs::PermissionsExt,
    path::PathBuf,
    process::{Child, Command, Stdio},
    thread,
};

use flyball_api::{
    Kind,
    kinds::{Node, Service},
};
use flyball_tests::{Cluster, Run, program, until};
use serde_json::Value;
use tempfile::TempDir;

use crate::{SERVER_ONLY, config_map};

const DAEMONS: [&str; 4] = ["apiserver", "controller-manager", "scheduler", "node-agent"];

struct Machine {
    root: TempDir,
    daemons: RefCell<Vec<Child>>,
}

impl Machine {
    fn new() -> Self {
        Self { root: TempDir::with_prefix("a machine's $root ").unwrap(), daemons: RefCell::default() }
    }

    /// `init` or `join`, with the arguments split at spaces.
    fn set_up(&self, arguments: &str) -> Command {
        let mut command = self.flyball(arguments.trim_start_matches("flyball "));
        command.args(["--no-start", "--runtime", "simulated", "--root"]).arg(self.root.path());
        command
    }

    fn flyball(&self, arguments: &str) -> Command {
        let mut command = Command::new(program("flyball"));
        command.args(arguments.split_whitespace()).current_dir(&self.root);
        command.env("KUBECONFIG", self.path("etc/flyball/pki/admin.kubeconfig"));
        command
    }

    fn path(&self, path: &str) -> PathBuf {
        self.root.path().join(path)
    }

    async fn start(&self) {
        for name in DAEMONS {
            let (settings, log) = (self.path(&format!("etc/flyball/{name}.env")), self.path(name));
            if !settings.exists() {
                continue;
            }
            let mut shell = Command::new("sh");
            shell
                .args(["-ac", r#". "$0"; exec "$1""#])
                .arg(settings)
                .arg(program(&format!("flyball-{name}")));
            let mut child = shell.stderr(File::create(&log).unwrap()).spawn().unwrap();
            let is_ready = || fs::read_to_string(&log).unwrap().lines().any(|line| line.ends_with(" ready"));
            until("it is ready or has ended", async || is_ready() || child.try_wait().unwrap().is_some())
                .await;
            self.daemons.borrow_mut().push(child);
            assert!(is_ready(), "{name} did not start");
        }
    }

    fn stop(&self) {
        for mut child in self.daemons.take() {
            child.kill().and_then(|()| child.wait()).ok();
        }
    }

    /// Waits until a new pod runs on `node`.
    async fn run_pod_on(&self, node: &str) {
        let manifest = format!(
            "{{apiVersion: v1, kind: Pod, metadata: {{name: on-{node}}},
              spec: {{nodeSelector: {{kubernetes.io/hostname: {node}}}, containers: [{{name: a, image: a}}]}}}}"
        );
        fs::write(self.path("pod.yaml"), manifest).unwrap();
        self.flyball("apply -f pod.yaml").succeeds();
        until("the pod runs", async || {
            let pod = self.flyball(&format!("get pod on-{node} -o json")).succeeds();
            serde_json::from_str::<Value>(&pod).unwrap()["status"]["phase"] == "Running"
        })
        .await;
    }
}

impl Drop for Machine {
    fn drop(&mut self) {
        self.stop();
        for name in DAEMONS.iter().filter(|_| thread::panicking()) {
            eprintln!("---- {name}\n{}", fs::read_to_string(self.path(name)).unwrap_or_default());
        }
    }
}

/// On an address of its own, where no other test can take the port before the server does.
fn listen() -> String {
    let address = format!("127.0.{}.{}:0", fastrand::u8(1..), fastrand::u8(1..255));
    format!("--listen {}", TcpListener::bind(address).unwrap().local_addr().unwrap())
}

fn last_line(output: &str) -> &str {
    output.lines().last().unwrap()
}

#[tokio::test]
async fn a_node_joins_with_the_line_that_init_prints_and_receives_pods() {
    let (first, second, third) = (Machine::new(), Machine::new(), Machine::new());
    let init = format!("init --node-name first {}", listen());
    let printed = first.set_up(&init).succeeds();
    first.set_up(&init).fails_with("set up already");
    first.start().await;
    let join = |name| format!("{} --node-name {name}", last_line(&printed));
    second.set_up(&join("second")).succeeds();

    for taken in ["first", "second"] {
        third.set_up(&join(taken)).fails_with("another machine is already the node");
    }
    second.set_up(&join("second")).arg("--force").succeeds();
    second.start().await;
    first.run_pod_on("first").await;
    first.run_pod_on("second").await;

    assert!(!second.path("etc/flyball/pki").exists());
    for secret in ["var/lib/flyball/node-agent/kubeconfig", "var/lib/flyball/node-agent/node.key"] {
        assert_eq!(fs::metadata(second.path(secret)).unwrap().permissions().mode() & 0o777, 0o600);
    }
    let signature = last_line(&printed).rsplit('.').next().unwrap();
    assert!(!fs::read_to_string(first.path("apiserver")).unwrap().contains(signature));
}

#[tokio::test]
async fn a_pod_range_belongs_to_one_node_and_does_not_change() {
    let cluster = Cluster::up(SERVER_ONLY);
    let line = cluster.flyball("token").succeeds();
    let join = |machine: &Machine, name: &str, range: &str| {
        machine.set_up(&format!("{} --force --node-name {name} --pod-range {range}", last_line(&line)))
    };
    let (first, second) = (Machine::new(), Machine::new());
    join(&first, "a", "10.5.1.9/24").succeeds();
    for range in ["10.5.1.0/24", "10.5.1.128/25", "10.5.0.0/16"] {
        join(&second, "b", range).fails_with(r#"overlaps 10.5.1.0/24, which belongs to the node "a""#);
    }
    let service = cluster.find::<Service>("kubernetes").await.unwrap().encode();
    let among_services = format!("{}/32", service["spec"]["clusterIP"].as_str().unwrap());
    join(&second, "b", &among_services).fails_with("belongs to the Services");
    assert!(cluster.find::<Node>("b").await.is_none() && !second.path("etc").exists());
    join(&second, "b", "10.5.2.0/24").succeeds();
    join(&first, "a", "10.5.1.0/24").succeeds();
    join(&first, "a", "10.5.3.0/24").fails_with("keeps the pod range of its first join");

    let rivals = ["c", "d", "e", "f"].map(|name| (name, Machine::new()));
    let joins = rivals.each_ref().map(|(name, machine)| {
        join(machine, name, "10.5.4.0/24").stderr(Stdio::null()).stdout(Stdio::null()).spawn().unwrap()
    });
    let admitted = joins.map(|mut join| join.wait().unwrap()).iter().filter(|it| it.success()).count();
    assert!(admitted <= 1);
    assert_eq!(cluster.list::<Node>().await.len(), 2 + admitted);
}

#[tokio::test]
async fn force_takes_away_a_role_and_keeps_its_settings_for_its_return() {
    let (other, machine) = (Cluster::up(SERVER_ONLY), Machine::new());
    let roles = || DAEMONS.map(|name| machine.path(&format!("etc/flyball/{name}.env")).exists());
    let init = format!("init --force --node-name a {}", listen());
    machine.set_up(&format!("{init} --service-range 10.7.0.0/24")).succeeds();

    let said = machine
        .set_up(last_line(&other.flyball("token").succeeds()))
        .args(["--force", "--node-name", "a"])
        .succeeds();
    assert!(said.contains("no longer has apiserver, controller-manager, scheduler"), "{said}");
    assert_eq!(roles(), [false, false, false, true]);

    machine.flyball(&format!("{init} --no-node --no-start --root .")).succeeds();
    assert_eq!(roles(), [true, true, true, false]);
    assert!(fs::read_to_string(machine.path("etc/flyball/apiserver.env")).unwrap().contains("10.7.0.0/24"));
    assert!(!machine.path("etc/flyball/apiserver.env.off").exists());
}

#[test]
fn force_leaves_data_where_the_operator_has_moved_it() {
    let machine = Machine::new();
    let init = format!("init --force --node-name a {}", listen());
    machine.set_up(&init).succeeds();
    let moves = [("apiserver", "FLYBALL_DATA_DIR"), ("node-agent", "FLYBALL_STATE_DIR")];
    let files = moves.map(|(daemon, variable)| {
        let (file, moved) = (machine.path(&format!("etc/flyball/{daemon}.env")), machine.path("moved"));
        let settings = fs::read_to_string(&file).unwrap();
        fs::write(&file, format!("{settings}{variable}=\"{}/{daemon}\"\n", moved.display())).unwrap();
        (file, variable)
    });
    machine.set_up(&init).succeeds();
    for (file, variable) in files {
        let settings = fs::read_to_string(file).unwrap();
        assert!(settings.lines().rfind(|line| line.starts_with(variable)).unwrap().contains("/moved/"));
    }
}

#[test]
fn containers_behind_a_loopback_address_are_refused_before_anything_is_written() {
    let machine = Machine::new();
    machine
        .flyball("init --node-name a --advertise localhost --no-start --root .")
        .fails_with("is on loopback");
    assert!(!machine.path("etc").exists());
}

#[tokio::test]
async fn each_bad_token_is_refused_in_its_own_words() {
    let (ours, theirs, machine) = (Cluster::up(SERVER_ONLY), Cluster::up(SERVER_ONLY), Machine::new());
    let token = |cluster: &Cluster, flags| {
        cluster.flyball(&format!("token {flags}")).succeeds().split_whitespace().last().unwrap().to_owned()
    };
    let join = |token: &str| machine.set_up(&format!("join {} --token {token}", ours.kubeconfig().server));
    let (good, brief) = (token(&ours, ""), token(&ours, "--valid-for 1s"));
    let wrong = format!("{}.{}", good.rsplit_once('.').unwrap().0, "A".repeat(43));
    for (token, cause) in [
        (&*wrong, "is not one that this cluster made"),
        (&*good.replacen("node", "control-plane", 1), "is not one that this cluster made"),
        (&*token(&theirs, ""), "so the token was not sent"),
        ("swordfish", "not a join token"),
    ] {
        let said = join(token).fails();
        assert!(said.contains(cause) && !said.contains(token), "{said}");
    }
    let as_control_plane = |token: &str| join(token).arg("--control-plane").fails();
    assert!(as_control_plane(&good).contains("admits only nodes"));
    until("the token has expired", async || as_control_plane(&brief).contains("token expired at")).await;
    ours.flyball("token --control-plane").fails_with("on sled");
    assert!(!machine.path("etc").exists());
    assert!(ours.list::<Node>().await.is_empty());
}

#[tokio::test]
async fn an_installed_cluster_is_restored_in_place_and_on_a_new_machine() {
    let (old, new) = (Machine::new(), Machine::new());
    old.set_up(&format!("init --node-name a --service-range 10.7.0.0/24 {}", listen())).succeeds();
    old.start().await;
    old.flyball("backup saved").succeeds();
    fs::write(old.path("later.yaml"), config_map("later", "a")).unwrap();
    old.flyball("apply -f later.yaml").succeeds();
    old.flyball("restore saved --root . --force").fails_with("in use");
    old.stop();
    old.flyball("restore saved --root . --force").succeeds();
    new.set_up(&format!("init --node-name b {}", listen()))
        .arg("--restore")
        .arg(old.path("saved"))
        .succeeds();
    for (machine, node) in [(old, "a"), (new, "b")] {
        machine.start().await;
        machine.flyball("get configmap later").fails_with("not found");
        assert!(
            fs::read_to_string(machine.path("etc/flyball/apiserver.env")).unwrap().contains("10.7.0.0/24")
        );
        machine.run_pod_on(node).await;
    }
}

#[tokio::test]
#[ignore = "needs etcd: cargo xtask e2e clients"]
async fn a_second_control_plane_joins_on_etcd_and_outlives_the_first() {
    let lender = Cluster::up(&format!("--store etcd {SERVER_ONLY}"));
    let flags = fs::read_to_string(format!("/proc/{}/cmdline", lender.pid("apiserver-0"))).unwrap();
    let flags: Vec<_> = flags.split('\0').collect();
    let etcd = flags.windows(2).filter(|pair| pair[0].starts_with("--etcd-")).flatten();

    let (first, second) = (Machine::new(), Machine::new());
    first.set_up(&format!("init --node-name first --etcd-prefix /own {}", listen())).args(etcd).succeeds();
    first.start().await;
    fs::write(first.path("secret.yaml"), "{apiVersion: v1, kind: Secret, metadata: {name: shared}}").unwrap();
    first.flyball("apply -f secret.yaml").succeeds();
    let line = first.flyball("token --control-plane").succeeds();
    let (join, pki) =
        (format!("{} --node-name second {}", line.trim(), listen()), second.path("etc/flyball/pki"));
    fs::create_dir_all(&pki).unwrap();
    fs::write(pki.join("encryption.key"), "an earlier key").unwrap();
    second.set_up(&join).fails_with("holds another key");
    second.set_up(&join).arg("--force").succeeds();
    let mut kept = fs::read_dir(&pki).unwrap().map(|file| fs::read_to_string(file.unwrap().path()).unwrap());
    assert!(kept.any(|text| text == "an earlier key"));
    second.start().await;
    first.stop();
    second.flyball("get secret shared").succeeds();
    second.run_pod_on("second").await;
}
