use std::net::SocketAddr;

use expect_test::expect;
use flyball_api::{Kind, kinds::Protocol};
use itertools::Itertools;
use serde_json::{Value, json};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpListener, TcpStream, UdpSocket},
};

use super::*;

/// Each Service has two copies of `slice`. The nodes are `a` at 127.1.0.1 and `b` at 127.2.0.1.
fn cluster(services: &[(&str, Value)], slice: Value) -> Snapshot {
    fn named<K: Kind>(name: &str, json: &Value) -> K {
        let mut object = K::decode(&json.to_string()).unwrap();
        object.meta_mut().name = name.into();
        object
    }
    let mut cluster = Snapshot::default();
    for (name, address) in [("a", "127.1.0.1"), ("b", "127.2.0.1")] {
        let addresses = json!([{"type": "InternalIP", "address": address}]);
        let spec = json!({"podCIDR": format!("{address}/16")});
        cluster.insert(named::<Node>(name, &json!({"spec": spec, "status": {"addresses": addresses}})));
    }
    for (name, service) in services {
        cluster.insert(named::<Service>(name, service));
        for copy in 0..2 {
            let mut slice = named::<EndpointSlice>(&format!("{name}-{copy}"), &slice);
            slice.metadata.labels.insert(EndpointSlice::SERVICE_NAME, *name);
            cluster.insert(slice);
        }
    }
    cluster
}

fn routes_on_a(service: &str, cluster: &Snapshot) -> BTreeMap<Frontend, Arc<Route>> {
    routes(cluster.get(&ObjectKey::cluster_wide(service)).unwrap(), cluster, "a", [127, 1, 0, 1].into())
}

/// A load balancer on port 8000 of both nodes, with `spec` over that.
fn balanced(mut spec: Value) -> Value {
    spec["ports"] = json!([{"port": 8000, "nodePort": 30000}]);
    json!({"spec": spec, "status": {"loadBalancer": {"ingress": [{"ip": "127.1.0.1"}, {"ip": "127.2.0.1"}]}}})
}

fn slice_on(node: &str) -> Value {
    json!({"ports": [{"port": 80}], "endpoints": [{"addresses": ["127.9.0.2"], "nodeName": node}]})
}

fn addresses(routes: &BTreeMap<Frontend, Arc<Route>>) -> String {
    routes.keys().map(|frontend| frontend.address).join(" ")
}

fn routes_to(conditions: [Value; 3]) -> String {
    let service = json!({"spec": {"clusterIP": "127.5.0.1", "externalIPs": ["192.0.2.1", "127.6.0.1"], "ports": [
        {"name": "web", "port": 8000, "nodePort": 30000},
        {"name": "web", "port": 8000, "protocol": "UDP"},
    ]}});
    let endpoint =
        |(number, conditions)| json!({"addresses": [format!("127.1.0.{number}")], "conditions": conditions});
    let slice = json!({"ports": [{"name": "web", "port": 80}], "endpoints": (2..).zip(conditions).map(endpoint).collect_vec()});
    let cluster = cluster(&[("web", service)], slice);
    let routes = routes_on_a("web", &cluster);
    routes
        .iter()
        .map(|(frontend, route)| {
            format!("{} {:?} {:?}\n", frontend.address, frontend.binding, route.backends)
        })
        .join("")
}

