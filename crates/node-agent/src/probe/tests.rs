use flyball_control_loop::Clock;
use flyball_runtime::SimulatedRuntime;
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::{
    io::{AsyncBufReadExt, AsyncWriteExt, BufReader},
    net::TcpListener,
};

use super::*;

fn prober(container: Value, notify: impl Fn(ProbeResult) + Send + Sync + 'static) -> Prober {
    Prober {
        runtime: Arc::new(SimulatedRuntime::new("10.0.0.0/24".parse().unwrap(), Clock::System).unwrap()),
        container: serde_json::from_value(container).unwrap(),
        run: RunId { pod: "pod".into(), container: "a".into(), attempt: 0 },
        address: [127, 0, 0, 1].into(),
        age: Duration::ZERO,
        notify: Box::new(notify),
    }
}

/// What is found within a minute, and after how many milliseconds.
async fn findings(container: Value) -> Vec<(u128, ProbeResult)> {
    let (found, begun) = (Arc::new(Mutex::new(Vec::new())), Instant::now());
    let list = found.clone();
    let prober = prober(container, move |result| list.lock().push((begun.elapsed().as_millis(), result)));
    let health = Health::at_start(&prober.container);
    let _ = timeout(Duration::from_secs(60), prober.supervise(health)).await;
    std::mem::take(&mut found.lock())
}

/// The simulated runtime fails every command.
fn probe(passes: bool, delay: u32, threshold: u32) -> Value {
    let (kind, action) =
        if passes { ("sleep", json!({"seconds": 0})) } else { ("exec", json!({"command": ["x"]})) };
    json!({
        kind: action, "initialDelaySeconds": delay, "periodSeconds": 10, "timeoutSeconds": 1,
        "successThreshold": threshold, "failureThreshold": threshold,
    })
}

#[tokio::test(start_paused = true)]
async fn readiness_comes_early_but_respects_the_delay_and_the_threshold() {
    for (delay, threshold, millis) in [(0, 1, 20), (3, 1, 3000), (0, 2, 10_020)] {
        let found = findings(json!({"readinessProbe": probe(true, delay, threshold)})).await;
        assert_eq!(found, [(millis, ProbeResult::Ready(true))]);
    }
}

#[tokio::test(start_paused = true)]
async fn only_whole_periods_count_against_a_container() {
    for (kind, stop_reason) in
        [("startupProbe", StopReason::Startup), ("livenessProbe", StopReason::Liveness)]
    {
        let found = findings(json!({kind: probe(false, 5, 3)})).await;
        assert_eq!(found.iter().map(|(millis, _)| millis / 1000).collect::<Vec<_>>(), [5, 15, 25, 25]);
        assert_eq!(found[3].1, ProbeResult::Unhealthy(stop_reason));
    }
}

#[tokio::test(start_paused = true)]
async fn probes_wait_for_the_post_start_hook() {
    let container = |hook| json!({"lifecycle": {"postStart": hook}, "readinessProbe": probe(true, 0, 1)});
    let found = findings(container(json!({"sleep": {"seconds": 4}}))).await;
    assert_eq!(found, [(4000, ProbeResult::Started), (4020, ProbeResult::Ready(true))]);
    let found = findings(container(json!({"exec": {"command": ["x"]}}))).await;
    assert!(matches!(
        found[..],
        [(_, ProbeResult::Warning(..)), (_, ProbeResult::Unhealthy(StopReason::PostStart))]
    ));
}

async fn outcome(port: u16, action: Value) -> String {
    let prober = prober(json!({"ports": [{"name": "web", "containerPort": port}]}), drop);
    let result = prober.perform(&serde_json::from_value(action).unwrap()).await;
    result.map_or_else(|failure| failure.to_string(), |warning| warning.unwrap_or("passed".into()))
}

