//! The real programs, with the test in the place of a metrics adapter.

use std::sync::{
    Arc,
    atomic::{AtomicU32, Ordering::Relaxed},
};

use axum::{Router, http::HeaderMap, routing::get};
use flyball_api::kinds::Deployment;
use flyball_tests::{Cluster, Run, until};
use serde_json::json;
use tokio::net::TcpListener;

use crate::{
    hello, https,
    why::{HEALTHY, UNHEALTHY, says},
};

const API: &str = "/apis/external.metrics.k8s.io/v1beta1";

/// Serves the external metric `jobs` to the controller manager, and returns its port.
async fn start_adapter(jobs: Arc<AtomicU32>) -> u16 {
    let resources = json!({"resources": [{"name": "jobs", "kind": "ExternalMetricValueList", "namespaced": true, "verbs": ["get"]}]});
    let values = async move |headers: HeaderMap| {
        assert_eq!(headers["x-remote-user"], "system:kube-controller-manager");
        json!({"items": [{"metricName": "jobs", "value": jobs.load(Relaxed).to_string()}]}).to_string()
    };
    let routes = Router::new()
        .route(API, get(resources.to_string()))
        .route(&format!("{API}/namespaces/default/jobs"), get(values));
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let port = listener.local_addr().unwrap().port();
    https::serve(listener, routes);
    port
}

#[tokio::test(flavor = "multi_thread")]
async fn an_autoscaler_follows_an_external_metric_and_why_names_an_api_service_that_is_down() {
    let (cluster, jobs) = (Cluster::unstarted(), Arc::new(AtomicU32::new(30)));
    cluster
        .flyball("up --port 0 --runtime simulated --nodes 1 --managers 1")
        .env("FLYBALL_AUTOSCALER_SECONDS", "1")
        .succeeds();
    let port = start_adapter(jobs.clone()).await;
    cluster.apply(&hello(1));
    cluster.apply(&format!(
        "
apiVersion: apiregistration.k8s.io/v1
kind: APIService
metadata: {{name: v1beta1.external.metrics.k8s.io}}
spec:
  group: external.metrics.k8s.io
  version: v1beta1
  groupPriorityMinimum: 100
  versionPriority: 100
  insecureSkipTLSVerify: true
  service: {{namespace: default, name: adapter, port: {port}}}
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata: {{name: hello}}
spec:
  scaleTargetRef: {{apiVersion: apps/v1, kind: Deployment, name: hello}}
  maxReplicas: 5
  behavior: {{scaleDown: {{stabilizationWindowSeconds: 0}}}}
  metrics: [{{type: External, external: {{metric: {{name: jobs}}, target: {{type: AverageValue, averageValue: 10}}}}}}]
"
    ));
    says(
        &cluster,
        "hpa/hello",
        UNHEALTHY,
        &["v1beta1.external.metrics.k8s.io", "service/adapter: it does not exist"],
    );

    cluster.apply("{apiVersion: v1, kind: Service, metadata: {name: adapter}, spec: {type: ExternalName, externalName: localhost}}");
    for replicas in [3, 2] {
        jobs.store(10 * replicas, Relaxed);
        until("the size follows the metric", async || {
            cluster.find::<Deployment>("hello").await.unwrap().spec.replicas == Some(replicas as i32)
        })
        .await;
    }
    says(&cluster, "hpa/hello", HEALTHY, &["it wants 2 replicas"]);
}
