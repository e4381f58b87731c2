//! An operator on kube-rs, which is the program in `kube-rs/`.

use std::{path::Path, process::Command};

use flyball_api::{Kind, proto};
use flyball_tests::{Cluster, Run, until};

use crate::{
    NO_NODES, Running,
    memo::{self, Memo},
};

#[tokio::test]
#[ignore = "builds kube-rs: cargo xtask e2e operators"]
async fn a_kube_rs_operator_reconciles_with_a_finalizer_and_status() {
    let package = xtask::repository().join("tests/tests/operators/kube-rs");
    let target = Path::new(env!("CARGO_TARGET_TMPDIR")).join("kube-rs");
    xtask::cargo(["build", "--locked"]).current_dir(package).env("CARGO_TARGET_DIR", &target).succeeds();

    let cluster = Cluster::up(NO_NODES);
    let start = || {
        let mut operator = Command::new(target.join("debug/memo-operator"));
        Running::start(operator.env("KUBECONFIG", cluster.dir().join("kubeconfig")))
    };
    let defining = start();
    let selection = Some(proto::Selection::all(Memo::resource()));
    let list = proto::ListRequest { selection, ..Default::default() };
    until("Memos are served", async || cluster.client().list(list.clone()).await.is_ok()).await;
    drop(defining);

    memo::are_reconciled(&cluster, start).await;
}
