use std::net::{Ipv4Addr, SocketAddr};

use expect_test::expect;
use flyball_api::{
    Kind,
    kinds::{EndpointSlice, Service},
};
use flyball_node::pod::Pod;
use flyball_runtime::DnsConfig;
use hickory_proto::rr::{RData, Record};
use itertools::Itertools;
use serde_json::{Value, json};

use super::*;

fn server(upstream: Upstream) -> Arc<Server> {
    let mut zone = Zone::new("cluster.local").unwrap();
    let ports = json!([{"name": "http", "port": 80}, {"name": "dns", "port": 53, "protocol": "UDP"}]);
    let members = json!([
        {"addresses": ["10.1.0.2"], "hostname": "db-0"},
        {"addresses": ["10.1.0.3"]},
        {"addresses": ["10.1.0.4"], "hostname": "db-2", "conditions": {"ready": false}},
    ]);
    let crowd = (0..5000).map(|n| json!({"addresses": [Ipv4Addr::from(0x0a02_0000 + n)]})).collect_vec();
    let alias = |target| json!({"type": "ExternalName", "externalName": target});
    for (name, spec, endpoints) in [
        ("web", json!({"clusterIP": "10.96.0.7", "ports": ports}), json!([{"addresses": ["10.1.0.9"]}])),
        ("db", json!({"clusterIP": "None", "ports": ports}), members),
        ("empty", json!({"clusterIP": "None", "ports": ports}), json!([])),
        ("crowd", json!({"clusterIP": "None", "ports": ports}), json!(crowd)),
        ("near", alias("web.shop.svc.cluster.local."), json!([])),
        ("far", alias("example.test"), json!([])),
        ("circle", alias("circle.shop.svc.cluster.local"), json!([])),
    ] {
        let service = json!({"metadata": {"namespace": "shop", "name": name}, "spec": spec});
        let slice = json!({"ports": [{"name": "http", "port": 8080}], "endpoints": endpoints});
        let (service, slice) = (
            Service::decode(&service.to_string()).unwrap(),
            EndpointSlice::decode(&slice.to_string()).unwrap(),
        );
        zone.set(&service.metadata.key(), Some(&service), &[&slice]);
    }
    Arc::new(Server { zone: RwLock::new(zone), upstream })
}

fn isolated() -> Arc<Server> {
    server(Upstream::new("/dev/null".into()))
}

/// `question` is a type and a name, in which `@` stands for the namespace's domain.
fn request(question: &str) -> Message {
    let (kind, name) = question.split_once(' ').unwrap();
    let name = Name::from_ascii(name.replace('@', "shop.svc.cluster.local.")).unwrap();
    let mut request = Message::new(0, MessageType::Query, OpCode::Query);
    request.add_query(Query::query(name, kind.parse().unwrap()));
    request
}

async fn ask(server: &Server, request: &Message, transport: Transport) -> Message {
    Message::from_vec(&server.reply(&request.to_vec().unwrap(), transport).await.unwrap()).unwrap()
}

async fn transcript(server: &Server, questions: &str) -> String {
    let mut lines = String::new();
    for question in questions.split(", ") {
        let reply = ask(server, &request(question), Transport::Udp).await;
        let data = reply
            .answers
            .iter()
            .chain(&reply.additionals)
            .map(|record| format!(" [{}]", record.data))
            .join("");
        let authority = if reply.authorities.is_empty() { "" } else { " SOA" };
        lines += &format!("{question}: {:?}{data}{authority}\n", reply.metadata.response_code);
    }
    lines.replace("shop.svc.cluster.local.", "@")
}

