//! Services, from a pod's readiness to the address that clients use.

use std::{
    collections::BTreeSet,
    fs,
    io::{Read, Write},
    net::TcpStream,
};

use flyball_api::{
    ObjectKey,
    kinds::{Event, Namespace, Node, PodView, Service},
    proto::{DiscoverRequest, Selection},
};
use flyball_tests::{Cluster, Run, eventually, until};

use crate::{hello, hello_pods};

fn service(type_: &str) -> String {
    format!(
        "---\napiVersion: v1\nkind: Service\nmetadata: {{name: hello}}\n\
         spec: {{type: {type_}, selector: {{app: hello}}, ports: [{{port: 18081, targetPort: http}}]}}\n"
    )
}

/// The pods that answer thirty requests, if every request is answered.
fn answering(address: &str) -> Option<BTreeSet<String>> {
    let ask = |_| {
        let (mut connection, mut page) = (TcpStream::connect((address, 18081)).ok()?, String::new());
        connection.write_all(b"GET / HTTP/1.0\r\n\r\n").ok()?;
        connection.read_to_string(&mut page).ok()?;
        Some(page.split_once(" from ")?.1.split_once(',')?.0.to_owned())
    };
    (0..30).map(ask).collect()
}

#[tokio::test]
async fn a_services_address_spreads_requests_over_ready_pods_only() {
    let cluster = Cluster::up("--nodes 2");
    let probe = format!(r#"exec: {{command: [sh, -c, 'test ! -e "$0/$POD_NAME"', {:?}]}}"#, cluster.dir());
    cluster.apply(&(hello(3).replace("httpGet:\n              port: http", &probe) + &service("ClusterIP")));
    let mut pods: BTreeSet<_> =
        hello_pods(&cluster).await.iter().map(|pod| pod.metadata.name.to_string()).collect();
    for pod in cluster.list::<PodView>().await {
        let range = cluster.find::<Node>(pod.node().unwrap()).await.unwrap().spec.pod_cidr;
        assert!(pod.status.pod_ip.unwrap().starts_with(range.trim_end_matches("0/24")), "outside {range}");
    }
    let address = cluster.find::<Service>("hello").await.unwrap().spec.cluster_ip.unwrap();
    until("all three answer", async || answering(&address).as_ref() == Some(&pods)).await;

    fs::write(cluster.dir().join(pods.pop_first().unwrap()), "unready").unwrap();
    until("only the other two answer", async || answering(&address).as_ref() == Some(&pods)).await;
}

#[tokio::test]
async fn a_load_balancer_gets_an_address_and_its_namespace_leaves_nothing_behind() {
    let cluster = Cluster::up("--runtime simulated");
    cluster.apply("{apiVersion: v1, kind: Namespace, metadata: {name: shop}}");
    cluster.write("shop.yaml", &(hello(3) + &service("LoadBalancer")));
    cluster.flyball("apply -n shop -f shop.yaml").succeeds();
    let client = cluster.client();
    eventually("the Service has an address", async || {
        let service = client.find::<Service>(&ObjectKey::new("shop", "hello")).await.unwrap()?;
        service.status.load_balancer?.ingress?.pop()?.ip
    })
    .await;
    until("the pods run", async || cluster.flyball("get deployments -n shop").succeeds().contains("3/3"))
        .await;

    cluster.flyball("delete namespace shop").succeeds();
    assert!(cluster.find::<Namespace>("shop").await.is_none());
    for served in
        client.discover(DiscoverRequest {}).await.unwrap().resources.iter().filter(|served| served.namespaced)
    {
        let left = client.list_all(Selection::all(&served.into()).namespace("shop")).await.unwrap();
        assert_eq!(left, [], "{}", served.resource);
    }
}

#[tokio::test]
async fn of_two_load_balancers_on_one_port_only_the_one_that_is_served_has_addresses() {
    let cluster = Cluster::up("--nodes 1");
    let second = service("LoadBalancer").replace("{name: hello}", "{name: second}");
    cluster.apply(&(hello(1) + &service("LoadBalancer") + &second));
    let address = async |name| cluster.find::<Service>(name).await?.status.load_balancer?.ingress?.pop()?.ip;
    let first = eventually("the first has an address", async || address("hello").await).await;
    until("the second says why it has none", async || {
        let events = cluster.list::<Event>().await;
        events.iter().any(|event| event.message.contains("is in use by the Service default/hello"))
    })
    .await;
    assert_eq!(address("second").await, None);

    cluster.flyball("delete service hello").succeeds();
    until("the second has the address", async || address("second").await.as_ref() == Some(&first)).await;
    until("it is served there", async || answering(&first).is_some()).await;
}