#[tokio::test]
async fn http_and_tcp_probes_judge_the_answer() {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let port = listener.local_addr().unwrap().port();
    tokio::spawn(async move {
        loop {
            let (mut stream, mut head) = (BufReader::new(listener.accept().await.unwrap().0), String::new());
            while stream.read_line(&mut head).await.unwrap() > 2 {}
            let answer = match head.split(' ').nth(1) {
                Some("/moved") => "302 Found\r\nlocation: /broken",
                Some("/in/relative") => "302 Found\r\nlocation: ../broken",
                Some("/absolute") => &format!("307 Moved\r\nlocation: http://127.0.0.1:{port}/broken"),
                Some("/away") => "302 Found\r\nlocation: http://127.0.0.2:1/",
                Some("/switch") => "101 Switching Protocols",
                Some("/short") => "200 OK\r\ncontent-length: 100",
                Some("/long") => &format!("200 OK\r\ncontent-length: 99999\r\n\r\n{}", "x".repeat(11 << 10)),
                Some("/with%20space") => "200 OK",
                Some("/circle") => "302 Found\r\nlocation: /circle",
                Some("/private") if head.contains("x-key: open") => "204 No Content",
                _ => "500 Broken",
            };
            let _ = stream.write_all(format!("HTTP/1.1 {answer}\r\n\r\n").as_bytes()).await;
        }
    });
    let get = |path| json!({"httpGet": {"port": port, "path": path}});
    let key = json!([{"name": "X-Key", "value": "open"}]);
    for (action, expected) in [
        (json!({"httpGet": {"port": "web", "path": "private", "httpHeaders": key}}), "passed"),
        (json!({"httpGet": {"port": port, "path": "/moved"}}), "HTTP probe failed with statuscode: 500"),
        (json!({"httpGet": {"port": port, "path": "/circle"}}), "stopped after 10 redirects"),
        (get("/in/relative"), "HTTP probe failed with statuscode: 500"),
        (get("/absolute"), "HTTP probe failed with statuscode: 500"),
        (get("/away"), "The probe passes on a redirect that is not followed: 302 Found"),
        (get("/switch"), "HTTP probe failed with statuscode: 101"),
        (get("/short"), "the answer broke off: error reading a body from connection"),
        (get("/long"), "passed"),
        (get("/with space"), "passed"),
        (json!({"tcpSocket": {"port": "web"}}), "passed"),
        (json!({"tcpSocket": {"port": "db"}}), "the container has no port named \"db\""),
    ] {
        assert_eq!(outcome(port, action).await, expected);
    }
}

#[tokio::test]
async fn an_answer_that_stalls_in_its_body_is_not_ready() {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let get = json!({"port": listener.local_addr().unwrap().port()});
    tokio::spawn(async move {
        let mut held = Vec::new();
        loop {
            let (mut stream, mut head) = (BufReader::new(listener.accept().await.unwrap().0), String::new());
            while stream.read_line(&mut head).await.unwrap() > 2 {}
            let _ = stream.write_all(b"HTTP/1.1 200 OK\r\ncontent-length: 100\r\n\r\nfour").await;
            held.push(stream);
        }
    });
    let probe = json!({"httpGet": get, "timeoutSeconds": 1, "periodSeconds": 1, "successThreshold": 1, "failureThreshold": 1});
    let probe = serde_json::from_value(probe).unwrap();
    assert!(
        !ProbeLoop::new("Readiness", &probe, Duration::ZERO, None)
            .next_change(&prober(json!({}), drop))
            .await
    );
}

#[tokio::test]
async fn a_grpc_probe_asks_the_health_service() {
    let (reporter, health) = tonic_health::server::health_reporter();
    reporter.set_service_status("sick", tonic_health::ServingStatus::NotServing).await;
    let incoming = tonic::transport::server::TcpIncoming::bind(([127, 0, 0, 1], 0).into()).unwrap();
    let port = incoming.local_addr().unwrap().port();
    tokio::spawn(tonic::transport::Server::builder().serve_with_incoming(health, incoming));
    assert_eq!(outcome(port, json!({"grpc": {"port": port, "service": null}})).await, "passed");
    assert_eq!(
        outcome(port, json!({"grpc": {"port": port, "service": "sick"}})).await,
        "the service is NOT_SERVING"
    );
}
