//! The tour behind `cargo xtask demo`.

use std::process::Command;

use flyball_demo::Page;
use flyball_tests::{Cluster, Run, program};

use crate::hello_pods;

pub fn tour(cluster: &Cluster) -> String {
    Command::new(program("flyball-demo")).args(["--port", "0", "--dir"]).arg(cluster.dir()).succeeds()
}

#[tokio::test]
async fn the_tour_recovers_from_everything_and_can_be_repeated() {
    let cluster = Cluster::unstarted();
    for _ in 0..2 {
        let said = tour(&cluster);
        let counts = ["Hello v1", "kill -9", "✓", "Hello v2"].map(|text| said.matches(text).count());
        assert_eq!(counts, [3, 2, 4, 3], "{said}");
        cluster.flyball("status").succeeds();
        for pod in hello_pods(&cluster).await {
            assert!(Page::fetch(&pod).await.unwrap().text.starts_with("Hello v2"));
        }
    }
}