#[test]
fn only_ready_endpoints_are_used_while_there_are_any() {
    let (unready, draining) =
        (json!({"ready": false}), json!({"ready": false, "serving": true, "terminating": true}));
    expect![[r#"
        127.0.0.1:30000 Exclusive [127.1.0.2:80, 127.1.0.4:80]
        127.1.0.1:30000 NodeOnly [127.1.0.2:80, 127.1.0.4:80]
        127.5.0.1:8000 Shared [127.1.0.2:80, 127.1.0.4:80]
        127.6.0.1:8000 Exclusive [127.1.0.2:80, 127.1.0.4:80]
    "#]]
    .assert_eq(&routes_to([json!({"ready": true}), draining.clone(), json!({})]));
    assert!(routes_to([unready.clone(), draining, unready.clone()]).ends_with(" [127.1.0.3:80]\n"));
    assert_eq!(routes_to([unready.clone(), unready.clone(), unready]), "");
}

#[test]
fn a_local_policy_closes_the_addresses_of_a_node_without_endpoints() {
    let services = [("web", balanced(json!({"externalTrafficPolicy": "Local"})))];
    let open = |node| addresses(&routes_on_a("web", &cluster(&services, slice_on(node))));
    assert_eq!(open("a"), "127.0.0.1:30000 127.1.0.1:8000 127.1.0.1:30000");
    assert_eq!(open("b"), "127.0.0.1:30000 127.2.0.1:8000");
}

#[tokio::test]
async fn a_local_internal_policy_keeps_a_pod_on_its_own_node() {
    let spec = json!({"clusterIP": "127.5.0.1", "ports": [{"port": 8000}], "internalTrafficPolicy": "Local"});
    let cluster = cluster(&[("web", json!({"spec": spec}))], slice_on("b"));
    let (frontend, route) = routes_on_a("web", &cluster).pop_first().unwrap();
    for (client, reachable) in [("127.1.0.7:1", 0), ("127.2.0.7:1", 1), ("127.0.0.1:1", 1)] {
        assert_eq!(route.backends_for(frontend, client.parse().unwrap()).await.len(), reachable, "{client}");
    }
}

#[test]
fn only_the_winner_of_an_address_listens_there() {
    let external = json!({"spec": {"externalIPs": ["127.1.0.1", "127.6.0.1"], "ports": [{"port": 8000}]}});
    let mut cluster = cluster(&[("external", external), ("web", balanced(json!({})))], slice_on("a"));
    assert_eq!(addresses(&routes_on_a("external", &cluster)), "127.6.0.1:8000");
    let mut web = cluster.get::<Service>(&ObjectKey::cluster_wide("web")).unwrap().clone();
    web.status.load_balancer = None;
    cluster.insert(web);
    assert_eq!(addresses(&routes_on_a("external", &cluster)), "127.1.0.1:8000 127.6.0.1:8000");
}

#[test]
fn source_ranges_guard_the_balancer_alone() {
    let services = [("web", balanced(json!({"loadBalancerSourceRanges": ["127.7.0.0/16"]})))];
    for (frontend, route) in routes_on_a("web", &cluster(&services, slice_on("a"))) {
        assert!(route.admits([127, 7, 0, 9].into()));
        assert_eq!(route.admits([127, 0, 0, 1].into()), frontend.address.port() == 30000);
    }
}

#[tokio::test]
async fn a_client_outside_the_source_ranges_reaches_no_backend() {
    let backend = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let backends = vec![backend.local_addr().unwrap()];
    let frontend = SocketAddr::from(([127, 0, 0, 2], backends[0].port()));
    tokio::spawn(async move { backend.accept().await.unwrap().0.write_u8(1).await });
    let (routing, routes) = watch::channel(route([]));
    serve(frontend, Protocol::Tcp, routes).await;
    for (range, answer) in [("127.7.0.0/16", None), ("127.0.0.0/16", Some(1))] {
        let sources = Some([range.parse().unwrap()].into());
        routing.send_replace(Arc::new(Route { backends: backends.clone(), sources, ..Route::default() }));
        assert_eq!(TcpStream::connect(frontend).await.unwrap().read_u8().await.ok(), answer);
    }
}

#[test]
fn a_sticky_client_keeps_its_backend() {
    let backends = (1..=5).map(|port| SocketAddr::from(([127, 0, 0, 1], port))).collect_vec();
    for (is_sticky, distinct) in [(true, 1), (false, 5)] {
        let route = Route { backends: backends.clone(), is_sticky, ..Route::default() };
        assert_eq!(
            (0..9).map(|turn| route.candidates(&backends, [127, 0, 0, 9].into(), turn)[0]).unique().count(),
            distinct
        );
    }
}

fn route(backends: impl IntoIterator<Item = SocketAddr>) -> Arc<Route> {
    Arc::new(Route { backends: backends.into_iter().sorted().collect(), ..Route::default() })
}

/// Tests run on one thread, so the frontend is bound once its task has been polled.
async fn serve(
    address: SocketAddr,
    protocol: Protocol,
    routes: watch::Receiver<Arc<Route>>,
) -> tokio::task::JoinHandle<()> {
    let (frontend, (bound, is_bound)) =
        (Frontend { address, protocol, binding: Binding::Shared }, tokio::sync::oneshot::channel());
    let task = tokio::spawn(async move {
        bound.send(()).unwrap();
        relay::serve(frontend, routes, &Arc::new(Semaphore::new(99))).await.unwrap();
    });
    is_bound.await.unwrap();
    task
}

#[tokio::test]
async fn connections_are_spread_past_a_dead_backend_and_a_dead_agent() {
    let mut backends = Vec::new();
    for name in [b'a', b'b'] {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        backends.push(listener.local_addr().unwrap());
        tokio::spawn(async move {
            loop {
                listener.accept().await.unwrap().0.write_u8(name).await.unwrap();
            }
        });
    }
    // A port that this test holds on one loopback address is its own on the others.
    let beside = |last| SocketAddr::from(([127, 0, 0, last], backends[0].port()));
    let (frontend, dead) = (beside(2), beside(3));
    let (_route, routes) = watch::channel(route(backends.iter().copied().chain([dead])));
    let first = serve(frontend, Protocol::Tcp, routes.clone()).await;
    serve(frontend, Protocol::Tcp, routes).await;
    first.abort();
    first.await.unwrap_err();
    let mut names = BTreeSet::new();
    for _ in 0..3 {
        names.insert(TcpStream::connect(frontend).await.unwrap().read_u8().await.unwrap());
    }
    assert_eq!(names, [b'a', b'b'].into());
}

#[tokio::test]
async fn a_flow_of_datagrams_moves_when_its_backend_leaves() {
    let bind = async || UdpSocket::bind("127.0.0.1:0").await.unwrap();
    let (client, backends) = (bind().await, [bind().await, bind().await]);
    let frontend = SocketAddr::from(([127, 0, 0, 2], client.local_addr().unwrap().port()));
    let (routing, routes) = watch::channel(route([]));
    serve(frontend, Protocol::Udp, routes).await;
    for backend in backends {
        routing.send_replace(route([backend.local_addr().unwrap()]));
        let mut datagram = [0; 4];
        client.send_to(b"ping", frontend).await.unwrap();
        let (_, flow) = backend.recv_from(&mut datagram).await.unwrap();
        assert_eq!(&datagram, b"ping");
        backend.send_to(b"pong", flow).await.unwrap();
        assert_eq!((client.recv_from(&mut datagram).await.unwrap().1, &datagram), (frontend, b"pong"));
    }
}
