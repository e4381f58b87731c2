//! Parts of a node and the API server in one thread, on a paused clock.

use std::{collections::BTreeSet, fs, sync::Arc, time::Duration};

use axum::{Extension, response::Response};
use flyball_api::{
    Kind, ObjectKey,
    kinds::{Lease, Phase, PodView, ServiceAccount},
    proto::{CreateRequest, Target},
};
use flyball_apiserver::{ClientCertificate, Config, Server, ServerConfig};
use flyball_client::{Client, Transport};
use flyball_control_loop::Clock;
use flyball_node::{
    client::NodeClient,
    objects::{ObjectCache, ObjectReader},
    pod::Pod,
};
use flyball_node_agent::{Agent, Nodes};
use flyball_node_volumes::{PodVolumes, VolumeEvent, VolumeManager};
use flyball_runtime::{Runtime, SimulatedRuntime};
use flyball_store::MemoryStore;
use jiff::Timestamp;
use serde_json::json;
use tokio::{
    sync::{mpsc, watch},
    time::{Instant, sleep, timeout},
};
use tonic::body::Body;
use tower::ServiceExt;

async fn serve(clock: Clock) -> (Server, Client) {
    let config = ServerConfig {
        api: Config { clock: Arc::new(move || clock.now()), ..Config::default() },
        root_pem: String::new(),
        token_key: flyball_apiserver::new_key().unwrap(),
        tokens: Default::default(),
        edge: Default::default(),
    };
    let server = Server::start(Arc::new(MemoryStore::new()), config).await.unwrap();
    let router =
        server.router().layer(Extension(ClientCertificate::new("admin", ["system:masters"], Timestamp::MAX)));
    let service = router.into_service::<Body>().map_response(|response: Response| response.map(Body::new));
    let transport = Transport::new(service.map_err(|never| match never {}));
    (server, Client::over(move || transport.clone()))
}

#[tokio::test(start_paused = true)]
async fn simulated_nodes_live_by_the_virtual_clock() {
    let start = Timestamp::from_second(1_000_000_000).unwrap();
    let clock = Clock::starting_at(start);
    let (_server, client) = serve(clock).await;
    let agent = || {
        let runtime = Arc::new(SimulatedRuntime::new("10.0.0.0/24".parse().unwrap(), clock).unwrap());
        let (client, nodes) = (client.clone(), Nodes { name: "node".into(), count: Some(2) });
        let heartbeat = Duration::from_secs(10);
        tokio::spawn(
            Agent {
                client,
                runtime,
                clock,
                nodes,
                heartbeat,
                api_server: None,
                csi: None,
                network: None,
                eviction: Default::default(),
            }
            .run(|| ()),
        )
    };
    let key = |name| ObjectKey::new("default", name);
    for (name, policy) in [("server", "Always"), ("job", "Never")] {
        let pod = json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name}, "spec": {
            "nodeName": "node-1", "restartPolicy": policy, "activeDeadlineSeconds": 100,
            "initContainers": [{"name": "init", "image": "i"}], "containers": [{"name": "main", "image": "i"}],
        }});
        let target = Some(Target::new(PodView::resource(), &key(name)));
        client.create(CreateRequest { target, json: pod.to_string(), options: None }).await.unwrap();
    }
    let pod = async |name| client.find::<PodView>(&key(name)).await.unwrap().unwrap();

    let first = agent();
    sleep(Duration::from_secs(50)).await;
    let server = pod("server").await;
    assert_eq!((server.ready_since(), pod("job").await.status.phase), (Some(start), Phase::Succeeded));

    first.abort();
    agent();
    sleep(Duration::from_secs(49)).await;
    assert_eq!(pod("server").await, server);
    sleep(Duration::from_secs(2)).await;
    assert_eq!(pod("server").await.status.reason, "DeadlineExceeded");
    let lease = client.find::<Lease>(&ObjectKey::new("kube-node-lease", "node-0")).await.unwrap().unwrap();
    assert_eq!(lease.spec.renew_time.unwrap().0.as_second() - start.as_second(), 100);
}

#[tokio::test(start_paused = true)]
async fn a_mounted_token_is_renewed_on_time_with_nothing_else_to_prompt_it() {
    let clock = Clock::starting_at(Timestamp::from_second(1_000_000_000).unwrap());
    let (_server, client) = serve(clock).await;
    let key = ObjectKey::new("default", "app");
    let token = json!({"serviceAccountToken": {"path": "token", "expirationSeconds": 1000}});
    let spec = json!({
        "serviceAccountName": "app", "automountServiceAccountToken": false,
        "containers": [{"name": "main", "image": "i", "volumeMounts": [{"name": "v", "mountPath": "/v"}]}],
        "volumes": [{"name": "v", "projected": {"sources": [token]}}],
    });
    for (resource, object) in [
        (
            ServiceAccount::resource(),
            json!({"apiVersion": "v1", "kind": "ServiceAccount", "metadata": {"name": "app"}}),
        ),
        (
            Pod::resource(),
            json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "app"}, "spec": spec}),
        ),
    ] {
        let target = Some(Target::new(resource, &key));
        client.create(CreateRequest { target, json: object.to_string(), options: None }).await.unwrap();
    }
    let (_pod, updates) = watch::channel(Arc::new(client.find::<Pod>(&key).await.unwrap().unwrap()));

    let machine = SimulatedRuntime::new("10.0.0.0/24".parse().unwrap(), clock).unwrap().machine().clone();
    let (address, folder) = (machine.address, tempfile::tempdir().unwrap());
    let manager = VolumeManager::new(Arc::new(NodeClient::new(client.clone(), clock)), machine, None);
    let objects = ObjectReader::new(Arc::new(ObjectCache::new(client)));
    let volumes = PodVolumes::new(Arc::new(manager), objects, address, folder.path().into());
    let (start, (sender, mut events)) = (Instant::now(), mpsc::unbounded_channel());
    let refresh = volumes.run(updates, |event| sender.send(event).unwrap());
    let check = async {
        let mut tokens = BTreeSet::new();
        for second in [0, 800, 1600] {
            let event = timeout(Duration::from_secs(1000), events.recv()).await.unwrap();
            assert_eq!(event, Some(VolumeEvent::Mounted));
            assert!(start.elapsed().as_secs().abs_diff(second) <= 2, "{:?}", start.elapsed());
            assert!(tokens.insert(fs::read_to_string(folder.path().join("v/token")).unwrap()));
        }
        volumes.close();
    };
    tokio::join!(refresh, check);
}