#[tokio::test]
async fn services_and_pods_have_their_records() {
    let questions = "A web.@, A WEB.Shop.SVC.Cluster.Local., A db.@, A db-0.db.@, A 10-1-0-3.db.@, \
        SRV _http._tcp.web.@, SRV _http._tcp.db.@, SRV web.@, A 10-1-0-3.shop.pod.cluster.local., \
        PTR 7.0.96.10.in-addr.arpa., PTR 2.0.1.10.in-addr.arpa., A near.@, CNAME far.@, TXT dns-version.cluster.local.";
    expect![[r#"
        A web.@: NoError [10.96.0.7]
        A WEB.Shop.SVC.Cluster.Local.: NoError [10.96.0.7]
        A db.@: NoError [10.1.0.3] [10.1.0.2]
        A db-0.db.@: NoError [10.1.0.2]
        A 10-1-0-3.db.@: NoError [10.1.0.3]
        SRV _http._tcp.web.@: NoError [0 100 80 web.@] [10.96.0.7]
        SRV _http._tcp.db.@: NoError [0 100 8080 10-1-0-3.db.@] [0 100 8080 db-0.db.@] [10.1.0.3] [10.1.0.2]
        SRV web.@: NoError [0 100 80 web.@] [0 100 53 web.@] [10.96.0.7]
        A 10-1-0-3.shop.pod.cluster.local.: NoError [10.1.0.3]
        PTR 7.0.96.10.in-addr.arpa.: NoError [web.@]
        PTR 2.0.1.10.in-addr.arpa.: NoError [db-0.db.@]
        A near.@: NoError [web.@] [10.96.0.7]
        CNAME far.@: NoError [example.test.]
        TXT dns-version.cluster.local.: NoError [1.1.0]
    "#]]
    .assert_eq(&transcript(&isolated(), questions).await);
}

#[tokio::test]
async fn a_missing_name_differs_from_a_missing_record() {
    let questions = "AAAA web.@, AAAA db-0.db.@, A @, A svc.cluster.local., SRV _tcp.web.@, A _http._tcp.web.@, \
        AAAA near.@, A none.@, A empty.@, SRV empty.@, A db-2.db.@, A other.svc.cluster.local., SRV _http._udp.web.@, \
        SRV _dns._udp.db.@, A example.test.@, A 10-1-0-300.shop.pod.cluster.local., AXFR cluster.local., A example.test.";
    expect![[r#"
        AAAA web.@: NoError SOA
        AAAA db-0.db.@: NoError SOA
        A @: NoError SOA
        A svc.cluster.local.: NoError SOA
        SRV _tcp.web.@: NoError SOA
        A _http._tcp.web.@: NoError SOA
        AAAA near.@: NoError [web.@] SOA
        A none.@: NXDomain SOA
        A empty.@: NXDomain SOA
        SRV empty.@: NXDomain SOA
        A db-2.db.@: NXDomain SOA
        A other.svc.cluster.local.: NXDomain SOA
        SRV _http._udp.web.@: NXDomain SOA
        SRV _dns._udp.db.@: NXDomain SOA
        A example.test.@: NXDomain SOA
        A 10-1-0-300.shop.pod.cluster.local.: NXDomain SOA
        AXFR cluster.local.: Refused
        A example.test.: ServFail
    "#]]
    .assert_eq(&transcript(&isolated(), questions).await);
}

#[tokio::test]
async fn a_removed_service_leaves_no_record() {
    let server = isolated();
    server.zone().write().set(&flyball_api::ObjectKey::new("shop", "web"), None, &[]);
    expect![[r#"
        A web.@: NXDomain SOA
        A near.@: NXDomain [web.@] SOA
        PTR 7.0.96.10.in-addr.arpa.: ServFail
    "#]]
    .assert_eq(&transcript(&server, "A web.@, A near.@, PTR 7.0.96.10.in-addr.arpa.").await);
}

#[tokio::test]
async fn a_long_answer_is_cut_to_what_the_client_takes() {
    let (server, plain) = (isolated(), request("A crowd.@"));
    let mut extended = plain.clone();
    extended.set_edns(own_edns());
    for (request, transport, max_bytes) in [
        (&plain, Transport::Udp, 512),
        (&extended, Transport::Udp, 1232),
        (&plain, Transport::Tcp, 65535),
        (&request("SRV _http._tcp.crowd.@"), Transport::Tcp, 65535),
    ] {
        let bytes = server.reply(&request.to_vec().unwrap(), transport).await.unwrap();
        let reply = Message::from_vec(&bytes).unwrap();
        assert!(
            reply.metadata.truncation && (max_bytes - 80..=max_bytes).contains(&bytes.len()),
            "{max_bytes}: {}",
            bytes.len()
        );
        assert_eq!(reply.edns.is_some(), request.edns.is_some());
    }
}

#[tokio::test]
async fn a_malformed_query_is_refused_or_ignored() {
    let (server, valid) = (isolated(), request("A web.@"));
    let code = async |request: &Message| ask(&server, request, Transport::Udp).await.metadata.response_code;
    assert_eq!(code(&request("A circle.@")).await, ResponseCode::ServFail);
    assert_eq!(code(&Message::new(0, MessageType::Query, OpCode::Query)).await, ResponseCode::FormErr);
    assert_eq!(code(&Message::new(0, MessageType::Query, OpCode::Update)).await, ResponseCode::NotImp);
    assert_eq!(server.reply(&valid.clone().into_response().to_vec().unwrap(), Transport::Udp).await, None);
    let bytes = valid.to_vec().unwrap();
    for length in 0..bytes.len() {
        let reply = server.reply(&bytes[..length], Transport::Udp).await;
        let code = reply.map(|reply| Message::from_vec(&reply).unwrap().metadata.response_code);
        assert_eq!(code, (length >= 12).then_some(ResponseCode::FormErr));
    }
}

/// Answers every query with one address, and on TCP with another.
async fn mock_upstream() -> SocketAddr {
    let answer = |query: &[u8], last: u8| {
        let mut reply = Message::from_vec(query).unwrap().into_response();
        let data = RData::from(Ipv4Addr::new(192, 0, 2, last));
        reply.add_answer(Record::from_rdata(reply.queries[0].name.clone(), 60, data));
        reply.to_vec().unwrap()
    };
    let (listener, socket) = both_transports().await;
    let address = listener.local_addr().unwrap();
    tokio::spawn(async move {
        let mut query = [0; 512];
        loop {
            tokio::select! {
                Ok((length, client)) = socket.recv_from(&mut query) => {
                    socket.send_to(&answer(&query[..length], 1), client).await.unwrap();
                }
                Ok((stream, _)) = listener.accept() => {
                    let mut client = framed(stream);
                    let query = client.next().await.unwrap().unwrap();
                    client.send(Bytes::from(answer(&query, 2))).await.unwrap();
                }
            }
        }
    });
    address
}

async fn both_transports() -> (TcpListener, UdpSocket) {
    loop {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        if let Ok(socket) = UdpSocket::bind(listener.local_addr().unwrap()).await {
            return (listener, socket);
        }
    }
}

#[tokio::test]
async fn other_names_are_forwarded_past_a_dead_server() {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, "nameserver 127.0.0.2\nnameserver 127.0.0.1\n").unwrap();
    let mut upstream = Upstream::new(file.path().into());
    upstream.port = mock_upstream().await.port();
    let server = server(upstream);
    expect![[r#"
        A example.test.: NoError [192.0.2.1]
        A far.@: NoError [example.test.] [192.0.2.1]
        A none.@: NXDomain SOA
    "#]]
    .assert_eq(&transcript(&server, "A example.test., A far.@, A none.@").await);
    let reply = ask(&server, &request("A example.test."), Transport::Tcp).await;
    assert_eq!(reply.answers[0].data.to_string(), "192.0.2.2");
}

#[tokio::test]
async fn only_clients_are_answered() {
    let (server, (listener, socket)) = (isolated(), both_transports().await);
    let (address, is_client) =
        (socket.local_addr().unwrap(), |client: IpAddr| client == IpAddr::from([127, 0, 0, 3]));
    tokio::spawn(server.clone().serve_datagrams(socket, is_client));
    tokio::spawn(server.serve_streams(listener, is_client));
    let query = request("A web.@").to_vec().unwrap();
    let (stranger, client) =
        (UdpSocket::bind("127.0.0.1:0").await.unwrap(), UdpSocket::bind("127.0.0.3:0").await.unwrap());
    for socket in [&stranger, &client] {
        socket.send_to(&query, address).await.unwrap();
    }
    client.recv(&mut [0; 512]).await.unwrap();
    assert!(stranger.try_recv(&mut [0; 512]).is_err());
    assert!(framed(TcpStream::connect(address).await.unwrap()).next().await.is_none());
}

fn resolver(spec: Value) -> anyhow::Result<String> {
    let node = "# generated\nnameserver 127.0.0.53\nnameserver 192.0.2.53 # second\nsearch old\nsearch corp. .\noptions edns0 ndots:1";
    let pod = Pod::decode(&json!({"metadata": {"namespace": "shop"}, "spec": spec}).to_string())?;
    let DnsConfig { servers, searches, options } =
        ResolvConf::parse(node).for_pod(&pod, [10, 96, 0, 1].into(), "k")?;
    Ok([servers, searches, options].map(|words| words.join(" ")).join(" | "))
}

#[test]
fn a_pods_resolver_follows_its_policy_and_its_own_settings() {
    let own = json!({
        "nameservers": ["192.0.2.53", "192.0.2.54", "192.0.2.55"],
        "searches": ["corp", "lab"],
        "options": [{"name": "ndots", "value": "2"}, {"name": "rotate"}],
    });
    let specs = [
        json!({}),
        json!({"hostNetwork": true}),
        json!({"hostNetwork": true, "dnsPolicy": "ClusterFirstWithHostNet"}),
        json!({"dnsPolicy": "Default"}),
        json!({"dnsConfig": own}),
        json!({"dnsPolicy": "None", "dnsConfig": own}),
    ];
    expect![[r#"
        10.96.0.1 | shop.svc.k svc.k k corp | ndots:5
        127.0.0.53 192.0.2.53 | corp | edns0 ndots:1
        10.96.0.1 | shop.svc.k svc.k k corp | ndots:5
        10.96.0.1 192.0.2.53 | corp | edns0 ndots:1
        10.96.0.1 192.0.2.53 192.0.2.54 | shop.svc.k svc.k k corp lab | ndots:2 rotate
        192.0.2.53 192.0.2.54 192.0.2.55 | corp lab | ndots:2 rotate
    "#]]
    .assert_eq(&specs.map(|spec| resolver(spec).unwrap() + "\n").concat());
    assert!(resolver(json!({"dnsConfig": {"options": [{"name": "a\nnameserver"}]}})).is_err());
}
