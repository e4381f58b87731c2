//! An operator on kopf, which writes through the official Python client.

use flyball_control_loop::{CustomKind, kinds::Event};
use flyball_tests::{Cluster, until};

use crate::{
    NO_NODES, Running,
    memo::{self, Memo},
};

#[tokio::test]
#[ignore = "needs Python 3 with venv: cargo xtask e2e operators"]
async fn a_kopf_operator_reconciles_with_a_finalizer_and_status() {
    let cluster = Cluster::up(NO_NODES);
    cluster.apply(&Memo::definition().to_string());
    let start = || {
        let mut kopf = xtask::tools::python().unwrap();
        kopf.args(["-m", "kopf", "run", "--all-namespaces", "--quiet"]);
        kopf.arg(xtask::repository().join("tests/tests/operators/python/memos.py"));
        Running::start(kopf.env("KUBECONFIG", cluster.dir().join("kubeconfig")))
    };
    memo::are_reconciled(&cluster, start).await;

    let _operator = start();
    cluster.apply("{apiVersion: example.com/v1, kind: Memo, metadata: {name: loud}, spec: {text: hi}}");
    let is_ours =
        |event: &Event| event.reason == "Copied" && event.involved_object.name == Some("loud".into());
    until("kopf has posted an event", async || cluster.list::<Event>().await.iter().any(is_ours)).await;
}
